"""Analyses many models, and leaves out those that cannot be loaded or analysed."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.modular.history import MAX_CHECKPOINTS, History, Moment
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.studies.pooling import ArmAnalysis
from jaxfourier.studies.revisions import Revisions

_MAX_REASONS_SHOWN = 10

Loader = Callable[[], Model]
_Loaded = TypeVar("_Loaded")
_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Analyses:
    """The analyses of several models, grouped by arm."""

    arms: Sequence[ArmAnalysis] = ()
    left_out: Sequence[str] = ()
    """The reason for each run that could not be loaded or analysed."""
    keys: Sequence[str] = ()
    """The cache keys under which a run folder stores the analyses."""
    revisions: Revisions | None = None
    """The comparison of the revisions, if the arms are several revisions of one model."""


def analyse_each(
    loaders: Iterable[Callable[[], _Loaded]],
    analyse: Callable[[_Loaded], _Result],
    needs_one: bool = True,
    warning: str = "Left out: %s",
) -> tuple[list[_Result], list[str]]:
    """Load and analyse the models one at a time, and skip those that fail.

    Args:
        loaders: A function for each model that loads it.
        analyse: The function to apply to each loaded model.
        needs_one: Whether at least one model must succeed.
        warning: The log message for a model that is left out, with %s for the reason.

    Returns:
        The results, and the reason for each model that was left out.

    Raises:
        InputError: If the request itself is invalid, or if `needs_one` is set and no model
            succeeds.
    """
    results, reasons = [], []
    for load_one in loaders:
        model = None  # Freed before the next one is loaded.
        try:
            model = load_one()
            results.append(analyse(model))
        except InputError as error:
            if model is not None and not isinstance(error, Unanalysable):
                raise  # The request is at fault, and would be for every model.
            reasons.append(str(error))
    if needs_one and not results:
        raise InputError("\n".join(list(dict.fromkeys(reasons))[:_MAX_REASONS_SHOWN]))
    for reason in reasons:
        logger.warning(warning, reason)
    return results, reasons


def history_of(folder: RunFolder, with_checkpoints: bool, model: Model) -> History:
    """Return the metrics of a model's run up to its step, and a way to measure its checkpoints."""
    training = model.training
    assert training and training.arm and training.seed is not None and training.step is not None
    run = folder.run(training.arm, training.seed)
    last_step = training.step

    def loaders() -> Iterator[Loader]:
        steps = [step for step in run.checkpoints.steps() if step <= last_step]
        chosen = np.unique(np.linspace(0, len(steps) - 1, MAX_CHECKPOINTS).round().astype(int))
        progress = Progress(f"Checkpoints of {run.name}", len(chosen))
        for index in chosen if with_checkpoints else ():
            yield partial(load_model, folder, run, steps[index])
            progress.advance(1)

    def over_checkpoints(measure: Callable[[Model], Moment]) -> list[Moment]:
        """Measure the checkpoints. Skip any that is damaged, or that a running sweep deleted."""
        warning = "Left out of the progress measures: %s"
        moments, _ = analyse_each(loaders(), measure, needs_one=False, warning=warning)
        return moments

    inspection = folder.inspect(run)
    if inspection.summary.status == "damaged":
        logger.warning("No training curve for %s: %s", run.name, inspection.summary.error)
    return History(
        [metrics for metrics in inspection.metrics if metrics.step <= last_step], over_checkpoints
    )
