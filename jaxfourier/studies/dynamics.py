"""Compares when the modules' Fourier features appear in training with when accuracy rises."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.spectral.module_spectra import stands_out
from jaxfourier.fourier.moments import share
from jaxfourier.runs.run import DIGIT_MODULI, DynamicsRecord


@dataclass(frozen=True)
class Onset:
    """When the feature of one period appears, and when the model learns the answer modulo it.

    Each step is the step of a validation, or None if the event does not happen.
    """

    period: int
    strength: list[float]
    """The strength at each step, in either attention or the MLPs.

    The site is the one that has the feature at the end. If both or neither have it, it is the one
    that ends stronger.
    """
    accuracy: list[float]
    """The accuracy modulo the period, at each step."""
    feature_step: int | None
    """The first step with half of the final strength, if the period stands out at the end."""
    accuracy_step: int | None
    """The first step at which the accuracy is halfway from chance to 100%."""


@dataclass(frozen=True)
class Dynamics:
    """The Fourier features of one run over the course of its training."""

    arm: str
    seed: int
    steps: Int[np.ndarray, " steps"]
    onsets: list[Onset]
    strength: Float[np.ndarray, "steps sites components"]
    """The size of the part of each component that the answer explains, divided by the baseline.

    The baseline is the magnitude that random states give.
    """


def trace_dynamics(arm: str, seed: int, records: Sequence[DynamicsRecord]) -> Dynamics:
    """Compute the strengths and onsets of a run's features from the records of its validations."""
    steps = np.array([record.step for record in records])
    baseline = np.array([record.baseline for record in records])
    # Where an edit removed a period, both values are only rounding error.
    baseline[baseline < 1e-5 * baseline.max(axis=-1, keepdims=True)] = 0
    strength = share(np.array([record.following for record in records]), baseline).astype(
        np.float32
    )
    size = 2 * (strength.shape[-1] - 1)

    magnitude = np.array(records[-1].magnitude)
    over_baseline = share(magnitude, baseline[-1])
    # Older records lack the explained variance. This estimate of it is too low, because the squared
    # magnitude also includes the mean.
    estimate = share(np.square(records[-1].following), np.square(magnitude))
    explained = np.array(records[-1].explained or estimate)

    def first_step(is_reached: np.ndarray) -> int | None:
        return int(steps[is_reached.argmax()]) if is_reached.any() else None

    onsets = []
    for column, period in enumerate(DIGIT_MODULI):
        k = size // period
        is_feature, _, site = max(
            (stands_out(over_baseline[row, k], explained[row, k]), strength[-1, row, k], row)
            for row in range(strength.shape[1])
        )
        site_strength = strength[:, site, k]
        accuracy = np.array([record.accuracy_modulo[column] for record in records])
        onsets.append(
            Onset(
                period=period,
                strength=site_strength.astype(float).round(4).tolist(),
                accuracy=accuracy.tolist(),
                feature_step=first_step(is_feature & (site_strength >= site_strength[-1] / 2)),
                accuracy_step=first_step(accuracy >= (1 + 1 / period) / 2),
            )
        )
    return Dynamics(arm, seed, steps, onsets, strength)
