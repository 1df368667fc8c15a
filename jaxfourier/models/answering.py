"""The forward pass that the analyses share, in two stages.

The first reads each prompt up to its last token, as a prefix tree, and keeps the keys and values.
The second runs the last tokens alone. A filter at the answer position repeats only the second, and
cannot leak into a longer prompt that starts with the same tokens. A few-shot preamble is read once,
before both, and every row attends to it.

Each of the model's devices takes an equal share of a batch, as a tree of its own.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.cluster import to_host
from jaxfourier.models.attention import Earlier, LastTokens
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.model import PROMPT_AXIS, Model
from jaxfourier.models.sites import MODULE_SITES, Edits, Site
from jaxfourier.models.weights import bind
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import Rows
from jaxfourier.tasks.tokenizer import PADDING, Prompts

NOT_A_NUMBER = -1
REMEMBERED = ("key", "value")
MAX_BATCH_PROMPTS = 256
_MAX_BATCH_TOKENS = 8_192


class Projection(NamedTuple):
    """A filter inside the pass. It is all arrays, so another filter compiles nothing."""

    projector: Float[Array, "width width"]
    modules: Bool[np.ndarray | Array, "sites layers"]
    """Which outputs it applies to, in the order of MODULE_SITES."""


class Batch(NamedTuple):
    indices: Int[np.ndarray, " _counted"]
    """Its prompts' places among all. Rows past these are repeats that fill the last batch."""
    context: Rows
    """The devices' trees, one after another."""
    tokens: Int[np.ndarray, " prompts"]
    positions: Int[np.ndarray, " prompts"]


class Reply(NamedTuple):
    number_logits: Float[Array, "prompts numbers"]
    log_total: Float[Array, " prompts"]
    """The log-sum-exp over the head's classes: less a logit, it is that answer's loss."""
    answers: Int[Array, " prompts"]
    """Under the vocabulary head, an answer may be NOT_A_NUMBER."""
    states: dict[Site, Array]

    def module_states(self, layers: int) -> list[list[Any]]:
        """By module, in the order of MODULE_SITES, and then by layer."""
        names = MODULE_SITES.values()
        return [[self.states[Site(name, at)] for at in range(layers)] for name in names]


def batches(model: Model, prompts: Prompts, most: int = sys.maxsize) -> Iterator[Batch]:
    """Similar prompts together, in one shape. Each batch is packed when it is asked for."""
    if not len(prompts):
        return
    devices = model.mesh.size
    largest = devices * max(1, min(most, MAX_BATCH_PROMPTS, _MAX_BATCH_TOKENS // prompts.shape[1]))
    share = math.ceil(len(prompts) / math.ceil(len(prompts) / largest) / devices)
    order = packing.sorted_batches(prompts, devices * share).reshape(-1, devices, share)
    last = (prompts != PADDING).sum(axis=1, dtype=np.int32) - 1
    # A prompt of one token keeps it, so that no tree is empty. Its own row replaces it later.
    contexts = np.where(
        np.arange(prompts.shape[1]) < np.maximum(last, 1)[:, None], prompts, PADDING
    )
    capacity = max(int(packing.count_nodes(contexts[at]).max()) for at in order)
    capacity += -capacity % packing.BLOCK_ROWS  # Lets similar calls share a compilation.
    for number, shares in enumerate(order):
        trees, at = packing.pack(contexts[shares], capacity), shares.ravel()
        rows = Rows(*(np.concatenate(field) for field in trees))
        yield Batch(at[: len(prompts) - number * len(at)], rows, prompts[at, last[at]], last[at])


def read_preamble(
    model: Model, tokens: Sequence[int], projection: Projection | None = None
) -> Earlier | None:
    """Each device reads it for itself."""
    if not tokens:
        return None
    trees = packing.pad(np.tile(np.array(tokens, np.int32), (model.mesh.size, 1, 1)))
    rows = model.shared_out(Rows(*(np.concatenate(field) for field in trees)))
    return _keys_and_values(model.config, model.mesh, model.weights, rows, None, projection)


def read_context(
    model: Model,
    batch: Batch,
    projection: Projection | None = None,
    preamble: Earlier | None = None,
) -> LastTokens:
    context = model.shared_out(batch.context), preamble
    earlier = _keys_and_values(model.config, model.mesh, model.weights, *context, projection)
    # Rows are numbered on each device, where its last tokens follow its context.
    paths, own = np.array(batch.context.paths), np.arange(len(batch.tokens))
    rows, share = len(batch.context.tokens) // model.mesh.size, len(own) // model.mesh.size
    paths[own, batch.positions] = rows + own % share
    tokens, positions, paths = model.shared_out((batch.tokens, batch.positions, paths))
    return LastTokens(tokens, positions, paths, earlier, preamble)


def reply(
    model: Model,
    last_tokens: LastTokens,
    head: str = "numbers",
    capture: tuple[str, ...] = (),
    projection: Projection | None = None,
) -> Reply:
    """The answers, and the states at the answer position of the sites in `capture`."""
    arguments = model.weights, last_tokens, model.tokenizer.number_ids, projection
    return _reply(model.config, model.mesh, head, capture, *arguments)


def number_logits(
    model: Model, prompts: Prompts, projection: Projection | None = None, everywhere: bool = False
) -> Float[np.ndarray, "prompts numbers"]:
    logits = np.empty((len(prompts), len(model.tokenizer.number_ids)), np.float32)
    for batch in batches(model, prompts):
        last_tokens = read_context(model, batch, projection if everywhere else None)
        replied = reply(model, last_tokens, projection=projection)
        logits[batch.indices] = to_host(replied.number_logits)[: len(batch.indices)]
    return logits


@partial(jax.jit, static_argnums=(0, 1))
def _keys_and_values(
    config: DecoderConfig,
    mesh: Mesh,
    weights: dict[str, Array],
    rows: Rows,
    preamble: Earlier | None,
    projection: Projection | None,
) -> Earlier:
    def on_device(
        own: tuple[Rows, Earlier | None], weights: dict[str, Array], projection: Projection | None
    ) -> Earlier:
        decoder, edits = bind(config, weights), _edits(projection)
        # The compiler drops the rest of the last layer, which nothing here reads.
        _, kept = decoder(
            own[0], answers_only=False, capture=REMEMBERED, edits=edits, preamble=own[1]
        )
        return remembered(kept, config.layers)

    return by_prompt(on_device, mesh, (rows, preamble), weights, projection)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _reply(
    config: DecoderConfig,
    mesh: Mesh,
    head: str,
    capture: tuple[str, ...],
    weights: dict[str, Array],
    last_tokens: LastTokens,
    number_ids: Int[Array, " numbers"],
    projection: Projection | None,
) -> Reply:
    def on_device(
        last_tokens: LastTokens,
        weights: dict[str, Array],
        number_ids: Array,
        projection: Projection | None,
    ) -> Reply:
        decoder, edits = bind(config, weights), _edits(projection)
        final, states = decoder(last_tokens, answers_only=False, capture=capture, edits=edits)
        if head == "numbers":
            logits = decoder.logits(final, number_ids)
            return Reply(logits, jax.nn.logsumexp(logits, axis=-1), logits.argmax(axis=-1), states)
        logits = decoder.logits(final)
        matches = logits.argmax(axis=-1)[:, None] == number_ids
        answers = jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), NOT_A_NUMBER)
        return Reply(logits[:, number_ids], jax.nn.logsumexp(logits, axis=-1), answers, states)

    return by_prompt(on_device, mesh, last_tokens, weights, number_ids, projection)


def remembered(captured: dict[Site, Array], layers: int) -> Earlier:
    return Earlier(*([captured[Site(name, at)] for at in range(layers)] for name in REMEMBERED))


def by_prompt(function: Callable[..., Any], mesh: Mesh, shared_out: Any, *common: Any) -> Any:
    own = PartitionSpec(PROMPT_AXIS)
    specs = own, *(PartitionSpec() for _ in common)
    on_mesh = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)
    return on_mesh(shared_out, *common)


def _edits(projection: Projection | None) -> Edits:
    if projection is None:
        return {}
    return {
        Site(name, layer): Partial(_project, projection.projector, projection.modules[row, layer])
        for row, name in enumerate(MODULE_SITES.values())
        for layer in range(projection.modules.shape[1])
    }


def _project(
    projector: Float[Array, "width width"],
    applies: Bool[Array, ""],
    state: Float[Array, "rows width"],
) -> Float[Array, "rows width"]:
    return jax.lax.cond(
        applies, lambda: jnp.matmul(state, projector, precision="highest"), lambda: state
    )
