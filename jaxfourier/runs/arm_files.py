"""What an arm's checkpoints need to become whole models: the tokenizer and the untrained rows."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int
from safetensors import SafetensorError

from jaxfourier.models.embedding_edits import EditEffect
from jaxfourier.models.embeddings import random_embedding
from jaxfourier.models.model import Model, Training
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, Weights, random_head
from jaxfourier.runs.files import damaged, read_bytes, read_json, write_file, write_json
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.logs import parse
from jaxfourier.runs.run import Run
from jaxfourier.tasks.tokenizer import Tokenizer

_TOKENIZER = "tokenizer.json"
_EDITS = "edits.json"
_EMBEDDING = "embedding.safetensors"
# The weights with a row for each token, and the keys of their initial values in that file.
_STARTS = {EMBEDDING: "initial", HEAD: "initial_head", HEAD_BIAS: "initial_head_bias"}


def write_arm_files(
    folder: RunFolder,
    arm: str,
    tokenizer: Tokenizer,
    trained_tokens: Int[np.ndarray, " rows"],
    head_tokens: Int[np.ndarray, " head_rows"],
    shared_start: Weights,
) -> None:
    """Each seed draws for itself what `shared_start` lacks."""
    tensors = {"trained_tokens": trained_tokens}
    if not np.array_equal(head_tokens, trained_tokens):
        tensors["head_tokens"] = head_tokens
    for name, initial in shared_start.items():
        if len(trained_tokens if name == EMBEDDING else head_tokens) < len(initial):
            tensors[_STARTS[name]] = initial
    write_file(folder.path / arm / _TOKENIZER, tokenizer.to_json())
    write_file(folder.path / arm / _EMBEDDING, safetensors.numpy.save(tensors))


def write_edit_effects(folder: RunFolder, arm: str, effects: Sequence[EditEffect]) -> None:
    if effects:
        write_json(folder.path / arm / _EDITS, list(map(asdict, effects)))


def read_edit_effects(folder: RunFolder, arm: str) -> list[EditEffect]:
    path = folder.path / arm / _EDITS
    return [parse(EditEffect, effect, path) for effect in read_json(path)]


def read_tokenizer(folder: RunFolder, arm: str) -> Tokenizer:
    path = folder.path / arm / _TOKENIZER
    content = read_bytes(path)
    try:
        return Tokenizer.from_json(f"arm {arm}", content)
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, error) from error


def load_model(
    folder: RunFolder, run: Run, step: int | None = None, devices: Sequence[Any] | None = None
) -> Model:
    """The run's model at a saved step, over the tokenizer's whole vocabulary."""
    step = run.saved_step(step)
    position, weights = run.checkpoints.restore_weights(step)

    path = folder.path / run.arm / _EMBEDDING
    try:
        tensors = safetensors.numpy.load(read_bytes(path))
    except SafetensorError as error:
        raise damaged(path, error) from error
    record, arm = folder.arm_record(run.arm), folder.arm(run.arm)
    config, std = record.decoder, arm.model.init_std
    drawn = {
        EMBEDDING: lambda: random_embedding(config.vocabulary, config.width, run.seed, std),
        HEAD: lambda: random_head(config, run.seed, std)[HEAD],
        HEAD_BIAS: lambda: np.zeros(config.vocabulary, np.float32),
    }
    for name in weights.keys() & _STARTS:
        trained = tensors["trained_tokens"]
        trained = trained if name == EMBEDDING else tensors.get("head_tokens", trained)
        if len(trained) == config.vocabulary:
            whole = np.empty_like(weights[name])
        else:
            is_frozen = name == EMBEDDING and arm.embedding.frozen
            scale = np.float32(1 if is_frozen else position.untrained_row_scale)
            whole = scale * (tensors[_STARTS[name]] if _STARTS[name] in tensors else drawn[name]())
        whole[trained] = weights[name]
        weights[name] = whole
    status = run.standing().status if run.has_ended else "unfinished"
    is_final = status == "finished" and step == run.standing().step
    ending = is_final, is_final and step < record.total_steps
    trained_on = arm.task, arm.train.head, record.data_hash
    training = Training(run.arm, run.seed, step, status, *trained_on, *ending)
    tokenizer = partial(read_tokenizer, folder, run.arm)
    return Model(
        run.name, config, weights, tokenizer, training, devices, arm.task.modulus, arm.start
    )
