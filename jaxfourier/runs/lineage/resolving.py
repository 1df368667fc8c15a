"""Finds the parents of a study's arms, and checks that they can give each new seed its start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from jaxfourier.config.settings import SIBLING, Arm
from jaxfourier.errors import InputError
from jaxfourier.runs.arm_files import are_readable
from jaxfourier.runs.folder import ArmRecord, RunFolder
from jaxfourier.runs.lineage.ancestors import Ancestor, distinct
from jaxfourier.runs.lineage.checks import check_kept_step, check_same_parents
from jaxfourier.runs.lineage.parents import BASE, SOURCE, Parent, find_parent


@dataclass(frozen=True)
class Lineage:
    """The runs that an arm starts from, and all that those started from."""

    keys: list[str]
    """The keys, among model.base and embedding.source, that name a run."""
    parents: Callable[[], dict[str, Parent]]
    """Returns the parents by key. It is lazy, since a run that has begun does not need them."""
    has_new_seeds: bool
    """Whether some seed has yet to take its initial weights."""
    ancestors: list[Ancestor]
    parent_arms: dict[str, dict[str, Any]]
    """The settings of each parent."""


class LineageResolver:
    """Resolves the arms of one study. A parent in that study must be added before its child."""

    def __init__(self, begun: Mapping[str, ArmRecord], out: RunFolder | None) -> None:
        self._begun, self._out = begun, out
        self._siblings: dict[str, tuple[Parent, int]] = {}
        self._first_parents: dict[tuple[Path, str], Parent] = {}

    def add_sibling(self, arm: Parent, total_steps: int) -> None:
        """Let later arms start from this one, which is still to be trained."""
        self._siblings[arm.arm] = arm, total_steps

    def parents_of(self, name: str, settings: Arm) -> Lineage:
        """Return the arm's lineage as far as its parents. `with_ancestors` completes it."""
        begun = self._begun.get(name)
        parents = cache(partial(self._find_parents, name, settings))
        new_seeds = self._new_seeds(name, settings)
        for parent in parents().values() if new_seeds else ():
            self._check_start(parent, new_seeds)
        return Lineage(
            keys=begun.parents if begun and begun.parents else list(parents()),
            parents=parents,
            has_new_seeds=bool(new_seeds),
            ancestors=begun.ancestors if begun else [],
            parent_arms=begun.parent_arms if begun else {},
        )

    def with_ancestors(self, name: str, lineage: Lineage, of_base: Sequence[Ancestor]) -> Lineage:
        """Return the lineage with its ancestors. `of_base` are those of the base's weights."""
        begun = self._begun.get(name)
        if begun and not (lineage.keys and lineage.has_new_seeds):
            return lineage
        parents = lineage.parents()
        ancestors = distinct([*of_base, *(parents[SOURCE].ancestors if SOURCE in parents else ())])
        if begun:
            check_same_parents(begun, parents, ancestors)
        arms = {
            key: parent.settings.model_dump(exclude_none=True) for key, parent in parents.items()
        }
        return replace(lineage, ancestors=ancestors, parent_arms=arms)

    def _new_seeds(self, name: str, settings: Arm) -> list[int]:
        begun, out = self._begun.get(name), self._out
        if not (begun and begun.parents and out):
            return settings.seeds
        if not are_readable(out, name, bool(settings.embedding.edits)):
            return settings.seeds  # The arm's files must be written again, from its parents.
        return [seed for seed in settings.seeds if not out.run(name, seed).checkpoints.steps()]

    def _check_start(self, parent: Parent, seeds: list[int]) -> None:
        if parent.arm in self._siblings and parent.folder is self._out:
            check_kept_step(parent, total_steps=self._siblings[parent.arm][1])
            for seed in seeds:
                parent.seed_for(seed)
        else:
            for seed in seeds:
                parent.checkpoint_for(seed)

    def _find_parents(self, name: str, settings: Arm) -> dict[str, Parent]:
        sources = {BASE: (settings.model.base, settings.model.step)}
        if settings.embedding.is_from_a_run:
            sources[SOURCE] = settings.embedding_source, settings.embedding.step
        begun = self._begun.get(name)
        parents = {}
        for key, (source, step) in sources.items():
            if parent := self._find_parent(key, source, step, name):
                parents[key] = parent
            elif begun and key in begun.parents:
                raise InputError(f"{key}: {source} is gone, and a run that starts anew needs it.")
            elif key == SOURCE:
                raise InputError(
                    f'embedding.source is "random", "pretrained", "pca" or a run; {source!r} is '
                    "none of these."
                )
        return parents

    def _find_parent(self, key: str, source: str, step: int | None, child: str) -> Parent | None:
        if source.startswith(SIBLING):
            if (arm := source.removeprefix(SIBLING)) in self._siblings:
                return replace(self._siblings[arm][0], key=key, step=step)
            assert self._out
            source = str(self._out.path / arm)
        if not (parent := find_parent(key, source, step, child)):
            return None
        assert parent.folder
        # Arms with one parent then share its tokenizer, and so their data and their program.
        first = self._first_parents.setdefault((parent.folder.path, parent.arm), parent)
        return replace(parent, tokenizer=first.tokenizer)
