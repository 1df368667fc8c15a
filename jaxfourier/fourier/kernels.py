"""The real, orthonormal Fourier transform along an axis of any length, and filters built on it.

A signal of length n has the components k = 0..n // 2, and component k has period n / k. Each has
a cosine and a sine coefficient. The sine is zero for k = 0, and for k = n / 2.

The kernels are compiled by JAX. A float64 NumPy array is transformed by NumPy instead, since JAX
would round it to float32.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxfourier.errors import InputError, require_count

AnyArray = np.ndarray | Array

# Up to this length, multiplying by the basis is faster than an FFT.
_MAX_DENSE_LENGTH = 256


class Coefficients2D(NamedTuple):
    """The coefficients of the four kinds of product of a wave along each of two axes."""

    cos_cos: Any
    cos_sin: Any
    sin_cos: Any
    sin_sin: Any


def dft(x: object, axis: int = -1) -> tuple[Float[AnyArray, "..."], Float[AnyArray, "..."]]:
    """Transform a real signal to its cosine and sine coefficients.

    The basis is orthonormal, so the squares of all coefficients add up to those of the signal.

    Args:
        x: A real array. Integers and 16-bit floats are computed in float32.
        axis: The axis to transform, of any length n.

    Returns:
        `(cos, sin)`. Each is shaped like `x`, with n // 2 + 1 components along the axis.
        Component k has period n / k.

    Raises:
        InputError: If `x` is not real, or the axis is missing or empty.

    >>> cos, sin = fourier.dft([1.0, 0.0, -1.0, 0.0])  # A cosine of period 4.
    >>> cos.shape, int(cos.argmax())
    ((3,), 1)
    """
    signal = real_array("x", x)
    return _dft(signal, axis=checked_axis("x", signal, axis))


def idft(cos: object, sin: object, axis: int = -1, *, size: int) -> Float[AnyArray, "..."]:
    """Return the signal that has these coefficients. This is the inverse of `dft`.

    Args:
        cos: The cosine coefficients, with size // 2 + 1 components along the axis.
        sin: The sine coefficients, of the same shape.
        axis: The axis of the components.
        size: The length of the signal. Lengths 2m and 2m + 1 have as many components, so the
            coefficients do not determine it.

    Returns:
        An array shaped like `cos`, with `size` entries along the axis.

    Raises:
        InputError: If the shapes differ, or do not fit `size`.

    >>> fourier.idft(*fourier.dft([3.0, 1.0, 4.0]), size=3).round().tolist()
    [3.0, 1.0, 4.0]
    """
    cosines, sines = real_array("cos", cos), real_array("sin", sin)
    if cosines.shape != sines.shape:
        raise InputError(f"cos has shape {cosines.shape}, and sin has shape {sines.shape}.")
    axis = checked_axis("cos", cosines, axis)
    require_count("size", size, 1)
    if (count := cosines.shape[axis]) != size // 2 + 1:
        raise InputError(
            f"A signal of size = {size} has {size // 2 + 1} components, and cos has {count}."
        )
    return _idft(cosines, sines, axis=axis, size=int(size))


def dft2(x: object, axes: Sequence[int] = (0, 1)) -> Coefficients2D:
    """Transform a real signal along two axes, such as those of the operands a and b.

    Args:
        x: A real array.
        axes: Two different axes, of any lengths m and n.

    Returns:
        A named tuple `(cos_cos, cos_sin, sin_cos, sin_sin)`. Each array has m // 2 + 1 and
        n // 2 + 1 components along the two axes. For example, `cos_sin[j, k]` is the coefficient
        of cosine j along the first axis times sine k along the second. The basis is orthonormal.

    Raises:
        InputError: If `x` is not real, or `axes` are not two of its axes.

    >>> fourier.dft2(np.ones((4, 6))).cos_cos.shape
    (3, 4)
    """
    signal = real_array("x", x)
    indices = [checked_axis("x", signal, axis) for axis in np.ravel(axes).tolist()]
    if len(indices) != 2 or indices[0] == indices[1]:
        raise InputError(f"axes must be two different axes of x; got {axes!r:.80}.")
    cosines, sines = _dft(signal, axis=indices[0])
    return Coefficients2D(*_dft(cosines, axis=indices[1]), *_dft(sines, axis=indices[1]))


def keep(x: object, components: object, axis: int = -1) -> Float[AnyArray, "..."]:
    """Return the part of a signal that lies in some Fourier components.

    Args:
        x: A real array.
        components: The k to keep, from 0 to n // 2. The mean is component 0.
        axis: The axis to filter, of any length n.

    Returns:
        An array shaped like `x`. Adding `remove(x, components)` gives `x` again.

    Raises:
        InputError: If a component is out of range. Under `jit`, components that are arguments
            cannot be checked, and one that is out of range makes the result NaN.

    >>> fourier.keep([3.0, 1.0, 3.0, 1.0], [2]).round().tolist()  # Period 4 / 2.
    [1.0, -1.0, 1.0, -1.0]
    """
    signal = real_array("x", x)
    axis = checked_axis("x", signal, axis)
    return _filter(signal, component_mask(components, signal.shape[axis]), axis=axis)


def remove(x: object, components: object, axis: int = -1) -> Float[AnyArray, "..."]:
    """Return a signal without some Fourier components.

    Args:
        x: A real array.
        components: The k to remove, from 0 to n // 2. The mean is component 0.
        axis: The axis to filter, of any length n.

    Returns:
        An array shaped like `x`.

    Raises:
        InputError: If a component is out of range, as in `keep`.

    >>> fourier.remove([3.0, 1.0, 3.0, 1.0], [2]).round().tolist()
    [2.0, 2.0, 2.0, 2.0]
    """
    signal = real_array("x", x)
    axis = checked_axis("x", signal, axis)
    return _filter(signal, 1 - component_mask(components, signal.shape[axis]), axis=axis)


def real_array(name: str, value: Any) -> Float[AnyArray, "..."]:
    """Return the argument `name` as a float array: NumPy's if it was float64, or else JAX's."""
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        return value
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers; got {value!r:.80}.") from error
    if jnp.iscomplexobj(array):
        raise InputError(f"{name} must be real; got {array.dtype}.")
    return array if array.dtype in (jnp.float32, jnp.float64) else array.astype(jnp.float32)


def checked_axis(name: str, array: AnyArray, axis: object) -> int:
    """Return an axis of the argument `name`, counted from the first."""
    if not isinstance(axis, Integral) or not -array.ndim <= int(axis) < array.ndim:
        raise InputError(f"axis {axis} is out of range for {name}, which has shape {array.shape}.")
    if not array.shape[int(axis)]:
        raise InputError(f"axis {axis} of {name} is empty.")
    return int(axis) % array.ndim


def component_mask(components: Any, size: int) -> Float[AnyArray, " components"]:
    """Return 1 for each of the chosen components of a signal of this size, and 0 for the others."""
    count = size // 2 + 1
    if isinstance(components, set | frozenset | range):
        components = list(components)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(components)):
        traced = jnp.ravel(jnp.asarray(components))
        if not jnp.issubdtype(traced.dtype, jnp.integer):
            raise InputError(f"components must be integers; got {traced.dtype}.")
        is_valid = ((traced >= 0) & (traced < count)).all()
        return jnp.where(is_valid, jnp.zeros(count).at[traced].set(1), jnp.nan)
    chosen = np.ravel(components)
    is_known = np.isin(chosen, np.arange(count)) & (chosen.dtype.kind in "iuf")
    if not is_known.all():
        raise InputError(
            f"components must be integers in 0..{count - 1}, for an axis of length {size}; got "
            f"{chosen[~is_known].tolist()!r:.80}. Component k has period {size} / k."
        )
    return np.isin(np.arange(count), chosen).astype(np.float32)


def _jit_unless_numpy(*static: str) -> Callable[..., Any]:
    """Compile a function whose first argument is `numpy` or `jax.numpy`, and choose that for it."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(partial(function, jnp), static_argnames=static)

        @wraps(function)
        def call(*arrays: Any, **options: int) -> Any:
            if all(isinstance(array, np.ndarray) for array in arrays):
                return function(np, *arrays, **options)
            return compiled(*arrays, **options)

        return call

    return decorate


@_jit_unless_numpy("axis")
def _dft(xp: Any, signal: Any, *, axis: int) -> tuple[Any, Any]:
    size = signal.shape[axis]
    signal = _unsharded_along(axis, signal)
    if size <= _MAX_DENSE_LENGTH:
        cosines, sines = (_contract(xp, signal, waves.T, axis) for waves in _dense_basis(size))
        return cosines, sines
    transformed = xp.fft.rfft(signal, axis=axis)
    cosine_scale, sine_scale = (_along(axis, signal, scale) for scale in _scales(size))
    return transformed.real * cosine_scale, transformed.imag * -sine_scale


@_jit_unless_numpy("axis", "size")
def _idft(xp: Any, cosines: Any, sines: Any, *, axis: int, size: int) -> Any:
    cosines, sines = _unsharded_along(axis, cosines), _unsharded_along(axis, sines)
    if size <= _MAX_DENSE_LENGTH:
        cosine_waves, sine_waves = _dense_basis(size)
        return _contract(xp, cosines, cosine_waves, axis) + _contract(xp, sines, sine_waves, axis)
    scale, sine_scale = _scales(size)
    real = cosines * _along(axis, cosines, 1 / scale)
    imaginary = sines * _along(axis, sines, -((sine_scale > 0) / scale))
    return xp.fft.irfft(real + 1j * imaginary, size, axis=axis)


@_jit_unless_numpy("axis")
def _filter(xp: Any, signal: Any, gains: Any, *, axis: int) -> Any:
    cosines, sines = _dft(signal, axis=axis)
    gains = _along(axis, signal, gains)
    return _idft(cosines * gains, sines * gains, axis=axis, size=signal.shape[axis])


def _unsharded_along(axis: int, array: Any) -> Any:
    """Gather an axis that is explicitly sharded, since each component depends on all of it."""
    if isinstance(array, np.ndarray) or (sharding := jax.typeof(array).sharding).spec[axis] is None:
        return array
    spec = PartitionSpec(*sharding.spec[:axis], None, *sharding.spec[axis + 1 :])
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def _scales(size: int) -> Float[np.ndarray, "2 components"]:
    """Return the factors that give each cosine and each sine a norm of 1, or 0 if it is no wave."""
    has_sine = 2 * np.arange(size // 2 + 1) % size != 0
    scale = np.sqrt(np.where(has_sine, 2, 1) / size)
    return np.stack([scale, scale * has_sine])


@lru_cache(maxsize=8)
def _dense_basis(size: int) -> Float[np.ndarray, "2 components size"]:
    angles = 2 * np.pi * (np.outer(np.arange(size // 2 + 1), np.arange(size)) % size) / size
    return np.stack([np.cos(angles), np.sin(angles)]) * _scales(size)[..., None]


def _contract(xp: Any, array: Any, matrix: np.ndarray, axis: int) -> Any:
    """Multiply one axis of the array by a matrix."""
    # By default, accelerators round float32 operands.
    options = {} if xp is np else {"precision": "highest"}
    product = xp.tensordot(array, matrix.astype(array.dtype), (axis, 0), **options)
    return xp.moveaxis(product, -1, axis)


def _along(axis: int, array: Any, vector: Any) -> Any:
    """Shape a vector so that it broadcasts along one axis of the array."""
    return vector.astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1 - axis))
