"""The next token of many prompts, in two stages.

The first, the prefill, reads each prompt up to its last token, as a prefix tree, and keeps the
keys and values. The second runs the last tokens alone. A filter at the answer position repeats only
the second, and cannot leak into a longer prompt that starts with the same tokens. A few-shot
preamble is read once, before both, and every row attends to it.

Each of the model's devices takes an equal share of a batch, as a tree of its own.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.inference.forward import HookFunctions, KVCaches, Start, Stream, forward, unembed
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import MODULE_SITES, KVCache, LastTokens, Site
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import NO_ROW, PackedBatch
from jaxfourier.tasks.tokenizer import PADDING, Prompts

NOT_A_NUMBER = -1
CACHED = ("key", "value")
MAX_BATCH_PROMPTS = 512
# Larger batches share more prefixes. Past this many layers times width, memory matters more.
_LARGE_MODEL = 16_384
_MAX_BATCH_TOKENS = 8_192


class Projection(NamedTuple):
    """Filters inside the pass. It is all arrays, so other filters compile nothing."""

    projectors: Float[np.ndarray | Array, "copies width width"]
    """Each last token is run in a copy for each. Earlier tokens take one alone."""
    modules: Bool[np.ndarray | Array, "sites layers"]
    """Which outputs it applies to, in the order of MODULE_SITES."""


class Batch(NamedTuple):
    indices: Int[np.ndarray, " _counted"]
    """Its prompts' places among all. Rows past these are repeats that fill the last batch."""
    context: PackedBatch
    """The devices' trees, one after another."""
    tokens: Int[np.ndarray, " prompts"]
    positions: Int[np.ndarray, " prompts"]


class Prefill(NamedTuple):
    """A batch that has been read up to its last tokens."""

    last_tokens: LastTokens
    cache: KVCaches
    preamble: KVCaches


class Completion(NamedTuple):
    number_logits: Float[Array, "prompts numbers"]
    log_total: Float[Array, " prompts"]
    """The log-sum-exp over the head's classes: less a logit, it is that answer's loss."""
    answers: Int[Array, " prompts"]
    """Under the vocabulary head, an answer may be NOT_A_NUMBER."""
    states: dict[Site, Array]

    def by_copy(self, copies: int) -> list["Completion"]:
        """The scores under each projector, on the host."""
        scores = [to_host(array) for array in (self.number_logits, self.log_total, self.answers)]
        return [
            Completion._make([*(array[copy::copies] for array in scores), {}])
            for copy in range(copies)
        ]

    def module_states(self, layers: int) -> list[list[Any]]:
        """By module, in the order of MODULE_SITES, and then by layer."""
        names = MODULE_SITES.values()
        return [[self.states[Site(name, layer)] for layer in range(layers)] for name in names]


def batch_prompts(config: TransformerConfig, length: int) -> int:
    """The most that one device takes at a time."""
    is_large = config.layers * config.width > _LARGE_MODEL
    return max(1, min(MAX_BATCH_PROMPTS // (2 if is_large else 1), _MAX_BATCH_TOKENS // length))


def batches(model: Model, prompts: Prompts, most: int = sys.maxsize) -> Iterator[Batch]:
    """Similar prompts together, in one shape. Each batch is packed when it is asked for."""
    if not len(prompts):
        return
    devices = model.mesh.size
    largest = devices * max(1, min(most, batch_prompts(model.config, prompts.shape[1])))
    share = math.ceil(len(prompts) / math.ceil(len(prompts) / largest) / devices)
    order = packing.sorted_batches(prompts, devices * share).reshape(-1, devices, share)
    last = (prompts != PADDING).sum(axis=1, dtype=np.int32) - 1
    # A prompt of one token keeps it, so that no tree is empty. It is left out of the path later.
    contexts = np.where(
        np.arange(prompts.shape[1]) < np.maximum(last, 1)[:, None], prompts, PADDING
    )
    capacity = max(int(packing.count_nodes(contexts[batch]).max()) for batch in order)
    capacity += -capacity % packing.BLOCK_ROWS  # Lets similar calls share a compilation.
    for number, shares in enumerate(order):
        rows, picks = packing.joined(packing.pack(contexts[shares], capacity)), shares.ravel()
        yield Batch(
            picks[: len(prompts) - number * len(picks)],
            rows,
            prompts[picks, last[picks]],
            last[picks],
        )


def read_preamble(
    model: Model, tokens: Sequence[int], projection: Projection | None = None
) -> KVCaches:
    """Each device reads it for itself."""
    if not tokens:
        return ()
    trees = packing.pad(np.tile(np.array(tokens, np.int32), (model.mesh.size, 1, 1)))
    return _keys_and_values(model, packing.joined(trees), (), projection)


def prefill(
    model: Model, batch: Batch, projection: Projection | None = None, preamble: KVCaches = ()
) -> Prefill:
    cache = _keys_and_values(model, batch.context, preamble, projection)
    paths = np.array(batch.context.paths)
    paths[np.arange(len(paths)), batch.positions] = NO_ROW  # A prompt of one token has a row there.
    last_tokens = model.shard_batch(LastTokens(batch.tokens, batch.positions, paths))
    return Prefill(last_tokens, cache, preamble)


def complete(
    model: Model,
    prefilled: Prefill,
    head: str = "numbers",
    capture: tuple[str, ...] = (),
    projection: Projection | None = None,
    start: Start | None = None,
) -> Completion:
    """The answers, and the states at the answer position of the sites in `capture`.

    Under several projectors, each prompt has that many rows, side by side.
    """
    last = prefilled.last_tokens
    if projection and (copies := len(projection.projectors)) > 1:
        repeat = partial(_repeated, model.mesh, copies)
        last = LastTokens(repeat(last.tokens), repeat(last.positions), last.paths)
        start = start and Start(start.layer, repeat(start.stream))
    known: Any = {"cache": prefilled.cache, "preamble": prefilled.preamble, "start": start}
    stream, states = forward(model, last, capture, hooks=_hooks(projection), **known)
    return completion_of(model, stream, head)._replace(states=states)


def completion_of(model: Model, stream: Stream, head: str = "numbers") -> Completion:
    """From the last layer's stream at the answer position."""
    numbers, by_numbers = model.number_classes, head == "numbers" or model.config.fourier_places
    among, within = (numbers, None) if by_numbers else (None, numbers)
    return Completion._make([*_scores(model.mesh, unembed(model, stream, among), within), {}])


def number_logits(
    model: Model, prompts: Prompts, projection: Projection | None = None, everywhere: bool = False
) -> Float[np.ndarray, "prompts numbers"]:
    logits = np.empty((len(prompts), len(model.tokenizer.number_ids)), np.float32)
    for batch in batches(model, prompts):
        prefilled = prefill(model, batch, projection if everywhere else None)
        completion = complete(model, prefilled, projection=projection)
        logits[batch.indices] = to_host(completion.number_logits)[: len(batch.indices)]
    return logits


def kv_cache(captured: dict[Site, Array], layers: int) -> list[KVCache]:
    return [KVCache(*(captured[Site(name, layer)] for name in CACHED)) for layer in range(layers)]


def _keys_and_values(
    model: Model, rows: PackedBatch, preamble: KVCaches, projection: Projection | None
) -> KVCaches:
    assert projection is None or len(projection.projectors) == 1
    rows, hooks = model.shard_batch(rows), _hooks(projection)
    _, kept = forward(model, rows, CACHED, preamble=preamble, hooks=hooks, needs_stream=False)
    return kv_cache(kept, model.config.layers)


@per_device(SPLIT, WHOLE)
def _scores(
    logits: Float[Array, "rows classes"], number_ids: Int[Array, " numbers"] | None
) -> tuple[Float[Array, "rows numbers"], Float[Array, " rows"], Int[Array, " rows"]]:
    """Without `number_ids`, the classes are the numbers."""
    log_total, best = jax.nn.logsumexp(logits, axis=-1), logits.argmax(axis=-1)
    if number_ids is None:
        return logits, log_total, best
    matches = best[:, None] == number_ids
    answers = jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), NOT_A_NUMBER)
    return logits[:, number_ids], log_total, answers


@per_device(STATIC, SPLIT)
def _repeated(copies: int, rows: Array) -> Array:
    return jnp.repeat(rows, copies, axis=0)


def _hooks(projection: Projection | None) -> HookFunctions:
    if projection is None:
        return {}
    return {
        Site(name, layer): Partial(_project, projection.projectors, projection.modules[row, layer])
        for row, name in enumerate(MODULE_SITES.values())
        for layer in range(projection.modules.shape[1])
    }


def _project(
    projectors: Float[Array, "copies width width"],
    applies: Bool[Array, ""],
    state: Float[Array, "rows width"],
) -> Float[Array, "rows width"]:
    def projected() -> Array:
        by_copy = state.reshape(-1, len(projectors), state.shape[-1]).swapaxes(0, 1)
        product = jnp.matmul(by_copy, projectors, precision="highest")
        return product.swapaxes(0, 1).reshape(state.shape)

    return jax.lax.cond(applies, projected, lambda: state)
