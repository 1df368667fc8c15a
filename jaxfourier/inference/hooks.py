"""Adapts users' hooks to `forward`, and has the hooks that the analyses share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.models.sites import Hook


def for_all_prompts(
    model: Model, hooks: Mapping[Site, Hook], is_token: Bool[np.ndarray, "prompts length"]
) -> dict[Site, Hook]:
    """Wrap a user's hooks, so that they need not know how the prompts are divided among devices.

    A hook gets its array on one device, where it can meet any other array of the user's. The
    repeats that fill the devices are hidden from it, and what it writes at the padding is ignored.
    """

    def call(site: Site, value: Array) -> Array:
        given = model.gather(value)[: len(is_token)]
        changed = hooks[site](given)
        # A NaN at the padding would reach the tokens, though they give it no attention.
        if not is_token.all():
            changed = without_padding(site.name, changed, is_token, given)
        if repeats := len(value) - len(changed):
            changed = jnp.concatenate([changed, jnp.repeat(changed[-1:], repeats, axis=0)])
        return model.scatter(changed)

    return {site: partial(call, site) for site in hooks}


def without_padding(
    name: str, value: Any, is_token: Bool[np.ndarray, "prompts length"], fill: Any = 0
) -> Any:
    """Put `fill` wherever there is no token, so that no value depends on the other prompts."""
    xp: Any = np if isinstance(value, np.ndarray) else jnp
    if name == "attn_pattern":
        return xp.where(is_token[:, None, :, None] & is_token[:, None, None], value, fill)
    return xp.where(is_token[..., None], value, fill)


@jax.jit
def replace_at(positions: Int[Array, " prompts"], states: Array, value: Array) -> Array:
    """Put one state for each prompt at its position. With `partial`, this is a hook."""
    is_there = jnp.arange(value.shape[-2]) == positions[:, None]
    # In an attention pattern, the attention heads come before the positions.
    is_there = is_there[:, None] if value.ndim == 4 else is_there
    return jnp.where(is_there[..., None], states[..., None, :], value)
