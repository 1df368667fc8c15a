"""The implementation of `Subject.run` and `Subject.gradients`, and the result of `run`."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Bool, Float, Int

from jaxfourier.devices import outside_users_mesh, to_host
from jaxfourier.errors import InputError
from jaxfourier.inference.batching import batches, one_batch
from jaxfourier.inference.forward import forward, logits_of
from jaxfourier.inference.hooks import without_padding, wrap_user_hooks
from jaxfourier.inference.model import Model
from jaxfourier.inference.scoring.gradients import log_probability_gradients, logit_gradients
from jaxfourier.inference.scoring.log_probability import ScoredAnswers
from jaxfourier.models.context import Site
from jaxfourier.models.sites import (
    Hook,
    SiteKey,
    has_layer_axis,
    head_index,
    position_axis,
    site_shape,
    sites_of,
)
from jaxfourier.models.weights import outer_weights
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_BATCH_TOKENS = 2_048
_GRADIENT_BATCH_TOKENS = 512
_USABLE_MEMORY = 0.8


class Output:
    """The result of `Subject.run`. It holds NumPy arrays, or JAX arrays inside `jax.grad`.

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

    @outside_users_mesh()
    def _logits(self, tokens: np.ndarray | None) -> Any:
        weights = outer_weights(self._model.weights_on_one_device)
        logits = _logits_on_one_device(
            self._model.config.without_depth, self._stream, weights, tokens
        )
        return logits if isinstance(logits, jax.core.Tracer) else np.array(logits)


class _Cache:
    """Arrays in host memory, which the pass fills in place."""

    def __init__(self, model: Model, keys: Sequence[SiteKey], tokens: Prompts, what: str) -> None:
        self.mask = tokens != PADDING
        self._sites = {key: sites_of(model.config, key) for key in keys}
        self._heads = {key: head_index(model.config, key) for key in keys}
        shapes = {}
        for key, sites in self._sites.items():
            whole = np.broadcast_to(0, site_shape(model.config, sites[0].name, *tokens.shape))
            shapes[key] = len(sites), *whole[self._heads[key]].shape
        require_memory(what, sum(map(math.prod, shapes.values())))
        self._arrays = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
        self._traced: dict[Site, Any] = {}
        self.views: dict[Site, list[tuple[np.ndarray, Any]]] = {}
        """For each site, the arrays to fill, each with the index of its attention head."""
        for key, sites in self._sites.items():
            for site, view in zip(sites, self._arrays[key], strict=True):
                self.views.setdefault(site, []).append((view, self._heads[key]))

    def keep(self, site: Site, value: Any, chosen: Any = slice(None)) -> None:
        """Store a site's value for the `chosen` prompts.

        `value` may be shorter than the cache, if all these prompts have padding at the start.
        """
        last_positions = slice(-value.shape[position_axis(site.name)], None)
        mask = self.mask[chosen, last_positions]
        if isinstance(value, jax.core.Tracer):
            self._traced[site] = without_padding(site.name, value, mask)
            return
        value = np.asarray(value)
        value = value if mask.all() else without_padding(site.name, value, mask)
        # A pattern's view has no axis for the attention heads if its key names one of them.
        is_pattern = site.name == "attn_pattern"
        index = (..., last_positions, last_positions) if is_pattern else (last_positions,)
        for view, head in self.views[site]:
            view[chosen, *index] = value[head]

    def arrays(self) -> dict[SiteKey, Any]:
        arrays: dict[SiteKey, Any] = {}
        for key, sites in self._sites.items():
            layers: Any = self._arrays[key]
            if self._traced.keys() & sites:
                layers = jnp.stack(
                    [
                        self._traced[site][self._heads[key]] if site in self._traced else layer
                        for site, layer in zip(sites, layers, strict=True)
                    ]
                )
            arrays[key] = layers if has_layer_axis(key) else layers[0]
        return arrays


def run(
    model: Model, prompts: Prompts, capture: Sequence[SiteKey], hooks: Mapping[Site, Hook]
) -> Output:
    """Run the model on prompts of any lengths, with hooks, and capture the values at some sites."""
    tokens = left_pad(prompts)
    cache = _Cache(model, capture, tokens, "The cache")
    if hooks or any(site.name == "attn_pattern" for site in cache.views):
        stream = _run_padded(model, tokens, cache, hooks)
    else:
        stream = _run_as_trees(model, prompts, cache)
    return Output(model, stream, cache.arrays(), cache.mask)


def gradients(
    model: Model,
    prompts: Prompts,
    answers: Int[np.ndarray, " prompts"] | ScoredAnswers,
    keys: Sequence[SiteKey],
) -> dict[SiteKey, Any]:
    """Return the gradients of one score of each prompt, at the prompt's positions.

    If `answers` are rows of the output layer, the score is a logit. Otherwise it is the answer's
    log-probability.
    """
    tokens = left_pad(prompts)
    cache = _Cache(model, keys, tokens, "The gradients")
    if isinstance(answers, ScoredAnswers):
        tokens = np.hstack([tokens, answers.forced])
    size = math.ceil(_GRADIENT_BATCH_TOKENS / tokens.shape[1])
    for batch in batches(model, tokens, "by_length", size):
        rows = batch.filled_indices
        if isinstance(answers, ScoredAnswers):
            by_site = log_probability_gradients(
                model, batch.inputs, answers.take(rows), cache.views
            )
        else:
            by_site, _ = logit_gradients(model, batch.inputs, answers[rows], cache.views)
        for site, gradient in by_site.items():
            cache.keep(site, to_host(gradient)[: len(batch.indices)], batch.indices)
    return cache.arrays()


def left_pad(values: Prompts) -> Prompts:
    """Move each row's padding, which is negative, from its end to its start."""
    return np.take_along_axis(values, np.argsort(values >= 0, axis=1, kind="stable"), axis=1)


def require_memory(what: str, values: int) -> None:
    """Raise an InputError that names `what`, unless this many float32 values fit in host memory."""
    free = psutil.virtual_memory().available
    if 4 * values > _USABLE_MEMORY * free:
        raise InputError(
            f"{what} would take {4 * values / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            "free. Ask for fewer prompts, sites or layers at a time."
        )


def _run_padded(model: Model, tokens: Prompts, cache: _Cache, hooks: Mapping[Site, Hook]) -> Any:
    """Run all prompts together, since a hook gets them all at once. Return their last states."""
    names = {"resid", *(site.name for site in hooks)}
    value_count = sum(math.prod(site_shape(model.config, name, *tokens.shape)) for name in names)
    require_memory("The arrays that hooks get, of all prompts at once,", 3 * value_count)
    stream, _ = forward(
        model,
        one_batch(model, tokens),
        cache.views,
        hooks=wrap_user_hooks(model, hooks, cache.mask),
        record=lambda site, value: cache.keep(site, model.gather(value)[: len(tokens)]),
    )
    return model.gather(stream)[: len(tokens), -1]


def _run_as_trees(
    model: Model, prompts: Prompts, cache: _Cache
) -> Float[np.ndarray, "prompts width"]:
    """Run the prompts as prefix trees, which share work. Return their last states."""
    last_states = np.empty((len(prompts), model.config.width), np.float32)
    names = {site.name for site in cache.views}
    for batch in batches(model, prompts, "tree", math.ceil(_BATCH_TOKENS / prompts.shape[1])):
        stream, captured = forward(model, batch.inputs, names)
        # Each device numbers the rows of its own tree from 0.
        paths = left_pad(to_host(batch.inputs.paths))
        devices = model.mesh.size
        first_rows = np.arange(devices).repeat(len(paths) // devices) * (len(stream) // devices)
        rows = paths + first_rows[:, None]
        chosen = batch.filled_indices
        prompt, position = np.nonzero(paths >= 0)
        for site, views in cache.views.items():
            for view, head in views:
                by_row = to_host(captured[site])[head]
                view[chosen[prompt], position] = by_row[rows[prompt, position]]
        last_states[chosen] = to_host(stream)[rows[:, -1]]
    return last_states


_logits_on_one_device = jax.jit(logits_of, static_argnums=0)
