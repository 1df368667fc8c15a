"""Divides prompts into batches, and lays them out on the devices. Every pass gets them here."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.inference.model import Model
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import LastTokens
from jaxfourier.tasks import packing
from jaxfourier.tasks.encodings.base import TokenTable
from jaxfourier.tasks.packing import NO_ROW, AnyArray, PackedBatch
from jaxfourier.tasks.tokenizer import PADDING, Prompts

MAX_BATCH_PROMPTS = 512
# Larger batches share more prefixes. Past this many layers times width, memory matters more.
_LARGE_MODEL = 16_384
_MAX_BATCH_TOKENS = 8_192
_MAX_MICROBATCH_TOKENS = 4_096
_ROUNDED_ROWS = 64

Layout = Literal["tree", "prefill", "padded", "by_length"]
"""How a batch is laid out.

- "tree": similar prompts go together, with one row for each distinct prefix.
- "prefill": the same for all but the last token of each prompt, which is kept apart.
- "padded": the prompts as they are and in their order, with a row for each token and its padding.
- "by_length": padded, with prompts of similar length together and their `SharedPrefixes`.
"""


class SharedPrefixes(NamedTuple):
    """The rows of a padded batch that have the same prefix, and therefore the same states."""

    distinct: Int[AnyArray, " distinct"]
    """One row for each distinct prefix."""
    indices: Int[AnyArray, " rows"]
    """For each row, the index of its prefix in `distinct`."""


class PaddedBatch(NamedTuple):
    """Prompts with a row for each token. Their activations are (prompts, length, ...)."""

    tokens: Int[AnyArray, "prompts length"]
    """The token ids. The padding may be on either side."""
    features: Float[AnyArray, "prompts length features"] | None = None
    targets: Int[AnyArray, "prompts targets"] | None = None
    """If given, each prompt answers at its last rows, with one row for each target."""
    shared: SharedPrefixes | None = None
    cache_paths: Int[AnyArray, "prompts earlier"] | None = None
    """If the tokens go on from earlier ones, the rows of those in the key-value cache."""


class Batch(NamedTuple):
    """One batch on the devices, and the prompts that it came from."""

    indices: Int[np.ndarray, " _counted"]
    """The indices of the prompts that the batch holds."""
    filled_indices: Int[np.ndarray, " prompts"]
    """The same indices, followed by those of the repeated prompts that fill up the batch."""
    inputs: Any
    """A `PaddedBatch` or a `PackedBatch` on the devices. Each device has a tree of its own."""
    last_tokens: LastTokens | None = None


def default_batch_size(config: TransformerConfig, length: int) -> int:
    """Return the most prompts of this length that one device takes at a time."""
    is_large = config.layers * config.width > _LARGE_MODEL
    return max(1, min(MAX_BATCH_PROMPTS // (2 if is_large else 1), _MAX_BATCH_TOKENS // length))


def microbatch_count(prompts: int, length: int) -> int:
    """Return in how many parts a device runs a padded batch, so that its memory is bounded."""
    return math.ceil(prompts / max(1, _MAX_MICROBATCH_TOKENS // length))


def batches(
    model: Model, prompts: Prompts, layout: Layout, size: int | None = None, shrink: bool = True
) -> Iterator[Batch]:
    """Yield batches of equal size, so that they share a compilation. Each is built when needed.

    Args:
        model: Each of its devices takes an equal share of a batch.
        prompts: Token ids.
        layout: See `Layout`.
        size: The most prompts for one device. The default is `default_batch_size`.
        shrink: Whether batches may be smaller than `size`, to need fewer repeats.
    """
    if not len(prompts):
        return
    ids, table = model.index_prompts(prompts)
    size = max(1, size or default_batch_size(model.config, ids.shape[1]))
    shares = _shares(model.mesh.size, ids, layout, size, shrink)
    laid_out: Iterator[tuple[Any, LastTokens | None]]
    if layout in ("tree", "prefill"):
        laid_out = _trees(ids, shares, table, separate_last=layout == "prefill")
    else:
        laid_out = ((_padded(ids[by_device], table, layout), None) for by_device in shares)
    for number, (inputs, last_tokens) in enumerate(laid_out):
        filled = shares[number].ravel()
        counted = filled[: max(0, len(prompts) - number * len(filled))]
        inputs, last_tokens = model.shard_batch((inputs, last_tokens))
        yield Batch(indices=counted, filled_indices=filled, inputs=inputs, last_tokens=last_tokens)


def one_batch(model: Model, prompts: Prompts) -> PaddedBatch:
    """Return all the prompts as one padded batch. Repeats of the last one fill the devices."""
    [batch] = batches(model, prompts, "padded", len(prompts))
    return batch.inputs


def _shares(
    devices: int, ids: Prompts, layout: Layout, size: int, shrink: bool
) -> Int[np.ndarray, "batches devices share"]:
    """Return the indices of the prompts that each device takes in each batch."""
    count, length = ids.shape
    if shrink:
        size = math.ceil(count / math.ceil(count / (devices * size)) / devices)
    if layout in ("padded", "by_length"):
        size += -size % microbatch_count(size, length)
    lengths = [(ids != PADDING).sum(axis=1)] if layout == "by_length" else []
    order = np.arange(count) if layout == "padded" else np.lexsort([*ids.T[::-1], *lengths])
    return np.pad(order, (0, -count % (devices * size)), "edge").reshape(-1, devices, size)


def _trees(
    ids: Prompts, shares: Int[np.ndarray, "_ _ _"], table: TokenTable | None, separate_last: bool
) -> Iterator[tuple[PackedBatch, LastTokens | None]]:
    last = (ids != PADDING).sum(axis=1, dtype=np.int32) - 1
    in_tree = ids
    if separate_last:
        # A prompt of one token keeps it, so that no tree is empty. It is left out of the path.
        in_tree = np.where(np.arange(ids.shape[1]) < np.maximum(last, 1)[:, None], ids, PADDING)
    capacity = max(int(packing.count_nodes(in_tree[by_device]).max()) for by_device in shares)
    capacity += -capacity % packing.BLOCK_ROWS  # Lets similar calls share a compilation.
    for by_device in shares:
        trees = _apply_token_table(
            packing.joined(packing.pack(in_tree[by_device], capacity)), table
        )
        if not separate_last:
            yield trees, None
            continue
        chosen = by_device.ravel()
        paths = np.array(trees.paths)
        paths[np.arange(len(paths)), last[chosen]] = NO_ROW
        yield (
            trees,
            _apply_token_table(LastTokens(ids[chosen, last[chosen]], last[chosen], paths), table),
        )


def _padded(
    by_device: Int[np.ndarray, "devices share length"], table: TokenTable | None, layout: Layout
) -> PaddedBatch:
    shared = None
    if layout == "by_length":
        by_device = by_device[..., (by_device != PADDING).any(axis=(0, 1))]
        shared = _shared_prefixes(by_device)
    return _apply_token_table(PaddedBatch(np.concatenate(by_device), shared=shared), table)


def _apply_token_table(inputs: Any, table: TokenTable | None) -> Any:
    """Replace the ids by their rows of the embedding, and add their features."""
    if table is None:
        return inputs
    ids = np.maximum(inputs.tokens, 0)
    rows = np.where(inputs.tokens == PADDING, PADDING, table.rows[ids])
    return inputs._replace(tokens=rows, features=table.features[ids])


def _shared_prefixes(by_device: Int[np.ndarray, "devices share length"]) -> SharedPrefixes:
    _, share, length = by_device.shape
    is_before = np.tri(length, dtype=bool)
    distinct, indices = [], []
    for tokens in by_device:
        prefixes = np.where(is_before, tokens[:, None], PADDING - 1).reshape(tokens.size, -1)
        _, firsts, inverse = np.unique(prefixes, axis=0, return_index=True, return_inverse=True)
        distinct.append(firsts)
        indices.append(inverse.ravel())
    most_distinct = max(map(len, distinct))
    count = min(
        share * length, most_distinct + -most_distinct % _ROUNDED_ROWS
    )  # Rounded up, to share compilations.
    return SharedPrefixes(
        np.concatenate([np.resize(rows, count) for rows in distinct]), np.concatenate(indices)
    )
