"""Causal self-attention over the rows of a prefix tree."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import BlockContext, KVCache, LastTokens, Layer
from jaxfourier.models.layers import Linear, RmsNorm, fused_linear
from jaxfourier.models.precision import Precision
from jaxfourier.models.rotary import apply_rope
from jaxfourier.tasks.packing import NO_ROW, PackedBatch


class _Source(NamedTuple):
    """Keys and values that the queries attend to."""

    axes: str
    """The einsum axes of the keys: b if they differ by block, q if by query, and then k."""
    keys: Float[Array, "*axes key_width"]
    values: Float[Array, "*axes key_width"]
    visible: Bool[Array, "#blocks #queries keys"]
    positions: Callable[[], Int[Array, "#blocks #queries keys"]]
    """A function that returns the keys' positions. Only a sliding window calls it."""

    @property
    def size(self) -> int:
        return self.keys.shape[-2]


class Attention(nnx.Module):
    def __init__(self, config: TransformerConfig) -> None:
        self.query = Linear(config.width, config.query_width, config.attention_bias)
        self.key = Linear(config.width, config.key_width, config.attention_bias)
        self.value = Linear(config.width, config.key_width, config.attention_bias)
        output_bias = config.attention_bias and config.output_bias
        self.output = Linear(config.query_width, config.width, output_bias)
        self.query_norm = _query_key_norm(config, config.query_width)
        self.key_norm = _query_key_norm(config, config.key_width)
        self.config = config

    def __call__(
        self, state: Float[Array, "rows width"], context: BlockContext
    ) -> Float[Array, "queries width"]:
        """Compute attention for every row, block by block, or only for the rows that answer."""
        rows, hooks, answers_only = context.rows, context.hooks, context.answers_only
        positions = jnp.asarray(rows.positions)
        precision = context.precision
        query_rows = answer_rows(rows) if answers_only else slice(None)
        if precision.is_mixed:
            projections = self.query, self.key, self.value
            queries, keys, values = fused_linear(projections, state, precision)
            queries = queries[query_rows]
        else:
            keys, values = self.key(state, precision), self.value(state, precision)
            queries = self.query(state[query_rows], precision)
        queries, keys = _normed(self.query_norm, queries), _normed(self.key_norm, keys)
        keys, values = hooks("key", self._apply_rope(keys, positions)), hooks("value", values)
        queries = hooks("query", self._apply_rope(queries, positions[query_rows]))
        drop = partial(context.dropout.on_rows, per_prompt=True)
        if isinstance(rows, LastTokens):
            assert context.cache is not None
            queries = queries.reshape(len(rows.paths), -1, queries.shape[-1])
            preamble_length = len(context.preamble.keys) if context.preamble else 0
            sources = _cached_and_current(context.cache, keys, values, rows, preamble_length)
        elif answers_only:
            queries = queries.reshape(len(rows.paths), -1, queries.shape[-1])
            visible = jnp.asarray(rows.paths != NO_ROW)[:, None]
            if rows.queries is not None:
                visible &= rows.paths[:, None] <= rows.queries[..., None]
            sources = [
                _Source(
                    axes="bk",
                    keys=keys[rows.paths],
                    values=values[rows.paths],
                    visible=visible,
                    positions=lambda: positions[rows.paths][:, None],
                )
            ]
        else:
            queries = _in_blocks(queries, rows)
            keys, values = _with_ancestors(keys, rows), _with_ancestors(values, rows)
            mask = _block_mask(rows)
            sources = [
                _Source("bk", keys, values, mask, lambda: positions[_key_rows(rows)][:, None])
            ]
            drop = partial(
                context.dropout.on_blocks, key_rows=_key_rows(rows), positions=rows.positions
            )
        if preamble := context.preamble:
            count = len(preamble.keys)
            preamble_source = _Source(
                axes="k",
                keys=preamble.keys,
                values=preamble.values,
                visible=jnp.ones((1, 1, count), bool),
                positions=lambda: jnp.arange(count)[None, None],
            )
            sources.insert(0, preamble_source)
        if self.config.windows:
            query_positions = positions[query_rows].reshape(*queries.shape[:2], 1)
            window = jnp.array(self.config.windows)[context.layer]
            sources = [_apply_window(window, query_positions, source) for source in sources]

        pattern = self._pattern(queries, sources, context.layer, precision)
        heads = self._weighted_values(drop(hooks("attn_pattern", pattern)), sources, precision)
        return self.output(hooks("heads", heads), precision)

    def _pattern(
        self,
        queries: Float[Array, "blocks queries width"],
        sources: list[_Source],
        layer: Layer,
        precision: Precision,
    ) -> Float[Array, "blocks heads queries keys"]:
        masks = [
            jnp.broadcast_to(source.visible, (*queries.shape[:2], source.size))
            for source in sources
        ]
        visible = jnp.concatenate(masks, axis=-1)[:, None]
        scaled = self._by_head(queries) * self.config.attention_scale(layer)
        scores = [
            precision.einsum(f"bqhd,{source.axes}hd->bhqk", scaled, self._by_head(source.keys))
            for source in sources
        ]
        pattern = jax.nn.softmax(jnp.where(visible, jnp.concatenate(scores, axis=-1), -jnp.inf))
        if (rate := self.config.attention_rate) != 1:
            pattern = rate * pattern + (1 - rate) * visible.astype(pattern.dtype)
        return pattern

    def _weighted_values(
        self,
        pattern: Float[Array, "blocks heads queries keys"],
        sources: list[_Source],
        precision: Precision,
    ) -> Float[Array, "rows query_width"]:
        by_source = jnp.split(pattern, np.cumsum([source.size for source in sources[:-1]]), axis=-1)
        first, *others = (
            precision.einsum(f"bhqk,{source.axes}hd->bqhd", weights, self._by_head(source.values))
            for weights, source in zip(by_source, sources, strict=True)
        )
        return sum(others, first).reshape(-1, self.config.query_width)

    def _apply_rope(self, flat: Array, positions: Array) -> Array:
        if self.config.rotary is None:
            return flat
        heads = flat.reshape(len(flat), -1, self.config.head_width)
        return apply_rope(self.config.rotary, heads, positions).reshape(flat.shape)

    def _by_head(self, flat: Array) -> Array:
        """Split the last axis by attention head, repeating a key or value that heads share."""
        heads = flat.reshape(*flat.shape[:-1], -1, self.config.head_width)
        repeats = self.config.heads // heads.shape[-2]
        return jnp.repeat(heads, repeats, axis=-2) if repeats > 1 else heads


def answer_rows(rows: PackedBatch | LastTokens) -> Int[Array, " answers"]:
    """Return the rows at which the prompts answer. By default, those of their last tokens.

    Row numbers increase along a path, so a prompt's last token has the largest.
    """
    if isinstance(rows, PackedBatch) and rows.queries is not None:
        return jnp.ravel(rows.queries)
    return jnp.max(rows.paths, axis=-1)


def _query_key_norm(config: TransformerConfig, width: int) -> RmsNorm | None:
    if config.query_key_norm == "none":
        return None
    each_head = config.query_key_norm == "each_head"
    return RmsNorm(config.head_width if each_head else width, config.norm_epsilon)


def _normed(norm: RmsNorm | None, flat: Array) -> Array:
    return flat if norm is None else norm(flat.reshape(-1, norm.gain.shape[0])).reshape(flat.shape)


def _apply_window(
    window: Int[Array, ""], positions: Int[Array, "blocks queries 1"], source: _Source
) -> _Source:
    is_near = (window == 0) | (positions - source.positions() < window)
    return source._replace(visible=source.visible & is_near)


def _cached_and_current(
    cache: KVCache, keys: Array, values: Array, rows: LastTokens, first_position: int
) -> list[_Source]:
    """Return two sources: the cached earlier tokens, and the last tokens themselves.

    They are separate so that the copies of a prompt share one gather of its earlier tokens.
    """
    paths = jnp.asarray(rows.paths)
    cached = _Source(
        axes="bk",
        keys=cache.keys[paths],
        values=cache.values[paths],
        visible=(paths != NO_ROW)[:, None],
        positions=lambda: first_position + jnp.arange(paths.shape[1])[None, None],
    )
    by_copy = len(paths), -1, 1, keys.shape[-1]
    current = _Source(
        axes="bqk",
        keys=keys.reshape(by_copy),
        values=values.reshape(by_copy),
        visible=jnp.ones((1, 1, 1), bool),
        positions=lambda: jnp.reshape(rows.positions, by_copy[:3]),
    )
    return [cached, current]


def _in_blocks(per_row: Array, rows: PackedBatch) -> Array:
    return per_row.reshape(len(rows.block_ancestors), -1, *per_row.shape[1:])


def _with_ancestors(per_row: Array, rows: PackedBatch) -> Array:
    return jnp.concatenate([per_row[rows.block_ancestors], _in_blocks(per_row, rows)], axis=1)


def _key_rows(rows: PackedBatch) -> Int[Array, "blocks keys"]:
    block_rows = _in_blocks(jnp.arange(len(rows.tokens)), rows)
    return jnp.concatenate([rows.block_ancestors, block_rows], axis=1)


def _block_mask(rows: PackedBatch) -> Bool[Array, "blocks queries keys"]:
    queries = _in_blocks(jnp.arange(len(rows.tokens)), rows)[:, :, None]
    keys = _key_rows(rows)[:, None]
    return (keys != NO_ROW) & (keys <= queries) & (queries < jnp.asarray(rows.subtree_ends)[keys])
