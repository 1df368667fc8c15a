"""Reads a study from a preset or a TOML file, and applies the user's overrides."""

import csv
import difflib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from jaxfourier import storage
from jaxfourier.config.problem_files import with_file_digests
from jaxfourier.config.settings import CUSTOM
from jaxfourier.config.study import KEYS_THAT_SET_THE_ORDER, Study, flatten, merged, parse_study
from jaxfourier.errors import InputError, require_choice, suggestion

MAX_STUDY_BYTES = 10_000_000
_PRESETS = resources.files("jaxfourier.config") / "presets"

logger = logging.getLogger(__name__)


def preset_names() -> list[str]:
    files = (entry.name for entry in _PRESETS.iterdir())
    return sorted(name.removesuffix(".toml") for name in files if name.endswith(".toml"))


def preset_text(name: str) -> str:
    if name not in preset_names():
        raise InputError(f"There is no preset {name!r}. {suggestion(name, preset_names())}")
    return (_PRESETS / f"{name}.toml").read_text(encoding="utf-8")


def read_study(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    custom_keys: Collection[str] = (),
) -> Study:
    """Read a preset or a TOML file, and set the dotted keys in `overrides`.

    `custom_keys` are the keys of `train` for which the user has given a function. Each function is
    used by the arms that set its key to "custom". If no arm does, it becomes the study's default.
    """
    if is_preset := isinstance(source, str) and source in preset_names():
        text = preset_text(str(source))
    else:
        text = _read_text(Path(os.path.expanduser(source)))
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from error
    if not table and not overrides:
        raise InputError(f"{source} is empty. Start from a preset: `jaxfourier presets desk`.")
    overrides = overrides or {}
    _nest_grid_keys(table)
    _refuse_misspelt_arms(table, overrides)
    flat_overrides = flatten(overrides)
    if is_preset and any(flat_overrides.get(f"task.{key}") for key in KEYS_THAT_SET_THE_ORDER):
        table.get("task", {}).pop("order", None)  # It was meant for the preset's own task.
    if is_preset and any(key.startswith("task.files") for key in flat_overrides):
        for key in ("name", "templates", "suffix", "min_operand", "max_operand", "order"):
            table.get("task", {}).pop(key, None)  # The files replace the preset's own problems.
    for key, value in overrides.items():
        _assign(table, key, value)
    study = parse_study(table)
    for key in custom_keys:
        if not _uses_custom(study, key) and (table.get("train") or {}).get(key) is None:
            table = merged(table, {"train": {key: CUSTOM}})
            study = parse_study(table)
        if not _uses_custom(study, key):
            raise InputError(
                f"Every arm names a train.{key}, so yours would not be used. Set that key to "
                f'"{CUSTOM}" in the arms that should use it.'
            )
    _warn_of_shadowed_keys(table, study, overrides)
    return with_file_digests(study, None if is_preset else storage.locate(source).parent)


def _uses_custom(study: Study, key: str) -> bool:
    return any(key in arm.custom_keys for arm in study.arms.values())


def study_to_resume(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    folder_holds_another: Callable[[Study], bool],
    custom_keys: Collection[str] = (),
) -> Study:
    """Read a study as `read_study` does, for a folder that may already hold runs.

    If the study is a preset, and the folder's runs were trained with task.order = "ascending", they
    keep that order.
    """
    study = read_study(source, overrides, custom_keys)
    has_either_order = any(arm.task.order == "either" for arm in study.arms.values())
    order_may_change = (
        source in preset_names()
        and has_either_order
        and "task.order" not in flatten(overrides or {})
    )
    if not order_may_change or not folder_holds_another(study):
        return study
    try:
        ascending_study = read_study(
            source, {"task.order": "ascending", **(overrides or {})}, custom_keys
        )
    except InputError:  # The overrides do not go with that order.
        return study
    if folder_holds_another(ascending_study):
        return study
    logger.warning('The runs in the folder have task.order = "ascending", and keep it.')
    return ascending_study


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is TOML, null to unset the key, or a string without quotes."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, such as train.lr=1e-3; got {assignment!r}.")
    if text.strip().lower() in ("null", "none"):  # TOML has no null value.
        return key.strip(), None
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_STUDY_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError) as error:
        hint = suggestion(str(path), preset_names())
        raise InputError(f"{str(path)!r} is neither a study file nor a preset. {hint}") from error
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from error
    if len(content) > MAX_STUDY_BYTES:
        raise InputError(f"{path} is too large for a study file: over {MAX_STUDY_BYTES:,} bytes.")
    try:
        return storage.decoded(content)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error


def _assign(table: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = _split_key(key)
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {parent} is a value, not a table.")
    if value is None and parents == ["arms"]:
        require_choice("arm", name, table)
        del table[name]
        return
    value = _as_toml(value)
    # A table changes only the keys that it names, as an arm does. But `arms` is replaced entirely.
    table[name] = value if key == "arms" else merged(table, {name: value})[name]


def _split_key(key: str) -> list[str]:
    """Split a dotted key. As in TOML, a part that contains a dot is written in double quotes."""
    return next(csv.reader([key.replace("\n", " ").replace("\r", " ")], delimiter=".")) or [""]


def _nest_grid_keys(table: dict[str, Any]) -> None:
    """Turn quoted grid keys, such as "train.lr", into nested tables so that overrides find them."""
    arms = table.get("arms")
    for owner in (table, *(arms.values() if isinstance(arms, dict) else ())):
        if isinstance(owner, dict) and isinstance(owner.get("grid"), dict):
            for key, values in flatten(owner.pop("grid")).items():
                _assign(owner, f"grid.{key}", values)


def _as_toml(value: Any) -> Any:
    """Copy a value into TOML's types, since scripts also pass paths, ranges and NumPy values."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_toml(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse_misspelt_arms(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuse an override whose arm name looks like a typo, since it would add an unwanted arm."""
    arms = table.get("arms")
    if not isinstance(arms, dict) or "arms" in overrides:
        return
    for key in overrides:
        section, name, *_ = [*_split_key(key), ""]
        if section != "arms" or name in arms or f"arms.{name}" in overrides:
            continue
        nearest = difflib.get_close_matches(name, arms, n=1, cutoff=0.8)
        # "scratch2" and "scratch-b" are meant as new arms.
        if nearest and not re.match(rf"{re.escape(nearest[0])}[\d_-]", name):
            raise InputError(
                f"{key}: there is no arm {name!r}. Did you mean {nearest[0]!r}? "
                f"To add the arm, set arms.{name}={{}} first."
            )


def _warn_of_shadowed_keys(
    table: Mapping[str, Any], study: Study, overrides: Mapping[str, Any]
) -> None:
    overrides = flatten(overrides)
    points = study.grid_points.values() if "grid_points" not in table else ()
    varied = {
        f"{prefix}{key}"
        for point in points
        for key in point.keys
        for prefix in ("", f"arms.{point.arm}.")
    }
    for key in overrides:
        if key in varied:
            logger.warning("The grid's values replace %s. To change them, set the grid's key.", key)
    for name, arm in (table.get("arms") or {}).items():
        for key in overrides:
            if key in flatten(arm) and f"arms.{name}.{key}" not in overrides:
                logger.warning(
                    "Arm %s keeps its own %s. To change it, set arms.%s.%s.", name, key, name, key
                )
