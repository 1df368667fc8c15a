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
from jaxfourier.models.sites import Layer, Tap
from jaxfourier.tasks.packing import NO_ROW, Rows


class LastTokens(NamedTuple):
    """One row for each prompt, whose earlier tokens have been read already."""

    tokens: Int[np.ndarray | Array, " prompts"]
    positions: Int[np.ndarray | Array, " prompts"]
    paths: Int[np.ndarray | Array, "prompts length"]
    """As in Rows, where these rows follow the earlier ones."""
    earlier_keys: list[Array]
    earlier_values: list[Array]
    """For each layer, (earlier rows, width)."""


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(config.width, config.width, config.attention_bias) for _ in range(4)
        )
        self.config = config

    def __call__(
        self,
        state: Float[Array, "rows width"],
        rows: Rows | LastTokens,
        layer: Layer,
        answers_only: bool,
        numerics: Numerics,
        tap: Tap,
    ) -> Float[Array, "queries width"]:
        """Attend from every row, block by block, or from each prompt's last row to its path."""
        keys = tap("key", layer, self.key(state, numerics))
        values = tap("value", layer, self.value(state, numerics))
        if isinstance(rows, LastTokens):
            keys = jnp.concatenate([rows.earlier_keys[layer], keys])
            values = jnp.concatenate([rows.earlier_values[layer], values])
        if answers_only or isinstance(rows, LastTokens):
            asking = state[answer_rows(rows)] if answers_only else state
            queries = self.query(asking, numerics)[:, None]
            keys, values = keys[rows.paths], values[rows.paths]
            visible = jnp.asarray(rows.paths != NO_ROW)[:, None]
            drop = partial(numerics.dropout.on_rows, per_prompt=True)
        else:
            queries = _in_blocks(self.query(state, numerics), rows)
            keys, values = _with_ancestors(keys, rows), _with_ancestors(values, rows)
            visible, key_rows = _block_mask(rows), _key_rows(rows)
            drop = partial(numerics.dropout.on_blocks, key_rows=key_rows, positions=rows.positions)

        queries, keys, values = (
            part.reshape(*part.shape[:2], self.config.heads, -1) for part in (queries, keys, values)
        )
        queries *= self.config.attention_scale(layer)
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, precision="highest")
        pattern = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        if (rate := self.config.attention_rate) != 1:
            pattern = rate * pattern + (1 - rate) * visible[:, None].astype(pattern.dtype)
        pattern = drop(tap("attn_pattern", layer, pattern))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", pattern, values, precision="highest")
        heads = tap("heads", layer, mixed.reshape(-1, state.shape[-1]))
        return self.output(heads, numerics)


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
