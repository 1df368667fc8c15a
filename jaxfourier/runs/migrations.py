"""Reads earlier formats of the run folder. No other code knows how they differ from this one.

Apart from the cases here, a key that a later format added has a default in its record.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxfourier import storage
from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.tokenizer import SourceSettings, Tokenizer

SHARD_INDEX = "shards.json"
PARTIAL_EDITS = (
    "edits leave out an untied head, and the numbers from the last multiple of 10 on. In a new "
    "folder they reach every row that the task uses."
)

logger = logging.getLogger(__name__)


def doubles_start_token(recorded: bool | None, tokenizer: Tokenizer, task: TaskSettings) -> bool:
    """Return whether an arm's prompts have two start tokens.

    Before format 7 that was not recorded, and held if a template began with the start token.
    """
    if recorded is not None or not tokenizer.start_ids:
        return bool(recorded)
    start = tokenizer.decode(tokenizer.start_ids, with_special=True)
    return any(template.startswith(start) for template in task.templates or ())


def has_current_tokenizer(source: SourceSettings | None, doubles_start: bool | None) -> bool:
    """Return whether an arm's record shows that its base's tokenizer is read as it is today."""
    return source is not None and doubles_start is False


def must_keep_tokenizer(arm: str, stored: Tokenizer) -> bool:
    """Return whether an arm must go on with its stored tokenizer, and warn of that one's faults.

    Before format 5, the base's tokenizer.json was read without transformers, so it has no source.
    """
    if stored.doubles_start:
        logger.warning("Arm %s goes on as it was begun, with two start tokens.", arm)
    if not stored.source and stored.alters_prompts:
        logger.warning(
            "Arm %s goes on as it was begun, but its tokenizer puts a space before each "
            "number or a token after each prompt. A new arm would not.",
            arm,
        )
    return stored.doubles_start or not stored.source


def partially_edited_tokens(forms: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the number tokens that edits changed before records had `edits_reach_all`."""
    return {form: ids[: len(ids) // 10 * 10] for form, ids in forms.items()}


def read_sharded_items(path: Path, names: list[str]) -> dict[str, Any]:
    """Return the position, the weights and, if it is named, the optimiser's state.

    In formats 2 to 5, several processes wrote a checkpoint as safetensors files named
    TABLE-PROCESS-N.safetensors, with an index. Each file holds blocks of weights. A block's key is
    JSON: the weight's name, and the position of the block's first entry in that weight.
    """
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
    ordered = [blocks[start] for start in starts]
    # A weight is split along one axis at most.
    return np.concatenate(ordered, np.argmax(starts[-1])) if len(ordered) > 1 else ordered[0]


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())
