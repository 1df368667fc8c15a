"""Finds how a study differs from the one in a run folder, and advises on what to do about it."""

import json
import shlex
import textwrap
from pathlib import Path

from jaxfourier import storage
from jaxfourier.config.settings import SIBLING, Arm
from jaxfourier.config.study import Study, flat_settings

_USER_CODE = {"optimizer": ("optimiser", "optimizer=factory"), "loss": ("loss", "loss=function")}
_FREE_KEYS = "checkpoints.every_minutes", "layout.", "task.files."
"""A file of problems may move, since its digest is compared."""


def is_longer(held: Arm, given: Arm) -> bool:
    """Return whether the `given` arm has more epochs than the arm `held` in the folder."""
    return given.train.epochs > held.train.epochs


def differences(path: Path, held: Study, given: Study) -> list[str]:
    """Return a line for each conflict between the study `held` in a folder and the `given` one.

    New arms and new seeds are no conflict. Neither are more epochs for a run that can be extended,
    or changes to the layout and to checkpoints.every_minutes.
    """
    by_change: dict[tuple[str, str], list[str]] = {}
    for name, arm in held.arms.items():
        if name not in given.arms:
            by_change[f"arms.{name}", "in the folder, but not in the study"] = []
            continue
        new = given.arms[name]
        changed = changed_keys(arm, new)
        if set(arm.seeds) <= set(new.seeds):
            changed.pop("seeds", None)
        if is_longer(arm, new) and not _why_not_extendable(path, held, given, name):
            del changed["train.epochs"]
        for key, (before, now) in changed.items():
            by_change.setdefault((key, f"{before} in the folder, {now} given"), []).append(name)
    return [
        f"{key}: {change}" + (f" (in {', '.join(arms)})" if arms else "")
        for (key, change), arms in by_change.items()
    ]


def changed_keys(held: Arm, given: Arm) -> dict[str, tuple[str, str]]:
    """Return the old and the new value, as text, of each key that differs.

    Keys that may change freely, such as those of the layout, are left out.
    """
    old, new = flat_settings(held), flat_settings(given)
    return {
        key: (_format_value(old[key]), _format_value(new[key]))
        for key in old
        if old[key] != new[key] and not key.startswith(_FREE_KEYS)
    }


def way_out(path: Path, held: Study, given: Study) -> str:
    """Return advice for a user whose `given` study conflicts with the one `held` in the folder."""
    common_arms = {
        name: (arm, given.arms[name]) for name, arm in held.arms.items() if name in given.arms
    }
    for old, new in common_arms.values():
        for key in (key for key in old.custom_keys if key not in new.custom_keys):
            kind, argument = _USER_CODE[key]
            return f"It was begun with your own {kind}. Give that again: sweep(..., {argument})."
    usual_advice = (
        "Choose another folder with --out, or run the study that it holds, its study.toml."
    )
    for old, new in common_arms.values():
        if changed_files := _changed_files(old, new):
            return (
                f"{' and '.join(changed_files)} has changed since the runs were begun, or is "
                "missing. Restore it, or choose another folder with --out."
            )
        if (old.task.order, new.task.order) == ("ascending", "either"):
            return (
                f"{usual_advice} It has only a <= b, and the default of task.order is "
                '"either". To go on with it, add the line order = "ascending" to the '
                "study's task, or give --set task.order=ascending."
            )
        if new.task.symmetric and not old.task.symmetric and old.task.answers == new.task.answers:
            return (
                f"{usual_advice} Its test split has mirror images of training pairs. "
                "To go on with it all the same, set task.symmetric = false."
            )
    reasons: dict[str, str] = {}
    overrides: dict[str, object] = {}
    for name, (old, new) in common_arms.items():
        if is_longer(old, new) and (reason := _why_not_extendable(path, held, given, name)):
            reasons[name] = reason
            arm = json.dumps(name) if "." in name else name
            arm_overrides = _continuation_overrides(
                old, f"{path}/{name}", new.train.epochs - old.train.epochs
            )
            overrides |= {f"arms.{arm}.{key}": value for key, value in arm_overrides.items()}
    conflicts = differences(path, held, given)
    if not overrides or not all(line.startswith("train.epochs") for line in conflicts):
        return usual_advice
    study, out = f"{path}/study.toml", f"{path}-continued"
    if custom := dict.fromkeys(key for arm in held.arms.values() for key in arm.custom_keys):
        functions = ", ".join(_USER_CODE[key][1] for key in custom)
        options = f"arms={list(reasons)}, overrides={overrides}, {functions}"
        call = f"jaxfourier.sweep({study!r}, {out!r}, {options})"
    else:
        words = ["jaxfourier", "sweep", study, "--out", out]
        words += [word for name in reasons for word in ("--arm", name)]
        for key, value in overrides.items():
            words += ["--set", f"{key}={'null' if value is None else value}"]
        call = shlex.join(words)
    return (
        f"{usual_advice} {' '.join(dict.fromkeys(reasons.values()))} This trains the "
        f"further epochs from its last weights, with a new schedule and optimiser state:\n  {call}"
    )


def _changed_files(held: Arm, given: Arm) -> list[str]:
    if not (held.task.files and given.task.files):
        return []
    changed = changed_keys(held, given)
    names = held.task.files.by_split | given.task.files.by_split
    return [name for split, name in names.items() if f"task.file_digests.{split}" in changed]


def _why_not_extendable(path: Path, held: Study, given: Study, name: str) -> str | None:
    """Return why an arm cannot be given more epochs, or None if it can."""
    if held.arms[name].train.schedule != "constant":
        return "A falling learning rate depends on the run's length, so that cannot grow."
    for child, arm in (given.arms | held.arms).items():
        starts = (arm.model.base, arm.model.step), (arm.embedding.source, arm.embedding.step)
        for source in (source for source, step in starts if source and step is None):
            is_by_path = name in source and _is_inside(source, path / name)
            if child in held.arms and (is_by_path or source == SIBLING + name):
                return f"Arm {child} has started from the last step of {name}, so that cannot grow."
            if is_by_path:
                return (
                    f"Arm {child} would start from {name} before that has grown. To have it wait, "
                    f'name its parent as "{SIBLING}{name}".'
                )
    return None


def _is_inside(source: str, folder: Path) -> bool:
    path = storage.locate(source)
    if not storage.is_remote(path) and not storage.is_remote(folder):
        path, folder = path.resolve(), folder.resolve()
    return path.parts[: len(folder.parts)] == folder.parts


def _continuation_overrides(arm: Arm, base: str, epochs: int) -> dict[str, object]:
    """Return the overrides for an arm that continues from this arm's last weights.

    The settings that made the initial weights are unset, so that they are not applied again.
    """
    old = flat_settings(arm)
    train = arm.train
    initialisation_keys = (
        "model.revision",
        "model.step",
        *(f"embedding.{key}" for key in ("base", "source", "step", "edits")),
    )
    overrides: dict[str, object] = {"model.base": base, "model.weights": "pretrained"}
    overrides["train.epochs"] = epochs
    if train.warmup_steps and epochs < train.epochs:  # It must stay below the run's length.
        overrides["train.warmup_steps"] = train.warmup_steps * epochs // train.epochs
    return overrides | {
        key: None for key in ("model.init_std", *initialisation_keys) if old[key] not in (None, [])
    }


def _format_value(value: object) -> str:
    return "unset" if value is None else textwrap.shorten(json.dumps(value), 300, placeholder="...")
