"""Collects how a run's features appear, from its log of validations and from its checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.inference.model import Model
from jaxfourier.runs import integrity
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Run
from jaxfourier.studies.analysing import analyse_each
from jaxfourier.studies.dynamics import trace_dynamics
from jaxfourier.studies.exploring.limits import MAX_VALIDATIONS, evenly_spaced, max_checkpoints
from jaxfourier.studies.exploring.spectra import Curve, curves_of


@dataclass(frozen=True)
class Checkpoint:
    """The spectra of a model at one step, and the logits of the example problems."""

    step: int | None
    """It is None for a model that is not from a run folder."""
    spectra: list[Curve]
    logits: Float[np.ndarray, "examples numbers"] | None

    @classmethod
    def of(cls, analysis: RunAnalysis, logits: np.ndarray | None) -> "Checkpoint":
        return cls(analysis.step, curves_of(analysis), logits)


@dataclass(frozen=True)
class Validation:
    """What training logged at one step, on the validation split."""

    step: int
    accuracy: float
    accuracy_modulo: dict[int, float]
    """The accuracy of the answer modulo 2, 5 and 10. It is empty if no spectra were logged."""
    strength: Float[np.ndarray, "sites components"] | None
    """See `Dynamics.strength`."""


@dataclass(frozen=True)
class History:
    """A run's training, up to the step of the model that is explored."""

    validations: list[Validation]
    earlier_checkpoints: list[Checkpoint]
    notes: list[str]
    """A sentence about each thing that is left out."""


def history_of(
    folder: RunFolder, run: Run, model: Model, measure: Callable[[Model], Checkpoint]
) -> History:
    """Read the run's logs, and `measure` its checkpoints before the model's own."""
    assert model.training and model.training.step is not None
    last_step = model.training.step
    saved = [step for step in run.checkpoints.steps() if step < last_step]
    chosen = evenly_spaced([*saved, last_step], max_checkpoints(model.config))
    loaders = (partial(load_model, folder, run, step) for step in chosen[:-1])
    warning = "Left out of the training view: %s"
    checkpoints, reasons = analyse_each(loaders, measure, needs_one=False, warning=warning)
    notes = [warning % reason for reason in reasons]
    if len(chosen) <= len(saved):
        notes.append(f"The page shows {len(chosen)} of {len(saved) + 1:,} checkpoints.")

    logged = [entry for entry in _validations(folder, run) if entry.step <= last_step]
    if len(logged) > MAX_VALIDATIONS:
        notes.append(f"The page shows {MAX_VALIDATIONS} of {len(logged):,} validations.")
    return History(evenly_spaced(logged, MAX_VALIDATIONS), checkpoints, notes)


def _validations(folder: RunFolder, run: Run) -> list[Validation]:
    schedule = folder.arm_record(run.arm).schedule(folder.arm(run.arm))
    inspection = integrity.inspect(run, schedule)
    by_step = {
        metrics.step: Validation(metrics.step, metrics.val_accuracy, {}, None)
        for metrics in inspection.metrics
    }
    if by_step and (records := integrity.whole_dynamics(run, schedule, inspection.passed)):
        dynamics = trace_dynamics(run.arm, run.seed, records)
        for index, step in enumerate(dynamics.steps.tolist()):
            if step in by_step:
                modulo = {onset.period: onset.accuracy[index] for onset in dynamics.onsets}
                strength = dynamics.strength[index].copy()  # A view would keep all the steps.
                by_step[step] = Validation(step, by_step[step].accuracy, modulo, strength)
    return list(by_step.values())
