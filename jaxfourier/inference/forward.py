"""The forward pass of every analysis, and of `Subject.run`: one layer loop, with hooks.

Each layer is one dispatch of a small compiled program. So compile time does not grow with depth, no
weights are stacked or copied, and a pass can start at any layer. Each of the model's devices runs
its own prompts.

Hooks run outside the compiled programs, so they may be any function, and new values need no new
compilation. A layer is run up to a hook's site, and then from there on with the hook's result in
place. The compiler drops whatever each part does not need.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.inference.batching import PaddedBatch, microbatch_count
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import (
    HEAD_INPUT_SITES,
    LAYER_SITES,
    BlockContext,
    Hooks,
    KVCache,
    LastTokens,
    Site,
)
from jaxfourier.models.precision import EXACT, Precision, with_gradient_of
from jaxfourier.models.sites import Hook
from jaxfourier.models.weights import bind, bind_block, block_weights, outer_weights
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import PackedBatch

Inputs = PaddedBatch | PackedBatch | LastTokens
"""A batch. A site's array is (prompts, length, ...) for a `PaddedBatch`, and else (rows, ...)."""
Stream = Float[Array, "*rows width"]
KVCaches = Sequence[Any]
"""A KVCache for each layer, or an empty sequence."""

_EMBEDDING_LAYER = -1
_MLP_SITES = {"mlp_in", "neuron_inputs", "neurons", "mlp_out"}


class Start(NamedTuple):
    """A layer, and the residual stream that enters it."""

    layer: int
    stream: Any


def start_at(layer: int, unchanged: Mapping[Site, Array]) -> Start | None:
    """Return a start at this layer, or None if the `unchanged` pass did not capture its input.

    This lets a pass skip the layers before a change.
    """
    stream = unchanged.get(Site("resid", layer - 1))
    return None if stream is None else Start(layer, stream)


def forward(
    model: Model,
    inputs: Inputs,
    capture: Collection[str | Site] = (),
    *,
    hooks: Mapping[Site, Hook] | None = None,
    cache: KVCaches = (),
    preamble: KVCaches = (),
    start: Start | None = None,
    needs_stream: bool = True,
    answers_only: bool = False,
    record: Callable[[Site, Array], None] | None = None,
    offsets: Mapping[Site, Array] | None = None,
) -> tuple[Any, dict[Site, Array]]:
    """Run the model on one batch.

    Args:
        model: The model, and the devices that hold the batch.
        inputs: The batch.
        capture: The sites to keep, after any hook. A name alone stands for every layer.
        hooks: A function for each site whose value should be replaced.
        cache: The keys and values of the tokens before `LastTokens`, or of the batch's
            `cache_paths`.
        preamble: The keys and values of tokens that stand before every prompt.
        start: Where to begin, if not at the embedding.
        needs_stream: If false, the last layer does only what the captures need.
        answers_only: Whether the last layer runs only where the prompts answer.
        record: Gets each captured value at once, so that the devices need not hold them all.
        offsets: Zeros that are added at their sites, so that a caller can differentiate by them.

    Returns:
        The residual stream after the last layer, and the captured values unless `record` is given.
    """
    config = model.config
    hooks = hooks or {}
    offsets = offsets or {}
    captured: dict[Site, Array] = {}
    first_layer, stream = start or (_EMBEDDING_LAYER, None)
    for layer in range(first_layer, config.layers):
        is_embedding = layer == _EMBEDDING_LAYER
        is_last = layer == config.layers - 1
        index = max(layer, 0)
        if is_embedding:
            sites = [Site("embed")]
            weights = outer_weights(model.weights)
        else:
            sites = [Site(name, layer) for name in LAYER_SITES]
            weights = block_weights(config, model.weights, layer)
        sites_to_capture = [site for site in sites if site in capture or site.name in capture]
        layer_inputs = _LayerInputs(
            batch=inputs,
            stream=stream,
            cache=cache[layer] if cache and not is_embedding else None,
            preamble=preamble[index] if preamble else None,
            offsets={site.name: offsets[site] for site in sites if site in offsets},
            known={},
        )
        program = _Program(config.without_depth, is_embedding, answers_only and is_last, outputs=())
        wanted = {site.name for site in sites_to_capture}
        if needs_stream or not is_last:
            wanted.add(sites[-1].name)  # The last site is the residual stream.
        values = _run_with_hooks(
            partial(_layer, model.mesh, weights, index),
            program,
            layer_inputs,
            wanted=wanted,
            hooks={site.name: hooks[site] for site in sites if site in hooks},
        )
        for site in sites_to_capture:
            if record:
                record(site, values[site.name])
            else:
                captured[site] = values[site.name]
        stream = values.get(sites[-1].name)
    return stream, captured


def unembed(
    model: Model, stream: Stream, classes: Int[np.ndarray, " classes"] | None = None
) -> Float[Array, "*rows classes"]:
    """Apply the final norm and the output layer. `classes` selects some of the logits."""
    config, weights = model.config.without_depth, outer_weights(model.weights)
    return _unembed(model.mesh, config, stream, weights, classes)


def logits_of(config: TransformerConfig, stream: Stream, weights: Any, classes: Any) -> Array:
    rows = stream.reshape(-1, stream.shape[-1])
    chosen = slice(None) if classes is None else classes
    return bind(config, weights).logits(rows, chosen).reshape(*stream.shape[:-1], -1)


_unembed = per_device(STATIC, SPLIT, WHOLE, WHOLE)(logits_of)


class _Program(NamedTuple):
    """The static settings of one compiled part of a layer."""

    config: TransformerConfig
    is_embedding: bool
    answers_only: bool
    outputs: tuple[str, ...]


class _LayerInputs(NamedTuple):
    batch: Any
    stream: Any
    cache: Any
    preamble: Any
    offsets: dict[str, Any]
    known: dict[str, Any]
    """The values of the sites that earlier parts of the layer have computed, or hooks replaced."""


def _run_with_hooks(
    run: Callable[[_Program, _LayerInputs], dict[str, Array]],
    program: _Program,
    inputs: _LayerInputs,
    wanted: set[str],
    hooks: Mapping[str, Hook],
) -> dict[str, Array]:
    """Run a layer in parts that end at the hooks, and return its wanted values by site name."""
    names = ("embed",) if program.is_embedding else LAYER_SITES
    needed = wanted | hooks.keys()
    if hooks.keys() & _MLP_SITES:  # Otherwise the part after such a hook would repeat attention.
        needed.add("resid_mid")
    values: dict[str, Array] = {}
    for end, name in enumerate(names, 1):
        if name not in hooks and end < len(names):
            continue
        if outputs := tuple(output for output in names[:end] if output in needed - values.keys()):
            # Heads need no inputs of their own unless a hook has changed those.
            known = {
                key: values[key] for key in values if key in hooks or key not in HEAD_INPUT_SITES
            }
            values |= run(program._replace(outputs=outputs), inputs._replace(known=known))
        if name in hooks:
            values[name] = hooks[name](values[name])
    return values


def _layer(
    mesh: Any, weights: Any, layer: int, program: _Program, inputs: _LayerInputs
) -> dict[str, Array]:
    return _compiled_layer(mesh, program, inputs, weights, layer)


@per_device(STATIC, SPLIT, WHOLE, WHOLE)
def _compiled_layer(
    program: _Program, inputs: _LayerInputs, weights: Any, layer: Any
) -> dict[str, Array]:
    batch = inputs.batch
    is_divisible = isinstance(batch, PaddedBatch) and batch.cache_paths is None
    count = microbatch_count(*batch.tokens.shape) if is_divisible else 1
    if count == 1:
        return _layer_values(program, inputs, weights, layer)

    def run_microbatch(microbatch: _LayerInputs) -> dict[str, Array]:
        return _layer_values(program, microbatch._replace(preamble=inputs.preamble), weights, layer)

    microbatches = jax.tree.map(
        lambda array: array.reshape(count, -1, *array.shape[1:]), inputs._replace(preamble=None)
    )
    values = jax.lax.map(run_microbatch, microbatches)
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}


def _layer_values(
    program: _Program, inputs: _LayerInputs, weights: Any, layer: Any
) -> dict[str, Array]:
    """Run the embedding or one block on one device."""

    def change(name: str, value: Array) -> Array:
        if name in inputs.known:
            return inputs.known[name].reshape(value.shape)
        return value + inputs.offsets[name].reshape(value.shape)

    changed = {name: partial(change, name) for name in inputs.known | inputs.offsets}
    hooks = Hooks(
        program.outputs, changed, differentiated=inputs.offsets.keys() - inputs.known.keys()
    )
    rows = inputs.batch
    precision = EXACT
    preamble = cache_paths = None
    if is_padded := isinstance(batch := inputs.batch, PaddedBatch):
        rows = packing.pad_one(batch.tokens, batch.features)
        rows = rows if batch.targets is None else packing.with_queries(rows, batch.targets)
        precision = EXACT if batch.shared is None else _SharedMatmuls(shared=batch.shared)
        if (cache_paths := batch.cache_paths) is not None:
            cached_lengths = (cache_paths != packing.NO_ROW).sum(axis=1)
            earlier = cached_lengths.repeat(batch.tokens.shape[1])
            rows = rows._replace(positions=rows.positions + earlier)
    if inputs.preamble:
        preamble = KVCache(inputs.preamble.keys[0], inputs.preamble.values[0])
        rows = rows._replace(positions=rows.positions + len(preamble.keys))
    context = BlockContext(
        rows,
        layer,
        answers_only=program.answers_only,
        precision=precision,
        hooks=hooks,
        cache=inputs.cache,
        cache_paths=cache_paths,
        preamble=preamble,
    )
    if program.is_embedding:
        bind(program.config, weights).embed(context)
    else:
        stream = inputs.stream.reshape(-1, program.config.width)
        bind_block(program.config, weights)(stream, context)
    return {
        name: value.reshape(len(batch.tokens), -1, *value.shape[1:])
        if is_padded and name != "attn_pattern"
        else value
        for name, value in hooks.captured.items()
    }


@dataclass(frozen=True)
class _SharedMatmuls(Precision):
    """Multiplies once for rows with the same prefix, but gives each row its own gradient."""

    shared: Any = None

    def linear(self, state: Array, weight: Array) -> Array:
        shared_result = super().linear(state[self.shared.distinct], weight)[self.shared.indices]
        return with_gradient_of(jax.lax.stop_gradient(shared_result), super().linear(state, weight))
