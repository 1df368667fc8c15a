import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfourier import InputError
from jaxfourier.fourier import spectrum
from jaxfourier.fourier.basis import basis_for, high_band_start
from tests.support import dot_products, fourier_rows


@given(count=st.sampled_from([10, 19, 61, 260, 521]), seed=st.integers(0, 1000))
def test_matches_the_fft_and_keeps_the_norm(count, seed):
    signal = np.random.default_rng(seed).normal(size=(3, count))
    size = count - count % 10
    expected = np.abs(np.fft.rfft(signal[:, :size])) / np.sqrt(size)
    expected[:, 1:-1] *= np.sqrt(2)
    magnitudes = np.asarray(spectrum(signal))
    np.testing.assert_allclose(magnitudes, expected, atol=1e-5)
    np.testing.assert_allclose((magnitudes**2).sum(-1), (signal[:, :size] ** 2).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(spectrum(signal.T, axis=0), expected.T, atol=1e-5)


@given(seed=st.integers(0, 1000))
def test_the_papers_basis_has_521_points(seed):
    signal = np.random.default_rng(seed).normal(size=521)
    expected = np.linalg.norm(fourier_rows(520, "paper") @ signal, axis=0)
    np.testing.assert_allclose(spectrum(signal, basis="paper"), expected, atol=1e-5)


def test_the_papers_basis_has_rank_520():
    assert (
        np.linalg.matrix_rank(basis_for(521, "paper").coefficients(np.eye(521)).reshape(-1, 521))
        == 520
    )


@pytest.mark.parametrize("period", [2, 2.5, 10 / 3, 5, 10])
def test_last_digit_periods_fall_on_one_bin(period):
    magnitudes = np.asarray(spectrum(np.cos(2 * np.pi * np.arange(521) / period + 0.3)))
    assert np.flatnonzero(magnitudes > 1e-4).tolist() == [round(520 / period)]


def test_takes_integers_and_keeps_float64(float64):
    assert spectrum([1] * 10)[0] == pytest.approx(np.sqrt(10))
    assert spectrum(np.ones(10)).dtype == np.float64


def test_asks_for_the_highest_precision():
    products = dot_products(jax.make_jaxpr(spectrum)(np.ones(20, np.float32)).jaxpr)
    assert {each.params["precision"] for each in products} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_the_bands_keep_their_period():
    assert [high_band_start(size) for size in (520, 260, 1000)] == [50, 25, 97]


@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [((9,), -1, "at least 10"), ((20,), 1, "axis 1")],
)
def test_refuses(shape, axis, message):
    with pytest.raises(InputError, match=message):
        spectrum(np.ones(shape), axis)
