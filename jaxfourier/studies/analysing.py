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

_REASONS_SHOWN = 10

Loader = Callable[[], Model]
_Loaded = TypeVar("_Loaded")
_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Analyses:
    arms: Sequence[ArmAnalysis] = ()
    left_out: Sequence[str] = ()
    """A reason for each run that could not be loaded or analysed."""
    keys: Sequence[str] = ()
    """Under which a run folder keeps them."""
    revisions: Revisions | None = None
    """If the arms are several revisions of one model."""


def analyse_each(
    loaders: Iterable[Callable[[], _Loaded]],
    analyse: Callable[[_Loaded], _Result],
    needs_one: bool = True,
    warning: str = "Left out: %s",
) -> tuple[list[_Result], list[str]]:
    """The results, and why any model was left out. With `needs_one`, not all may be."""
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
        raise InputError("\n".join(list(dict.fromkeys(reasons))[:_REASONS_SHOWN]))
    for reason in reasons:
        logger.warning(warning, reason)
    return results, reasons


def history_of(folder: RunFolder, with_checkpoints: bool, model: Model) -> History:
    trained = model.training
    assert trained and trained.arm and trained.seed is not None and trained.step is not None
    run, last = folder.run(trained.arm, trained.seed), trained.step

    def loaders() -> Iterator[Loader]:
        steps = [step for step in run.checkpoints.steps() if step <= last]
        chosen = np.unique(np.linspace(0, len(steps) - 1, MAX_CHECKPOINTS).round().astype(int))
        progress = Progress(f"Checkpoints of {run.name}", len(chosen))
        for index in chosen if with_checkpoints else ():
            yield partial(load_model, folder, run, steps[index])
            progress.advance(1)

    def over_checkpoints(measure: Callable[[Model], Moment]) -> list[Moment]:
        """One may be damaged, or pruned by a sweep that is still running."""
        return analyse_each(loaders(), measure, False, "Left out of the progress measures: %s")[0]

    if (found := folder.inspect(run)).summary.status == "damaged":
        logger.warning("No training curve for %s: %s", run.name, found.summary.error)
    return History([line for line in found.metrics if line.step <= last], over_checkpoints)
