"""What an arm's settings come to. It refuses what cannot work."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from jaxfourier.config.settings import CUSTOM_OPTIMIZER, OWN_BASES, SIBLING, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.edit_scope import PARTIAL_EDITS, edit_scope, first_n_scope
from jaxfourier.models.embedding.edits import EditScope, check_edits
from jaxfourier.models.embedding.initial import require_pca_width
from jaxfourier.models.precision import Precision
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, weight_shapes
from jaxfourier.runs.arm_files import are_readable, read_tokenizer
from jaxfourier.runs.folder import ArmRecord, RunFolder
from jaxfourier.runs.lineage.checks import (
    check_donor,
    check_kept_step,
    check_same_parents,
    leak_warning,
    parent_warnings,
)
from jaxfourier.runs.lineage.leaks import Ancestor, distinct, leaked
from jaxfourier.runs.lineage.parents import BASE, SOURCE, Parent, find_parent
from jaxfourier.tasks.dataset import Dataset, build_dataset
from jaxfourier.tasks.encodings.table import tokenizer_for
from jaxfourier.tasks.modular import form_of
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import Tokenizer
from jaxfourier.training.setup.arm_checks import (
    check_steps,
    config_warnings,
    frozen_weights,
    task_fault,
)
from jaxfourier.training.setup.bases import Base, base_of, find_base, for_notation, resized
from jaxfourier.training.setup.data_loader import DataLoader
from jaxfourier.training.setup.initial_weights import InitialWeights, Shared, pca_tokens
from jaxfourier.training.step.optimizers import (
    Factory,
    check_custom,
    custom_transformation,
    fingerprint,
    optimizer_of,
)
from jaxfourier.training.step.step_config import StepConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    keys: list[str]
    """Those that name a run."""
    ancestors: list[Ancestor]
    parents: Callable[[], dict[str, Parent]]
    """They are looked for only when needed, since a run that has begun goes on without them."""
    parent_arms: dict[str, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class ArmSpec:
    """Making one reads no weights, so it serves to plan too. `initial` and `record` read them."""

    name: str
    settings: Arm
    base: Base
    config: TransformerConfig
    """With the whole vocabulary. The step's own has only the rows that train."""
    step_config: StepConfig
    loader: DataLoader
    total_steps: int
    edit_scope: EditScope
    shared: Shared
    lineage: Lineage
    factory: Factory | None

    @cached_property
    def initial(self) -> InitialWeights:
        with with_arm_name(self.name):
            parts = self.config, self.loader, self.edit_scope, self.shared, self.lineage.parents
            initial = InitialWeights(self.settings, self.base, *parts)
            if not self.lineage.keys:  # An edit that cannot work is refused before any writing.
                _ = initial.edit_effects
            return initial

    @cached_property
    def record(self) -> ArmRecord:
        shapes, tokenizer = self.step_config.trained_shapes, self.base.tokenizer
        return ArmRecord(
            decoder=self.config,
            data_hash=self.loader.dataset.digest(),
            base_hash=self.initial.digest,
            steps_per_epoch=self.loader.steps_per_epoch,
            total_steps=self.total_steps,
            edits_reach_all=bool(self.settings.embedding.edits) and self.edit_scope.reaches_all,
            parents=self.lineage.keys,
            ancestors=self.lineage.ancestors,
            optimizer_fingerprint=fingerprint(self.factory, shapes) if self.factory else None,
            source=tokenizer.source,
            parent_arms=self.lineage.parent_arms,
            doubles_start=tokenizer.doubles_start,
        )


def groups_of(arms: Iterable[ArmSpec]) -> list[list[ArmSpec]]:
    """The arms of a group share one compiled program."""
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
    factory: Factory | None = None,
) -> list[ArmSpec]:
    """The arms that the folder `out` has `begun` go on as they were, even if a new one would be
    refused. A parent in the same study is in `out`, or comes before its child in `arms`."""
    builder = _Builder(begun or {}, out, factory)
    for name, settings in arms.items():
        with with_arm_name(name):
            builder.specs[name] = spec = builder.spec(name, settings)
        parents = {} if name in builder.begun else spec.lineage.parents()
        for doubt in (
            *config_warnings(settings),
            *parent_warnings(settings, parents, spec.loader.dataset),
        ):
            warn = partial(logger.warning, "Arm %s: %s", name, doubt)
            builder.shared.once(("doubt", doubt), warn)
    return list(builder.specs.values())


@dataclass
class _Builder:
    begun: Mapping[str, ArmRecord]
    out: RunFolder | None
    factory: Factory | None
    shared: Shared = field(default_factory=Shared)
    specs: dict[str, ArmSpec] = field(default_factory=dict)

    def spec(self, name: str, settings: Arm) -> ArmSpec:
        task_of(settings.task)
        shared, begun, train = self.shared, self.begun.get(name), settings.train
        optimizer, modulus = optimizer_of(train), settings.task.modulus
        base, lineage = self._origin(name, settings)
        config = resized(base.config, settings)
        task_key = base.tokenizer, settings.task.model_dump_json(), config.context
        tokenizer = shared.once(task_key[:2], lambda: tokenizer_for(settings.task, base.tokenizer))
        config = for_notation(config, tokenizer, base, settings)
        dataset = shared.once(
            task_key, lambda: build_dataset(settings.task, tokenizer, config.context)
        )
        if fault := shared.once((*task_key, "fault"), lambda: task_fault(settings.task, dataset)):
            if not begun:
                raise InputError(fault)
            logger.warning("Arm %s goes on as it was begun, but %s", name, fault)
        seen = self._leaks(name, settings, lineage.ancestors, dataset)
        is_spelt = bool(settings.task.number_tokens) and not config.fourier_places
        numbers = tokenizer.answer_ids if is_spelt else tokenizer.number_ids
        by_numbers = train.head == "numbers" or bool(config.fourier_places)
        is_plain = not train.dropout and train.precision in ("float32", "tensorfloat32")
        is_tabled = modulus and train.pack and config.layers == 1 and is_plain
        is_tabled = is_tabled and train.loss_on == "answer"
        pack = train.pack and not is_tabled  # Tables share all that a prefix tree would.

        if not settings.embedding.edits:
            scope = EditScope({})
        elif begun and not begun.edits_reach_all:
            scope = first_n_scope(settings.task, tokenizer)
            logger.warning("Arm %s goes on as it was begun, but its %s", name, PARTIAL_EDITS)
        else:
            scope = edit_scope(settings.task, dataset, tokenizer, config.tied_head)
        check_edits(settings.embedding.edits, scope)
        reached = dataset.token_ids
        if settings.embedding_source == "pca":
            require_pca_width(config.width, len(pca_tokens(dataset)), base.config.width)
        # An edited or a copied row must be in the checkpoints, even if no prompt has it.
        copied = [tokenizer.spaced_number_ids] if SOURCE in lineage.keys else []
        reached = np.union1d(reached, np.concatenate([numbers, *scope.tokens.values(), *copied]))
        if copied and not begun:
            check_donor(lineage.parents()[SOURCE], config, dataset)

        frozen, is_mixed = frozen_weights(settings, config), train.precision == "mixed"
        # Where it is known what becomes of a row without a gradient, it stays out of training.
        by_token = weight_shapes(config).keys() & {EMBEDDING, HEAD, HEAD_BIAS}
        is_compact = not modulus and (optimizer.only_decays_idle_rows or by_token <= frozen)

        def build_loader() -> DataLoader:
            # Only the prompts' tokens and the head's classes have a gradient.
            in_task, every = (
                np.concatenate([numbers, np.setdiff1d(tokens, numbers)]).astype(np.int32)
                for tokens in (reached, np.arange(config.vocabulary))
            )
            if is_mixed:  # The task's rows come first. Format 1 has the other precisions' by id.
                every = np.concatenate([in_task, np.setdiff1d(every, in_task)])
            if not is_compact:
                trained = head = every
            elif config.tied_head:
                trained = head = in_task if by_numbers else every
            else:
                trained, head = in_task, numbers if by_numbers else every
            return DataLoader(dataset, trained, head, train.batch_size, pack, seen, train.loss_on)

        choices = train.head, train.loss_on, train.batch_size, pack, is_mixed, is_compact
        loader = shared.once((*task_key, reached.tobytes(), seen.tobytes(), *choices), build_loader)
        total_steps = loader.steps_per_epoch * train.epochs
        check_steps(total_steps, train.warmup_steps)
        factory = self.factory if train.optimizer == CUSTOM_OPTIMIZER else None
        if train.optimizer == CUSTOM_OPTIMIZER:
            key = train.lr, train.schedule, train.warmup_steps, total_steps
            custom = shared.once(key, lambda: custom_transformation(factory, train, total_steps))
            optimizer = replace(optimizer, custom=custom)
        step_config = StepConfig(
            config=replace(
                config, vocabulary=len(loader.trained_tokens), head_rows=len(loader.head_tokens)
            ),
            classes=10 * config.fourier_places
            or len(numbers if by_numbers else loader.head_tokens),
            read_rows=int(np.isin(loader.trained_tokens, reached).nonzero()[0].max()) + 1,
            dynamics_numbers=0 if modulus or settings.task.number_tokens else len(numbers),
            frozen=frozen,
            optimizer=optimizer,
            loss=train.loss,
            loss_on=train.loss_on,
            dropout=train.dropout,
            precision=Precision(train.precision),
            form=form_of(settings.task) if is_tabled else None,
        )
        if custom_optimizer := optimizer.custom:
            shapes = step_config.trained_shapes
            shared.once((step_config,), lambda: check_custom(custom_optimizer, shapes))
        parts = step_config, loader, total_steps, scope, shared, lineage, factory
        return ArmSpec(name, settings, base, config, *parts)

    def _origin(self, name: str, settings: Arm) -> tuple[Base, Lineage]:
        begun, out, model = self.begun.get(name), self.out, settings.model
        parents = cache(partial(self._parents, name, settings))
        new_seeds = [
            seed
            for seed in settings.seeds
            if not (begun and begun.parents and out and out.run(name, seed).checkpoints.steps())
        ]
        if not begun or not begun.parents:
            keys = list(parents())
        else:
            keys = begun.parents
            if not (out and are_readable(out, name, bool(settings.embedding.edits))):
                new_seeds = settings.seeds
        for parent in parents().values() if new_seeds else ():
            is_trained = parent.arm not in self.specs or parent.folder is not out
            if not is_trained:
                check_kept_step(parent, self.specs[parent.arm].total_steps)
            for seed in new_seeds:
                (parent.checkpoint_for if is_trained else parent.seed_for)(seed)

        if BASE not in keys:
            form = form_of(settings.task) if settings.task.modulus else None
            kept = self._kept_tokenizer(name, settings)
            key = model.base, model.revision, model.step, settings.task.modulus, form, kept
            base = self.shared.once(key, lambda: find_base(settings, kept))
        elif begun and out and not new_seeds:
            base = Base(begun.decoder, read_tokenizer(out, name))
        else:
            base = base_of(parents()[BASE], settings)
        if begun and not (keys and new_seeds):
            return base, Lineage(keys, begun.ancestors, parents, begun.parent_arms)
        ancestors = list(base.ancestors) if settings.needs_pretrained else []
        ancestors = distinct(ancestors + (parents()[SOURCE].ancestors if SOURCE in keys else []))
        if begun:
            check_same_parents(begun, parents(), ancestors)
        arms = {key: it.settings.model_dump(exclude_none=True) for key, it in parents().items()}
        return base, Lineage(keys, ancestors, parents, arms)

    def _kept_tokenizer(self, name: str, settings: Arm) -> Tokenizer | None:
        """Return the arm's stored tokenizer, if its base's would give other prompts today.

        Before format 5, transformers had no say in it. Before format 7, it could double the BOS.
        """
        begun = self.begun.get(name)
        if not (self.out and begun) or settings.model.base in OWN_BASES:
            return None
        if begun.source and begun.doubles_start is False:
            return None
        if not are_readable(self.out, name, has_edits=False):
            return None
        kept = read_tokenizer(self.out, name)
        if kept.doubles_start:
            logger.warning("Arm %s goes on as it was begun, with two start tokens.", name)
        elif begun.source:
            return None
        if kept.is_misread:
            logger.warning(
                "Arm %s goes on as it was begun, but its tokenizer puts a space before each "
                "number or a token after each prompt. A new arm would not.",
                name,
            )
        return self.shared.once((kept.to_json(), kept.doubles_start), lambda: kept)

    def _parents(self, name: str, settings: Arm) -> dict[str, Parent]:
        sources = {BASE: (settings.model.base, settings.model.step)}
        if settings.embedding.is_from_a_run:
            sources[SOURCE] = settings.embedding_source, settings.embedding.step
        begun, parents = self.begun.get(name), {}
        for key, (source, step) in sources.items():
            if parent := self._parent(key, source, step, name):
                parents[key] = parent
            elif begun and key in begun.parents:
                raise InputError(f"{key}: {source} is gone, and a run that starts anew needs it.")
            elif key == SOURCE:
                raise InputError(
                    f'embedding.source is "random", "pretrained", "pca" or a run; {source!r} is '
                    "none of these."
                )
        return parents

    def _parent(self, key: str, source: str, step: int | None, child: str) -> Parent | None:
        if source.startswith(SIBLING):
            if spec := self.specs.get(arm := source.removeprefix(SIBLING)):
                tokenizer = spec.loader.dataset.tokenizer
                parts = spec.settings, spec.config, tokenizer, spec.lineage.ancestors
                return Parent(key, self.out, arm, *parts, step)
            assert self.out
            source = str(self.out.path / arm)
        # Arms with one parent then share its tokenizer, and so their data and their program.
        parent = find_parent(key, source, step, child)
        if parent and parent.folder:
            first = self.shared.once((parent.folder.path, parent.arm), lambda: parent)
            return replace(parent, tokenizer=first.tokenizer)
        return None

    def _leaks(
        self, name: str, settings: Arm, ancestors: Sequence[Ancestor], dataset: Dataset
    ) -> np.ndarray:
        """Which test prompts an ancestor was trained on."""
        splits = ((split.operands, split.answers) for split in (dataset.validation, dataset.test))
        validation, test = leaked(ancestors, settings.task, *splits)
        if validation.any() or test.any():
            logger.warning("Arm %s: %s", name, leak_warning(ancestors, validation, test))
        return test
