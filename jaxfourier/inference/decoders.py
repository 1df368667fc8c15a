"""The steps of greedy decoding, with a KV cache or with a user's hooks."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.errors import InputError
from jaxfourier.inference import decoding, running
from jaxfourier.inference.decoding import Prefill
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.context import KVCache, LastTokens, Site
from jaxfourier.models.sites import Hook, at_positions
from jaxfourier.tasks.packing import NO_ROW
from jaxfourier.tasks.tokenizer import PADDING, Prompts, followed_by, last_positions

# With hooks, sequences are padded to a multiple of this, so that steps share a compilation.
_LENGTH_MULTIPLE = 8


class CachedDecoder:
    """Repeats the second stage of `decoding.py`, so that each step reads one token a prompt.

    The KV cache has spare rows for the keys and values of each step.
    """

    def __init__(self, model: Model, prefilled: Prefill, steps: int) -> None:
        preamble_length = prefilled.preamble[0].keys.shape[1] if prefilled.preamble else 0
        positions = to_host(prefilled.last_tokens.positions)
        self.free_context = model.config.context - preamble_length - positions
        """How many tokens the model's context lets it write after each prompt."""
        self._model, self._steps_left = model, steps
        self._prefilled = _extend_cache(model.mesh, steps, prefilled)

    def logits(self) -> Float[np.ndarray, "prompts classes"]:
        """Return the logits after the tokens so far, without taking a step."""
        last, cache, preamble = self._prefilled
        stream, _ = forward(self._model, last, cache=cache, preamble=preamble)
        return to_host(unembed(self._model, stream))

    def next_tokens(
        self,
        among: Int[np.ndarray, " classes"] | None,
        is_suppressed: Bool[np.ndarray, " vocabulary"] | None = None,
    ) -> list[int]:
        """Take one step, and return the likeliest token after each sequence."""
        model, (last, cache, preamble) = self._model, self._prefilled
        stream, captured = forward(model, last, decoding.CACHED, cache=cache, preamble=preamble)
        rows, prompts_per_device = (
            len(array) // model.mesh.size for array in (cache[0].keys, last.tokens)
        )
        start = rows - self._steps_left * prompts_per_device
        new_entries = decoding.kv_cache(captured, model.config.layers)
        cache = [
            _write_to_cache(model.mesh, *pair, start)
            for pair in zip(cache, new_entries, strict=True)
        ]
        logits = unembed(model, stream, among)
        last, is_finite = _choose_tokens(model.mesh, logits, last, start, among, is_suppressed)
        _require_finite(model, to_host(is_finite))
        self._prefilled = Prefill(last, cache, preamble)
        self._steps_left -= 1
        return to_host(last.tokens).tolist()


class HookedDecoder:
    """Runs the whole sequences again at each step, as `Subject.run` does.

    A hook may change any position, and differently at each step, so no keys or values can be kept.
    """

    def __init__(self, model: Model, prompts: Prompts, hooks: Mapping[Site, Hook]) -> None:
        self.free_context = model.config.context - last_positions(prompts)
        self._model, self._sequences, self._hooks = model, prompts, hooks

    def logits(self) -> Float[np.ndarray, "prompts classes"]:
        """Return the logits after the tokens so far, without taking a step."""
        extra = -self._sequences.shape[1] % _LENGTH_MULTIPLE
        sequences = np.hstack([self._sequences, np.full((len(self._sequences), extra), PADDING)])
        hooks = {
            site: partial(_hook_part, hook, at_positions(site.name, slice(extra, None)))
            for site, hook in self._hooks.items()
        }
        return running.run(self._model, sequences, [], hooks).logits

    def next_tokens(
        self,
        among: Int[np.ndarray, " classes"] | None,
        is_suppressed: Bool[np.ndarray, " vocabulary"] | None = None,
    ) -> list[int]:
        """Take one step, and return the likeliest token after each sequence."""
        logits = self.logits() if among is None else self.logits()[:, among]
        if is_suppressed is not None:
            logits = np.where(is_suppressed, -np.inf, logits)
        _require_finite(self._model, np.isfinite(logits.max(axis=1)))
        chosen = logits.argmax(axis=1) if among is None else among[logits.argmax(axis=1)]
        has_room = last_positions(self._sequences) + 1 < self._model.config.context
        self._sequences = followed_by(self._sequences, np.where(has_room, chosen, PADDING)[:, None])
        return chosen.tolist()


Decoder = CachedDecoder | HookedDecoder


def _hook_part(hook: Hook, index: tuple[slice, ...], value: Array) -> Array:
    """Apply a hook to a part of a site's array, so that it does not see the extra padding."""
    return value.at[index].set(hook(value[index]))


def _require_finite(model: Model, is_finite: Bool[np.ndarray, " prompts"]) -> None:
    if not is_finite.all():
        raise InputError(f"{model.name} gives logits that are not finite.")


def _extend_cache(mesh: Mesh, steps: int, prefilled: Prefill) -> Prefill:
    """Return the prefill with spare rows in its cache for this many more tokens a prompt."""
    spare_rows = steps * len(prefilled.last_tokens.tokens) // mesh.size
    cache = [_pad_cache(mesh, spare_rows, layer) for layer in prefilled.cache]
    last = prefilled.last_tokens._replace(
        paths=_pad_paths(mesh, steps, prefilled.last_tokens.paths)
    )
    return Prefill(last, cache, prefilled.preamble)


@per_device(STATIC, SPLIT)
def _pad_cache(spare_rows: int, cache: KVCache) -> KVCache:
    return jax.tree.map(partial(jnp.pad, pad_width=((0, spare_rows), (0, 0))), cache)


@per_device(STATIC, SPLIT)
def _pad_paths(steps: int, paths: Int[Array, "prompts _"]) -> Int[Array, "prompts _"]:
    return jnp.pad(paths, ((0, 0), (0, steps)), constant_values=NO_ROW)


@per_device(SPLIT, SPLIT, WHOLE, donate=[1])
def _write_to_cache(cache: KVCache, new: KVCache, start: Int[Array, ""]) -> KVCache:
    write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
    return jax.tree.map(write, cache, new)


@per_device(SPLIT, SPLIT, WHOLE, WHOLE, WHOLE)
def _choose_tokens(
    logits: Float[Array, "prompts classes"],
    last: LastTokens,
    start: Array,
    allowed_ids: Array | None,
    is_suppressed: Array | None,
) -> tuple[LastTokens, Bool[Array, " prompts"]]:
    """Return the likeliest next tokens, and whether each prompt's largest logit is finite."""
    if is_suppressed is not None:
        logits = jnp.where(is_suppressed, -jnp.inf, logits)
    best = logits.argmax(axis=-1).astype(last.tokens.dtype)
    prompt_indices = jnp.arange(len(logits))
    paths = jnp.asarray(last.paths).at[prompt_indices, last.positions].set(start + prompt_indices)
    following = LastTokens(
        best if allowed_ids is None else allowed_ids[best], last.positions + 1, paths
    )
    return following, jnp.isfinite(logits.max(axis=-1))
