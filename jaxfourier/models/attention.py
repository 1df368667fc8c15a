"""Causal self-attention over the rows of a prefix tree."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import BlockContext, LastTokens, Layer
from jaxfourier.models.layers import Linear, Norm, RmsNorm, fused_linear, inverse_rms
from jaxfourier.models.precision import Precision, widened, with_gradient_of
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
        self, state: Float[Array, "rows width"], norm: Norm, context: BlockContext
    ) -> Float[Array, "queries query_width"]:
        """Return each attention head's weighted values. The block applies the output matrix.

        They are computed for every row, block by block, or only for the rows that answer.
        """
        rows, hooks, answers_only = context.rows, context.hooks, context.answers_only
        positions = jnp.asarray(rows.positions)
        precision = context.precision
        query_rows = answer_rows(rows) if answers_only else slice(None)
        normed = norm(state)
        if precision.is_mixed:
            projections = self.query, self.key, self.value
            queries, keys, values = fused_linear(projections, normed, precision)
            queries = queries[query_rows]
        else:
            keys, values = self.key(normed, precision), self.value(normed, precision)
            queries = self.query(normed[query_rows], precision)
        queries = self._with_own_inputs("query", queries, state[query_rows], norm, context)
        keys = self._with_own_inputs("key", keys, state, norm, context)
        values = self._with_own_inputs("value", values, state, norm, context)
        queries, keys = _normed(self.query_norm, queries), self._normed_keys(keys)
        keys, values = hooks("key", self._apply_rope(keys, positions)), hooks("value", values)
        queries = hooks("query", self._apply_rope(queries, positions[query_rows]))
        drop = partial(context.dropout.on_rows, per_prompt=True)
        if isinstance(rows, LastTokens):
            queries = queries.reshape(len(rows.paths), -1, queries.shape[-1])
            # Two sources, so that the copies of a prompt share one gather of its earlier tokens.
            sources = [_cached(context, jnp.asarray(rows.paths)), _current(keys, values, rows)]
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
        if context.cache_paths is not None:
            sources.insert(0, _cached(context, jnp.asarray(context.cache_paths)))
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
        return hooks("heads", heads)

    def output_by_head(
        self, heads: Float[Array, "rows query_width"], precision: Precision
    ) -> Float[Array, "rows heads width"]:
        """Apply each attention head's rows of the output matrix, without the bias."""
        matrix = widened(self.output.weight[...]).reshape(self.config.heads, -1, self.config.width)
        return precision.einsum("rhd,hdw->rhw", self._by_head(heads), matrix)

    def _with_own_inputs(
        self,
        name: str,
        projected: Float[Array, "rows _units"],
        state: Float[Array, "rows width"],
        norm: Norm,
        context: BlockContext,
    ) -> Float[Array, "rows _new_units"]:
        """Project again if a hook gives each attention head an input of its own.

        Heads that share a key and a value then get one each.
        """
        config, hooks, site = self.config, context.hooks, f"{name}_in"
        if not hooks.visits(site):
            return projected
        inputs = hooks(site, jnp.repeat(state[:, None], config.heads, axis=1))
        if not hooks.changes(site):
            return projected
        if projected.shape[1] != config.query_width and hooks.visits(name):
            raise InputError(
                f"The attention heads of this model share their {name}s, and a change at {site} "
                f"gives each head its own. So the site {name} of that layer cannot be used with it."
            )
        linear = getattr(self, name)
        matrix = self._by_head(widened(linear.weight[...]))
        project = partial(context.precision.einsum, "rhw,whd->rhd")
        if site in hooks.differentiated:
            # The heads' inputs are all equal, so only the backward pass need treat them apart.
            normed = jax.vmap(jax.linearize(norm, jax.lax.stop_gradient(state))[1], 1, 1)(inputs)
            shared = jax.lax.stop_gradient(self._by_head(projected))
            by_head = with_gradient_of(shared, project(normed, matrix))
        else:
            by_head = project(jax.vmap(norm, 1, 1)(inputs), matrix)
            by_head += 0 if linear.bias is None else self._by_head(linear.bias[...])
        return by_head.reshape(len(state), -1)

    def _normed_keys(self, keys: Float[Array, "rows units"]) -> Float[Array, "rows units"]:
        config = self.config
        if config.query_key_norm != "all_heads" or keys.shape[1] == config.key_width:
            return _normed(self.key_norm, keys)
        # Each head has a key of its own here, but the norm has one gain for each group of heads.
        assert self.key_norm
        scale = inverse_rms(keys, config.norm_epsilon)
        return keys * scale * self._by_head(self.key_norm.gain[...]).ravel()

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


def _cached(context: BlockContext, paths: Int[Array, "prompts earlier"]) -> _Source:
    assert context.cache is not None
    first_position = len(context.preamble.keys) if context.preamble else 0
    return _Source(
        axes="bk",
        keys=context.cache.keys[paths],
        values=context.cache.values[paths],
        visible=(paths != NO_ROW)[:, None],
        positions=lambda: first_position + jnp.arange(paths.shape[1])[None, None],
    )


def _current(keys: Array, values: Array, rows: LastTokens) -> _Source:
    by_copy = len(rows.paths), len(keys) // len(rows.paths), 1
    return _Source(
        axes="bqk",
        keys=keys.reshape(*by_copy, -1),
        values=values.reshape(*by_copy, -1),
        visible=jnp.ones((1, 1, 1), bool),
        positions=lambda: jnp.reshape(rows.positions, by_copy),
    )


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
