"""The forward pass of every analysis: one small program, called for each layer in turn.

So compile time does not grow with depth, no weights are stacked or copied, and a pass can start at
any layer. Each of the model's devices runs its own rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import LAYER_SITES, BlockContext, Hooks, KVCache, LastTokens, Site
from jaxfourier.models.weights import bind, bind_block, block_weights, outer_weights
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import PackedBatch
from jaxfourier.tasks.tokenizer import Prompts

Stream = Float[Array, "rows width"]
KVCaches = Sequence[KVCache]
"""One for each layer, or none at all."""
HookFunctions = Mapping[Site, Callable[[Array], Array]]
"""Give each as a `jax.tree_util.Partial`: new values of its arrays then compile nothing."""


class Start(NamedTuple):
    """A layer, and the residual stream that enters it."""

    layer: int
    stream: Stream


def start_at(layer: int, unchanged: Mapping[Site, Array]) -> Start | None:
    """The layers before a change are as in the `unchanged` pass, if that captured the stream."""
    stream = unchanged.get(Site("resid", layer - 1))
    return None if stream is None else Start(layer, stream)


def forward(
    model: Model,
    rows: PackedBatch | LastTokens,
    capture: tuple[str, ...] = (),
    *,
    cache: KVCaches = (),
    preamble: KVCaches = (),
    hooks: HookFunctions | None = None,
    patches: HookFunctions | None = None,
    start: Start | None = None,
    needs_stream: bool = True,
    answers_only: bool = False,
) -> tuple[Any, dict[Site, Array]]:
    """The last layer's stream, and the values at the sites in `capture` from `start` on.

    Every device has the whole arrays of `hooks`, and its own prompts' part of those of `patches`.
    Rows follow the `preamble`, and their positions count from its end. Without `needs_stream`, the
    last layer does only what the captures need. With `answers_only`, it runs only where the prompts
    answer.
    """
    config, mesh, depth = model.config.without_depth, model.mesh, model.config.layers
    offset = len(preamble[0].keys) // mesh.size if preamble else 0
    captured: dict[Site, Array] = {}

    def functions_at(layer: int, is_embedding: bool = False) -> list[dict[str, Any]]:
        """The patches and the hooks there, by their site's name."""
        sites = [Site(name, layer) for name in (["embed"] if is_embedding else LAYER_SITES)]
        kinds = patches or {}, hooks or {}
        return [{site.name: kind[site] for site in sites if site in kind} for kind in kinds]

    if start is None:
        outer, functions = outer_weights(model.weights), functions_at(0, is_embedding=True)
        read = model.shard_batch(model.looked_up(rows)) if config.fourier_places else rows
        start = Start(0, _embed(mesh, config, offset, read, outer, *functions))
        if "embed" in capture:
            captured[Site("embed")] = start.stream
    stream, caches = start.stream, {"cache": cache, "preamble": preamble}
    for layer in range(start.layer, depth):
        is_last, weights = layer == depth - 1, block_weights(model.config, model.weights, layer)
        ending = needs_stream or not is_last, answers_only and is_last
        program = _Block(config, offset, capture, *ending)
        inputs = stream, rows, {name: own[layer] for name, own in caches.items() if own}
        stream, kept = _block(mesh, program, inputs, weights, layer, *functions_at(layer))
        captured |= {Site(name, layer): value for name, value in kept.items()}
    return stream, captured


def unembed(
    model: Model, stream: Stream, tokens: Int[np.ndarray, " classes"] | None = None
) -> Float[Array, "rows classes"]:
    """The logits of these tokens, or of all."""
    config, weights = model.config.without_depth, outer_weights(model.weights)
    return _unembed(model.mesh, config, stream, weights, tokens)


def padded_rows(model: Model, prompts: Prompts) -> PackedBatch:
    """A row for each token. Repeats of the last prompt fill the devices."""
    filled = np.pad(prompts, [(0, -len(prompts) % model.mesh.size), (0, 0)], "edge")
    by_device = filled.reshape(model.mesh.size, -1, prompts.shape[1])
    return model.shard_batch(packing.joined(packing.pad(by_device)))


class _Block(NamedTuple):
    """What a block's program is specialised to."""

    config: TransformerConfig
    offset: int
    capture: tuple[str, ...]
    needs_stream: bool
    answers_only: bool


@per_device(STATIC, STATIC, SPLIT, WHOLE, SPLIT, WHOLE)
def _embed(
    config: TransformerConfig, offset: int, rows: Any, weights: Any, patches: Any, hooks: Any
) -> Stream:
    rows = rows._replace(positions=rows.positions + offset)
    return bind(config, weights).embed(BlockContext(rows, hooks=Hooks((), hooks | patches)))


@per_device(STATIC, SPLIT, WHOLE, WHOLE, SPLIT, WHOLE)
def _block(
    program: _Block, inputs: Any, weights: Any, layer: Array, patches: Any, common: Any
) -> tuple[Any, dict[str, Array]]:
    stream, rows, caches = inputs
    rows = rows._replace(positions=rows.positions + program.offset)
    hooks = Hooks(program.capture, common | patches)
    context = BlockContext(rows, layer, program.answers_only, hooks=hooks, **caches)
    stream = bind_block(program.config, weights)(stream, context)
    # The compiler drops the work that no result reads.
    return stream if program.needs_stream else None, hooks.captured


@per_device(STATIC, SPLIT, WHOLE, WHOLE)
def _unembed(
    config: TransformerConfig, stream: Stream, weights: Any, tokens: Array | None
) -> Array:
    return bind(config, weights).logits(stream, slice(None) if tokens is None else tokens)
