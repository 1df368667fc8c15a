"""Finds the runs that a path names."""

from typing import NamedTuple

from jaxfourier.errors import InputError, suggestion
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.run import Run
from jaxfourier.storage import PathLike, exists, is_remote, locate


class Selection(NamedTuple):
    """The options that choose one of a source's models, and say how to load it."""

    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    revision: str | None = None
    dtype: str = "float32"
    attention_rate: float | None = None
    activation: str | None = None


def find_runs(source: PathLike, selection: Selection) -> tuple[RunFolder, list[Run]] | None:
    """Return the runs at a run folder, an ARM or an ARM/seed-N, with their run folder.

    The result is None if `source` is none of these.

    Raises:
        InputError: If no run matches, or `selection` does not apply to this kind of source.
    """
    path = locate(source)
    arm, seed, step = selection.arm, selection.seed, selection.step
    # A hub name is no path, even when the working directory is a run folder.
    is_path = exists(path) or path.name.startswith("seed-")
    root_depth = 3 if is_remote(path) else 1  # Remote parts start with "/", "gs" and the bucket.
    parent_paths = [path.parent, path.parent.parent][: len(path.parts) - root_depth]
    roots = (RunFolder(root) for root in (path, *parent_paths) if is_path)
    folder = next((root for root in roots if root.exists), None)
    if folder is None and is_remote(path):
        raise InputError(f"There is no run folder at {source}. Model folders must be on a disk.")
    if folder is None or exists(path / "config.json"):
        if path.match("seed-*/checkpoints/*"):
            raise InputError(
                f"{source} is one checkpoint. Give {path.parent.parent} and step {path.name}."
            )
        if exists(path / "metrics.jsonl"):
            raise InputError(
                f"{source} is a seed's folder outside its run folder. It needs manifest.json, "
                "study.toml and its arm's files: copy them too, in the same layout."
            )
        if (arm, seed, step) != (None, None, None):
            raise InputError(f"{source} is not a run folder, so it has no arm, seed or step.")
        return None
    if selection.revision is not None:
        raise InputError(f"{source} is a run folder, and only Hugging Face models have a revision.")

    all_runs, study = folder.runs(), folder.study()
    if arm is not None and arm not in study.names:
        raise InputError(f"{folder.path} has no arm {arm!r}. {suggestion(arm, study.names)}")
    arms = study.select(arm)
    depth = len(path.parts)
    inside = (run for run in all_runs if run.path.parts[:depth] == path.parts)
    runs = [run for run in inside if run.arm in arms and seed in (None, run.seed)]
    if not runs:
        names = ", ".join(run.name for run in all_runs)
        raise InputError(f"No run at {source} matches. The folder has: {names}.")
    return folder, runs
