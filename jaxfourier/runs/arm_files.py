"""Writes and reads the files that an arm's runs share, such as the tokenizer and untrained rows.

A checkpoint needs them to become a whole model.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int
from pydantic import TypeAdapter

from jaxfourier.errors import InputError
from jaxfourier.models.embedding.edits import EditEffect
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, Weights
from jaxfourier.runs import integrity, migrations
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.integrity import EDITS, EMBEDDING_FILE, TOKENIZER
from jaxfourier.storage import write_file
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.tokenizer import Tokenizer

# The weights with a row for each token, and the keys of their initial values in that file.
STARTS = {EMBEDDING: "initial", HEAD: "initial_head", HEAD_BIAS: "initial_head_bias"}


def write_arm_files(
    folder: RunFolder,
    arm: str,
    tokenizer: Tokenizer,
    trained_tokens: Int[np.ndarray, " rows"],
    head_tokens: Int[np.ndarray, " head_rows"],
    shared_start: Weights,
    effects: Sequence[EditEffect],
) -> None:
    """Write the arm's tokenizer, its token rows, the effects of its edits, and their checksums.

    Each seed draws for itself the initial weights that `shared_start` lacks.
    """
    tensors = {"trained_tokens": trained_tokens}
    if not np.array_equal(head_tokens, trained_tokens):
        tensors["head_tokens"] = head_tokens
    tensors |= starts_to_keep(shared_start, trained_tokens, head_tokens)
    files = {
        TOKENIZER: tokenizer.to_json().encode(),
        EMBEDDING_FILE: safetensors.numpy.save(tensors),
    }
    if effects:
        files[EDITS] = (json.dumps(list(map(asdict, effects)), indent=2) + "\n").encode()
    for name, content in files.items():
        write_file(folder.path / arm / name, content)
    integrity.write_arm_checksums(folder.path / arm, files)


def starts_to_keep(
    start: Weights,
    trained_tokens: Int[np.ndarray, " rows"],
    head_tokens: Int[np.ndarray, " head_rows"],
) -> Weights:
    """Return the initial weights of which checkpoints lack some rows, by their keys in a file."""
    return {
        STARTS[name]: initial
        for name, initial in start.items()
        if len(trained_tokens if name == EMBEDDING else head_tokens) < len(initial)
    }


def are_readable(folder: RunFolder, arm: str, has_edits: bool) -> bool:
    try:
        read_tokenizer(folder, arm)
        read_arm_tensors(folder, arm)
        if has_edits:
            read_edit_effects(folder, arm)
    except InputError:
        return False
    return True


def read_edit_effects(folder: RunFolder, arm: str) -> list[EditEffect]:
    return _read(folder, arm, EDITS, TypeAdapter(list[EditEffect]).validate_json)


def read_tokenizer(folder: RunFolder, arm: str) -> Tokenizer:
    record = folder.arm_record(arm)
    parse = partial(Tokenizer.from_json, f"arm {arm}", source=record.source)
    tokenizer: Tokenizer = _read(folder, arm, TOKENIZER, parse)
    task = folder.arm(arm).task
    tokenizer.doubles_start = migrations.doubles_start_token(record.doubles_start, tokenizer, task)
    return tokenizer


def task_tokenizer(folder: RunFolder, arm: str) -> NumberEncoding:
    """Return the arm's tokenizer, with the number encoding of the arm's task."""
    return encoding_for(folder.arm(arm).task, read_tokenizer(folder, arm))


def read_arm_tensors(folder: RunFolder, arm: str) -> dict[str, np.ndarray]:
    return _read(folder, arm, EMBEDDING_FILE, safetensors.numpy.load)


def _read(folder: RunFolder, arm: str, name: str, parse: Callable[[bytes], Any]) -> Any:
    path = folder.path / arm / name
    content = integrity.read_arm_file(path)
    try:
        return parse(content)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise integrity.damaged_arm_file(path, error) from error
