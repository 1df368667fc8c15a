"""One rule for all claims: more than half of the seeds meet a threshold that was set beforehand."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.studies.contrasts import Difference

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"


class Threshold(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    is_share: bool = True

    def __str__(self) -> str:
        low, high = (format(end, ".0%" if self.is_share else "g") for end in self[:2])
        if math.isfinite(self.low) and math.isfinite(self.high):
            return low if self.low == self.high else f"{low} to {high}"
        return f"≥ {low}" if math.isfinite(self.low) else f"≤ {high}"


class Rule(NamedTuple):
    key: str
    claim: str
    measure: str
    paper: str
    """The paper's own figure."""
    needs: str
    threshold: Threshold


@dataclass(frozen=True)
class Claim:
    """A claim that nothing here can test has no arm."""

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
    """Of a claim that compares two arms: every key in which they differ."""


def judge(
    rule: Rule, source: str, arms: Iterable[tuple[str, Sequence[float | None]]]
) -> list[Claim]:
    """Each arm comes with a value for each seed, or None where the seed cannot test the claim."""

    def row(arm: str | None, values: list[float]) -> Claim:
        agreeing = sum(rule.threshold.low <= value <= rule.threshold.high for value in values)
        verdict = (HOLDS if agreeing > len(values) / 2 else FAILS) if values else NOT_TESTED
        stated = rule.key, source, rule.claim, rule.measure, rule.paper, str(rule.threshold)
        counts = spread(values), len(values), agreeing
        return Claim(*stated, rule.threshold.is_share, arm, *counts, verdict, rule.needs)

    measured = (
        (arm, [float(value) for value in values if value is not None]) for arm, values in arms
    )
    return [row(arm, values) for arm, values in measured if values] or [row(None, [])]
