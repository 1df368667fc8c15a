"""Rotary positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.models.config import Rotary


def rotated(
    rotary: Rotary,
    heads: Float[Array, "rows heads head_width"],
    positions: Int[np.ndarray | Array, " rows"],
) -> Float[Array, "rows heads head_width"]:
    angles = positions[:, None, None].astype(heads.dtype) * _speeds(rotary).astype(heads.dtype)
    cosine, sine = jnp.cos(angles), jnp.sin(angles)
    turning, still = heads[..., : rotary.width], heads[..., rotary.width :]
    is_adjacent = rotary.pairs == "adjacent"
    x, y = (turning[..., ::2], turning[..., 1::2]) if is_adjacent else jnp.split(turning, 2, -1)
    turned = jnp.stack([x * cosine - y * sine, y * cosine + x * sine], -1 if is_adjacent else -2)
    return jnp.concatenate([turned.reshape(turning.shape), still], axis=-1)


def _speeds(rotary: Rotary) -> Float[np.ndarray, " pairs"]:
    """In radians a token."""
    speeds = rotary.base ** -(np.arange(0, rotary.width, 2) / rotary.width)
    if not rotary.stretch_from:
        return speeds / rotary.stretch
    limits = 2 * np.pi / np.array([rotary.stretch_fully_from, rotary.stretch_from])
    return speeds * np.interp(speeds, limits, [1 / rotary.stretch, 1])
