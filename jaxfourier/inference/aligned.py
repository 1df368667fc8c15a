"""Passes in which a site's array is (prompts, length, ...), with the prompts aligned at their ends.

A user's hook runs outside the compiled programs, on all prompts at once. So it may close over any
array, and new values compile nothing. The block is run up to the hook's site, and again with the
hook's result in that place; the compiler drops whatever each of the two does not need.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.inference.sites import site_shape
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import LAYER_SITES, BlockContext, Hooks, Site
from jaxfourier.models.precision import EXACT, Precision
from jaxfourier.models.weights import bind, bind_block, block_weights, outer_weights
from jaxfourier.tasks.packing import NO_ROW, PackedBatch
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_BATCH_TOKENS = 512
_ROUNDED_ROWS = 64

Values = dict[str, Any]
"""Of one layer, by the site's name."""
SiteHooks = Mapping[Site, Sequence[Callable[[Any], Any]]]
Keep = Callable[[Site, Any], None]


class _Program(NamedTuple):
    config: TransformerConfig
    capture: tuple[str, ...]
    is_embedding: bool = False


class _Twins(NamedTuple):
    """Rows with the same tokens up to them have the same states."""

    distinct: Int[np.ndarray | Array, " distinct"]
    places: Int[np.ndarray | Array, " rows"]
    """Of each row's twin in `distinct`."""


@dataclass(frozen=True)
class _SharedProducts(Precision):
    """Forward, a product is computed once for twins. Backward, each row has its own gradient."""

    twins: Any = None

    def linear(self, state: Array, weight: Array) -> Array:
        once = super().linear(state[self.twins.distinct], weight)[self.twins.places]
        return _with_gradient_of(jax.lax.stop_gradient(once), super().linear(state, weight))


@jax.custom_jvp
def _with_gradient_of(value: Array, _equal: Array) -> Array:
    """Nothing reads the value of `_equal`, so the compiler drops its product."""
    return value


_with_gradient_of.defjvp(lambda values, tangents: (values[0], tangents[1]))


def aligned(values: Int[np.ndarray, "prompts length"]) -> Int[np.ndarray, "prompts length"]:
    """Moves each row's padding, which is negative, from its end to its start."""
    return np.take_along_axis(values, np.argsort(values >= 0, axis=1, kind="stable"), axis=1)


def hooked_pass(
    model: Model, tokens: Prompts, hooks: SiteHooks, capture: Collection[Site], keep: Keep
) -> Float[Array, "prompts width"]:
    """The stream at the answer position. `tokens` are aligned, and `keep` gets each capture.

    It goes layer by layer. Only the stream and the sites that are asked for are held for all
    prompts, and all else for one batch.
    """
    count, batches = len(tokens), _equal_batches(np.arange(len(tokens)), tokens.shape[1])
    rows, mask = [model.looked_up(_rows(tokens[chosen])) for chosen in batches], tokens != PADDING

    def whole(parts: list[Values], name: str) -> Any:
        return jnp.concatenate([part[name] for part in parts])[:count]

    streams: list[Any] = [None] * len(batches)
    for program, layer, weights in _steps(model):
        names = ["embed"] if program.is_embedding else LAYER_SITES
        given: list[Values] = [{} for _ in batches]
        run = partial(_over_batches, weights, layer, streams, rows, given)
        for name in (name for name in names if Site(name, layer) in hooks):
            value = whole(run(program._replace(capture=(name,))), name)
            for hook in hooks[Site(name, layer)]:
                changed = _apply_hook(hook, value, Site(name, layer))
                # A NaN at the padding would reach the tokens, though they give it no attention.
                value = changed if mask.all() else without_padding(name, changed, mask, value)
            for own, chosen in zip(given, batches, strict=True):
                own[name] = value[chosen] if len(batches) > 1 else value
        kept = tuple(name for name in names if Site(name, layer) in capture)
        parts = run(program._replace(capture=(*kept, names[-1])))
        for name in kept:
            keep(Site(name, layer), whole(parts, name))
        streams = [part[names[-1]] for part in parts]
    return jnp.concatenate([stream[:, -1] for stream in streams])[:count]


def logit_gradients(
    model: Model, tokens: Prompts, answers: Int[np.ndarray, " prompts"], sites: Collection[Site]
) -> Iterator[tuple[Int[np.ndarray, " _batch"], dict[Site, Array]]]:
    """Of the logits of the tokens `answers`, for each batch of the aligned `tokens`.

    Prompts of one length go together, so a batch's arrays may be shorter than `tokens`.
    """
    lengths, steps = (tokens != PADDING).sum(axis=1), list(_steps(model))

    def logit(
        nudges: dict[Site, Array], rows: PackedBatch, twins: _Twins, wanted: np.ndarray
    ) -> Array:
        stream = None
        for program, layer, weights in steps:
            last = "embed" if program.is_embedding else "resid"
            own = {
                site.name: nudge
                for site, nudge in nudges.items()
                if site.layer == layer and (site.name == "embed") == program.is_embedding
            }
            program = program._replace(capture=(last,))
            stream = _step(program, weights, layer, stream, rows, {}, own, twins)[last]
        return _summed_logits(program.config, steps[0][2], stream, wanted)

    for chosen in _equal_batches(np.lexsort([*tokens.T[::-1], lengths]), tokens.shape[1]):
        own = tokens[chosen, -lengths[chosen].max() :]
        zeros = {site: jnp.zeros(site_shape(model.config, site.name, *own.shape)) for site in sites}
        yield (
            chosen,
            jax.grad(logit)(zeros, model.looked_up(_rows(own)), _twins(own), answers[chosen]),
        )


def head_logits(
    model: Model, stream: Any, tokens: Int[np.ndarray, " classes"] | None
) -> Float[Array, "prompts classes"]:
    """Of these tokens, or of all."""
    weights = outer_weights(model.weights_on_one_device)
    return _logits(model.config.without_depth, weights, stream, tokens)


def without_padding(
    name: str, value: Any, is_token: Bool[np.ndarray, "prompts length"], fill: Any = 0
) -> Any:
    """`fill` wherever there is no token, so that no value depends on the other prompts."""
    numpy: Any = np if isinstance(value, np.ndarray) else jnp
    if name == "attn_pattern":
        return numpy.where(is_token[:, None, :, None] & is_token[:, None, None], value, fill)
    return numpy.where(is_token[..., None], value, fill)


def _steps(model: Model) -> Iterator[tuple[_Program, int, Values]]:
    weights, config = model.weights_on_one_device, model.config.without_depth
    yield _Program(config, (), is_embedding=True), 0, outer_weights(weights)
    for layer in range(model.config.layers):
        yield _Program(config, ()), layer, block_weights(model.config, weights, layer)


def _equal_batches(order: Int[np.ndarray, " prompts"], length: int) -> list[np.ndarray]:
    """Of one size, so that they share a compilation. The last prompt fills the last."""
    count = min(len(order), math.ceil(len(order) * length / _BATCH_TOKENS))
    return np.split(np.pad(order, (0, -len(order) % count), "edge"), count)


def _rows(tokens: Prompts) -> PackedBatch:
    """A block for each prompt. A row of padding attends to itself, and no other row does."""
    (count, length), is_token = tokens.shape, tokens != PADDING
    rows = np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape)
    return PackedBatch(
        tokens=np.maximum(tokens, 0).ravel(),
        positions=np.maximum(is_token.cumsum(axis=1, dtype=np.int32) - 1, 0).ravel(),
        subtree_ends=np.where(is_token, rows[:, :1] + length, rows + 1).ravel(),
        block_ancestors=np.zeros((count, 0), np.int32),
        paths=np.where(is_token, rows, NO_ROW),
    )


def _twins(tokens: Prompts) -> _Twins:
    prefixes = np.where(np.tri(tokens.shape[1], dtype=bool), tokens[:, None], PADDING - 1)
    _, distinct, places = np.unique(
        prefixes.reshape(tokens.size, -1), axis=0, return_index=True, return_inverse=True
    )
    # Rounded up, so that similar batches share a compilation.
    count = min(tokens.size, len(distinct) + -len(distinct) % _ROUNDED_ROWS)
    return _Twins(np.resize(distinct, count), places.ravel())


def _apply_hook(hook: Callable[[Any], Any], given: Any, site: Site) -> Any:
    try:
        result = hook(given)
    except Exception as error:  # It keeps its type, since a hook may raise to end a pass early.
        error.add_note(f"The hook at {tuple(site)} raised this, given an array of {given.shape}.")
        raise
    if (shape := getattr(result, "shape", None)) != given.shape:
        got = f"shape {tuple(shape)}" if shape is not None else f"{result!r:.80}"
        raise InputError(
            f"The hook at {tuple(site)} returned {got}. It must return an array of the shape that "
            f"it was given, {given.shape}."
        )
    return jnp.asarray(result, given.dtype)


def _over_batches(
    weights: Values,
    layer: int,
    streams: list[Any],
    rows: list[PackedBatch],
    given: list[Values],
    program: _Program,
) -> list[Values]:
    batches = zip(streams, rows, given, strict=True)
    return [_step(program, weights, layer, *batch, {}, None) for batch in batches]


@partial(jax.jit, static_argnums=0)
def _step(
    program: _Program,
    weights: Values,
    layer: Any,
    stream: Any,
    rows: PackedBatch,
    given: Values,
    nudges: Values,
    twins: _Twins | None,
) -> Values:
    """The embedding or a block, with `given` in place of some values, and `nudges` added."""

    def changed(name: str, value: Array) -> Array:
        if name in given:
            value = given[name].reshape(value.shape)
            if name == "attn_pattern":  # Whatever the hook did, no token reads the padding.
                value *= (rows.paths != NO_ROW)[:, None, None]
        return value + nudges[name].reshape(value.shape) if name in nudges else value

    hooks = Hooks(program.capture, {name: partial(changed, name) for name in given | nudges})
    if program.is_embedding:
        bind(program.config, weights).embed(BlockContext(rows, hooks=hooks))
    else:
        flat = stream.reshape(-1, stream.shape[-1])
        precision = EXACT if twins is None else _SharedProducts(twins=twins)
        context = BlockContext(rows, layer, precision=precision, hooks=hooks)
        bind_block(program.config, weights)(flat, context)
    return {
        name: value.reshape(site_shape(program.config, name, *rows.paths.shape))
        for name, value in hooks.captured.items()
    }


@partial(jax.jit, static_argnums=0)
def _logits(config: TransformerConfig, weights: Values, stream: Any, tokens: Any) -> Array:
    return bind(config, weights).logits(stream, slice(None) if tokens is None else tokens)


@partial(jax.jit, static_argnums=0)
def _summed_logits(config: TransformerConfig, weights: Values, stream: Any, tokens: Any) -> Array:
    """Each prompt's own token's. No prompt bears on another's, so one gradient serves all."""
    return jnp.trace(bind(config, weights).logits(stream[:, -1], tokens))
