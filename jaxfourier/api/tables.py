"""The contents of run folders as pandas tables."""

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
    """Return the training curves of every run in some run folders, as one table.

    Args:
        folders: One or more run folders.

    Returns:
        A DataFrame with a row for each validation of each run. Its columns are study, arm, seed,
        step, epoch, train_loss, val_loss, val_accuracy and train_accuracy.

    Raises:
        InputError: If no folder is given, or one is not a run folder.

    >>> list(metrics("runs/smoke"))[:5]
    ['study', 'arm', 'seed', 'step', 'epoch']
    """
    rows = []
    for study, folder in named_folders(folders).items():
        records = folder.arm_records()
        for name, arm in folder.study().arms.items():
            for seed in arm.seeds:
                inspection = inspect(folder.run(name, seed), records[name].schedule(arm))
                if inspection.summary.status == "damaged":
                    logger.warning("Left out: %s", inspection.summary.error)
                run_columns = {"study": study, "arm": name, "seed": seed}
                rows += [run_columns | asdict(line) for line in inspection.metrics]
    table = pd.DataFrame(
        rows, columns=["study", "arm", "seed", *(field.name for field in fields(Metrics))]
    )
    return table.astype({"train_loss": float, "train_accuracy": float})


def results(*folders: PathLike) -> pd.DataFrame:
    """Return the scores and settings of every run in some run folders, as one table.

    Args:
        folders: One or more run folders.

    Returns:
        A DataFrame with a row for each run. Its columns are the study, the run's entry in `status`,
        and then its settings by their dotted names. If a run's parent was trained on some of its
        test prompts, `test_accuracy` leaves those prompts out and `test_loss` is missing.

    Raises:
        InputError: If no folder is given, or one is not a run folder.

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
    """Return the run folders by name. Folders that share a name are keyed by their paths."""
    if not paths:
        raise InputError("Name at least one run folder.")
    folders = {os.fspath(folder.path): folder for folder in map(RunFolder, paths)}
    name_counts = Counter(folder.path.name for folder in folders.values())
    return {
        path if name_counts[folder.path.name] > 1 else folder.path.name: folder
        for path, folder in folders.items()
    }
