"""Causal self-attention over the rows of a prefix tree."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.layers import Linear, Numerics
from jaxfourier.models.rotary import rotated
from jaxfourier.models.sites import Layer, Tap
from jaxfourier.tasks.packing import NO_ROW, Rows

_einsum = partial(jnp.einsum, precision="highest")


class Earlier(NamedTuple):
    """What one layer has kept of tokens that have been read already."""

    keys: Float[Array, "rows key_width"]
    values: Float[Array, "rows key_width"]


class LastTokens(NamedTuple):
    """One row for each prompt, whose earlier tokens have been read already."""

    tokens: Int[np.ndarray | Array, " prompts"]
    positions: Int[np.ndarray | Array, " prompts"]
    paths: Int[np.ndarray | Array, "prompts length"]
    """As in Rows, where these rows follow the earlier ones."""


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.query = Linear(config.width, config.query_width, config.attention_bias)
        self.key = Linear(config.width, config.key_width, config.attention_bias)
        self.value = Linear(config.width, config.key_width, config.attention_bias)
        self.output = Linear(config.query_width, config.width, config.attention_bias)
        self.config = config

    def __call__(
        self,
        state: Float[Array, "rows width"],
        rows: Rows | LastTokens,
        layer: Layer,
        answers_only: bool,
        numerics: Numerics,
        tap: Tap,
        earlier: Earlier | None,
        preamble: Earlier | None,
    ) -> Float[Array, "queries width"]:
        """Attend from every row, block by block, or from each prompt's last row to its path.

        Last tokens come with their `earlier` ones. A `preamble` stands before every prompt.
        """
        positions = jnp.asarray(rows.positions)
        keys = tap("key", layer, self._turned(self.key(state, numerics), positions))
        values = tap("value", layer, self.value(state, numerics))
        if answers_only:
            state, positions = state[answer_rows(rows)], positions[answer_rows(rows)]
        queries = self._turned(self.query(state, numerics), positions)
        if earlier:
            keys = jnp.concatenate([earlier.keys, keys])
            values = jnp.concatenate([earlier.values, values])
        if answers_only or isinstance(rows, LastTokens):
            queries, keys, values = queries[:, None], keys[rows.paths], values[rows.paths]
            visible = jnp.asarray(rows.paths != NO_ROW)[:, None]
            drop = partial(numerics.dropout.on_rows, per_prompt=True)
        else:
            queries = _in_blocks(queries, rows)
            keys, values = _with_ancestors(keys, rows), _with_ancestors(values, rows)
            visible, key_rows = _block_mask(rows), _key_rows(rows)
            drop = partial(numerics.dropout.on_blocks, key_rows=key_rows, positions=rows.positions)

        queries = self._by_head(queries) * self.config.attention_scale(layer)
        scores = _einsum("bqhd,bkhd->bhqk", queries, self._by_head(keys))
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        if preamble:
            common = _einsum("bqhd,khd->bhqk", queries, self._by_head(preamble.keys))
            scores = jnp.concatenate([common, scores], axis=-1)
        pattern = jax.nn.softmax(scores)
        if (rate := self.config.attention_rate) != 1:
            pattern = rate * pattern + (1 - rate) * visible[:, None].astype(pattern.dtype)
        pattern = drop(tap("attn_pattern", layer, pattern))
        own = keys.shape[1]
        mixed = _einsum("bhqk,bkhd->bqhd", pattern[..., -own:], self._by_head(values))
        if preamble:
            common = self._by_head(preamble.values)
            mixed += _einsum("bhqk,khd->bqhd", pattern[..., :-own], common)
        heads = tap("heads", layer, mixed.reshape(-1, self.config.query_width))
        return self.output(heads, numerics)

    def _turned(self, flat: Array, positions: Array) -> Array:
        if self.config.rotary is None:
            return flat
        heads = flat.reshape(len(flat), -1, self.config.head_width)
        return rotated(self.config.rotary, heads, positions).reshape(flat.shape)

    def _by_head(self, flat: Array) -> Array:
        """A key or value that several heads share is repeated for each."""
        heads = flat.reshape(*flat.shape[:-1], -1, self.config.head_width)
        repeats = self.config.heads // heads.shape[-2]
        return jnp.repeat(heads, repeats, axis=-2) if repeats > 1 else heads


def answer_rows(rows: Rows | LastTokens) -> Int[Array, " prompts"]:
    """The row of each prompt's last token. Rows rise along a path."""
    return jnp.max(rows.paths, axis=-1)


def _in_blocks(per_row: Array, rows: Rows) -> Array:
    return per_row.reshape(len(rows.block_ancestors), -1, *per_row.shape[1:])


def _with_ancestors(per_row: Array, rows: Rows) -> Array:
    return jnp.concatenate([per_row[rows.block_ancestors], _in_blocks(per_row, rows)], axis=1)


def _key_rows(rows: Rows) -> Int[Array, "blocks keys"]:
    own = _in_blocks(jnp.arange(len(rows.tokens)), rows)
    return jnp.concatenate([rows.block_ancestors, own], axis=1)


def _block_mask(rows: Rows) -> Bool[Array, "blocks queries keys"]:
    queries = _in_blocks(jnp.arange(len(rows.tokens)), rows)[:, :, None]
    keys = _key_rows(rows)[:, None]
    return (keys != NO_ROW) & (keys <= queries) & (queries < jnp.asarray(rows.subtree_ends)[keys])
