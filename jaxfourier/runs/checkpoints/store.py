"""Manages one run's folder of checkpoints. Orbax writes them, and marker files flag their state."""

import json
import re
import shutil
import tempfile
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfourier import storage
from jaxfourier.errors import StorageError
from jaxfourier.runs.checkpoints import transfers
from jaxfourier.runs.migrations import SHARD_INDEX, read_sharded_items

Arrays = dict[str, np.ndarray]

# STEP.incomplete stands beside a folder that is being written or deleted. A bucket, mounted or not,
# cannot rename a folder atomically, but it can make and delete one file.
_INCOMPLETE = ".incomplete"
# STEP.keep stands beside a checkpoint that is never deleted.
_KEEP = ".keep"
_CHECKSUMS = "checksums.json"
_WEIGHT_FILE_PREFIXES = ("weights", "position", SHARD_INDEX, _CHECKSUMS)
# What a killed process may leave, also in older folders that completed checkpoints by renaming.
_LEFTOVER_NAME = re.compile(r"\d+\.(deleted|orbax-checkpoint-.*|staged-\w+|\w+\.\d+\.partial)")
# Up to this size, a checkpoint in a bucket goes through a local folder, since moving its files
# takes far fewer requests than Orbax would make. Above it, the time goes to the bytes.
_LARGEST_STAGED = 64 * 2**20


@dataclass(frozen=True)
class RunState:
    """The progress of a run. The data order and the dropout follow from the seed and the step."""

    step: int = 0
    loss_sum: float = 0.0
    """The sum of the training losses since the last line of metrics."""
    loss_steps: int = 0
    """The number of losses in `loss_sum`."""
    untrained_row_scale: float = 1.0
    """The factor by which weight decay has shrunk the embedding rows left out of training."""
    accurate_since: int = -1
    """The step since which every validation has met train.stop_at_accuracy, or -1."""


class Checkpoint(NamedTuple):
    run_state: RunState
    weights: Arrays
    optimizer: dict[str, Arrays]


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        names = storage.names_in(self.path)
        return sorted(
            int(name) for name in names if name.isdecimal() and name + _INCOMPLETE not in names
        )

    def save(self, state: RunState, weights: Arrays, optimizer: dict[str, Arrays]) -> None:
        """Write a checkpoint. When this returns, it is on the disk itself."""
        items = {"weights": weights, "optimizer": optimizer, "position": asdict(state)}
        path = self.path / str(state.step)
        marker = self._marker(state.step)
        storage.write_file(marker, b"")
        try:
            storage.remove(path)
            with storage.writing(path):
                _write_items(path, items)
            storage.write_json(path / _CHECKSUMS, {name: _checksum(items[name]) for name in items})
        except StorageError:
            with suppress(StorageError):  # On a full disk, the part that was written is in the way.
                storage.remove(path)
            raise
        with storage.writing(marker):
            marker.unlink()
            storage.flush(self.path)

    def restore_weights(self, step: int) -> tuple[RunState, Arrays]:
        items = _read_items(self.path / str(step), ["weights"])
        return RunState(**items["position"]), items["weights"]

    def restore(self, step: int) -> Checkpoint:
        items = _read_items(self.path / str(step), ["weights", "optimizer"])
        return Checkpoint(RunState(**items["position"]), items["weights"], items["optimizer"])

    def digest(self, step: int) -> int:
        """Return a checksum of the files that hold the weights of a step, without parsing them."""
        path = self.path / str(step)
        names = [name for name in storage.names_in(path) if name.startswith(_WEIGHT_FILE_PREFIXES)]
        return storage.files_digest(path / name for name in names)

    def set_aside(self, step: int) -> None:
        """Rename an unreadable checkpoint. It is kept, as the fault may pass or be repaired."""
        with storage.writing(self.path):
            (self.path / str(step)).rename(self.path / f"{step}.unreadable-{int(time.time())}")

    def keep_for_good(self, step: int) -> None:
        storage.write_file(self.path / f"{step}{_KEEP}", b"")

    def keep_only(self, steps: set[int]) -> None:
        """Delete the other steps that are not kept for good, and what a killed process left."""
        names = storage.names_in(self.path)
        unwanted = {name.removesuffix(_INCOMPLETE) for name in names if name.endswith(_INCOMPLETE)}
        for name in names:
            if _LEFTOVER_NAME.fullmatch(name):
                storage.remove(self.path / name)
            elif name.isdecimal() and int(name) not in steps and name + _KEEP not in names:
                storage.write_file(self._marker(int(name)), b"")
                unwanted.add(name)
        for name in filter(str.isdecimal, unwanted):
            storage.remove(self.path / name)
            storage.remove(self._marker(int(name)))

    def _marker(self, step: int) -> Path:
        return self.path / f"{step}{_INCOMPLETE}"


def _read_items(path: Path, names: list[str]) -> dict[str, Any]:
    """Return these items and the position, from a local copy if that is quicker."""
    if not storage.is_remote(path):
        return _read_checked(path, names, path)
    sizes = transfers.remote_file_sizes(path)
    unwanted = () if "optimizer" in names else ("optimizer/",)
    files = [file for file in sizes if not file.startswith(unwanted)]
    if SHARD_INDEX in sizes or sum(sizes[file] for file in files) > _LARGEST_STAGED:
        return _read_checked(path, names, path)
    with tempfile.TemporaryDirectory(prefix="jaxfourier-") as folder:
        transfers.download(path, files, copy := Path(folder, path.name))
        return _read_checked(copy, names, path)


def _read_checked(path: Path, names: list[str], original: Path) -> dict[str, Any]:
    """Read the items and verify their checksums.

    Errors name `original`, as `path` may be a copy.
    """
    if storage.exists(path / SHARD_INDEX):
        return read_sharded_items(path, names)

    from jaxfourier.runs.checkpoints.orbax_items import read_items

    items = read_items(path, names, original)
    # Orbax notices a missing or short file, but not a changed byte.
    if storage.exists(path / _CHECKSUMS):
        expected = None
        with suppress(ValueError):
            expected = json.loads(storage.read_bytes(path / _CHECKSUMS))
        for name in ("position", *names):
            if not isinstance(expected, dict) or expected.get(name) != _checksum(items[name]):
                raise storage.damaged(original, f"the checksum of its {name} differs")
    return items


def _write_items(path: Path, items: dict[str, Any]) -> None:
    """Have Orbax write to a staging folder, and move its files to `path`.

    On a disk, Orbax then never writes to a path that another sweep may have taken over.
    """
    # Importing these takes seconds, which `status` should not pay.
    import jax

    from jaxfourier.runs.checkpoints.orbax_items import write_items

    size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(items))
    if not storage.is_remote(path):
        staging = path.with_name(f"{path.name}.staged-{uuid.uuid4().hex}")
        staging.mkdir()
    elif size <= _LARGEST_STAGED:
        staging = Path(tempfile.mkdtemp(prefix="jaxfourier-"))
    else:
        return write_items(path, items)
    try:
        write_items(staging / path.name, items)
        transfers.move_files(staging / path.name, path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _checksum(tree: Any, running: int = 0) -> int:
    if not isinstance(tree, dict):
        return zlib.crc32(np.ascontiguousarray(tree).data, running)
    for name in sorted(tree):
        running = _checksum(tree[name], running)
    return running
