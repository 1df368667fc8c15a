"""How do the arms differ, beyond what their seeds do?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.analyses.bars import CONFIDENCE, MASTERED
from jaxfourier.models.embedding_edits import EditEffect


@dataclass(frozen=True)
class Interval:
    """Student's, for the mean over seeds. One seed has none."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class SeedOutcome:
    seed: int
    test_accuracy: float
    steps_to_99: int | None


@dataclass(frozen=True)
class Contrast:
    """Of finished seeds. Differences are from `reference`, seed by seed."""

    name: str
    seeds: list[SeedOutcome]
    test_accuracy: Interval
    reached_99: int
    steps_to_99: Interval
    """Empty unless every seed got there, since the mean of the quick ones would flatter."""
    reference: str | None
    paired_seeds: int
    accuracy_difference: Interval
    steps_difference: Interval
    edits: list[EditEffect]


def contrast_arms(arms: Sequence[ArmResults]) -> list[Contrast]:
    """The first arm is the reference."""
    return [contrast(arm, None if arm is arms[0] else arms[0]) for arm in arms]


def contrast(arm: ArmResults, reference: ArmResults | None) -> Contrast:
    seeds = outcomes(arm)
    paired = pair_seeds(arm, reference) if reference else []
    steps = [each.steps_to_99 for each in seeds]
    sooner = [
        None
        if None in (own.steps_to_99, other.steps_to_99)
        else (own.steps_to_99 or 0) - (other.steps_to_99 or 0)
        for own, other in paired
    ]
    return Contrast(
        name=arm.name,
        seeds=seeds,
        test_accuracy=interval([each.test_accuracy for each in seeds], 0, 1),
        reached_99=len(steps) - steps.count(None),
        steps_to_99=interval(steps, 0),
        reference=reference.name if reference else None,
        paired_seeds=len(paired),
        accuracy_difference=interval(
            [own.test_accuracy - other.test_accuracy for own, other in paired], -1, 1
        ),
        steps_difference=interval(sooner),
        edits=arm.edits,
    )


def outcomes(arm: ArmResults) -> list[SeedOutcome]:
    return [
        SeedOutcome(
            seed.seed,
            seed.standing.test_accuracy,
            next((at.step for at in seed.metrics if at.val_accuracy >= MASTERED), None),
        )
        for seed in arm.seeds
        if seed.standing.test_accuracy is not None
    ]


def pair_seeds(arm: ArmResults, other: ArmResults) -> list[tuple[SeedOutcome, SeedOutcome]]:
    others = {each.seed: each for each in outcomes(other)}
    return [(each, others[each.seed]) for each in outcomes(arm) if each.seed in others]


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
