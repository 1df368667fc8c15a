"""Defines the callbacks of the training loop, and the one that writes a run's logs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfourier.fourier.basis import basis_for
from jaxfourier.fourier.moments import MomentSums, answer_waves, over_layers, wave_sums
from jaxfourier.runs.run import DynamicsRecord, Metrics, RunSummary
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.setup.arm_spec import ArmSpec
from jaxfourier.training.step.dynamics import Sample

_DIGITS_KEPT = 3


class Callback:
    def after_steps(self, runs: Sequence[TrainingRun]) -> None:
        """Handle the news that each of these runs has taken a chunk of steps."""

    def after_validation(self, run: TrainingRun, metrics: Metrics, samples: list[Sample]) -> None:
        """Handle a validation of the run.

        This is called before any checkpoint of that step is written. An error here is raised in
        every process.
        """

    def after_run(self, run: TrainingRun, summary: RunSummary) -> None:
        """Handle the end of a run, which has either finished or failed."""


class RunLogs(Callback):
    def after_validation(self, run: TrainingRun, metrics: Metrics, samples: list[Sample]) -> None:
        dynamics = self._dynamics(run.arm, metrics.step, samples) if samples else None
        run.files.append_metrics(metrics, dynamics)

    def _dynamics(self, arm: ArmSpec, step: int, samples: list[Sample]) -> DynamicsRecord:
        numbers = arm.step_config.dynamics_numbers
        sums = MomentSums()
        for sample in samples:
            sums.add(sample.moments, _wave_sums(numbers, tuple(sample.answers.tolist())))
        gram = np.asarray(samples[0].gram, float)
        spectra = sums.spectra(basis_for(numbers), gram, arm.config.width)
        following = np.sqrt(spectra.variance * spectra.explained)
        correct_counts = np.sum([sample.right_modulo for sample in samples], axis=0)
        accuracies = (correct_counts / len(arm.loader.dataset.validation)).tolist()
        return DynamicsRecord(
            step=step,
            accuracy_modulo=accuracies,
            magnitude=_rounded_lists(spectra.magnitude.mean(axis=1)),
            baseline=_rounded_lists(spectra.baseline.mean(axis=1)),
            following=_rounded_lists(following.mean(axis=1)),
            explained=_rounded_lists(over_layers(spectra).explained),
        )


@lru_cache(maxsize=1_024)
def _wave_sums(numbers: int, answers: tuple[int, ...]) -> Any:
    """Return the sums of the answers' waves. They are cached, as validations repeat batches."""
    values = np.array(answers)
    return wave_sums(answer_waves(basis_for(numbers), values.clip(0), values >= 0))


def _rounded_lists(values: Float[np.ndarray, "sites components"]) -> list[list[float]]:
    finite = np.nan_to_num(values, nan=0, posinf=0)  # A run may be about to diverge.
    return [[float(f"{value:.{_DIGITS_KEPT}g}") for value in row] for row in finite.tolist()]
