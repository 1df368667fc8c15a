"""Magnitude spectra over the number line."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfourier.fourier.basis import Basis, basis_for
from jaxfourier.fourier.kernels import checked_axis, real_array


def spectrum(x: object, axis: int = -1, *, basis: str = "default") -> Float[Array, "..."]:
    """Return the magnitude of each Fourier component of a signal over the numbers 0, 1, 2, ….

    Unlike `dft`, this takes only the first N entries, where N is the largest multiple of 10 that
    fits. Periods 2, 2.5, 5 and 10 then fall exactly on components.

    Args:
        x: A real array.
        axis: The axis of the numbers, with at least 10 entries.
        basis: "default" is orthonormal, so the squared magnitudes add up to the squared norm.
            "paper" has one point more.

    Returns:
        An array shaped like `x`, with the components 0..N / 2 along the axis. Component k has
        period N / k.

    Raises:
        InputError: If `x` is not real, or the axis is missing or too short.

    >>> int(fourier.spectrum([1, -1] * 10).argmax())  # Period 20 / 10.
    10
    """
    signal = jnp.asarray(real_array("x", x))
    axis = checked_axis("x", signal, axis)
    return magnitudes_in(signal, basis_for(signal.shape[axis], basis), axis)


@partial(jax.jit, static_argnums=(1, 2))
def magnitudes_in(signal: Array, basis: Basis, axis: int) -> Array:
    coefficients = basis.coefficients(jnp.moveaxis(signal, axis, 0))
    return jnp.moveaxis(jnp.linalg.norm(coefficients, axis=0), 0, axis)
