"""Do the modules' Fourier features appear at the moment when accuracy jumps?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.spectral.module_spectra import stands_out
from jaxfourier.fourier.moments import share
from jaxfourier.runs.run import DIGIT_MODULI, DynamicsRecord


@dataclass(frozen=True)
class Onset:
    """Each step is a validation's, and None if there is no such event."""

    period: int
    strength: list[float]
    """At each step, in attention or in the MLPs, whichever has the feature or ends stronger."""
    accuracy: list[float]
    """Modulo the period."""
    feature_step: int | None
    """When the strength first has half of its last value, if the period stands out at the end."""
    accuracy_step: int | None
    """When the accuracy first gets halfway from chance to 100%."""


@dataclass(frozen=True)
class Dynamics:
    arm: str
    seed: int
    steps: Int[np.ndarray, " steps"]
    onsets: list[Onset]
    strength: Float[np.ndarray, "steps sites components"]
    """The part of a component that follows the answer, over the magnitude of random states."""


def trace_dynamics(arm: str, seed: int, records: Sequence[DynamicsRecord]) -> Dynamics:
    steps = np.array([each.step for each in records])
    baseline = np.array([each.baseline for each in records])
    # Where an edit removed a period, both figures are rounding.
    baseline[baseline < 1e-5 * baseline.max(axis=-1, keepdims=True)] = 0
    strength = share(np.array([each.following for each in records]), baseline).astype(np.float32)
    size, onsets = 2 * (strength.shape[-1] - 1), []

    magnitude = np.array(records[-1].magnitude)
    over_baseline = share(magnitude, baseline[-1])
    # An older record has no variance. The squared magnitude also holds the mean, so this errs low.
    estimate = share(np.square(records[-1].following), np.square(magnitude))
    explained = np.array(records[-1].explained or estimate)

    def first(is_reached: np.ndarray) -> int | None:
        return int(steps[is_reached.argmax()]) if is_reached.any() else None

    for column, period in enumerate(DIGIT_MODULI):
        k = size // period
        is_feature, _, site = max(
            (stands_out(over_baseline[row, k], explained[row, k]), strength[-1, row, k], row)
            for row in range(strength.shape[1])
        )
        own = strength[:, site, k]
        accuracy = np.array([each.accuracy_modulo[column] for each in records])
        events = first(is_feature & (own >= own[-1] / 2)), first(accuracy >= (1 + 1 / period) / 2)
        onsets.append(
            Onset(period, own.astype(float).round(4).tolist(), accuracy.tolist(), *events)
        )
    return Dynamics(arm, seed, steps, onsets, strength)
