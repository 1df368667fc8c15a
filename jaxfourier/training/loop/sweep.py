"""Runs a sweep: records a study's new arms in the run folder, and trains its unfinished runs."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cache

import jax

from jaxfourier import distributed
from jaxfourier.config.settings import BUILTIN_BASES, Arm
from jaxfourier.config.study import Study
from jaxfourier.errors import InputError
from jaxfourier.memory import is_out_of_memory
from jaxfourier.models.hf.repository import Repository
from jaxfourier.runs.arm_files import are_readable, starts_to_keep, write_arm_files
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.lineage.ancestors import task_of_ancestor
from jaxfourier.runs.lineage.parents import BASE, write_start
from jaxfourier.runs.run import have_ended
from jaxfourier.signals import stop_requests
from jaxfourier.tasks.dataset import example_problem, wordings
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.training.loop import train_loop
from jaxfourier.training.loop.callbacks import Callback, RunLogs
from jaxfourier.training.loop.progress import ProgressDisplay
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.loop.trackers import Tracker
from jaxfourier.training.planning.hardware import Hardware
from jaxfourier.training.setup.arm_spec import (
    ArmSpec,
    UserCode,
    arm_specs,
    groups_of,
    with_arm_name,
)

_ARMS_SHOWN = 20

logger = logging.getLogger(__name__)


def train_arms(
    folder: RunFolder,
    study: Study,
    arms: list[ArmSpec],
    hardware: Hardware,
    trackers: Sequence[str],
    deterministic: bool,
) -> None:
    distributed.on_primary(lambda: _record(folder, study, arms, deterministic))
    seeds = [(arm, seed) for arm in arms for seed in arm.settings.seeds]
    runs = [TrainingRun(arm, folder.run(arm.name, seed)) for arm, seed in seeds]
    has_ended = distributed.on_primary(lambda: have_ended(run.files for run in runs))
    if not (runs := [run for run, ended in zip(runs, has_ended, strict=True) if not ended]):
        return
    names = [[run.files.name for run in runs if run.arm in group] for group in groups_of(arms)]
    group_sizes = distributed.on_primary(lambda: folder.group_sizes(names))
    if distributed.shows_output():
        _show_problems(dict.fromkeys(run.arm for run in runs))
    with ExitStack() as stack:
        should_stop = stack.enter_context(stop_requests())
        callbacks: list[Callback] = []
        if distributed.is_primary():
            callbacks.append(RunLogs())
            callbacks += [stack.enter_context(Tracker(name)) for name in dict.fromkeys(trackers)]
        if distributed.shows_output():
            callbacks.append(stack.enter_context(ProgressDisplay(runs)))
        with _explaining_lack_of_memory():
            context = train_loop.TrainContext(
                hardware=hardware,
                callbacks=callbacks,
                should_stop=should_stop,
                deterministic=deterministic,
            )
            train_loop.train(runs, group_sizes, context)


def check_finished_arms(folder: RunFolder, arms: dict[str, Arm], code: UserCode) -> None:
    """Apply the checks for resuming to arms that have already finished.

    Otherwise, old results could be mistaken for those of a new, different request.
    """
    begun = folder.arm_records()
    checked = dict(arms)
    why_unreadable = cache(_why_unreadable)
    for name, arm in arms.items():
        # If an arm's base is unreadable, there is nothing to compare but the user's functions.
        if BASE in begun[name].parents or arm.custom_keys:
            continue
        embedding_fault = arm.embedding.base and why_unreadable(arm.embedding.base, None)
        if reason := why_unreadable(arm.model.base, arm.model.revision) or embedding_fault:
            logger.warning(
                "Arm %s is finished, and is not checked against its base: %s", name, reason
            )
            del checked[name]
    if checked:
        specs = arm_specs(checked, begun, folder, code)
        folder.require_same_start({spec.name: spec.record for spec in specs})


def _why_unreadable(base: str, revision: str | None) -> str | None:
    try:
        if base not in BUILTIN_BASES:
            Repository(base, revision).config()
    except InputError as error:
        return str(error)
    return None


def _show_problems(arms: Iterable[ArmSpec]) -> None:
    """Log an example problem, so that a template that contradicts its task is seen at once."""
    first_arms: dict[tuple[str, int | str], str] = {}
    for arm in itertools.islice(arms, _ARMS_SHOWN):
        first_arms.setdefault(example_problem(arm.settings.task), arm.name)
    for problem, name in first_arms.items():
        of_arm = f" of arm {name}" if len(first_arms) > 1 else ""
        logger.info("A problem%s: %.200a has the answer %.200a.", of_arm, *problem)


def _record(folder: RunFolder, study: Study, arms: list[ArmSpec], deterministic: bool) -> None:
    records = {arm.name: arm.record for arm in arms}
    new_arms = folder.claim(records)
    ancestors = (task_of_ancestor(each) for arm in arms for each in arm.lineage.ancestors)
    folder.keep_problem_files([*(arm.settings.task for arm in arms), *ancestors])
    for arm in arms:
        tokens = arm.loader.trained_tokens, arm.loader.head_tokens
        for run in (folder.run(arm.name, seed) for seed in arm.settings.seeds):
            if arm.lineage.keys and not run.checkpoints.steps():
                with with_arm_name(arm.name):
                    rows = starts_to_keep(arm.initial.inherited_start(run.seed), *tokens)
                    write_start(run, list(arm.lineage.parents().values()), rows)
        if arm.name not in new_arms:
            if are_readable(folder, arm.name, bool(arm.settings.embedding.edits)):
                continue
            # `claim` has seen that the base model is the one that the arm began with.
            logger.warning("A file of arm %s is missing or damaged, and is written anew.", arm.name)
        start, effects = arm.initial.shared_start(), arm.initial.edit_effects
        write_arm_files(folder, arm.name, arm.base.tokenizer, *tokens, start, effects)
    device_kinds = [device.device_kind for device in jax.devices()]
    origins = {
        arm.name: {
            "hub_commit": arm.base.model.hub_commit if arm.base.model else None,
            "embedding_hub_commit": arm.base.embedding_model.hub_commit
            if arm.base.embedding_model
            else None,
            "templates": wordings(arm.settings.task),
            "overlap": asdict(task_files(arm.settings.task).overlap)
            if arm.settings.task.files
            else None,
        }
        for arm in arms
    }
    folder.record_sweep(
        study, records, {"devices": device_kinds, "deterministic": deterministic, "arms": origins}
    )


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(
                "A device ran out of memory: the estimate was too low, or something else uses it. "
                "Nothing that was saved is lost. Resume with a lower layout.runs_per_device, with "
                "layout.recompute or layout.accumulate, or with a higher layout.data."
            ) from error
        raise
