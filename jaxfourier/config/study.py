"""Validates a study's table of shared keys, arms and grids, and expands it into complete arms."""

import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from jaxfourier.config.grid import GridPoint, combinations, grid_size
from jaxfourier.config.settings import SIBLING, Arm, EmbeddingEdit
from jaxfourier.errors import InputError, listed, suggestion

STUDY_FORMAT = 2
"""The current format of a study. In format 1, a task without `order` has only pairs a <= b."""
DEFAULT_ARM = "main"
MAX_ARMS = 1_000
MAX_ARM_NAME = 200
KEYS_THAT_SET_THE_ORDER = ("modulus", "answers", "digits", "files")
"""The keys of a task that bring their own default for its `order`."""
# Each arm gets a subfolder of the run folder, which already uses these names.
RESERVED_ARM_NAMES = (
    "figures results manifest.json report.html report.provenance.json study.toml summary.json"
)


@dataclass(frozen=True)
class Study:
    description: str
    arms: dict[str, Arm]
    grid_points: dict[str, GridPoint] = field(default_factory=dict)
    """The origin of each arm that a grid made, by the arm's name."""

    @property
    def names(self) -> list[str]:
        """Return the names that select arms. The name of an arm with a grid selects all points."""
        return list(
            dict.fromkeys([*(point.arm for point in self.grid_points.values()), *self.arms])
        )

    def select(self, names: Sequence[str] | None) -> dict[str, Arm]:
        """Return the named arms, or all arms if no names are given."""
        wanted = listed(names or self.arms)
        parents = {name: point.arm for name, point in self.grid_points.items()}
        known = self.names
        for name in wanted:
            if name not in known:
                raise InputError(f"The study has no arm {name!r}. {suggestion(name, known)}")
        return {
            name: arm for name, arm in self.arms.items() if {name, parents.get(name)} & {*wanted}
        }

    def stages(self, names: Sequence[str] | None) -> list[dict[str, Arm]]:
        """Return the named arms and the arms that they start from, divided into stages.

        Each arm is in a later stage than its parents.
        """
        parents: dict[str, list[str]] = {}
        waiting = list(self.select(names))
        while waiting:
            if (name := waiting.pop()) not in parents:
                parents[name] = self._parents_of(name)
                waiting += parents[name]
        sorter = graphlib.TopologicalSorter(parents)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            raise InputError(f"Arm {cycle[0]} starts from itself: {' → '.join(cycle)}.") from error
        stages = []
        while ready := set(sorter.get_ready()):
            stages.append({name: arm for name, arm in self.arms.items() if name in ready})
            sorter.done(*ready)
        return stages

    def _parents_of(self, name: str) -> list[str]:
        for parent in self.arms[name].siblings:
            if parent not in self.arms:
                points = [key for key, point in self.grid_points.items() if point.arm == parent]
                hint = suggestion(parent, self.arms)
                if points:
                    hint = f"It has a grid, so name one of its points, such as {points[0]!r}."
                raise InputError(f"Arm {name} starts from {parent!r}, which is no arm. {hint}")
        return self.arms[name].siblings

    def with_parents(self, names: Sequence[str] | None) -> dict[str, Arm]:
        return {name: arm for stage in self.stages(names) for name, arm in stage.items()}

    def to_table(self) -> dict[str, Any]:
        """Return the study as a table that lists every setting of every arm.

        A saved study therefore does not change if a later version has other defaults.
        """
        arms = {name: arm.model_dump(exclude_none=True) for name, arm in self.arms.items()}
        table = {"format": STUDY_FORMAT, "description": self.description, "arms": arms}
        points = {name: asdict(point) for name, point in self.grid_points.items()}
        return table | ({"grid_points": points} if points else {})


def parse_study(table: Mapping[str, Any]) -> Study:
    """Validate a study's table, and report all its problems together."""
    study_keys = ("description", "arms", "grid")
    shared = {
        key: value for key, value in table.items() if value is not None or key not in study_keys
    }
    if (version := shared.pop("format", STUDY_FORMAT)) not in range(1, STUDY_FORMAT + 1):
        raise InputError(
            f"The study has format = {version!r}, and this jaxfourier reads formats up to "
            f"{STUDY_FORMAT}. Upgrade jaxfourier."
        )
    description = shared.pop("description", "")
    if not isinstance(description, str):
        raise InputError("description must be a string.")
    saved_points = shared.pop("grid_points", {})
    drafts = _draft_arms(shared.pop("arms", {}), shared.pop("grid", {}))
    _check_names([draft.name for draft in drafts])

    arms = {}
    problems = []
    for draft in drafts:
        try:
            table = merged(shared, draft.override)
            # A single value where a table belongs is an error, which the grid must not hide.
            if not any(
                key.startswith(f"{table_key}.")
                for table_key in flatten(table)
                for key in draft.point
            ):
                table = merged(table, _unflatten(draft.point))
            if version == 1:
                table = _from_format_1(table)
            arms[draft.name] = Arm.model_validate(_resolve_parent_points(table, draft, drafts))
        except ValidationError as error:
            problems += [_explain_problem(problem, draft) for problem in error.errors()]
    if problems:
        raise InputError("\n  ".join(["The study is not valid:", *dict.fromkeys(problems)]))
    points = {
        draft.name: GridPoint(draft.arm, list(draft.point)) for draft in drafts if draft.point
    }
    return Study(description, arms, _saved_points(saved_points, arms) | points)


def _from_format_1(arm: dict[str, Any]) -> dict[str, Any]:
    """Add the task.order that was the default in format 1. The oldest run folders store none."""
    task = arm.get("task") or {}
    if not isinstance(task, Mapping) or any(map(task.get, ("order", *KEYS_THAT_SET_THE_ORDER))):
        return arm
    return arm | {"task": {**task, "order": "ascending"}}


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested tables to one table with dotted keys."""
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def flat_settings(arm: Arm) -> dict[str, Any]:
    """Return every setting of an arm by its dotted key. Keys of an unset table are None."""
    values = flatten(arm.model_dump())
    return {key: values.get(key) for key in _leaf_keys()}


def merged(shared: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Return `shared` updated with `override`. Nested tables are merged key by key."""
    table = dict(shared)
    for key, value in override.items():
        both_tables = isinstance(value, Mapping) and isinstance(table.get(key), Mapping)
        table[key] = merged(table[key], value) if both_tables else value
    return table


@dataclass(frozen=True)
class _Draft:
    """An arm before validation: the table of `arm` in the file, at one point of its grid."""

    name: str
    arm: str
    override: dict[str, Any]
    point: dict[str, Any]


def _draft_arms(arms: object, shared_grid: object) -> list[_Draft]:
    if not isinstance(arms, Mapping) or not all(isinstance(arm, Mapping) for arm in arms.values()):
        raise InputError("arms must hold one table for each arm, such as [arms.scratch].")
    tables = {name: dict(table) for name, table in arms.items()} or {DEFAULT_ARM: {}}
    shared = _flat_grid(shared_grid)
    merged_grids = {
        name: shared | _flat_grid(table.pop("grid", None)) for name, table in tables.items()
    }
    grids = {
        name: {key: values for key, values in grid.items() if values is not None}
        for name, grid in merged_grids.items()
    }
    if (count := sum(map(grid_size, grids.values()))) > MAX_ARMS:
        raise InputError(f"The study has {count:,} arms; the limit is {MAX_ARMS:,}.")
    return [
        _Draft(name=f"{name}_{label}" if point else name, arm=name, override=table, point=point)
        for name, table in tables.items()
        for label, point in combinations(grids[name])
    ]


def _resolve_parent_points(
    table: dict[str, Any], child: _Draft, drafts: Sequence[_Draft]
) -> dict[str, Any]:
    """Replace the name of a parent that has a grid by its point with the child's grid values."""
    flat_table = flatten(table)
    for key in ("model.base", "embedding.source"):
        for draft in drafts if str(flat_table.get(key)).startswith(SIBLING) else ():
            if (
                flat_table[key] == SIBLING + draft.arm
                and draft.point.items() <= child.point.items()
            ):
                table = merged(table, _unflatten({key: SIBLING + draft.name}))
    return table


def _flat_grid(grid: object) -> dict[str, Any]:
    if grid is None:
        grid = {}
    if not isinstance(grid, Mapping):
        raise InputError("grid must be a table of lists, such as grid.train.lr = [1e-4, 1e-3].")
    flat = flatten(grid)
    known = _leaf_keys()
    for key in flat:
        if key not in known:
            inner = [name for name in known if name.startswith(f"{key}.")]
            hint = f"Name one inside it, such as {inner[0]!r}." if inner else _suggest_key(key)
            raise InputError(f"grid.{key}: not a single key of an arm. {hint}")
    return flat


def _unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        table = merged(table, value)
    return table


def _saved_points(saved: Any, arms: Mapping[str, Arm]) -> dict[str, GridPoint]:
    try:
        points = TypeAdapter(dict[str, GridPoint]).validate_python(saved)
    except ValidationError as error:
        raise InputError("grid_points is for `sweep` to write. Did you mean 'grid'?") from error
    for point in points.values():
        _flat_grid(dict.fromkeys(point.keys))
    return {name: point for name, point in points.items() if name in arms}


def _check_names(names: list[str]) -> None:
    for name in names:
        is_plain = re.fullmatch(r"[A-Za-z0-9][\w-]*(\.[\w-]+)*", name, re.ASCII)
        if not is_plain or len(name) > MAX_ARM_NAME:
            raise InputError(
                f"The arm name {name!r} cannot name a folder. Use up to {MAX_ARM_NAME} letters, "
                "digits, '-', '_' and inner dots, and start with a letter or digit."
            )
        if name.lower() in RESERVED_ARM_NAMES.split():
            raise InputError(f"The run folder uses the name {name!r} itself. Rename the arm.")
    if len({name.lower() for name in names}) < len(names):
        raise InputError(
            "Two arm names are the same, or differ only in case, which some disks ignore. "
            "Rename one."
        )


def _explain_problem(problem: Mapping[str, Any], draft: _Draft) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    from_arm = any(
        f"{arm_key}.".startswith(f"{key}.") or not key for arm_key in flatten(draft.override)
    )
    prefix = "grid." if key in draft.point else f"arms.{draft.arm}." if from_arm else ""
    if problem["type"] == "extra_forbidden":
        return f"{prefix}{key}: unknown key. {_suggest_key(key)}"
    if problem["type"] == "value_error":
        location = f"{prefix}{key}".rstrip(".")
        return (
            f"{location}: {problem['ctx']['error']}." if location else f"{problem['ctx']['error']}."
        )
    requirement = "should be a table" if problem["type"] == "model_type" else problem["msg"]
    return f"{prefix}{key}: {requirement.removeprefix('Input ')}; got {problem['input']!r:.80}."


# What other trainers call the same setting.
_KEY_ALIASES = {"learning_rate": "lr", "seed": "seeds", "dtype": "precision", "wd": "weight_decay"}


def _suggest_key(key: str) -> str:
    table, _, name = key.rpartition(".")
    if table == "embedding.edits":
        return suggestion(name, EmbeddingEdit.model_fields)
    name = _KEY_ALIASES.get(name.lower(), name.lower())
    known = [*_dotted_keys(Arm), "arms", "grid", "description", "format"]
    if misplaced := [other for other in known if other.rpartition(".")[2] == name]:
        return f"Did you mean {misplaced[0]!r}?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == table]
    return suggestion(name, siblings, prefix=f"{table}." if table else "")


@cache
def _leaf_keys() -> list[str]:
    keys = list(_dotted_keys(Arm))
    return [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]


def _dotted_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, declared in model.model_fields.items():
        yield prefix + name
        for kind in (declared.annotation, *get_args(declared.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not EmbeddingEdit:
                yield from _dotted_keys(kind, f"{prefix}{name}.")
