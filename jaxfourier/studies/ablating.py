"""Ablates many models as one table, which may cover several checkpoints of each run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxfourier.analyses.causal.ablation_rows import Ablation
from jaxfourier.analyses.causal.filters import require_table_size
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.runner import RunAnalysis, analyse_model, count_ablation_rows
from jaxfourier.analyses.core.table import Inputs, Request
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Run
from jaxfourier.studies.analysing import Loader, analyse_each
from jaxfourier.studies.kept_analyses import KeptRows

ALL_STEPS = "all"
_PROGRESS_LABEL = "Ablating all models"

logger = logging.getLogger(__name__)


def checkpoint_loaders(
    folder: RunFolder, runs: Sequence[Run], steps: Sequence[int] | str | None
) -> dict[str, list[Loader]]:
    """Return a function that loads each run at each step, by the name of the run's arm.

    Args:
        folder: The run folder.
        runs: The runs to load.
        steps: The steps, ALL_STEPS for every saved one, or None for the last of each run.

    Raises:
        InputError: If no run has a checkpoint at one of the steps.
    """
    chosen: dict[str, Sequence[int | None]]
    if steps is None:
        chosen = {run.name: [None] for run in runs}
    elif isinstance(steps, str):
        # A run without a checkpoint still gets a loader, whose error says why it is left out.
        chosen = {run.name: run.checkpoints.steps() or [None] for run in runs}
    else:
        saved = {step for run in runs for step in run.checkpoints.steps()}
        if unknown := [step for step in steps if step not in saved]:
            raise InputError(
                f"No run has a checkpoint at step {unknown[0]}. Saved steps: {sorted(saved)}."
            )
        chosen = {run.name: steps for run in runs}
    loaders: dict[str, list[Loader]] = {}
    for run in runs:
        of_run = (partial(load_model, folder, run, step) for step in chosen[run.name])
        loaders.setdefault(run.arm, []).extend(of_run)
    return loaders


def ablate_each(
    loaders_by_arm: Mapping[str, Sequence[Loader]], request: Request, rows_folder: Path | None
) -> tuple[list[RunAnalysis], list[str]]:
    """Ablate the models one at a time, after checking the size of the whole table.

    Args:
        loaders_by_arm: For each arm, a function that loads each of its models.
        request: The ablation and its options.
        rows_folder: The folder to keep the finished rows in, or None to keep none.

    Returns:
        The results, and the reason for each model that was left out.
    """
    loaders = [loader for of_arm in loaders_by_arm.values() for loader in of_arm]
    # A single model may be slow to load twice, and its own table checks its size.
    rows_left = _checked_size(loaders_by_arm, request) if len(loaders) > 1 else 0
    progress = Progress(_PROGRESS_LABEL, rows_left)
    store: KeptRows | None = None

    def open_store(inputs: Inputs) -> KeptRows | None:
        nonlocal store
        store = KeptRows(rows_folder, inputs) if rows_folder else None
        return store

    def ablate(model: Model) -> RunAnalysis:
        nonlocal progress, rows_left
        analysis = analyse_model(model, replace(request, row_store=open_store))
        rows = len(analysis[Ablation].rows)
        rows_left -= rows
        if store and store.rows_added < rows:  # Kept rows take no time, so restart the estimate.
            progress = Progress(_PROGRESS_LABEL, rows_left)
        else:
            progress.advance(rows)
        return analysis

    return analyse_each(loaders, ablate)


def _checked_size(loaders_by_arm: Mapping[str, Sequence[Loader]], request: Request) -> int:
    """Check the request against each arm, and return the number of rows in the whole table."""
    models = sum(map(len, loaders_by_arm.values()))
    rows = sum(len(of_arm) * _rows_per_model(of_arm, request) for of_arm in loaders_by_arm.values())
    require_table_size(rows, f"it covers {models:,} checkpoints")
    if rows:  # If there are none, the ablation goes on to say why.
        logger.info("The table has %s rows, from %s checkpoints.", f"{rows:,}", f"{models:,}")
    return rows


def _rows_per_model(loaders: Sequence[Loader], request: Request) -> int:
    """Count the rows of the first model that loads. All models of an arm have the same number."""
    for load_one in loaders:
        try:
            model = load_one()
        except InputError:  # The ablation itself reports that this model is left out.
            continue
        return count_ablation_rows(model, request)
    return 0
