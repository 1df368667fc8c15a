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
from jaxfourier.models.context import HEAD_INPUT_SITES, MODULE_SITES, SITES, Hooks, Site

SiteKey = str | tuple[str, int] | tuple[str, int, int]
"""A site's name, which stands for every layer, or with one layer, or also one attention head."""
Hook = Callable[[Any], Any]
"""Takes the array at a site, and returns the array of the same shape that replaces it."""

WIDE_SITES = (*HEAD_INPUT_SITES, "head_out")
"""The sites that have a vector of the model's width for each attention head."""
HEAD_SITES = (*HEAD_INPUT_SITES, "query", "key", "value", "attn_pattern", "heads", "head_out")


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
    if isinstance(key, tuple) and len(key) in (2, 3):
        return [site_at(config, *key[:2])]
    name = site_at(config, key).name
    return [Site(name, layer) for layer in range(1 if name == "embed" else config.layers)]


def head_count(config: TransformerConfig, name: str) -> int:
    """Return the number of attention heads at a site. Shared keys and values count once."""
    return config.heads // (config.heads_per_key if name in ("key", "value") else 1)


def head_index(config: TransformerConfig, key: object) -> tuple[Any, ...]:
    """Return the index that takes a key's attention head from its site's array, or else all."""
    if not isinstance(key, tuple) or len(key) != 3:
        return (...,)
    name, head = site_at(config, key[0]).name, key[2]
    if name not in HEAD_SITES:
        raise InputError(
            f"The site {name} has no attention heads. These have: {', '.join(HEAD_SITES)}."
        )
    count = head_count(config, name)
    shared = "" if count == config.heads else f", which groups of {config.heads_per_key} share,"
    require_count(f"The attention head of {name}{shared}", head, -count, count - 1)
    head = int(head) % count
    if name == "attn_pattern":
        return slice(None), head
    if name in WIDE_SITES:
        return ..., head, slice(None)
    return ..., slice(head * config.head_width, (head + 1) * config.head_width)


def site_keys(key_or_keys: Any) -> list[SiteKey]:
    """Return a list of keys, for a list or for a single key."""
    is_one_key = (
        isinstance(key_or_keys, tuple)
        and len(key_or_keys) in (2, 3)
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
    if name in WIDE_SITES:
        return config.heads, config.width
    widths = dict.fromkeys(("neuron_inputs", "neurons"), config.mlp_width)
    widths |= dict.fromkeys(("key", "value"), config.key_width)
    widths |= dict.fromkeys(("query", "heads"), config.query_width)
    return (widths.get(name, config.width),)


def site_shape(config: TransformerConfig, name: str, prompts: int, length: int) -> tuple[int, ...]:
    """Return the shape of a site's value at one layer."""
    if name == "attn_pattern":
        return prompts, config.heads, length, length
    return prompts, length, *state_shape(config, name, length)


def position_axis(site_name: str) -> int:
    """Return the axis of the positions. In an attention pattern, that is the query's."""
    return 2 if site_name == "attn_pattern" else 1


def at_positions(site_name: str, positions: slice) -> tuple[slice, ...]:
    """Return the index of these positions in a site's array for a padded batch."""
    if site_name == "attn_pattern":  # Its axes are (prompts, heads, query, key).
        return slice(None), slice(None), positions, positions
    return slice(None), positions


def stream_sites(config: TransformerConfig) -> list[Site]:
    """Return the sites of the residual stream: after the embedding, and after each layer."""
    return [Site("embed"), *(Site("resid", layer) for layer in range(config.layers))]


def hooks_by_site(config: TransformerConfig, hooks: object) -> dict[Site, Hook]:
    """Check a user's hooks, and return one for each site. Several at a site run in their order."""
    if not isinstance(by_key := {} if hooks is None else hooks, Mapping):
        raise InputError('hooks maps sites to functions, as in {("mlp_out", 0): function}.')
    functions: dict[Site, list[tuple[Hook, Any]]] = {}
    for key, hook in by_key.items():
        if not callable(hook):
            raise InputError(f"The hook at {key!r:.80} must be a function; got {hook!r:.80}.")
        for site in sites_of(config, key):
            functions.setdefault(site, []).append((hook, head_index(config, key)))
    return {site: partial(_call_hooks, site, site_hooks) for site, site_hooks in functions.items()}


class Recorder:
    """Applies a user's hooks and collects the cache, during one call of a `Transformer`."""

    def __init__(
        self, config: TransformerConfig, shape: tuple[int, ...], capture: object, hooks: object
    ) -> None:
        self._config, self._shape = config, shape
        self._keys = {key: sites_of(config, key) for key in site_keys(capture)}
        self._hooks = hooks_by_site(config, hooks)
        self._layers: dict[int, Hooks] = {}

    def at_layer(self, layer: int) -> Hooks:
        captured = (site for sites in self._keys.values() for site in sites)
        hooked = (site for site in self._hooks if site.layer == layer)
        hooks = Hooks(
            capture={site.name for site in captured if site.layer == layer},
            functions={site.name: partial(self._change, site) for site in hooked},
        )
        return self._layers.setdefault(layer, hooks)

    def cache(self) -> dict[SiteKey, Array]:
        # JAX would sort a plain dictionary's keys, and cannot compare names with tuples.
        cache: dict[SiteKey, Array] = OrderedDict()
        for key, sites in self._keys.items():
            values = [
                self._by_prompt(site, self._layers[site.layer].captured[site.name])
                for site in sites
            ]
            index = head_index(self._config, key)
            cache[key] = jnp.stack(values) if has_layer_axis(key) else values[0][index]
        return cache

    def _change(self, site: Site, rows: Array) -> Array:
        return self._hooks[site](self._by_prompt(site, rows)).reshape(rows.shape)

    def _by_prompt(self, site: Site, rows: Array) -> Array:
        return rows.reshape(site_shape(self._config, site.name, *self._shape))


def _call_hooks(site: Site, hooks: list[tuple[Hook, Any]], value: Array) -> Array:
    for hook, index in hooks:
        if index == (...,):
            value = _call_hook(site, hook, value)
        else:
            value = value.at[index].set(_call_hook(site, hook, value[index]))
    return value


def _call_hook(site: Site, hook: Hook, value: Array) -> Array:
    try:
        result = hook(value)
    except Exception as error:  # Keep its type, since a hook may raise to end a pass early.
        error.add_note(f"The hook at {tuple(site)} raised this, given an array of {value.shape}.")
        raise
    if (shape := getattr(result, "shape", None)) != value.shape:
        got = f"shape {tuple(shape)}" if shape is not None else f"{result!r:.80}"
        raise InputError(
            f"The hook at {tuple(site)} returned {got}. It must return an array of the shape "
            f"that it was given, {value.shape}."
        )
    return jnp.asarray(result, value.dtype)
