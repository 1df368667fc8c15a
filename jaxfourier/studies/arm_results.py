"""Summarises how the seeds of one arm trained."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxfourier.analyses.core.seed_statistics import MeanCurve, Spread, mean_curve, spread
from jaxfourier.config.settings import Arm, TaskSettings
from jaxfourier.config.study import flat_settings
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.edits import EditEffect
from jaxfourier.runs.arm_files import read_edit_effects
from jaxfourier.runs.folder import ArmRecord, RunFolder
from jaxfourier.runs.integrity import Inspection
from jaxfourier.runs.lineage.parents import parents_of
from jaxfourier.runs.run import Metrics, RunSummary
from jaxfourier.tasks.dataset import example_problem
from jaxfourier.tasks.files.overlap import Overlap
from jaxfourier.tasks.files.splitting import task_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SeedResults:
    """The training results of one seed."""

    seed: int
    summary: RunSummary
    metrics: list[Metrics]
    parents: dict[str, dict[str, Any]] = field(default_factory=dict)
    same_as: int | None = None
    """An earlier seed that trained identically, if there is one. The two count as one run."""

    @property
    def run(self) -> int:
        """Return the first seed that trained exactly as this one did, which may be this one."""
        return self.seed if self.same_as is None else self.same_as


@dataclass(frozen=True)
class ArmResults:
    """The training results of one arm.

    The statistics over seeds use only the finished seeds, and count identical seeds once.
    """

    name: str
    settings: dict[str, Any]
    seeds: list[SeedResults]
    finished: int
    curve: MeanCurve
    val_accuracy: Spread
    test_accuracy: Spread
    """The accuracy on the test prompts that did not leak."""
    test_loss: Spread
    """The test loss. It is known only for the whole split, so it is empty if any prompts leaked."""
    leaked_test_prompts: int
    clean_test_accuracy: Spread
    start: str
    edits: list[EditEffect]
    has_partial_edits: bool
    decoder: TransformerConfig
    total_steps: int
    task: TaskSettings

    @property
    def example(self) -> tuple[str, int | str] | None:
        """One prompt and its answer, or None if the task's files are lost."""
        return example_problem(self.task) if self.overlap or not self.task.files else None

    @property
    def overlap(self) -> Overlap | None:
        """The counts of duplicates and leaks in the task's files, if it has intact ones."""
        try:
            return task_files(self.task).overlap if self.task.files else None
        except InputError:  # The analyses of the arm's runs report that.
            return None

    @property
    def distinct_runs(self) -> int:
        return sum(
            seed.summary.status == "finished" and seed.same_as is None for seed in self.seeds
        )


def arm_results(
    folder: RunFolder, name: str, record: ArmRecord, arm: Arm, inspections: Mapping[int, Inspection]
) -> ArmResults:
    """Summarise an arm's training from the inspection of each seed's run."""
    edits = []
    try:
        edits = read_edit_effects(folder, name) if arm.embedding.edits else []
    except InputError as error:
        logger.warning("The edits of arm %s are left out: %s", name, error)
    seeds = [
        SeedResults(seed, inspection.summary, inspection.metrics)
        for seed, inspection in inspections.items()
    ]
    if record.parents:
        seeds = [replace(seed, parents=parents_of(folder.run(name, seed.seed))) for seed in seeds]
    seeds = _mark_identical(seeds)
    finished = [seed for seed in seeds if seed.summary.status == "finished"]
    distinct = [seed for seed in finished if seed.same_as is None]
    leaked = max(seed.summary.leaked_test_prompts for seed in seeds)
    return ArmResults(
        name=name,
        settings=flat_settings(arm),
        seeds=seeds,
        finished=len(finished),
        curve=mean_curve([seed.metrics for seed in distinct]),
        val_accuracy=spread([seed.summary.val_accuracy for seed in distinct]),
        test_accuracy=spread([seed.summary.unseen_test_accuracy for seed in distinct]),
        test_loss=spread([seed.summary.test_loss for seed in distinct if not leaked]),
        leaked_test_prompts=leaked,
        clean_test_accuracy=spread([seed.summary.clean_test_accuracy for seed in distinct]),
        start=record.start(arm),
        edits=edits,
        has_partial_edits=bool(arm.embedding.edits) and not record.edits_reach_all,
        decoder=record.decoder,
        total_steps=record.total_steps,
        task=arm.task,
    )


def _mark_identical(seeds: list[SeedResults]) -> list[SeedResults]:
    """Set `same_as` on each finished seed that trained identically to an earlier one.

    Two seeds trained identically if their metrics are exactly equal at every validation.
    """
    first_by_metrics: dict[tuple[Metrics, ...], int] = {}
    marked = []
    for seed in seeds:
        is_finished = seed.summary.status == "finished"
        first = (
            first_by_metrics.setdefault(tuple(seed.metrics), seed.seed)
            if is_finished
            else seed.seed
        )
        marked.append(seed if first == seed.seed else replace(seed, same_as=first))
    return marked
