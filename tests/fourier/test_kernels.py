"""The public kernels, against sums of cosines and sines written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfourier import InputError, fourier

# Odd and even, on both sides of the length at which the FFT takes over.
SIZES = [1, 2, 113, 257, 520]


def waves(size):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    rows = np.stack([np.cos(angles), np.sin(angles)])
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(norms > 1e-6, norms, np.inf)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-11)])
def test_the_transform_and_its_inverse_along_any_axis(size, dtype, tolerance):
    x = noise(2, size, 3, dtype=dtype)
    cos, sin = fourier.dft(x, axis=1)
    assert cos.dtype == sin.dtype == dtype
    np.testing.assert_allclose(
        [cos, sin], np.einsum("ckn,anb->cakb", waves(size), x), atol=tolerance
    )
    np.testing.assert_allclose(fourier.idft(cos, sin, axis=-2, size=size), x, atol=tolerance)


@pytest.mark.parametrize("size", [12, 300])
def test_the_inverse_ignores_sines_that_are_no_waves(size):
    cos, sin = noise(2, size // 2 + 1)
    expected = cos @ waves(size)[0] + sin @ waves(size)[1]
    np.testing.assert_allclose(fourier.idft(cos, sin, size=size), expected, atol=1e-5)


def test_a_long_signal_needs_no_dense_basis():
    x = np.cos(2 * np.pi * np.arange(100_000) / 5, dtype=np.float32)
    assert int(fourier.dft(x)[0].argmax()) == int(fourier.spectrum(x).argmax()) == 20_000


def test_two_axes():
    x = noise(7, 2, 300)
    expected = np.einsum("cjm,dkn,man->cdjak", waves(7), waves(300), x).reshape(4, 4, 2, 151)
    np.testing.assert_allclose(fourier.dft2(x, axes=(0, -1)), expected, atol=1e-5)


@pytest.mark.parametrize("size", [13, 300])
def test_keep_and_remove_under_every_transformation(size):
    x, chosen = noise(3, size), np.array([0, 2, size // 2, 2])
    rows = waves(size)[:, [0, 2, size // 2]].reshape(-1, size)
    part = x @ rows.T @ rows
    np.testing.assert_allclose(fourier.keep(x, chosen), part, atol=1e-5)
    np.testing.assert_allclose(fourier.remove(x.T, set(chosen), axis=0).T, x - part, atol=1e-5)
    np.testing.assert_allclose(fourier.remove(x, []), x, atol=1e-5)
    mapped = jax.jit(jax.vmap(fourier.keep, (0, None)))
    np.testing.assert_allclose(mapped(x, chosen), part, atol=1e-5)
    assert np.isnan(mapped(x, chosen + 1)).all()
    gradient = jax.grad(lambda x: jnp.square(fourier.keep(x, chosen)).sum())(x)
    np.testing.assert_allclose(gradient, 2 * part, atol=1e-4)


def test_the_filter_removes_its_components_and_nothing_else():
    unembedding, states, chosen = noise(53, 16), noise(4, 2, 16), [0, 5, 26]
    reader = waves(53)[:, chosen].reshape(-1, 53) @ unembedding
    expected = states - states @ np.linalg.pinv(reader) @ reader
    apply = fourier.projection_filter(unembedding, chosen)
    np.testing.assert_allclose(jax.jit(lambda f, x: f(x))(apply, states), expected, atol=1e-5)

    def built_inside(unembedding, chosen):
        return fourier.projection_filter(unembedding, chosen)(states)

    stacked = jax.jit(jax.vmap(built_inside))(np.stack([unembedding] * 2), np.array([chosen] * 2))
    np.testing.assert_allclose(stacked, [expected] * 2, atol=1e-4)

    def size(unembedding):
        return jnp.square(built_inside(unembedding, chosen)).sum()

    direction = np.random.default_rng(1).normal(size=unembedding.shape)
    slope = (size(unembedding + 1e-2 * direction) - size(unembedding - 1e-2 * direction)) / 2e-2
    assert (jax.jit(jax.grad(size))(unembedding) * direction).sum() == pytest.approx(
        float(slope), rel=0.02
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fourier.dft(np.ones(4), axis=1), "axis 1 is out of range for x"),
        (lambda: fourier.dft(np.ones((2, 0))), "empty"),
        (lambda: fourier.dft(np.ones(4, complex)), "x must be real"),
        (lambda: fourier.dft("text"), "x must be an array"),
        (lambda: fourier.idft(np.ones(3), np.ones(4), size=4), "sin has shape"),
        (lambda: fourier.idft(np.ones(3), np.ones(3), size=6), "size = 6 has 4 components"),
        (lambda: fourier.dft2(np.ones((3, 3)), axes=(0, -2)), "two different axes"),
        (lambda: fourier.keep(np.ones(10), [6]), r"components must be integers in 0\.\.5"),
        (lambda: fourier.remove(np.ones(10), [-1]), "got .-1"),
        (lambda: fourier.remove(np.ones(10), [2.5]), "period 10 / k"),
        (lambda: fourier.remove(np.ones(10), [True, False]), "components must be integers"),
        (lambda: fourier.projection_filter(np.ones(10), [1]), "unembedding"),
        (lambda: fourier.projection_filter(np.eye(10), [1])(np.ones(9)), "states must have"),
    ],
)
def test_refusals_name_the_argument(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("size", [20, 520])
def test_the_transformed_axis_may_be_sharded(size):
    x, mesh = noise(size, 3), jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    np.testing.assert_allclose(fourier.dft(sharded, 0), fourier.dft(x, 0), atol=1e-5)
    np.testing.assert_allclose(fourier.keep(sharded, [2], 0), fourier.keep(x, [2], 0), atol=1e-5)
