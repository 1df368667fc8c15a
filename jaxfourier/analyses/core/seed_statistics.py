"""Means and standard deviations over the seeds of an arm."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfourier.runs.run import Metrics


@dataclass(frozen=True)
class Spread:
    """The mean and the standard deviation of one quantity, usually over seeds."""

    mean: float | None
    """The mean of the known values, or None if there are none."""
    deviation: float | None
    """The sample standard deviation, or None if there are fewer than two values."""


@dataclass(frozen=True)
class Spreads:
    """The means and standard deviations of arrays, by the name of the result's field."""

    mean: dict[str, np.ndarray]
    deviation: dict[str, np.ndarray] | None


@dataclass(frozen=True)
class MeanCurve:
    """The validation accuracy over seeds, at each validation."""

    epochs: list[float]
    accuracy: list[Spread]


def spread(values: Sequence[float | None]) -> Spread:
    """Return the mean and the standard deviation of the values that are not None."""
    known = [value for value in values if value is not None]
    return Spread(
        statistics.fmean(known) if known else None,
        statistics.stdev(known) if len(known) > 1 else None,
    )


def spreads(seeds: Sequence[object], fields: Sequence[str]) -> Spreads:
    """Return the elementwise mean and standard deviation over the seeds of each named field."""
    stacks = {name: np.array([getattr(seed, name) for seed in seeds], float) for name in fields}
    mean = {name: stack.mean(axis=0) for name, stack in stacks.items()}
    if len(seeds) == 1:
        return Spreads(mean, None)
    return Spreads(mean, {name: stack.std(axis=0, ddof=1) for name, stack in stacks.items()})


def mean_curve(curves: Sequence[Sequence[Metrics]]) -> MeanCurve:
    """Average the validation accuracy over seeds. A seed that stopped keeps its last value."""
    longest = max(curves, key=len, default=[])
    padded = [[*curve, *[curve[-1]] * (len(longest) - len(curve))] for curve in curves if curve]
    accuracies = [
        spread([line.val_accuracy for line in lines]) for lines in zip(*padded, strict=True)
    ]
    return MeanCurve([metrics.epoch for metrics in longest], accuracies)
