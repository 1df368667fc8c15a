"""Sites as users name them, and the shapes of their values."""

from numbers import Integral

from jaxfourier.errors import InputError, require_count, suggestion
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import SITES, Site

SiteKey = str | tuple[str, int]
"""A site at every layer, or at one."""


def site_at(config: TransformerConfig, name: object, layer: object = 0) -> Site:
    """A negative layer counts from the last."""
    if not isinstance(name, str) or name not in SITES:
        raise InputError(f"There is no site {name!r:.80}. {suggestion(str(name), SITES)}")
    depth = 1 if name == "embed" else config.layers
    require_count(f"The layer of {name}", layer, -depth, depth - 1)
    assert isinstance(layer, Integral)
    return Site(name, int(layer) % depth)


def sites_of(config: TransformerConfig, key: object) -> list[Site]:
    if isinstance(key, tuple) and len(key) == 2:
        return [site_at(config, *key)]
    name = site_at(config, key).name
    return [Site(name, layer) for layer in range(1 if name == "embed" else config.layers)]


def state_shape(config: TransformerConfig, name: str, length: int) -> tuple[int, ...]:
    """At one position."""
    if name == "attn_pattern":
        return config.heads, length
    widths = dict.fromkeys(("neuron_inputs", "neurons"), config.mlp_width)
    widths |= dict.fromkeys(("key", "value"), config.key_width)
    widths |= dict.fromkeys(("query", "heads"), config.query_width)
    return (widths.get(name, config.width),)


def site_shape(config: TransformerConfig, name: str, prompts: int, length: int) -> tuple[int, ...]:
    """At one layer."""
    if name == "attn_pattern":
        return prompts, config.heads, length, length
    return prompts, length, *state_shape(config, name, length)


def stream_sites(config: TransformerConfig) -> list[Site]:
    """The residual stream at the start, and after each layer."""
    return [Site("embed"), *(Site("resid", layer) for layer in range(config.layers))]
