"""The adaptation of users' hooks to `forward`, and the hooks that the analyses share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.models.sites import Hook, position_axis


def wrap_user_hooks(
    model: Model, hooks: Mapping[Site, Hook], is_token: Bool[np.ndarray, "prompts length"]
) -> dict[Site, Hook]:
    """Wrap a user's hooks, so that they need not know how the prompts are divided among devices.

    A hook gets its array on one device, so it can combine it with any of the user's arrays. It does
    not see the repeated prompts that fill the devices, and what it writes at padding is ignored.
    """

    def call(site: Site, value: Array) -> Array:
        original = model.gather(value)[: len(is_token)]
        changed = hooks[site](original)
        # A NaN at the padding would reach the tokens, though they give it no attention.
        if not is_token.all():
            changed = without_padding(site.name, changed, is_token, original)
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
    return xp.where(is_token.reshape(*is_token.shape, *[1] * (value.ndim - 2)), value, fill)


@partial(jax.jit, static_argnums=0)
def replace_at(name: str, positions: Int[Array, " prompts"], states: Array, value: Array) -> Array:
    """Put one state for each prompt at its position. With `partial`, this is a hook."""
    axis = position_axis(name)
    is_target = jnp.arange(value.shape[axis]) == positions[:, None]
    other_axes = [other for other in range(1, value.ndim) if other != axis]
    return jnp.where(jnp.expand_dims(is_target, other_axes), jnp.expand_dims(states, axis), value)
