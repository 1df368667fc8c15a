"""What do the seeds of each arm show together?"""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from jaxfourier.analyses.core.result import Pooled, Result
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.seed_statistics import Spread, Spreads, spread, spreads
from jaxfourier.analyses.modular.circuits import Circuit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArmScores:
    """`TaskScores` over the compared runs."""

    accuracy: Spread
    swapped_accuracy: Spread
    guess_accuracy: float
    seeds: int
    seeds_unable: int
    """How many cannot do the task."""
    leaked_prompts: int
    """How many prompts the model, or what it started from, was trained on."""


@dataclass(frozen=True)
class ArmAnalysis:
    """A Hugging Face model stands as an arm of one run."""

    name: str
    runs: list[RunAnalysis]
    compared: list[RunAnalysis]
    """The runs at the latest step, or stopped early. One that lags or failed would skew a mean.

    Of seeds with identical weights, only the first is here.
    """
    spreads: Mapping[str, Spreads]
    pooled: Mapping[str, object]
    """Figures over seeds that are no plain mean. Both are by the analysis's name."""

    @property
    def first(self) -> RunAnalysis:
        return self.compared[0]

    @property
    def scores(self) -> ArmScores | None:
        if not (seeds := [run.scores for run in self.compared if run.scores]):
            return None
        return ArmScores(
            spread([seed.accuracy for seed in seeds]),
            spread([seed.swapped_accuracy for seed in seeds]),
            seeds[0].guess_accuracy,
            len(seeds),
            sum(not seed.can_do_task for seed in seeds),
            seeds[0].leaked_prompts,
        )

    def __getitem__(self, kind: type[Result[Pooled]]) -> Pooled:
        """What that kind of result has pooled."""
        [name] = (name for name, result in self.first.results.items() if isinstance(result, kind))
        return cast(Pooled, self.pooled[name])


def by_arm(runs: Iterable[RunAnalysis]) -> list[ArmAnalysis]:
    groups = itertools.groupby(runs, lambda run: run.arm or run.name)
    return [_together(name, list(group)) for name, group in groups]


def having(arms: Sequence[ArmAnalysis], analysis: str) -> list[ArmAnalysis]:
    return [arm for arm in arms if analysis in arm.first.results]


def circuits_of(arms: Sequence[ArmAnalysis], distinct: bool = False) -> list[Circuit]:
    """With `distinct`, only the runs that are compared count, and so identical seeds count once."""
    runs = (run for arm in arms for run in (arm.compared if distinct else arm.runs))
    return [circuit for run in runs if (circuit := run.find(Circuit))]


def _together(name: str, runs: list[RunAnalysis]) -> ArmAnalysis:
    sound = [run for run in runs if run.status != "failed"] or runs
    latest = max(run.step or 0 for run in sound)
    current = [run for run in sound if (run.step or 0) == latest or run.stopped_early]
    compared = _distinct(current)
    means, pooled = {}, {}
    for analysis, first in compared[0].results.items():
        seeds = [run.results[analysis] for run in compared if analysis in run.results]
        if fields := first.averaged():
            means[analysis] = spreads(seeds, fields)
        if (pool := first.pool(name, seeds)) is not None:
            pooled[analysis] = pool
    names = {run.name for run in current}
    if (means or pooled) and (behind := [run.name for run in runs if run.name not in names]):
        logger.warning(
            "Behind the other seeds or failed, so left out of the means: %s.", ", ".join(behind)
        )
    return ArmAnalysis(name, runs, compared, means, pooled)


def _distinct(runs: list[RunAnalysis]) -> list[RunAnalysis]:
    firsts: dict[object, RunAnalysis] = {}
    for place, run in enumerate(runs):
        first = firsts.setdefault(run.weights_digest or place, run)
        if first is not run:
            logger.info("%s is identical to %s, so the two count as one run.", run.name, first.name)
    return list(firsts.values())
