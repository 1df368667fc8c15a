"""Builds the first half of an arm: its base model, its parents, its model's config and its data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from jaxfourier.config.settings import BUILTIN_BASES, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.runs import migrations
from jaxfourier.runs.arm_files import are_readable, read_tokenizer
from jaxfourier.runs.folder import ArmRecord, RunFolder
from jaxfourier.runs.lineage.parents import BASE, Parent
from jaxfourier.runs.lineage.resolving import Lineage, LineageResolver
from jaxfourier.tasks.dataset import Dataset, build_dataset
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.modular import form_of
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import Tokenizer
from jaxfourier.training.setup.architecture import arm_config
from jaxfourier.training.setup.arm_checks import task_fault
from jaxfourier.training.setup.bases import Base, base_of, find_base, with_embedding_base
from jaxfourier.training.setup.data_loader import steps_per_epoch
from jaxfourier.training.setup.initial_weights import Shared

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskSetup:
    base: Base
    lineage: Lineage
    config: TransformerConfig
    dataset: Dataset
    total_steps: int
    begun: ArmRecord | None
    """The arm's record, if the run folder already has it."""


class TaskBuilder:
    """Builds the arms of one study in turn. Arms share their base and their data where they can."""

    def __init__(
        self, begun: Mapping[str, ArmRecord], out: RunFolder | None, shared: Shared
    ) -> None:
        self._begun, self._out, self._shared = begun, out, shared
        self._lineages = LineageResolver(begun, out)

    def build(self, name: str, arm: Arm) -> TaskSetup:
        task_of(arm.task)  # Refuses an unknown task before any model is read.
        lineage = self._lineages.parents_of(name, arm)
        base = self._base(name, arm, lineage)
        lineage = self._lineages.with_ancestors(name, lineage, base.ancestors_for(arm))
        encoding = encoding_for(arm.task, base.tokenizer)
        encoding.check_arm(arm)
        config = arm_config(arm, base, encoding)
        dataset = self._dataset(name, arm, base.tokenizer, config.context)
        total_steps = steps_per_epoch(len(dataset.train), arm.train.batch_size) * arm.train.epochs
        as_parent = Parent(
            key=BASE,
            folder=self._out,
            arm=name,
            settings=arm,
            config=config,
            tokenizer=dataset.tokenizer,
            earlier=lineage.ancestors,
            step=None,
        )
        self._lineages.add_sibling(as_parent, total_steps)
        return TaskSetup(
            base=base,
            lineage=lineage,
            config=config,
            dataset=dataset,
            total_steps=total_steps,
            begun=self._begun.get(name),
        )

    def _base(self, name: str, arm: Arm, lineage: Lineage) -> Base:
        begun = self._begun.get(name)
        model, task = arm.model, arm.task
        if BASE not in lineage.keys:
            kept_tokenizer = self._kept_tokenizer(name, arm)
            form = form_of(task) if task.modulus else None
            key = model.base, model.revision, model.step, task.modulus, form, kept_tokenizer
            base = self._shared.once(key, lambda: find_base(arm, kept_tokenizer))
            return self._shared.once(
                (*key, arm.embedding.base), lambda: with_embedding_base(base, arm)
            )
        if begun and self._out and not lineage.has_new_seeds:
            return Base(begun.decoder, read_tokenizer(self._out, name))
        return base_of(lineage.parents()[BASE], arm)

    def _kept_tokenizer(self, name: str, arm: Arm) -> Tokenizer | None:
        """Return the arm's stored tokenizer, if its base's would give other prompts today."""
        begun, out = self._begun.get(name), self._out
        if not (out and begun) or arm.model.base in BUILTIN_BASES:
            return None
        if migrations.has_current_tokenizer(begun.source, begun.doubles_start):
            return None
        if not are_readable(out, name, has_edits=False):
            return None
        if not migrations.must_keep_tokenizer(name, stored := read_tokenizer(out, name)):
            return None
        return self._shared.once((stored.to_json(), stored.doubles_start), lambda: stored)

    def _dataset(self, name: str, arm: Arm, tokenizer: Tokenizer, context: int) -> Dataset:
        key = tokenizer, arm.task.model_dump_json(), context
        dataset = self._shared.once(key, lambda: build_dataset(arm.task, tokenizer, context))
        if fault := self._shared.once((*key, "fault"), lambda: task_fault(arm.task, dataset)):
            if name not in self._begun:
                raise InputError(fault)
            logger.warning("Arm %s goes on as it was begun, but %s", name, fault)
        return dataset
