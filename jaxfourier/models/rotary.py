"""Rotary position embeddings (RoPE), with the variants that extend the context."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.models.config import Rotary, Yarn


def apply_rope(
    rotary: Rotary,
    heads: Float[Array, "rows heads head_width"],
    positions: Int[np.ndarray | Array, " rows"],
) -> Float[Array, "rows heads head_width"]:
    """Rotate the queries or keys of each attention head by the angles of their positions."""
    angles = positions[:, None, None].astype(heads.dtype) * _frequencies(rotary).astype(heads.dtype)
    cosine, sine = jnp.cos(angles), jnp.sin(angles)
    if rotary.attention_factor != 1:
        cosine, sine = cosine * rotary.attention_factor, sine * rotary.attention_factor
    to_rotate, unrotated = heads[..., : rotary.width], heads[..., rotary.width :]
    is_adjacent = rotary.pairs == "adjacent"
    x, y = (
        (to_rotate[..., ::2], to_rotate[..., 1::2]) if is_adjacent else jnp.split(to_rotate, 2, -1)
    )
    rotated_pairs = jnp.stack(
        [x * cosine - y * sine, y * cosine + x * sine], -1 if is_adjacent else -2
    )
    return jnp.concatenate([rotated_pairs.reshape(to_rotate.shape), unrotated], axis=-1)


def _frequencies(rotary: Rotary) -> Float[np.ndarray, " pairs"]:
    """Return the frequency of each pair of dimensions, in radians per token."""
    frequencies = rotary.base ** -(np.arange(0, rotary.width, 2) / rotary.width)
    if rotary.long_rope:
        return frequencies / np.array(rotary.long_rope.short_factors)
    if rotary.yarn:
        return frequencies * (1 + _yarn_ramp(rotary, rotary.yarn) * (1 / rotary.stretch - 1))
    if not rotary.stretch_from:
        return frequencies / rotary.stretch
    limits = 2 * np.pi / np.array([rotary.stretch_fully_from, rotary.stretch_from])
    return frequencies * np.interp(frequencies, limits, [1 / rotary.stretch, 1])


def _yarn_ramp(rotary: Rotary, yarn: Yarn) -> Float[np.ndarray, " pairs"]:
    """Return how much of the stretch each pair gets, from 0 to 1.

    It rises linearly from the pair that makes `fast_turns` rotations in the original context to the
    pair that makes `slow_turns`.
    """
    wavelengths = yarn.original_context / np.array([yarn.fast_turns, yarn.slow_turns])
    first, last = rotary.width / 2 * np.log(wavelengths / (2 * np.pi)) / np.log(rotary.base)
    if yarn.rounded:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, rotary.width - 1)
    return ((np.arange(rotary.width // 2) - first) / (last - first or 1e-3)).clip(0, 1)
