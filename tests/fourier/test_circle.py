import numpy as np
import pytest

from jaxfourier.fourier.circle import circle_spectrum, keep_frequencies, plane_spectrum, plane_terms


@pytest.mark.parametrize("size", [2, 7, 12])
def test_the_spectrum_keeps_the_energy_and_splits_the_signal(size):
    signal = np.random.default_rng(0).normal(size=(size, 3))
    spectrum = circle_spectrum(signal)
    assert np.linalg.norm(spectrum) == pytest.approx(np.linalg.norm(signal))
    parts = [keep_frequencies(signal, [k]) for k in range(len(spectrum))]
    np.testing.assert_allclose(sum(parts), signal)
    np.testing.assert_allclose(np.linalg.norm(parts, axis=(1, 2)), spectrum)


@pytest.mark.parametrize("size", [7, 12])
def test_the_waves_are_numpys_2d_transform(size):
    maps = np.random.default_rng(0).normal(2, 1, (size, size, 70))
    terms, k = plane_terms(maps), np.arange(1, size // 2 + 1)
    whole = np.fft.fft2(maps, axes=(0, 1), norm="ortho")
    has_sine = (2 * k != size)[:, None]
    scale = np.where(has_sine, np.sqrt(2), 1)
    waves = [terms.sum_waves, terms.difference_waves, *terms.lone_waves]
    expected = [whole[k, k], whole[k, -k] * has_sine, whole[k, 0], whole[0, k]]
    np.testing.assert_allclose(np.array(waves)[:, 1:], scale * expected, atol=1e-12)
    np.testing.assert_allclose(terms.squares, np.square(np.abs(waves)).sum(axis=0), atol=1e-12)
    np.testing.assert_allclose(terms.total, size**2 * maps.var(axis=(0, 1)))


def test_a_wave_of_the_sum_peaks_on_the_rising_diagonal():
    a, b = np.indices((11, 11))
    peaks = np.argwhere(plane_spectrum(5 + np.cos(2 * np.pi * 3 * (a + b) / 11)) > 1e-9) - 5
    assert peaks.tolist() == [[-3, -3], [3, 3]]
