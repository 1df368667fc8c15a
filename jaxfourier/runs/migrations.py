"""Reads the checkpoints that several processes wrote in formats 2 to 5.

Such a checkpoint is a set of safetensors files named TABLE-PROCESS-N.safetensors, and an index.
Each file holds blocks of weights. A block's key is JSON: the weight's name, and the position of the
block's first entry in that weight.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxfourier import storage

SHARD_INDEX = "shards.json"


def read_sharded_items(path: Path, names: list[str]) -> dict[str, Any]:
    """Return the position, the weights and, if it is named, the optimiser's state."""
    index = storage.read_json(path / SHARD_INDEX)
    if not isinstance(index, dict) or index.pop("checksum", None) != _checksum(index):
        raise storage.damaged(path, f"the checksum of its {SHARD_INDEX} differs")
    files = index["files"]
    items = {"position": index["position"], "weights": _read_table(path, files, "weights")}
    if "optimizer" in names:
        tables = {file.rsplit("-", 2)[0] for file in files} - {"weights"}
        items["optimizer"] = {table: _read_table(path, files, table) for table in tables}
    return items


def _read_table(path: Path, checksums: dict[str, int], table: str) -> dict[str, np.ndarray]:
    def read(file: str) -> dict[str, np.ndarray]:
        content = storage.read_bytes(path / file)
        if zlib.crc32(content) != checksums[file]:
            raise storage.damaged(path, f"the checksum of its {file} differs")
        return safetensors.numpy.load(content)

    blocks_by_weight: dict[str, dict[tuple[int, ...], np.ndarray]] = {}
    files = [file for file in checksums if file.startswith(f"{table}-")]
    for blocks in storage.map_concurrently(read, files, threads=4):
        for key, block in blocks.items():
            name, start = json.loads(key)
            blocks_by_weight.setdefault(name, {})[tuple(start)] = block
    return {name: _concatenate(blocks) for name, blocks in blocks_by_weight.items()}


def _concatenate(blocks: dict[tuple[int, ...], np.ndarray]) -> np.ndarray:
    starts = sorted(blocks)
    parts = [blocks[start] for start in starts]
    # A weight is split along one axis at most.
    return np.concatenate(parts, np.argmax(starts[-1])) if len(parts) > 1 else parts[0]


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())
