"""Compares arms with confidence intervals over seeds, and ranks the points of a grid."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import special

from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.analyses.core.thresholds import CONFIDENCE, MASTERED
from jaxfourier.config.grid import GridPoint
from jaxfourier.models.embedding.edits import EditEffect
from jaxfourier.runs.run import Metrics
from jaxfourier.studies.arm_results import ArmResults, SeedResults


@dataclass(frozen=True)
class Interval:
    """A mean over seeds, with its Student's t confidence interval. One seed gives no interval."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class SeedOutcome:
    """The test accuracy of one seed, and how soon it reached 99% validation accuracy."""

    seed: int
    test_accuracy: float | None
    """The accuracy on the test prompts that no parent was trained on, or None if there are none."""
    steps_to_99: int | None
    steps_below_99: int | None = None
    """The step of the validation before `steps_to_99`. The run reached 99% between the two."""


@dataclass(frozen=True)
class Difference:
    """A setting of the study in which an arm differs from the arm that it is compared with."""

    key: str
    value: Any
    reference_value: Any


@dataclass(frozen=True)
class Contrast:
    """The outcomes of an arm, and how they differ from those of the arm `reference`.

    Only finished seeds are used, and identical seeds count once.
    """

    name: str
    seeds: list[SeedOutcome]
    test_accuracy: Interval
    reached_99: int
    steps_to_99: Interval
    """The steps that the seeds took to reach 99% validation accuracy.

    It is empty unless every seed reached 99%, since a mean of only the fast seeds would be too
    optimistic. The bounds allow for the gap between validations, as do those of `steps_difference`.
    """
    reference: str | None
    paired_seeds: int
    accuracy_difference: Interval
    steps_difference: Interval
    edits: list[EditEffect]
    differences: list[Difference]


def contrast_arms(arms: Sequence[ArmResults]) -> list[Contrast]:
    """Compare each arm with the first arm, which is the reference."""
    return [contrast(arm, None if arm is arms[0] else arms[0]) for arm in arms]


def contrast(arm: ArmResults, reference: ArmResults | None) -> Contrast:
    """Summarise an arm's finished seeds, and compare them with the reference if there is one."""
    seeds = outcomes(arm)
    paired = pair_seeds(arm, reference) if reference else []
    steps = [seed.steps_to_99 for seed in seeds]
    return Contrast(
        name=arm.name,
        seeds=seeds,
        test_accuracy=interval([seed.test_accuracy for seed in seeds], 0, 1),
        reached_99=len(steps) - steps.count(None),
        steps_to_99=_steps_interval([(seed, _STEP_ZERO) for seed in seeds], 0),
        reference=reference.name if reference else None,
        paired_seeds=len(paired),
        accuracy_difference=interval([lead(*pair) for pair in paired], -1, 1),
        steps_difference=_steps_interval(paired),
        edits=arm.edits,
        differences=differences(arm, reference) if reference else [],
    )


def differences(arm: ArmResults, reference: ArmResults) -> list[Difference]:
    """Return the settings in which the arm differs from the reference."""
    values = ((key, value, reference.settings[key]) for key, value in arm.settings.items())
    return [Difference(key, value, other) for key, value, other in values if value != other]


# Pairing a seed with this outcome gives its steps from the start of training.
_STEP_ZERO = SeedOutcome(seed=0, test_accuracy=0.0, steps_to_99=0, steps_below_99=0)


def _steps_interval(
    pairs: Sequence[tuple[SeedOutcome, SeedOutcome]], lowest: float = -math.inf
) -> Interval:
    """Return the interval for the steps to 99% of each pair's first seed minus its second's.

    A run reaches 99% between two validations, so each bound uses the validations that widen it.
    """

    def difference(first_field: str, second_field: str) -> Interval:
        steps = (
            (getattr(first, first_field), getattr(second, second_field)) for first, second in pairs
        )
        return interval([None if None in pair else pair[0] - pair[1] for pair in steps], lowest)

    before, after = "steps_below_99", "steps_to_99"
    return Interval(
        mean=difference(after, after).mean,
        low=difference(before, after).low,
        high=difference(after, before).high,
    )


def _steps_around_99(metrics: Sequence[Metrics]) -> tuple[int | None, int | None]:
    """Return the step of the first validation that reaches 99%, and that of the one before."""
    for previous, current in itertools.pairwise([*metrics[:1], *metrics]):
        if current.val_accuracy >= MASTERED:
            return current.step, previous.step
    return None, None


def outcomes(arm: ArmResults) -> list[SeedOutcome]:
    """Return the outcome of each finished seed. Identical seeds count once."""
    return [_outcome(seed) for seed in _finished_seeds(arm).values() if seed.same_as is None]


def pair_seeds(arm: ArmResults, other: ArmResults) -> list[tuple[SeedOutcome, SeedOutcome]]:
    """Pair each seed with the same seed of the other arm. Identical pairs count once."""
    other_seeds = _finished_seeds(other)
    pairs: dict[tuple[int, int], tuple[SeedOutcome, SeedOutcome]] = {}
    for number, seed in _finished_seeds(arm).items():
        if other_seed := other_seeds.get(number):
            pairs.setdefault((seed.run, other_seed.run), (_outcome(seed), _outcome(other_seed)))
    return list(pairs.values())


def lead(own: SeedOutcome, other: SeedOutcome) -> float | None:
    """Return the first seed's test accuracy minus the second's, or None if either is unknown."""
    if own.test_accuracy is None or other.test_accuracy is None:
        return None
    return own.test_accuracy - other.test_accuracy


def _finished_seeds(arm: ArmResults) -> dict[int, SeedResults]:
    return {seed.seed: seed for seed in arm.seeds if seed.summary.status == "finished"}


def _outcome(seed: SeedResults) -> SeedOutcome:
    steps_to_99, steps_below_99 = _steps_around_99(seed.metrics)
    return SeedOutcome(
        seed=seed.seed,
        test_accuracy=seed.summary.unseen_test_accuracy,
        steps_to_99=steps_to_99,
        steps_below_99=steps_below_99,
    )


def interval(
    values: Sequence[float | None], lowest: float = -math.inf, highest: float = math.inf
) -> Interval:
    """Return the mean and its confidence interval, whose bounds are clipped to the given limits.

    The result is empty if there are no values, or if any value is None.
    """
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return Interval()
    mean = statistics.fmean(known)
    if len(known) == 1:
        return Interval(mean)
    quantile = float(special.stdtrit(len(known) - 1, (1 + CONFIDENCE) / 2))
    radius = quantile * statistics.stdev(known) / math.sqrt(len(known))
    return Interval(mean, max(lowest, mean - radius), min(highest, mean + radius))


@dataclass(frozen=True)
class GridRow:
    """The results of one point of a grid, at the last step and over the finished seeds."""

    name: str
    arm: str
    """The arm whose grid contains this point."""
    values: dict[str, Any]
    seeds: int
    finished: int
    val_accuracy: Spread
    val_loss: Spread
    test_accuracy: Spread
    test_loss: Spread


def compare_grid(arms: Sequence[ArmResults], points: Mapping[str, GridPoint]) -> list[GridRow]:
    """Return a row for each point of the grid, with the best first.

    Only validation results decide the order, since choosing on the test split would inflate the
    test score. A point with a failed or unfinished seed comes after the complete points, because
    its mean may leave out its worst seed.
    """
    rows = [_grid_row(arm, points[arm.name]) for arm in arms if arm.name in points]

    def rank(row: GridRow) -> tuple[bool, bool, float, float]:
        accuracy, loss = row.val_accuracy.mean or 0, row.val_loss.mean or 0
        return not row.finished, row.finished < row.seeds, -accuracy, loss

    return sorted(rows, key=rank)


def _grid_row(arm: ArmResults, point: GridPoint) -> GridRow:
    finished = [seed for seed in _finished_seeds(arm).values() if seed.same_as is None]
    return GridRow(
        name=arm.name,
        arm=point.arm,
        values={key: arm.settings[key] for key in point.keys},
        seeds=len(arm.seeds),
        finished=arm.finished,
        val_accuracy=arm.val_accuracy,
        val_loss=spread([line.val_loss for seed in finished for line in seed.metrics[-1:]]),
        test_accuracy=arm.test_accuracy,
        test_loss=arm.test_loss,
    )
