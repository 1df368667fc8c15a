"""Groups the analyses of runs by arm, and combines the results of each arm's seeds."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from jaxfourier.analyses.core.result import Pooled, Result
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.seed_statistics import Spread, Spreads, spread, spreads
from jaxfourier.analyses.modular.circuits import Circuit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArmScores:
    """The `TaskScores` of an arm, combined over its compared runs."""

    accuracy: Spread
    swapped_accuracy: Spread
    guess_accuracy: float
    seeds: int
    seeds_unable: int
    """The number of seeds that cannot do the task."""
    leaked_prompts: int
    """The number of prompts that the model, or a model that it started from, was trained on."""
    last_number_accuracy: Spread


@dataclass(frozen=True)
class ArmAnalysis:
    """The analyses of an arm's runs. A Hugging Face model is treated as an arm with one run."""

    name: str
    runs: list[RunAnalysis]
    compared: list[RunAnalysis]
    """The runs that count in the statistics: those at the latest step, and those stopped early.

    A run that is behind or has failed would skew a mean. If several seeds have identical weights,
    only the first is included.
    """
    spreads: Mapping[str, Spreads]
    """The means and standard deviations over seeds, by the name of the analysis."""
    pooled: Mapping[str, object]
    """The statistics over seeds that are not simple means, by the name of the analysis."""
    by_step: Sequence["ArmAnalysis"] = ()
    """If runs were analysed at several checkpoints, the arm at each step, in ascending order. The
    other fields then describe the last analysed checkpoint of each run."""

    @property
    def at_each_step(self) -> Sequence["ArmAnalysis"]:
        return self.by_step or [self]

    @property
    def first(self) -> RunAnalysis:
        return self.compared[0]

    @property
    def scores(self) -> ArmScores | None:
        if not (seeds := [run.scores for run in self.compared if run.scores]):
            return None
        return ArmScores(
            accuracy=spread([seed.accuracy for seed in seeds]),
            swapped_accuracy=spread([seed.swapped_accuracy for seed in seeds]),
            guess_accuracy=seeds[0].guess_accuracy,
            seeds=len(seeds),
            seeds_unable=sum(not seed.can_do_task for seed in seeds),
            leaked_prompts=seeds[0].leaked_prompts,
            last_number_accuracy=spread([seed.last_number_accuracy for seed in seeds]),
        )

    def __getitem__(self, kind: type[Result[Pooled]]) -> Pooled:
        """Return the pooled statistics of this type of result."""
        [name] = (name for name, result in self.first.results.items() if isinstance(result, kind))
        return cast(Pooled, self.pooled[name])


def by_arm(runs: Iterable[RunAnalysis]) -> list[ArmAnalysis]:
    """Group consecutive runs of the same arm, and compute the statistics over their seeds."""
    groups = itertools.groupby(runs, lambda run: run.arm or run.name)
    return [_pool_arm(name, list(group)) for name, group in groups]


def arms_with(arms: Sequence[ArmAnalysis], analysis: str) -> list[ArmAnalysis]:
    """Return the arms that have a result for this analysis."""
    return [arm for arm in arms if analysis in arm.first.results]


def notes_of(arms: Sequence[ArmAnalysis]) -> list[str]:
    """Return what the analyses that were left out need, for the first run of each arm."""
    return [note for arm in arms for note in arm.first.notes]


def circuits_of(arms: Sequence[ArmAnalysis], distinct: bool = False) -> list[Circuit]:
    """Return the circuits of the arms' runs.

    With `distinct`, only the compared runs are used, so that identical seeds count once.
    """
    runs = (run for arm in arms for run in (arm.compared if distinct else arm.runs))
    return [circuit for run in runs if (circuit := run.find(Circuit))]


def _pool_arm(name: str, runs: list[RunAnalysis]) -> ArmAnalysis:
    in_order = sorted(runs, key=lambda run: run.step or 0)
    latest = {run.name: run for run in in_order}
    if len(latest) == len(runs):
        return _pool_seeds(name, runs)
    steps = itertools.groupby(in_order, lambda run: run.step)
    by_step = [_pool_seeds(name, list(group)) for _, group in steps]
    arm = _pool_seeds(name, [run for run in runs if run is latest[run.name]])
    return replace(arm, by_step=by_step)


def _pool_seeds(name: str, runs: list[RunAnalysis]) -> ArmAnalysis:
    usable = [run for run in runs if run.status != "failed"] or runs
    latest_step = max(run.step or 0 for run in usable)
    current = [run for run in usable if (run.step or 0) == latest_step or run.stopped_early]
    compared = _drop_identical(current)
    means, pooled = {}, {}
    for analysis, first_result in compared[0].results.items():
        seeds = [run.results[analysis] for run in compared if analysis in run.results]
        if fields := first_result.averaged():
            means[analysis] = spreads(seeds, fields)
        if (statistics := first_result.pool(name, seeds)) is not None:
            pooled[analysis] = statistics
    current_names = {run.name for run in current}
    if (means or pooled) and (
        behind := [run.name for run in runs if run.name not in current_names]
    ):
        logger.warning(
            "Behind the other seeds or failed, so left out of the means: %s.", ", ".join(behind)
        )
    return ArmAnalysis(name, runs, compared, means, pooled)


def _drop_identical(runs: list[RunAnalysis]) -> list[RunAnalysis]:
    """Return the runs, without those whose weights are identical to an earlier run's."""
    first_by_digest: dict[object, RunAnalysis] = {}
    for index, run in enumerate(runs):
        first = first_by_digest.setdefault(run.weights_digest or index, run)
        if first is not run:
            logger.info("%s is identical to %s, so the two count as one run.", run.name, first.name)
    return list(first_by_digest.values())
