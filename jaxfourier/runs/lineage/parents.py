"""Finds the run or arm that another starts from, and records that start in the child's folder.

With that record, the child no longer needs its parent.
"""

import zlib
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int

from jaxfourier import storage
from jaxfourier.config.problem_files import with_digests_of
from jaxfourier.config.settings import BUILTIN_BASES, DEFAULT_BASE, SIBLING, Arm, ModelSettings
from jaxfourier.config.study import Study
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.pretrained import FROM_A_RUN
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.weights import Weights
from jaxfourier.runs import integrity
from jaxfourier.runs.arm_files import task_tokenizer
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.lineage.ancestors import Ancestor, ancestor_of, distinct
from jaxfourier.runs.run import Run
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.tasks.dataset import Dataset
from jaxfourier.tasks.encodings.base import NumberEncoding

BASE, SOURCE = "model.base", "embedding.source"
"""The keys that may name a parent."""

Tokens = Int[np.ndarray, " tokens"]


@dataclass(frozen=True)
class Parent:
    key: str
    folder: RunFolder | None
    """The parent's run folder. It is None for an arm of the same study if that is only planned."""
    arm: str
    settings: Arm
    config: TransformerConfig
    tokenizer: NumberEncoding
    earlier: list[Ancestor]
    step: int | None
    only_seed: int | None = None
    """The parent's seed that all children start from. If None, seed N starts from seed N."""
    _last_steps: dict[int, int] = field(default_factory=dict, compare=False, init=False)
    """The last step of each seed. It is cached, since a parent may grow while its child waits."""

    @property
    def name(self) -> str:
        return f"{self.folder.path.name}/{self.arm}" if self.folder else self.arm

    @property
    def ancestors(self) -> list[Ancestor]:
        if self.step == 0:
            return self.earlier
        return distinct([ancestor_of(self.name, self.settings.task, self.tokenizer), *self.earlier])

    def seed_for(self, seed: int) -> int:
        if self.only_seed is None and seed not in self.settings.seeds:
            raise InputError(
                f"{self.key}: seed {seed} starts from seed {seed} of {self.name}, which has only "
                f"{self.settings.seeds}. Train that seed, or name one run, as in ARM/seed-N."
            )
        return seed if self.only_seed is None else self.only_seed

    def checkpoint_for(self, seed: int) -> tuple[Run, int]:
        assert self.folder
        run = self.folder.run(self.arm, self.seed_for(seed))
        if self.step is not None:
            return run, run.saved_step(self.step)
        if run.seed not in self._last_steps:
            self._last_steps[run.seed] = self._last_step(self.folder, run)
        return run, self._last_steps[run.seed]

    def _last_step(self, folder: RunFolder, run: Run) -> int:
        if (outcome := folder.outcome(run)) is None or outcome.status != "finished":
            raise InputError(
                f"{self.key}: {run.path} has {'failed' if outcome else 'not finished'}. Name one "
                f"of its steps with {self.key.partition('.')[0]}.step: {run.checkpoints.steps()}."
            )
        return integrity.last_step(run)


def find_parent(key: str, source: str, step: int | None, child: str) -> Parent | None:
    """Return the parent that `source` names, or None if that is not a run.

    If `source` is a folder with several arms, the parent is the arm with the child's name.
    """
    if source in BUILTIN_BASES or not (folder_and_runs := find_runs(source, Selection())):
        return None
    folder, runs = folder_and_runs
    arms = list(dict.fromkeys(run.arm for run in runs))
    if len(arms) > 1 and child not in arms:
        raise InputError(
            f"{key}: {source} has the arms {', '.join(arms)}. Name one, as in {source}/{arms[0]}."
        )
    arm = arms[0] if len(arms) == 1 else child
    record, tokenizer = folder.arm_record(arm), task_tokenizer(folder, arm)
    only_seed = runs[0].seed if storage.locate(source) == runs[0].path else None
    return Parent(
        key=key,
        folder=folder,
        arm=arm,
        settings=folder.arm(arm),
        config=record.decoder,
        tokenizer=tokenizer,
        earlier=record.ancestors,
        step=step,
        only_seed=only_seed,
    )


def matching_numbers(donor: Parent, dataset: Dataset) -> tuple[Tokens, Tokens]:
    """Return the tokens of the numbers that both an arm and its embedding's donor have.

    The first array holds the arm's token ids, and the second the donor's. Each has the bare
    numbers, and then the numbers after a space.
    """
    if not donor.tokenizer.has_number_rows:
        raise InputError(f"embedding.source: {donor.name} has no number rows in its embedding.")
    tokenizer, used = dataset.tokenizer, dataset.used_tokens
    arm_tokens, donor_tokens = [], []
    for form in ("number_ids", "spaced_number_ids"):
        arm_ids, donor_ids = getattr(tokenizer, form), getattr(donor.tokenizer, form)
        if (is_used := np.isin(arm_ids[len(donor_ids) :], used)).any():
            raise InputError(
                f"embedding.source: {donor.name} has no token for "
                f"{len(donor_ids) + is_used.argmax()}, which the task uses. Narrow the operands."
            )
        arm_tokens.append(arm_ids[: len(donor_ids)])
        donor_tokens.append(donor_ids[: len(arm_ids)])
    return np.concatenate(arm_tokens), np.concatenate(donor_tokens)


def with_inherited_keys(study: Study, out: RunFolder | None) -> Study:
    """Return the study with the settings that its arms inherit from their bases.

    An arm whose base is a run takes that run's weights and attention rate, unless it sets them
    itself. An arm whose base was written by `export` takes its weights in the same way. A file of
    problems that is gone takes the digest that it has in `out`, so that the folder's copy is used.
    """
    begun = out.arm_records() if out else {}
    arms = dict(study.arms)
    if out and begun and any(arm.task.files for arm in arms.values()):
        begun_arms = out.study().arms.values()
        arms = {name: with_digests_of(arm, begun_arms) for name, arm in arms.items()}
    is_export = cache(_is_export)
    for name, arm in replace(study, arms=arms).with_parents(None).items():
        model = arm.model
        if out and name in begun:
            parent = out.arm(name) if BASE in begun[name].parents else None
        elif model.base.startswith(SIBLING):
            parent = arms[model.base.removeprefix(SIBLING)]
        else:
            parent_run = find_parent(BASE, model.base, model.step, name)
            parent = parent_run.settings if parent_run else None
        inherited: dict[str, Any] = {}
        if parent:
            inherited = {"weights": "pretrained", "attention_rate": parent.model.attention_rate}
        elif "weights" not in model.model_fields_set:
            stored_arm = out.arm(name) if out and name in begun else None
            # An arm that was begun from random weights keeps that setting.
            if (not stored_arm or stored_arm.model.weights == "pretrained") and is_export(model):
                inherited = {"weights": "pretrained"}
        if unset := {key: inherited[key] for key in inherited.keys() - model.model_fields_set}:
            arms[name] = arm.model_copy(update={"model": model.model_copy(update=unset)})
    return replace(study, arms=arms)


def _is_export(model: ModelSettings) -> bool:
    if model.base in (*BUILTIN_BASES, DEFAULT_BASE):
        return False
    try:
        return FROM_A_RUN in Repository(model.base, model.revision).config()
    except InputError:  # If the base is needed, reading it gives the reason.
        return False


def write_start(run: Run, parents: list[Parent], untrained_rows: Weights) -> None:
    record: dict[str, Any] = {}
    for parent in parents:
        source, step = parent.checkpoint_for(run.seed)
        digest = source.checkpoints.digest(step)
        record[parent.key] = {"run": str(source.path), "step": step, "crc32": digest}
    if untrained_rows:
        storage.write_file(run.start_file, content := safetensors.numpy.save(untrained_rows))
        record["start_crc32"] = zlib.crc32(content)
    storage.write_json(run.parent_file, record)


def read_start(run: Run) -> Weights:
    if (expected := storage.read_json(run.parent_file).get("start_crc32")) is None:
        return {}
    if zlib.crc32(content := storage.read_bytes(run.start_file)) != expected:
        raise storage.damaged(run.start_file, "its checksum differs")
    return safetensors.numpy.load(content)


def parents_of(run: Run) -> dict[str, dict[str, Any]]:
    """Return the path, step and checksum of each parent, by the key that names that parent.

    The result is empty if the run has no parents, or has not begun.
    """
    try:
        record = storage.read_json(run.parent_file)
    except InputError:  # Loading the run reports any damage, and its scores remain valid.
        return {}
    return {key: record[key] for key in (BASE, SOURCE) if key in record}
