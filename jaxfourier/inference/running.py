"""What `Subject.run` and `Subject.gradients` return: each site's values for every prompt."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Bool, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.errors import InputError
from jaxfourier.inference import aligned
from jaxfourier.inference.forward import forward
from jaxfourier.inference.model import Model
from jaxfourier.inference.sites import SiteKey, site_shape, sites_of
from jaxfourier.models.context import Site
from jaxfourier.tasks import packing
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_BATCH_TOKENS = 2_048
_USABLE_MEMORY = 0.8


class Output:
    """Of `Subject.run`. Its arrays are NumPy's, or JAX's inside `jax.grad`.

    Attributes:
        cache: Each captured site's values, which are zero at the padding.
        mask: (prompts, length): True at a prompt's tokens, and False at the padding before them.
        number_logits: (prompts, numbers), at the answer position. Column n is the number n.
        logits: (prompts, vocabulary), at the answer position.
    """

    def __init__(
        self,
        model: Model,
        stream: Any,
        cache: dict[SiteKey, Any],
        mask: Bool[np.ndarray, "prompts length"],
    ) -> None:
        self.cache, self.mask = cache, mask
        self._model, self._stream = model, stream

    def __repr__(self) -> str:
        shapes = {key: value.shape for key, value in self.cache.items()}
        return f"<Output of {len(self.mask)} prompts, with the cache {shapes}>"

    @cached_property
    def number_logits(self) -> Any:
        return self._logits(self._model.number_classes)

    @cached_property
    def logits(self) -> Any:
        require_memory("The logits", len(self.mask) * self._model.config.vocabulary)
        return self._logits(None)

    def _logits(self, tokens: np.ndarray | None) -> Any:
        logits = aligned.head_logits(self._model, self._stream, tokens)
        return logits if isinstance(logits, jax.core.Tracer) else np.array(logits)


class _Cache:
    """Arrays in host memory, which the pass fills in place."""

    def __init__(self, model: Model, keys: Sequence[SiteKey], tokens: Prompts, what: str) -> None:
        self.mask = tokens != PADDING
        self._sites = {key: sites_of(model.config, key) for key in keys}
        shapes = {
            key: (len(sites), *site_shape(model.config, sites[0].name, *tokens.shape))
            for key, sites in self._sites.items()
        }
        require_memory(what, sum(map(math.prod, shapes.values())))
        self._arrays = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
        self._traced: dict[Site, Any] = {}
        self.views: dict[Site, list[np.ndarray]] = {}
        for key, sites in self._sites.items():
            for site, view in zip(sites, self._arrays[key], strict=True):
                self.views.setdefault(site, []).append(view)

    def keep(self, site: Site, value: Any, chosen: Any = slice(None)) -> None:
        """`value` may lack padding that none of the `chosen` prompts fills."""
        ends = slice(-value.shape[-2], None)
        mask = self.mask[chosen, ends]
        if isinstance(value, jax.core.Tracer):
            self._traced[site] = aligned.without_padding(site.name, value, mask)
            return
        value = np.asarray(value)
        value = value if mask.all() else aligned.without_padding(site.name, value, mask)
        place = (slice(None), ends, ends) if site.name == "attn_pattern" else (ends,)
        for view in self.views[site]:
            view[chosen, *place] = value

    def arrays(self) -> dict[SiteKey, Any]:
        found: dict[SiteKey, Any] = {}
        for key, sites in self._sites.items():
            layers: Any = self._arrays[key]
            if self._traced.keys() & sites:
                layers = jnp.stack(list(map(self._traced.get, sites, layers)))
            found[key] = layers[0] if isinstance(key, tuple) or key == "embed" else layers
        return found


def run(
    model: Model,
    prompts: Prompts,
    capture: Sequence[SiteKey],
    hooks: Mapping[SiteKey, Any],
) -> Output:
    by_site: dict[Site, list[Callable[[Any], Any]]] = {}
    for key, hook in hooks.items():
        if not callable(hook):
            raise InputError(f"The hook at {key!r:.80} must be a function; got {hook!r:.80}.")
        for site in sites_of(model.config, key):
            by_site.setdefault(site, []).append(hook)
    tokens = aligned.aligned(prompts)
    cache = _Cache(model, capture, tokens, "The cache")
    if not by_site and all(site.name != "attn_pattern" for site in cache.views):
        stream: Any = _shared_prefixes(model, prompts, cache)
    else:
        names = {"resid", *(site.name for site in by_site)}
        held = sum(math.prod(site_shape(model.config, name, *tokens.shape)) for name in names)
        require_memory("The arrays that hooks get, of all prompts at once,", 3 * held)
        stream = aligned.hooked_pass(model, tokens, by_site, cache.views, cache.keep)
    return Output(model, stream, cache.arrays(), cache.mask)


def gradients(
    model: Model, prompts: Prompts, answers: Int[np.ndarray, " prompts"], keys: Sequence[SiteKey]
) -> dict[SiteKey, Any]:
    """`answers` are token ids."""
    tokens = aligned.aligned(prompts)
    cache = _Cache(model, keys, tokens, "The gradients")
    for chosen, found in aligned.logit_gradients(model, tokens, answers, cache.views):
        for site, gradient in found.items():
            cache.keep(site, gradient, chosen)
    return cache.arrays()


def require_memory(what: str, values: int) -> None:
    free = psutil.virtual_memory().available
    if 4 * values > _USABLE_MEMORY * free:
        raise InputError(
            f"{what} would take {4 * values / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            "free. Ask for fewer prompts, sites or layers at a time."
        )


def _shared_prefixes(
    model: Model, prompts: Prompts, cache: _Cache
) -> Float[np.ndarray, "prompts width"]:
    """Without hooks, prompts that start alike share those states, and every device takes part."""
    devices, names = model.mesh.size, tuple(sorted({site.name for site in cache.views}))
    count = min(len(prompts), math.ceil(prompts.size / _BATCH_TOKENS / devices))
    share = math.ceil(len(prompts) / count / devices)
    order = packing.sorted_batches(prompts, devices * share).reshape(-1, devices, share)
    capacity = max(int(packing.count_nodes(prompts[shares]).max()) for shares in order)
    capacity += -capacity % packing.BLOCK_ROWS  # Lets similar calls share a compilation.
    last = np.empty((len(prompts), model.config.width), np.float32)
    for shares in order:
        trees = packing.pack(prompts[shares], capacity)
        stream, kept = forward(model, model.shard_batch(packing.joined(trees)), names)
        first_rows = np.arange(devices).repeat(share)[:, None] * trees.tokens.shape[1]
        paths = aligned.aligned(np.concatenate(trees.paths))
        (prompt, position), chosen = np.nonzero(paths >= 0), shares.ravel()
        rows = paths + first_rows
        for site, views in cache.views.items():
            for view in views:
                view[chosen[prompt], position] = to_host(kept[site])[rows[prompt, position]]
        last[chosen] = to_host(stream)[rows[:, -1]]
    return last
