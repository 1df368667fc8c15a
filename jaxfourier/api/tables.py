"""Run folders as tables."""

import logging
import os
from collections import Counter
from dataclasses import asdict, fields

import pandas as pd

from jaxfourier.config.study import flat_settings
from jaxfourier.errors import InputError
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.integrity import inspect
from jaxfourier.runs.run import Metrics
from jaxfourier.storage import PathLike

logger = logging.getLogger(__name__)


def metrics(*folders: PathLike) -> pd.DataFrame:
    """A row for each validation of each run in the run `folders`.

    >>> list(metrics("runs/smoke"))[:5]
    ['study', 'arm', 'seed', 'step', 'epoch']
    """
    rows = []
    for study, folder in named_folders(folders).items():
        records = folder.arm_records()
        for name, arm in folder.study().arms.items():
            for seed in arm.seeds:
                found = inspect(folder.run(name, seed), records[name].schedule(arm))
                if found.summary.status == "damaged":
                    logger.warning("Left out: %s", found.summary.error)
                lead = {"study": study, "arm": name, "seed": seed}
                rows += [lead | asdict(line) for line in found.metrics]
    table = pd.DataFrame(
        rows, columns=["study", "arm", "seed", *(it.name for it in fields(Metrics))]
    )
    return table.astype({"train_loss": float, "train_accuracy": float})


def results(*folders: PathLike) -> pd.DataFrame:
    """A row for each run in the run `folders`: its status and scores, and then its settings.

    `test_accuracy` leaves out the prompts that a run's parent was trained on.

    >>> results("runs/smoke").loc[0, ["status", "train.lr"]].tolist()[0]
    'finished'
    """
    rows = []
    for study, folder in named_folders(folders).items():
        arms = folder.study().arms
        settings = {name: flat_settings(arm) for name, arm in arms.items()}
        for run in folder.summary()["runs"]:
            if run["leaked_test_prompts"]:
                run |= {"test_accuracy": run["clean_test_accuracy"], "test_loss": None}
            rows.append({"study": study} | run | settings[run["arm"]])
    return pd.DataFrame(rows).drop(columns="seeds", errors="ignore")


def named_folders(paths: tuple[PathLike, ...]) -> dict[str, RunFolder]:
    """By their own names, or by their paths where two have one name."""
    if not paths:
        raise InputError("Name at least one run folder.")
    folders = {os.fspath(folder.path): folder for folder in map(RunFolder, paths)}
    names = Counter(folder.path.name for folder in folders.values())
    return {path if names[it.path.name] > 1 else it.path.name: it for path, it in folders.items()}
