"""How do the arms differ, beyond what their seeds do, and which point of a grid is best?"""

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
    """Student's, for the mean over seeds. One seed has none."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class SeedOutcome:
    seed: int
    test_accuracy: float | None
    """On the test prompts that no parent was trained on. None if there are no such prompts."""
    steps_to_99: int | None
    steps_below_99: int | None = None
    """The validation before that one. The run got to 99% somewhere between the two."""


@dataclass(frozen=True)
class Difference:
    """A key of the study in which an arm differs from the one that it is compared with."""

    key: str
    value: Any
    reference_value: Any


@dataclass(frozen=True)
class Contrast:
    """Of finished seeds, where identical ones count once. Differences are from `reference`."""

    name: str
    seeds: list[SeedOutcome]
    test_accuracy: Interval
    reached_99: int
    steps_to_99: Interval
    """Empty unless every seed got there, since the mean of the quick ones would flatter. Its ends
    allow for the spacing of the validations, as do those of `steps_difference`."""
    reference: str | None
    paired_seeds: int
    accuracy_difference: Interval
    steps_difference: Interval
    edits: list[EditEffect]
    differences: list[Difference]


def contrast_arms(arms: Sequence[ArmResults]) -> list[Contrast]:
    """The first arm is the reference."""
    return [contrast(arm, None if arm is arms[0] else arms[0]) for arm in arms]


def contrast(arm: ArmResults, reference: ArmResults | None) -> Contrast:
    seeds = outcomes(arm)
    paired = pair_seeds(arm, reference) if reference else []
    steps = [each.steps_to_99 for each in seeds]
    return Contrast(
        name=arm.name,
        seeds=seeds,
        test_accuracy=interval([each.test_accuracy for each in seeds], 0, 1),
        reached_99=len(steps) - steps.count(None),
        steps_to_99=_steps_interval([(each, _FROM_THE_START) for each in seeds], 0),
        reference=reference.name if reference else None,
        paired_seeds=len(paired),
        accuracy_difference=interval([lead(*pair) for pair in paired], -1, 1),
        steps_difference=_steps_interval(paired),
        edits=arm.edits,
        differences=differences(arm, reference) if reference else [],
    )


def differences(arm: ArmResults, reference: ArmResults) -> list[Difference]:
    values = ((key, value, reference.settings[key]) for key, value in arm.settings.items())
    return [Difference(key, own, other) for key, own, other in values if own != other]


_FROM_THE_START = SeedOutcome(0, 0.0, 0, 0)


def _steps_interval(
    pairs: Sequence[tuple[SeedOutcome, SeedOutcome]], lowest: float = -math.inf
) -> Interval:
    """Of the first's steps less the second's."""

    def over(own: str, other: str) -> Interval:
        steps = ((getattr(first, own), getattr(second, other)) for first, second in pairs)
        return interval([None if None in each else each[0] - each[1] for each in steps], lowest)

    before, after = "steps_below_99", "steps_to_99"
    return Interval(over(after, after).mean, over(before, after).low, over(after, before).high)


def _crossing(metrics: Sequence[Metrics]) -> tuple[int | None, int | None]:
    for before, line in itertools.pairwise([*metrics[:1], *metrics]):
        if line.val_accuracy >= MASTERED:
            return line.step, before.step
    return None, None


def outcomes(arm: ArmResults) -> list[SeedOutcome]:
    return [_outcome(seed) for seed in _finished(arm).values() if seed.same_as is None]


def pair_seeds(arm: ArmResults, other: ArmResults) -> list[tuple[SeedOutcome, SeedOutcome]]:
    """Pair each seed with the same seed of the other arm. Identical pairs count once."""
    others, pairs = _finished(other), dict[tuple[int, int], tuple[SeedOutcome, SeedOutcome]]()
    for number, own in _finished(arm).items():
        if theirs := others.get(number):
            pairs.setdefault((own.run, theirs.run), (_outcome(own), _outcome(theirs)))
    return list(pairs.values())


def lead(own: SeedOutcome, other: SeedOutcome) -> float | None:
    if own.test_accuracy is None or other.test_accuracy is None:
        return None
    return own.test_accuracy - other.test_accuracy


def _finished(arm: ArmResults) -> dict[int, SeedResults]:
    return {seed.seed: seed for seed in arm.seeds if seed.summary.status == "finished"}


def _outcome(seed: SeedResults) -> SeedOutcome:
    return SeedOutcome(seed.seed, seed.summary.unseen_test_accuracy, *_crossing(seed.metrics))


def interval(
    values: Sequence[float | None], lowest: float = -math.inf, highest: float = math.inf
) -> Interval:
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
    """Figures are those of the last step, over the finished seeds."""

    name: str
    arm: str
    """The arm whose grid this is a point of."""
    values: dict[str, Any]
    seeds: int
    finished: int
    val_accuracy: Spread
    val_loss: Spread
    test_accuracy: Spread
    test_loss: Spread


def compare_grid(arms: Sequence[ArmResults], points: Mapping[str, GridPoint]) -> list[GridRow]:
    """Best first, by validation alone: a choice made on the test split would flatter it.

    A point with a failed or unfinished seed comes after the whole ones, since its mean leaves out
    what may be its worst.
    """
    rows = [_row(arm, points[arm.name]) for arm in arms if arm.name in points]

    def rank(row: GridRow) -> tuple[bool, bool, float, float]:
        accuracy, loss = row.val_accuracy.mean or 0, row.val_loss.mean or 0
        return not row.finished, row.finished < row.seeds, -accuracy, loss

    return sorted(rows, key=rank)


def _row(arm: ArmResults, point: GridPoint) -> GridRow:
    finished = [seed for seed in _finished(arm).values() if seed.same_as is None]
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
