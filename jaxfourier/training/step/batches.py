"""Builds batches from the indices of their examples.

Evaluation batches are built once, on the host. Training batches are built on the device, from a
copy of the training set that stays there, so the host only has to shuffle indices.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import AnyArray, Origins, PackedBatch
from jaxfourier.tasks.tokenizer import PADDING

NO_EXAMPLE = -1
"""The index that fills a short batch."""


class Sequences(NamedTuple):
    """The examples of one split, and the tables that turn their token ids into model inputs."""

    inputs: Int[AnyArray, "examples length"]
    classes: Int[AnyArray, "examples targets"]
    """What the model must predict, as rows of the output layer. It is padded like the inputs."""
    ranks: Int[AnyArray, " examples"]
    """The index of each input in sorted order."""
    embedding_rows: Int[AnyArray, " token_ids"]
    features: Float[AnyArray, "token_ids features"] | None


class Batch(NamedTuple):
    """The inputs and targets of a batch.

    The last of the leading axes runs over the microbatches, each of which is packed separately.
    """

    rows: PackedBatch
    answers: Int[AnyArray, "*microbatches prompts targets"]
    counted: Float[AnyArray, "*microbatches prompts targets"]
    """1 for a real target.

    It is 0 past the end of an answer, and for a repeated prompt that only fills a short batch.
    """
    origins: Origins | None
    """Where each microbatch lies in the whole batch. Dropout needs this if there are several."""


@dataclass(frozen=True)
class BatchShape:
    """The sizes and options for which the packing of training batches is compiled."""

    microbatch_prompts: int
    microbatch_rows: int | None
    """The number of rows of a packed microbatch, or None if prompts are padded instead."""
    whole_rows: int | None
    """The number of rows of the undivided batch, on which dropout's masks are defined."""
    has_queries: bool
    has_origins: bool


def training_batches(
    shape: BatchShape,
    sequences: Sequences,
    order: Int[AnyArray, "steps batch_size"],
    microbatches: Int[AnyArray, " microbatches"],
) -> Batch:
    """Return some of the microbatches of each step.

    Args:
        shape: The sizes of the result.
        sequences: The training set.
        order: The examples of each step. A short batch ends in NO_EXAMPLE.
        microbatches: The numbers of the microbatches to build.

    Returns:
        Arrays whose leading axes are (steps, microbatches).
    """
    xp = packing.namespace(order)
    size = shape.microbatch_prompts
    counted = order != NO_EXAMPLE
    order = xp.where(counted, order, order[:, :1])
    prompt_indices = microbatches[:, None] * size + xp.arange(size)
    is_inside = prompt_indices < order.shape[1]
    prompt_indices = xp.where(is_inside, prompt_indices, 0)
    batches = build_batches(
        sequences,
        order[:, prompt_indices].reshape(-1, size),
        (counted[:, prompt_indices] & is_inside).reshape(-1, size),
        shape.microbatch_rows,
        shape.has_queries,
    )
    if shape.has_origins:
        whole_batch = _lay_out(sequences, order, shape.whole_rows)
        batches = batches._replace(
            origins=packing.find_origins(whole_batch, batches.rows, prompt_indices)
        )
    return group_microbatches(batches, len(microbatches))


def build_batches(
    sequences: Sequences,
    order: Int[AnyArray, "batches prompts"],
    counted: Bool[AnyArray, "batches prompts"],
    capacity: int | None,
    has_queries: bool,
) -> Batch:
    """Return a batch for each row of `order`: packed into `capacity` rows, or else padded."""
    rows = _lay_out(sequences, order, capacity)
    classes = sequences.classes[order]
    features = None if sequences.features is None else sequences.features[rows.tokens]
    rows = rows._replace(tokens=sequences.embedding_rows[rows.tokens], features=features)
    if has_queries:
        rows = packing.with_queries(rows, classes)
    is_target = counted[..., None] & (classes != PADDING)
    return Batch(
        rows=rows, answers=classes.clip(0), counted=is_target.astype(np.float32), origins=None
    )


def group_microbatches(batches: Batch, size: int) -> Batch:
    """Make a batch of every `size` consecutive microbatches."""
    return jax.tree.map(lambda row: row.reshape(len(row) // size, size, *row.shape[1:]), batches)


def _lay_out(
    sequences: Sequences, order: Int[AnyArray, "batches prompts"], capacity: int | None
) -> PackedBatch:
    inputs = sequences.inputs[order]
    if capacity is None:
        return packing.pad(inputs)
    return packing.pack(inputs, capacity, sequences.ranks[order])
