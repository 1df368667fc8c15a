"""How do an arm's seeds agree?"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfourier.runs.run import Metrics


@dataclass(frozen=True)
class Spread:
    mean: float | None
    deviation: float | None
    """The sample standard deviation, which one seed does not have."""


@dataclass(frozen=True)
class Spreads:
    """The same for arrays, by the name of a result's field."""

    mean: dict[str, np.ndarray]
    deviation: dict[str, np.ndarray] | None


@dataclass(frozen=True)
class MeanCurve:
    epochs: list[float]
    accuracy: list[Spread]


def spread(values: Sequence[float | None]) -> Spread:
    known = [value for value in values if value is not None]
    return Spread(
        statistics.fmean(known) if known else None,
        statistics.stdev(known) if len(known) > 1 else None,
    )


def spreads(seeds: Sequence[object], fields: Sequence[str]) -> Spreads:
    stacks = {name: np.array([getattr(seed, name) for seed in seeds], float) for name in fields}
    mean = {name: stack.mean(axis=0) for name, stack in stacks.items()}
    if len(seeds) == 1:
        return Spreads(mean, None)
    return Spreads(mean, {name: stack.std(axis=0, ddof=1) for name, stack in stacks.items()})


def mean_curve(curves: Sequence[Sequence[Metrics]]) -> MeanCurve:
    """Validation accuracy, in which a seed that stopped early keeps its last value."""
    longest = max(curves, key=len, default=[])
    padded = [[*curve, *[curve[-1]] * (len(longest) - len(curve))] for curve in curves if curve]
    shares = [spread([line.val_accuracy for line in lines]) for lines in zip(*padded, strict=True)]
    return MeanCurve([metrics.epoch for metrics in longest], shares)
