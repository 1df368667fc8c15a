"""Batches in which only the last tokens of each prompt are run, after the others were cached.

A clean and a corrupt prompt have the same states up to their first difference. So an analysis that
runs them many times reads that prefix once, and repeats only the rest.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import PaddedBatch, batches, one_batch
from jaxfourier.inference.forward import KVCaches, forward
from jaxfourier.inference.model import Model
from jaxfourier.inference.running import left_pad
from jaxfourier.tasks.packing import NO_ROW
from jaxfourier.tasks.tokenizer import PADDING, Prompts


class SuffixBatch(NamedTuple):
    """The last tokens of some prompts, and the keys and values of the tokens before them."""

    indices: Int[np.ndarray, " _counted"]
    filled_indices: Int[np.ndarray, " prompts"]
    """The indices of the prompts, followed by those of the repeats that fill up the batch."""
    versions: list[PaddedBatch]
    cache: KVCaches


def suffix_batches(
    model: Model, versions: Sequence[Prompts], length: int, size: int
) -> Iterator[SuffixBatch]:
    """Yield batches of the last `length` tokens of each prompt, padded on the left.

    Args:
        model: Each of its devices takes an equal share of a batch.
        versions: One or more versions of the prompts, which differ only in those last tokens.
        length: The number of tokens that are not cached.
        size: The most prompts for one device. They may have 4,096 such tokens in all.
    """
    first = versions[0]
    prefix_lengths = (first != PADDING).sum(axis=1) - length
    # Every prompt keeps a token in the tree, so that no tree is empty. Its path leaves that out.
    columns = np.arange(max(1, prefix_lengths.max()))
    in_tree = columns < np.maximum(prefix_lengths, 1)[:, None]
    prefixes = np.where(in_tree, first[:, : len(columns)], PADDING)
    for batch in batches(model, prefixes, "tree", size):
        rows = batch.filled_indices
        inputs = [one_batch(model, left_pad(tokens[rows])[:, -length:]) for tokens in versions]
        cache: KVCaches = ()
        if prefix_lengths.max() > 0:
            _, captured = forward(model, batch.inputs, decoding.CACHED, needs_stream=False)
            cache = decoding.kv_cache(captured, model.config.layers)
            is_cached = columns < prefix_lengths[rows, None]
            paths = model.shard_batch(np.where(is_cached, to_host(batch.inputs.paths), NO_ROW))
            inputs = [version._replace(cache_paths=paths) for version in inputs]
        yield SuffixBatch(batch.indices, rows, inputs, cache)
