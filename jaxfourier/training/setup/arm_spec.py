"""Turns an arm's settings into all that training needs, and refuses settings that cannot work.

`plan` and `sweep` both build their arms here, so they run the same checks.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from jaxfourier.config.settings import CUSTOM, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.edit_scope import edit_scope, number_forms
from jaxfourier.models.embedding.edits import EditScope, check_edits
from jaxfourier.models.grokking.tabled import has_tabled_shape
from jaxfourier.models.precision import Precision
from jaxfourier.models.weights import weight_shapes
from jaxfourier.runs import migrations
from jaxfourier.runs.folder import ArmRecord, RunFolder
from jaxfourier.runs.lineage.checks import check_donor, leaked_test_prompts, parent_warnings
from jaxfourier.runs.lineage.parents import SOURCE
from jaxfourier.runs.lineage.resolving import Lineage
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.tasks.modular import form_of
from jaxfourier.tasks.tokenizer import PADDING
from jaxfourier.training.setup.arm_checks import check_steps, config_warnings, frozen_weights
from jaxfourier.training.setup.bases import Base
from jaxfourier.training.setup.data_loader import DataLoader
from jaxfourier.training.setup.initial_weights import InitialWeights, Shared, check_embedding
from jaxfourier.training.setup.task_setup import TaskBuilder, TaskSetup
from jaxfourier.training.setup.token_rows import TokenRows, choose_token_rows
from jaxfourier.training.step.custom_loss import CustomLoss, LossFunction, checked_fingerprint
from jaxfourier.training.step.optimizers import (
    Factory,
    Optimizer,
    check_custom,
    custom_transformation,
    fingerprint,
    optimizer_of,
)
from jaxfourier.training.step.step_config import StepConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserCode:
    """The user's functions, for the arms that set train.optimizer or train.loss to "custom"."""

    optimizer: Factory | None = None
    loss: LossFunction | None = None

    @property
    def keys(self) -> list[str]:
        return [key for key, function in vars(self).items() if function is not None]


@dataclass(frozen=True, eq=False)
class ArmSpec:
    """Everything that is needed to train the runs of one arm.

    Building one reads no weights, so it can be used for planning too. The properties `initial` and
    `record` do read them.
    """

    name: str
    settings: Arm
    base: Base
    config: TransformerConfig
    """The model's config with the whole vocabulary. `step_config` has only the rows that train."""
    step_config: StepConfig
    loader: DataLoader
    total_steps: int
    edit_scope: EditScope
    shared: Shared
    lineage: Lineage
    optimizer_factory: Factory | None
    loss_fingerprint: list[float] | None

    @cached_property
    def initial(self) -> InitialWeights:
        with with_arm_name(self.name):
            initial = InitialWeights(
                settings=self.settings,
                base=self.base,
                config=self.config,
                loader=self.loader,
                scope=self.edit_scope,
                shared=self.shared,
                parents=self.lineage.parents,
            )
            if not self.lineage.keys:  # An edit that cannot work is refused before any writing.
                _ = initial.edit_effects
            return initial

    @cached_property
    def record(self) -> ArmRecord:
        shapes = self.step_config.trained_shapes
        factory = self.optimizer_factory
        return ArmRecord(
            decoder=self.config,
            data_hash=self.loader.dataset.digest(),
            base_hash=self.initial.digest,
            steps_per_epoch=self.loader.steps_per_epoch,
            total_steps=self.total_steps,
            edits_reach_all=bool(self.settings.embedding.edits) and self.edit_scope.reaches_all,
            parents=self.lineage.keys,
            ancestors=self.lineage.ancestors,
            optimizer_fingerprint=fingerprint(factory, shapes) if factory else None,
            loss_fingerprint=self.loss_fingerprint,
            source=self.base.tokenizer.source,
            parent_arms=self.lineage.parent_arms,
            doubles_start=self.base.tokenizer.doubles_start,
        )


def groups_of(arms: Iterable[ArmSpec]) -> list[list[ArmSpec]]:
    """Return the arms in groups that each share one compiled program."""
    groups: dict[object, list[ArmSpec]] = {}
    for arm in arms:
        groups.setdefault((arm.step_config, arm.loader, arm.settings.layout), []).append(arm)
    return list(groups.values())


@contextmanager
def with_arm_name(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Arm {arm}: {error}") from error


def arm_specs(
    arms: dict[str, Arm],
    begun: Mapping[str, ArmRecord] | None = None,
    out: RunFolder | None = None,
    code: UserCode | None = None,
) -> list[ArmSpec]:
    """Build the arms.

    Args:
        arms: Their settings by name. A parent in the same study is in `out`, or comes first.
        begun: The records of the arms that `out` already has. They go on as they were, even if a
            new arm would be refused.
        out: The run folder, unless the study is only planned.
        code: The user's optimiser and loss.
    """
    shared = Shared()
    specs = []
    tasks = TaskBuilder(begun or {}, out, shared)
    for name, settings in arms.items():
        with with_arm_name(name):
            spec = _build(name, settings, tasks.build(name, settings), code or UserCode(), shared)
        parents = {} if name in (begun or {}) else spec.lineage.parents()
        for text in (
            *config_warnings(settings),
            *parent_warnings(settings, parents, spec.loader.dataset),
        ):
            shared.once(("warning", text), partial(logger.warning, "Arm %s: %s", name, text))
        if settings.task.files:
            overlap = task_files(settings.task).overlap
            log = logger.info if overlap.is_clean else logger.warning
            shared.once(("overlap", overlap), partial(log, "Arm %s: %s", name, overlap))
        specs.append(spec)
    return specs


def task_setups(arms: dict[str, Arm]) -> dict[str, TaskSetup]:
    """Build only the model's config and the data of each arm."""
    tasks = TaskBuilder({}, None, Shared())
    setups = {}
    for name, settings in arms.items():
        with with_arm_name(name):
            setups[name] = tasks.build(name, settings)
    return setups


def _build(name: str, arm: Arm, task: TaskSetup, code: UserCode, shared: Shared) -> ArmSpec:
    train, config, dataset = arm.train, task.config, task.dataset
    scope = _edit_scope(name, arm, task)
    check_embedding(arm, task.base, config, dataset, scope)
    if SOURCE in task.lineage.keys and not task.begun:
        check_donor(task.lineage.parents()[SOURCE], config, dataset)
    check_steps(task.total_steps, train.warmup_steps)

    optimizer = _optimizer(arm, task.total_steps, code, shared)
    frozen = frozen_weights(arm, config)
    rows = choose_token_rows(arm, config, dataset, scope, optimizer, frozen)
    is_tabled = _is_tabled(arm, config)
    loader = _loader(name, arm, task, rows, train.pack and not is_tabled, shared)
    custom_loss, loss_fingerprint = _custom_loss(arm, config, loader, rows, code, shared)
    answers = dataset.answer_format
    has_dynamics = answers.is_plain_number and not (arm.task.modulus or answers.has_several_tokens)
    step_config = StepConfig(
        config=replace(config, vocabulary=len(rows.embedding), head_rows=len(rows.head)),
        classes=rows.classes,
        read_rows=rows.read_rows,
        dynamics_numbers=len(dataset.tokenizer.number_ids) if has_dynamics else 0,
        frozen=frozen,
        optimizer=optimizer,
        loss=custom_loss or train.loss,
        loss_on=train.loss_on,
        dropout=train.dropout,
        precision=Precision(train.precision),
        form=form_of(arm.task) if is_tabled else None,
    )
    if optimizer.custom:
        shared.once(
            (step_config,), partial(check_custom, optimizer.custom, step_config.trained_shapes)
        )
    return ArmSpec(
        name=name,
        settings=arm,
        base=task.base,
        config=config,
        step_config=step_config,
        loader=loader,
        total_steps=task.total_steps,
        edit_scope=scope,
        shared=shared,
        lineage=task.lineage,
        optimizer_factory=code.optimizer if optimizer.custom else None,
        loss_fingerprint=loss_fingerprint,
    )


def _edit_scope(name: str, arm: Arm, task: TaskSetup) -> EditScope:
    if not arm.embedding.edits:
        return EditScope({})
    if task.begun and not task.begun.edits_reach_all:
        logger.warning("Arm %s goes on as it was begun, but its %s", name, migrations.PARTIAL_EDITS)
        forms = number_forms(task.dataset.tokenizer, arm.task.max_operand + 1)
        scope = EditScope(migrations.partially_edited_tokens(forms), reaches_all=False)
    else:
        scope = edit_scope(arm.task, task.dataset, task.dataset.tokenizer, task.config.tied_head)
    check_edits(arm.embedding.edits, scope)
    return scope


def _is_tabled(arm: Arm, config: TransformerConfig) -> bool:
    """Return whether `tabled_logits` can be used. It shares all the work that packing would."""
    train = arm.train
    is_plain = not train.dropout and train.precision in ("float32", "tensorfloat32")
    is_wanted = bool(arm.task.modulus) and train.pack and train.loss_on == "answer"
    return is_wanted and is_plain and has_tabled_shape(config)


def _loader(
    name: str, arm: Arm, task: TaskSetup, rows: TokenRows, pack: bool, shared: Shared
) -> DataLoader:
    """Return the arm's loader. Arms with the same batches get the same object."""
    train, dataset = arm.train, task.dataset
    leaked = leaked_test_prompts(name, arm.task, task.lineage.ancestors, dataset)
    arrays = [array.tobytes() for array in (rows.embedding, rows.head, leaked)]
    return shared.once(
        ("loader", id(dataset), *arrays, train.batch_size, pack, train.loss_on),
        lambda: DataLoader(
            dataset=dataset,
            trained_tokens=rows.embedding,
            head_tokens=rows.head,
            batch_size=train.batch_size,
            pack=pack,
            leaked=leaked,
            loss_on=train.loss_on,
        ),
    )


def _optimizer(arm: Arm, total_steps: int, code: UserCode, shared: Shared) -> Optimizer:
    train = arm.train
    optimizer = optimizer_of(arm.train)
    if train.optimizer != CUSTOM:
        return optimizer
    key = "optimizer", train.lr, train.schedule, train.warmup_steps, total_steps
    custom = shared.once(key, lambda: custom_transformation(code.optimizer, train, total_steps))
    return replace(optimizer, custom=custom)


def _custom_loss(
    arm: Arm,
    config: TransformerConfig,
    loader: DataLoader,
    rows: TokenRows,
    code: UserCode,
    shared: Shared,
) -> tuple[CustomLoss | None, list[float] | None]:
    """Return the user's loss and its fingerprint, if the arm asks for it."""
    if arm.train.loss != CUSTOM:
        return None, None
    encoding = loader.dataset.tokenizer
    classes = rows.classes if encoding.is_autoregressive else len(encoding.answer_ids)
    uses_whole_vocabulary = encoding.uses_whole_vocabulary(arm.train.head)
    targets = np.unique(loader.sequences.classes)
    targets = targets[targets != PADDING]
    if uses_whole_vocabulary:  # The user's function then gets token ids.
        targets = rows.head[targets]
    loss_fingerprint = shared.once(
        ("loss", config, classes, targets.tobytes()),
        lambda: checked_fingerprint(code.loss, classes, targets, weight_shapes(config)),
    )
    assert code.loss
    build = partial(CustomLoss, code.loss, np.asarray(rows.embedding), uses_whole_vocabulary)
    return shared.once(("loss", loader, uses_whole_vocabulary), build), loss_fingerprint
