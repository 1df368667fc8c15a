"""Sites as users name them, the shapes of their values, and the calling of users' hooks."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxfourier.errors import InputError, listed, require_count, suggestion
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import MODULE_SITES, SITES, Hooks, Site

SiteKey = str | tuple[str, int]
"""A site's name, which stands for every layer, or a name and one layer."""
Hook = Callable[[Any], Any]
"""Takes the array at a site, and returns the array of the same shape that replaces it."""


def site_at(config: TransformerConfig, name: object, layer: object = 0) -> Site:
    """Return the site of this name and layer. A negative layer counts from the last."""
    name = MODULE_SITES.get(name, name) if isinstance(name, str) else name
    if not isinstance(name, str) or name not in SITES:
        raise InputError(f"There is no site {name!r:.80}. {suggestion(str(name), SITES)}")
    depth = 1 if name == "embed" else config.layers
    require_count(f"The layer of {name}", layer, -depth, depth - 1)
    assert isinstance(layer, Integral)
    return Site(name, int(layer) % depth)


def sites_of(config: TransformerConfig, key: object) -> list[Site]:
    """Return the sites that a key stands for: one, or one in each layer."""
    if isinstance(key, tuple) and len(key) == 2:
        return [site_at(config, *key)]
    name = site_at(config, key).name
    return [Site(name, layer) for layer in range(1 if name == "embed" else config.layers)]


def site_keys(key_or_keys: Any) -> list[SiteKey]:
    """Return a list of keys, for a list or for a single key."""
    is_one_key = (
        isinstance(key_or_keys, tuple)
        and len(key_or_keys) == 2
        and not isinstance(key_or_keys[1], str | tuple)
    )
    keys = [key_or_keys] if is_one_key else listed(key_or_keys)
    return [tuple(key) if isinstance(key, list) else key for key in keys]


def has_layer_axis(key: SiteKey) -> bool:
    return not isinstance(key, tuple) and key != "embed"


def state_shape(config: TransformerConfig, name: str, length: int) -> tuple[int, ...]:
    """Return the shape of a site's value at one position."""
    if name == "attn_pattern":
        return config.heads, length
    widths = dict.fromkeys(("neuron_inputs", "neurons"), config.mlp_width)
    widths |= dict.fromkeys(("key", "value"), config.key_width)
    widths |= dict.fromkeys(("query", "heads"), config.query_width)
    return (widths.get(name, config.width),)


def site_shape(config: TransformerConfig, name: str, prompts: int, length: int) -> tuple[int, ...]:
    """Return the shape of a site's value at one layer."""
    if name == "attn_pattern":
        return prompts, config.heads, length, length
    return prompts, length, *state_shape(config, name, length)


def stream_sites(config: TransformerConfig) -> list[Site]:
    """Return the sites of the residual stream: after the embedding, and after each layer."""
    return [Site("embed"), *(Site("resid", layer) for layer in range(config.layers))]


def hooks_by_site(config: TransformerConfig, hooks: object) -> dict[Site, Hook]:
    """Check a user's hooks, and return one for each site. Several at a site run in their order."""
    if not isinstance(by_key := {} if hooks is None else hooks, Mapping):
        raise InputError('hooks maps sites to functions, as in {("mlp_out", 0): function}.')
    functions: dict[Site, list[Hook]] = {}
    for key, hook in by_key.items():
        if not callable(hook):
            raise InputError(f"The hook at {key!r:.80} must be a function; got {hook!r:.80}.")
        for site in sites_of(config, key):
            functions.setdefault(site, []).append(hook)
    return {site: partial(_call_hooks, site, site_hooks) for site, site_hooks in functions.items()}


class Recorder:
    """Applies a user's hooks and collects the cache, during one call of a `Transformer`."""

    def __init__(
        self, config: TransformerConfig, shape: tuple[int, ...], capture: object, hooks: object
    ) -> None:
        self._config, self._shape = config, shape
        self._keys = {key: sites_of(config, key) for key in site_keys(capture)}
        self._hooks = hooks_by_site(config, hooks)
        self._values: dict[Site, Array] = {}

    def at_layer(self, layer: int) -> Hooks:
        wanted = {*self._hooks, *(site for sites in self._keys.values() for site in sites)}
        layer_sites = (site for site in wanted if site.layer == layer)
        return Hooks(functions={site.name: partial(self._visit, site) for site in layer_sites})

    def cache(self) -> dict[SiteKey, Array]:
        layers = {key: [self._values[site] for site in sites] for key, sites in self._keys.items()}
        # JAX would sort a plain dictionary's keys, and cannot compare names with tuples.
        return OrderedDict(
            (key, jnp.stack(values) if has_layer_axis(key) else values[0])
            for key, values in layers.items()
        )

    def _visit(self, site: Site, rows: Array) -> Array:
        value = rows.reshape(site_shape(self._config, site.name, *self._shape))
        self._values[site] = self._hooks[site](value) if site in self._hooks else value
        return self._values[site].reshape(rows.shape)


def _call_hooks(site: Site, hooks: list[Hook], value: Array) -> Array:
    for hook in hooks:
        try:
            result = hook(value)
        except Exception as error:  # Keep its type, since a hook may raise to end a pass early.
            error.add_note(
                f"The hook at {tuple(site)} raised this, given an array of {value.shape}."
            )
            raise
        if (shape := getattr(result, "shape", None)) != value.shape:
            got = f"shape {tuple(shape)}" if shape is not None else f"{result!r:.80}"
            raise InputError(
                f"The hook at {tuple(site)} returned {got}. It must return an array of the shape "
                f"that it was given, {value.shape}."
            )
        value = jnp.asarray(result, value.dtype)
    return value
