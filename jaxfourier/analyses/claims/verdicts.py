"""One rule for all claims: more than half of the seeds meet a bar that was set beforehand."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxfourier.analyses.seed_statistics import Spread, spread

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"


@dataclass(frozen=True)
class Rule:
    key: str
    claim: str
    measure: str
    paper: str
    """The paper's own figure."""
    needs: str
    low: float = -math.inf
    high: float = math.inf
    is_share: bool = True

    @property
    def bar(self) -> str:
        low, high = (f"{at:.0%}" if self.is_share else f"{at:g}" for at in (self.low, self.high))
        if self.low == self.high:
            return low
        if math.isfinite(self.low) and math.isfinite(self.high):
            return f"{low} to {high}"
        return f"≥ {low}" if math.isfinite(self.low) else f"≤ {high}"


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


def judge(
    rule: Rule, source: str, arms: Iterable[tuple[str, Sequence[float | None]]]
) -> list[Claim]:
    """Each arm comes with a value for each seed, or None where the seed cannot test the claim."""

    def row(arm: str | None, values: list[float]) -> Claim:
        agreeing = sum(rule.low <= value <= rule.high for value in values)
        verdict = (HOLDS if agreeing > len(values) / 2 else FAILS) if values else NOT_TESTED
        stated = rule.key, source, rule.claim, rule.measure, rule.paper, rule.bar, rule.is_share
        return Claim(*stated, arm, spread(values), len(values), agreeing, verdict, rule.needs)

    measured = ((arm, [float(at) for at in values if at is not None]) for arm, values in arms)
    return [row(arm, values) for arm, values in measured if values] or [row(None, [])]
