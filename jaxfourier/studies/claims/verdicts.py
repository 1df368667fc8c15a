"""Decides whether a claim holds, and says why in words.

The rule is the same for all claims: more than half of the seeds must meet a threshold that was set
in advance.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.studies.contrasts import Difference
from jaxfourier.studies.wording import in_seeds, joined

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"
POINTS = "percentage points"


class Threshold(NamedTuple):
    """The range in which a measured value supports a claim. Both ends are included."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = True
    unit: str = ""
    """The words that follow a value. A share without a unit is written with a percent sign."""

    def __str__(self) -> str:
        return self._range(".0%" if self.is_share else "g", 1, "≥", "≤")

    def is_met_by(self, value: float) -> bool:
        return self.low <= value <= self.high

    def in_words(self) -> str:
        """Return the range with its unit, such as "at least 10 percentage points"."""
        format_spec, scale = (".0%", 1) if self._is_percent else ("g", self._scale)
        return f"{self._range(format_spec, scale, 'at least', 'at most')} {self.unit}".strip()

    def format_value(self, value: Spread) -> str:
        """Return a mean, and its standard deviation if the seeds differ, without the unit."""
        numbers = [value.mean or 0, *([value.deviation] if value.deviation else [])]
        if self._is_percent:
            return " ± ".join(f"{number:.2%}" for number in numbers)
        # Rounding first keeps a large ratio out of scientific notation.
        return " ± ".join(f"{round(self._scale * number, 2):,.12g}" for number in numbers)

    @property
    def _is_percent(self) -> bool:
        return self.is_share and not self.unit

    @property
    def _scale(self) -> int:
        return 100 if self.is_share else 1

    def _range(self, format_spec: str, scale: int, at_least: str, at_most: str) -> str:
        low, high = (format(scale * end, format_spec) for end in (self.low, self.high))
        if math.isfinite(self.low) and math.isfinite(self.high):
            return low if self.low == self.high else f"{low} to {high}"
        return f"{at_least} {low}" if math.isfinite(self.low) else f"{at_most} {high}"


class Rule(NamedTuple):
    """A claim of a paper, and how it is tested."""

    key: str
    claim: str
    measure: str
    """A short name for the measured quantity."""
    result: str
    """A sentence that reports the measured value, which replaces its `{}`."""
    paper: str
    """A sentence that says what the paper found, and in which model."""
    needs: str
    """A description of the model or the run that the test requires."""
    threshold: Threshold
    failure: str = ""
    """For a claim with several parts, a sentence that names the failed ones in place of `{}`."""


class Measurement(NamedTuple):
    """What one seed gives for a claim with several parts."""

    value: float
    failed_parts: Sequence[str] = ()
    """The names of the parts that speak against the claim, such as "period 10"."""


Measured = float | Measurement | None
"""What one seed gives for a claim. It is None if the seed cannot test the claim."""


@dataclass(frozen=True)
class FailedPart:
    """A part of a claim, such as one period, that fails in seeds that miss the threshold."""

    name: str
    """The name of the part, such as "period 10"."""
    seeds: int
    """The number of those seeds in which this part fails."""


@dataclass(frozen=True)
class Claim:
    """The verdict on one claim for one arm. If no arm can test the claim, `arm` is None."""

    key: str
    """The short name of the claim."""
    source: str
    """The authors of the paper."""
    claim: str
    """What the paper claims."""
    measure: str
    """The quantity that tests the claim."""
    paper: str
    """A sentence that says what the paper found, and in which model."""
    bar: str
    """The threshold that a seed must meet, such as "≥ 99%"."""
    is_share: bool
    """Whether `ours` is a share, or a difference of shares, where 1 stands for 100%."""
    arm: str | None
    ours: Spread
    """The measured value, over the seeds that can test the claim."""
    seeds: int
    """The number of seeds that can test the claim."""
    seeds_agreeing: int
    """The number of those that meet the threshold."""
    verdict: str
    """One of "holds", "does not hold" and "not tested"."""
    needs: str
    """The model or the run that the test requires."""
    compared_with: str | None = None
    """For a claim that compares two arms, the other arm."""
    differences: Sequence[Difference] = ()
    """For a claim that compares two arms, every setting in which they differ."""
    result: str | None = None
    """Sentences that say what was measured and what was needed. It is None if nothing was."""
    failed_parts: Sequence[FailedPart] = ()
    """For a claim with several parts, those that fail. The most frequent one comes first."""


def judge(rule: Rule, source: str, arms: Iterable[tuple[str, Sequence[Measured]]]) -> list[Claim]:
    """Return a verdict for each arm that can test the claim, or one "not tested" if none can.

    Args:
        rule: The claim and its threshold.
        source: The paper that makes the claim.
        arms: The name of each arm, and a measured value for each of its seeds. The value is None if
            that seed cannot test the claim.
    """

    def judge_arm(arm: str | None, seeds: list[Measurement]) -> Claim:
        missed = [seed for seed in seeds if not rule.threshold.is_met_by(seed.value)]
        agreeing = len(seeds) - len(missed)
        verdict = (HOLDS if agreeing > len(seeds) / 2 else FAILS) if seeds else NOT_TESTED
        counts = Counter(part for seed in missed for part in seed.failed_parts)
        failed_parts = [FailedPart(*entry) for entry in counts.most_common()]
        ours = spread([float(seed.value) for seed in seeds])
        return Claim(
            key=rule.key,
            source=source,
            claim=rule.claim,
            measure=rule.measure,
            paper=rule.paper,
            bar=str(rule.threshold),
            is_share=rule.threshold.is_share,
            arm=arm,
            ours=ours,
            seeds=len(seeds),
            seeds_agreeing=agreeing,
            verdict=verdict,
            needs=rule.needs,
            result=_result(rule, ours, agreeing, len(seeds), failed_parts) if seeds else None,
            failed_parts=failed_parts,
        )

    measured = ((arm, _measurements(values)) for arm, values in arms)
    return [judge_arm(arm, seeds) for arm, seeds in measured if seeds] or [judge_arm(None, [])]


def _measurements(values: Sequence[Measured]) -> list[Measurement]:
    known = (value for value in values if value is not None)
    return [value if isinstance(value, Measurement) else Measurement(value) for value in known]


def _result(
    rule: Rule, ours: Spread, agreeing: int, seeds: int, failed_parts: Sequence[FailedPart]
) -> str:
    sentences = [rule.result.format(rule.threshold.format_value(ours))]
    if failed_parts:
        names = [part.name for part in failed_parts]
        if seeds > 1:
            names = [f"{part.name} ({in_seeds(part.seeds, seeds)})" for part in failed_parts]
        sentences.append(rule.failure.format(joined(names)))
    needed = f"The claim needs {rule.threshold.in_words()}"
    if seeds > 1:
        needed += f" in most seeds, and gets that {in_seeds(agreeing, seeds)}"
    return " ".join([*sentences, f"{needed}."])
