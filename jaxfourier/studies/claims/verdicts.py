"""Decides whether a claim holds.

The rule is the same for all claims: more than half of the seeds must meet a threshold that was set
in advance.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.studies.contrasts import Difference

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"


class Threshold(NamedTuple):
    """The range in which a measured value supports a claim. Both ends are included."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = True

    def __str__(self) -> str:
        low, high = (format(end, ".0%" if self.is_share else "g") for end in self[:2])
        if math.isfinite(self.low) and math.isfinite(self.high):
            return low if self.low == self.high else f"{low} to {high}"
        return f"≥ {low}" if math.isfinite(self.low) else f"≤ {high}"


class Rule(NamedTuple):
    """A claim of a paper, and how it is tested."""

    key: str
    claim: str
    measure: str
    paper: str
    """The value that the paper reports."""
    needs: str
    """A description of the model or the run that the test requires."""
    threshold: Threshold


@dataclass(frozen=True)
class Claim:
    """The verdict on one claim for one arm. If no arm can test the claim, `arm` is None."""

    key: str
    source: str
    claim: str
    measure: str
    paper: str
    bar: str
    is_share: bool
    arm: str | None
    ours: Spread
    seeds: int
    seeds_agreeing: int
    verdict: str
    needs: str
    compared_with: str | None = None
    differences: Sequence[Difference] = ()
    """For a claim that compares two arms, every setting in which they differ."""


def judge(
    rule: Rule, source: str, arms: Iterable[tuple[str, Sequence[float | None]]]
) -> list[Claim]:
    """Return a verdict for each arm that can test the claim, or one "not tested" if none can.

    Args:
        rule: The claim and its threshold.
        source: The paper that makes the claim.
        arms: The name of each arm, and a measured value for each of its seeds. The value is None if
            that seed cannot test the claim.
    """

    def judge_arm(arm: str | None, values: list[float]) -> Claim:
        agreeing = sum(rule.threshold.low <= value <= rule.threshold.high for value in values)
        verdict = (HOLDS if agreeing > len(values) / 2 else FAILS) if values else NOT_TESTED
        return Claim(
            key=rule.key,
            source=source,
            claim=rule.claim,
            measure=rule.measure,
            paper=rule.paper,
            bar=str(rule.threshold),
            is_share=rule.threshold.is_share,
            arm=arm,
            ours=spread(values),
            seeds=len(values),
            seeds_agreeing=agreeing,
            verdict=verdict,
            needs=rule.needs,
        )

    measured = (
        (arm, [float(value) for value in values if value is not None]) for arm, values in arms
    )
    return [judge_arm(arm, values) for arm, values in measured if values] or [judge_arm(None, [])]
