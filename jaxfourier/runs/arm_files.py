"""What an arm's checkpoints need to become whole models: the tokenizer and the untrained rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int
from safetensors import SafetensorError

from jaxfourier.models.embeddings import random_embedding
from jaxfourier.models.model import Model, Training
from jaxfourier.models.weights import EMBEDDING
from jaxfourier.runs.files import damaged, read_bytes, write_file
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.run import Run
from jaxfourier.tasks.tokenizer import Tokenizer

_TOKENIZER = "tokenizer.json"
_EMBEDDING = "embedding.safetensors"


def write_arm_files(
    folder: RunFolder,
    arm: str,
    tokenizer: Tokenizer,
    trained_tokens: Int[np.ndarray, " rows"],
    initial: Float[np.ndarray, "vocabulary width"] | None,
) -> None:
    """`initial` is the embedding that all seeds start from, or None if each draws its own."""
    tensors = {"trained_tokens": trained_tokens}
    if initial is not None and len(trained_tokens) < len(initial):
        tensors["initial"] = initial
    write_file(folder.path / arm / _TOKENIZER, tokenizer.to_json())
    write_file(folder.path / arm / _EMBEDDING, safetensors.numpy.save(tensors))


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
    config = record.decoder
    trained = tensors["trained_tokens"]
    if len(trained) == config.vocabulary:
        embedding = np.empty_like(weights[EMBEDDING])
    elif "initial" in tensors:
        embedding = tensors["initial"] * np.float32(position.untrained_row_scale)
    else:
        embedding = random_embedding(config.vocabulary, config.width, run.seed, arm.model.init_std)
        embedding *= np.float32(position.untrained_row_scale)
    embedding[trained] = weights[EMBEDDING]
    weights |= {EMBEDDING: embedding}
    status = run.standing().status if run.has_ended else "unfinished"
    stopped_early = status == "finished" and step == run.standing().step < record.total_steps
    trained_on = arm.task, arm.train.head, record.data_hash
    training = Training(run.arm, run.seed, step, status, *trained_on, stopped_early)
    tokenizer = partial(read_tokenizer, folder, run.arm)
    return Model(run.name, config, weights, tokenizer, training, devices, arm.task.modulus)
