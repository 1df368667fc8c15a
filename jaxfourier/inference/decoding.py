"""The prediction of the next token for many prompts, in two stages.

The first stage, the prefill, reads each prompt up to its last token, as a prefix tree, and keeps
the keys and values. The second stage runs only the last tokens. So a filter at the answer position
repeats only the second stage, and cannot leak into a longer prompt that starts with the same
tokens. A preamble of few-shot examples is read once, before both stages, and every row attends to
it.

Each of the model's devices takes an equal share of a batch, as a tree of its own.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.inference.batching import Batch, batches, one_batch
from jaxfourier.inference.forward import Inputs, KVCaches, Start, Stream, forward, unembed
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.context import MODULE_SITES, KVCache, LastTokens, Site
from jaxfourier.models.sites import Hook
from jaxfourier.tasks.packing import AnyArray
from jaxfourier.tasks.tokenizer import Prompts, padded

NOT_A_NUMBER = -1
CACHED = ("key", "value")

SiteHooks = Mapping[Site, Hook]


class Prefill(NamedTuple):
    """A batch that has been read up to its last tokens."""

    last_tokens: LastTokens
    cache: KVCaches
    preamble: KVCaches


class Completion(NamedTuple):
    """The model's prediction at the last token of each prompt, and any captured activations."""

    number_logits: Float[AnyArray, "prompts numbers"]
    log_total: Float[AnyArray, " prompts"]
    """The log-sum-exp over the classes. This minus an answer's logit is that answer's loss."""
    answers: Int[AnyArray, " prompts"]
    """The predicted numbers. With head = "vocabulary", an entry may be NOT_A_NUMBER."""
    states: dict[Site, Array]

    def by_copy(self, copies: int) -> list["Completion"]:
        """Return the scores of each copy of the prompts, on the host. See `complete`."""
        logits, log_total, answers = map(
            to_host, (self.number_logits, self.log_total, self.answers)
        )
        slices = (slice(copy, None, copies) for copy in range(copies))
        return [Completion(logits[rows], log_total[rows], answers[rows], {}) for rows in slices]

    def module_states(self, layers: int) -> list[list[Any]]:
        """Return the modules' outputs, indexed by module as in MODULE_SITES and then by layer."""
        names = MODULE_SITES.values()
        return [[self.states[Site(name, layer)] for layer in range(layers)] for name in names]


def read_preamble(model: Model, tokens: Sequence[int], hooks: SiteHooks | None = None) -> KVCaches:
    """Return the keys and values of the tokens before every prompt. Each device has a copy."""
    if not tokens:
        return ()
    return _keys_and_values(model, one_batch(model, padded([tokens])), (), hooks)


def prefill(
    model: Model, batch: Batch, hooks: SiteHooks | None = None, preamble: KVCaches = ()
) -> Prefill:
    """Read a batch of the layout "prefill" up to its last tokens."""
    assert batch.last_tokens
    cache = _keys_and_values(model, batch.inputs, preamble, hooks)
    return Prefill(batch.last_tokens, cache, preamble)


def complete(
    model: Model,
    prefilled: Prefill,
    head: str = "numbers",
    capture: tuple[str, ...] = (),
    hooks: SiteHooks | None = None,
    start: Start | None = None,
    copies: int = 1,
) -> Completion:
    """Run the last tokens. Hooks and captures see one row for each: (prompts, ...).

    With several `copies`, each prompt has that many rows, side by side, for hooks that try several
    changes in one pass.
    """
    last, cache, preamble = prefilled
    if copies > 1:
        tokens, positions, features = _repeated(
            model.mesh, copies, (last.tokens, last.positions, last.features)
        )
        last = last._replace(tokens=tokens, positions=positions, features=features)
        start = start and Start(start.layer, _repeated(model.mesh, copies, start.stream))
    stream, states = forward(
        model, last, capture, hooks=hooks, cache=cache, preamble=preamble, start=start
    )
    return completion_of(model, stream, head)._replace(states=states)


def completion_of(model: Model, stream: Stream, head: str = "numbers") -> Completion:
    """Return the prediction from the last layer's residual stream at the answer position."""
    numbers = model.number_classes
    uses_all_tokens = model.tokenizer.uses_whole_vocabulary(head)
    logits = unembed(model, stream, None if uses_all_tokens else numbers)
    number_logits, log_total, answers = _scores(
        model.mesh, logits, numbers if uses_all_tokens else None
    )
    return Completion(number_logits, log_total, answers, states={})


def number_logits(
    model: Model, prompts: Prompts, hooks: SiteHooks | None = None, everywhere: bool = False
) -> Float[np.ndarray, "prompts numbers"]:
    """Return the logits of the numbers after each prompt.

    The hooks act at the answer position, or at all positions if `everywhere` is true.
    """
    logits = np.empty((len(prompts), len(model.number_classes)), np.float32)
    for batch in batches(model, prompts, "prefill"):
        prefilled = prefill(model, batch, hooks if everywhere else None)
        completion = complete(model, prefilled, hooks=hooks)
        logits[batch.indices] = to_host(completion.number_logits)[: len(batch.indices)]
    return logits


def kv_cache(captured: dict[Site, Array], layers: int) -> KVCaches:
    return [KVCache(*(captured[Site(name, layer)] for name in CACHED)) for layer in range(layers)]


def _keys_and_values(
    model: Model, inputs: Inputs, preamble: KVCaches, hooks: SiteHooks | None
) -> KVCaches:
    # What the last layer writes reaches no key or value, so its hooks need not run.
    hooks = {site: hook for site, hook in (hooks or {}).items() if _reaches_cache(model, site)}
    _, captured = forward(model, inputs, CACHED, hooks=hooks, preamble=preamble, needs_stream=False)
    return kv_cache(captured, model.config.layers)


def _reaches_cache(model: Model, site: Site) -> bool:
    return site.layer < model.config.layers - 1 or site.name in ("embed", *CACHED)


@per_device(SPLIT, WHOLE)
def _scores(
    logits: Float[Array, "rows classes"], number_ids: Int[Array, " numbers"] | None
) -> tuple[Float[Array, "rows numbers"], Float[Array, " rows"], Int[Array, " rows"]]:
    """Return the number logits, the log-sum-exp over all classes, and the predicted numbers.

    If `number_ids` is None, the classes are the numbers themselves.
    """
    log_total = jax.nn.logsumexp(logits, axis=-1)
    best = logits.argmax(axis=-1)
    if number_ids is None:
        return logits, log_total, best
    matches = best[:, None] == number_ids
    answers = jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), NOT_A_NUMBER)
    return logits[:, number_ids], log_total, answers


@per_device(STATIC, SPLIT)
def _repeated(copies: int, rows: Any) -> Any:
    return jax.tree.map(partial(jnp.repeat, repeats=copies, axis=0), rows)
