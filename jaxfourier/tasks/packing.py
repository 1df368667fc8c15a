"""Lays a batch of prompts out as rows: one for each node of their prefix tree.

Attention is causal, so prompts that share a prefix share its states. Rows stand in depth-first
order. A row's descendants then follow it directly, which gives two things: one integer per row
describes the ancestor mask, and a block of consecutive rows needs no keys from outside but the
ancestors of its first row. Attention therefore costs time linear in the batch.

The layout functions take NumPy or JAX arrays, so training can pack its batches on the device.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.tasks.tokenizer import PADDING, Prompts

NO_ROW = -1
# Smaller blocks waste less of the mask, and larger ones gather fewer ancestors.
BLOCK_ROWS = 40

AnyArray = np.ndarray | Array
Batches = Int[AnyArray, "batches prompts length"]


class PackedBatch(NamedTuple):
    """One batch laid out as rows, or a stack of such batches along the leading axes."""

    tokens: Int[AnyArray, "*batches rows"]
    positions: Int[AnyArray, "*batches rows"]
    subtree_ends: Int[AnyArray, "*batches rows"]
    """Row i attends to row j when j <= i < subtree_ends[j]."""
    block_ancestors: Int[AnyArray, "*batches blocks ancestors"]
    """The earlier rows that each block attends to, padded with NO_ROW."""
    paths: Int[AnyArray, "*batches prompts length"]
    """The row of each token of each prompt, padded with NO_ROW."""
    queries: Int[AnyArray, "*batches prompts queries"] | None = None
    """The rows at which each prompt predicts its answer. If None, that is the prompt's last row."""
    features: Float[AnyArray, "*batches rows features"] | None = None
    """What the number encoding adds to the leading entries of each row's embedding."""


class Origins(NamedTuple):
    """The location of a microbatch's rows and prompts in the layout of the whole batch."""

    rows: Int[AnyArray, "*batches rows"]
    prompts: Int[AnyArray, "*batches prompts"]
    block_rows: Int[AnyArray, "*batches"]
    """The number of rows in each block of the whole batch."""
    ancestors: Int[AnyArray, "*batches"]
    """The number of slots for ancestors in each block of the whole batch."""


def pad(batches: Batches) -> PackedBatch:
    """Lay out batches in the plain way, which is the reference: one block for each prompt.

    The padding may be on either side. It attends only to itself, and no token attends to it.
    """
    xp = namespace(batches)
    count, prompts, length = batches.shape
    rows = xp.arange(prompts * length, dtype=np.int32).reshape(prompts, length)
    is_token = batches != PADDING
    positions = xp.maximum(xp.cumsum(is_token, axis=-1, dtype=np.int32) - 1, 0)
    return PackedBatch(
        tokens=xp.maximum(batches, 0).reshape(count, -1).astype(np.int32),
        positions=positions.reshape(count, -1),
        subtree_ends=xp.where(is_token, rows[:, :1] + length, rows + 1).reshape(count, -1),
        block_ancestors=xp.zeros((count, prompts, 0), np.int32),
        paths=xp.where(is_token, rows, NO_ROW),
    )


def pad_one(
    tokens: Int[AnyArray, "prompts length"],
    features: Float[AnyArray, "prompts length features"] | None = None,
) -> PackedBatch:
    """Lay out a single batch as `pad` does."""
    rows = jax.tree.map(lambda field: field[0], pad(tokens[None]))
    return rows if features is None else rows._replace(features=features.reshape(tokens.size, -1))


def pack(
    batches: Batches,
    capacity: int | None = None,
    ranks: Int[AnyArray, "batches prompts"] | None = None,
) -> PackedBatch:
    """Pack each batch as a prefix tree.

    Args:
        batches: Token ids, padded on the right.
        capacity: The number of rows. By default it is what the largest batch needs. For JAX
            arrays it must be given, and is not checked: use `worst_case_rows`.
        ranks: The prompts' `lexicographic_ranks`, which are faster to sort than the prompts.

    Raises:
        ValueError: If a batch of NumPy arrays needs more than `capacity` rows.
    """
    xp = namespace(batches)
    count, prompts, length = batches.shape
    order, ordered, is_new = _find_nodes(batches, ranks)
    rows_so_far = xp.cumsum(is_new.reshape(count, -1), axis=1, dtype=np.int32).reshape(is_new.shape)
    if xp is np:
        needed = int(rows_so_far.max())
        if capacity is not None and needed > capacity:
            raise ValueError(f"A batch needs {needed} rows, and the capacity is {capacity}.")
        capacity = capacity or needed
    assert capacity
    blocks = math.ceil(capacity / max(BLOCK_ROWS, length))
    block_rows = math.ceil(capacity / blocks)

    # A shared token has the row of the latest prompt that made a node at its position.
    new_rows = xp.where(is_new, rows_so_far - 1, NO_ROW)
    paths = xp.where(ordered == PADDING, NO_ROW, _running_maximum(new_rows, axis=1))

    zeros = xp.zeros((count, blocks * block_rows), np.int32)
    token_indices = xp.arange(prompts * length, dtype=np.int32).reshape(prompts, length)
    first_token_indices = _scatter_maximum(zeros, new_rows, token_indices)
    first_prompts, positions = first_token_indices // length, first_token_indices % length
    tokens = _scatter_maximum(zeros, new_rows, ordered)
    # Spare rows attend to themselves alone. A node's subtree ends with its last prompt.
    leaf_ends = zeros + xp.arange(1, blocks * block_rows + 1, dtype=np.int32)
    subtree_ends = _scatter_maximum(leaf_ends, paths, rows_so_far[..., -1:])

    depth = length - 1 if blocks > 1 else 0
    first_paths = xp.take_along_axis(paths, first_prompts[:, ::block_rows, None], axis=1)[
        ..., :depth
    ]
    is_ancestor = xp.arange(depth) < positions[:, ::block_rows, None]
    return PackedBatch(
        tokens=tokens,
        positions=positions,
        subtree_ends=subtree_ends,
        block_ancestors=xp.where(is_ancestor, first_paths, NO_ROW),
        paths=xp.take_along_axis(paths, xp.argsort(order)[..., None], axis=1),
    )


def with_queries(
    rows: PackedBatch, targets: Int[AnyArray, "*batches prompts queries"]
) -> PackedBatch:
    """Return the batch with its `queries`: the last rows of each prompt, one for each target.

    A target that is padding repeats the prompt's last row.
    """
    xp = namespace(rows.paths)
    lengths, counts = ((ids >= 0).sum(axis=-1, keepdims=True) for ids in (rows.paths, targets))
    positions = xp.minimum(lengths - counts + xp.arange(targets.shape[-1]), lengths - 1)
    return rows._replace(queries=xp.take_along_axis(rows.paths, positions, axis=-1))


def find_origins(
    whole: PackedBatch, microbatches: PackedBatch, places: Int[AnyArray, "microbatches prompts"]
) -> Origins:
    """Return where the rows and prompts of each microbatch lie in its whole batch.

    Args:
        whole: The undivided batches.
        microbatches: The microbatches of the first batch, then those of the second, and so on.
        places: For each microbatch, the indices of its prompts in the whole batch.
    """
    xp = namespace(whole.paths)
    paths = whole.paths[:, places].reshape(microbatches.paths.shape)
    rows = _scatter_maximum(xp.zeros_like(microbatches.tokens), microbatches.paths, paths)
    count, blocks, ancestors = whole.block_ancestors.shape
    return Origins(
        rows=rows,
        prompts=xp.tile(places.astype(np.int32), (count, 1)),
        block_rows=xp.full(len(rows), whole.tokens.shape[1] // blocks, np.int32),
        ancestors=xp.full(len(rows), ancestors, np.int32),
    )


def joined(rows: PackedBatch) -> PackedBatch:
    """Concatenate a stack of batches. Each batch still numbers its own rows from 0."""
    return PackedBatch(*(np.concatenate(field) for field in rows if field is not None))


def worst_case_rows(prompts: Prompts, batch_size: int) -> int:
    """Return the most rows that any batch drawn from `prompts` can need.

    Each prompt, longest first, claims the nodes on its path that are still free. The largest claims
    add up to the largest union of paths. The result depends on no seed, so all runs share one
    shape.
    """
    prompts = prompts[np.argsort((prompts == PADDING).sum(axis=1), kind="stable")]
    claims = np.zeros(len(prompts), np.int64)
    nodes = np.zeros(len(prompts), np.int64)
    for column in prompts.T:
        keys = nodes * (int(column.max()) + 2) + column - PADDING
        _, claimants, nodes = np.unique(keys, return_index=True, return_inverse=True)
        claims[claimants] += column[claimants] != PADDING
    return int(np.sort(claims)[-batch_size:].sum())


def count_nodes(batches: Batches) -> Int[np.ndarray, " batches"]:
    return np.sum(_find_nodes(batches)[2], axis=(1, 2))


def sorted_batches(prompts: Prompts, batch_size: int) -> Int[np.ndarray, "batches batch_size"]:
    """Return indices that batch similar prompts together. Repeats fill the last batch."""
    order = np.lexsort(prompts.T[::-1])
    return np.pad(order, (0, -len(order) % batch_size), mode="edge").reshape(-1, batch_size)


def lexicographic_ranks(prompts: Prompts) -> Int[np.ndarray, " prompts"]:
    """Return each prompt's place in sorted order. Equal prompts have the same rank."""
    order = np.lexsort(prompts.T[::-1])
    differs = (prompts[order[1:]] != prompts[order[:-1]]).any(axis=1)
    ranks = np.zeros(len(prompts), np.int32)
    ranks[order[1:]] = np.cumsum(differs)
    return ranks


def namespace(array: AnyArray) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def _find_nodes(
    batches: Batches, ranks: Int[AnyArray, "batches prompts"] | None = None
) -> tuple[Int[AnyArray, "batches prompts"], Batches, Bool[AnyArray, "batches prompts length"]]:
    """Sort each batch, and mark the tokens whose prefix the prompt before does not have."""
    xp = namespace(batches)
    order = xp.lexsort(xp.moveaxis(batches, -1, 0)[::-1] if ranks is None else ranks[None])
    ordered = xp.take_along_axis(batches, order[..., None], axis=1)
    before = xp.concatenate([xp.full_like(ordered[:, :1], PADDING), ordered[:, :-1]], axis=1)
    has_diverged = xp.cumsum(ordered != before, axis=-1, dtype=np.int32) > 0
    return order, ordered, has_diverged & (ordered != PADDING)


def _running_maximum(values: AnyArray, axis: int) -> AnyArray:
    if isinstance(values, np.ndarray):
        return np.maximum.accumulate(values, axis=axis)
    return jax.lax.cummax(values, axis=axis)


def _scatter_maximum(
    initial: Int[AnyArray, "batches rows"], rows: Batches, values: AnyArray
) -> Int[AnyArray, "batches rows"]:
    """Raise each named row of `initial` to the largest of its values. NO_ROW names no row."""
    xp = namespace(initial)
    index = xp.arange(len(initial))[:, None, None], rows
    # NO_ROW indexes the last row, where the lowest integer changes nothing.
    values = xp.where(rows == NO_ROW, np.iinfo(np.int32).min, values.astype(np.int32))
    if not isinstance(initial, np.ndarray):
        return initial.at[index].max(values)
    result = initial.copy()
    np.maximum.at(result, index, values)
    return result
