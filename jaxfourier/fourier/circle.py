"""Fourier transforms for modular arithmetic, in one and two dimensions and in float64.

They cover a whole circle of any size, and their arrays run over the frequencies 0..size/2. A wave
is one complex number z, which stands for Re(z exp(i angle)) in the orthonormal basis. So z is the
cosine's coefficient minus i times the sine's.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float, Int

from jaxfourier.fourier.kernels import dft, dft2, keep

CONSTANT, COS, SIN = range(3)
_FEATURES_AT_ONCE = 64

Waves = Complex[np.ndarray, "frequencies features"]


def circle_waves(signal: Float[np.ndarray, "size features"]) -> Waves:
    cosines, sines = dft(signal.astype(np.float64), axis=0)
    return np.asarray(cosines - 1j * sines)


def circle_spectrum(
    signal: Float[np.ndarray, "size features"],
) -> Float[np.ndarray, " frequencies"]:
    return np.linalg.norm(circle_waves(signal), axis=1)


def keep_frequencies(
    signal: Float[np.ndarray, "size features"], frequencies: Int[np.ndarray, " kept"] | list[int]
) -> Float[np.ndarray, "size features"]:
    return np.asarray(keep(signal.astype(np.float64), frequencies, axis=0))


def plane_spectrum(picture: Float[np.ndarray, "size size"]) -> Float[np.ndarray, "size size"]:
    """Return the magnitudes of the centred 2D transform. Frequency (0, 0) is at index size // 2."""
    return np.abs(np.fft.fftshift(np.fft.fft2(picture - picture.mean(), norm="ortho")))


@dataclass(frozen=True)
class Terms:
    """The eight Fourier terms of each frequency, for features that are functions of (a, b)."""

    size: int
    blocks: Float[np.ndarray, "frequencies 3 3 features"]
    """The coefficients, by the factor in a and in b: CONSTANT, COS or SIN. The mean is left out."""
    total: Float[np.ndarray, " features"]
    """The sum of squares about the mean."""

    @property
    def squares(self) -> Float[np.ndarray, "frequencies features"]:
        return np.square(self.blocks).sum(axis=(1, 2))

    @property
    def sum_waves(self) -> Waves:
        """Return the waves of a + b."""
        (cos_cos, cos_sin), (sin_cos, sin_sin) = self._products
        waves = (cos_cos - sin_sin - 1j * (sin_cos + cos_sin)) / np.sqrt(2)
        return np.where(self._has_sine, waves, cos_cos)

    @property
    def difference_waves(self) -> Waves:
        """Return the waves of a - b.

        At frequency size/2, this is the same wave as that of a + b, so it counts only there.
        """
        (cos_cos, cos_sin), (sin_cos, sin_sin) = self._products
        return self._has_sine * (cos_cos + sin_sin - 1j * (sin_cos - cos_sin)) / np.sqrt(2)

    @property
    def lone_waves(self) -> Complex[np.ndarray, "2 frequencies features"]:
        """Return the waves of a alone, and those of b alone."""
        by_operand = self.blocks[:, COS:, CONSTANT], self.blocks[:, CONSTANT, COS:]
        return np.stack(
            [coefficients[:, 0] - 1j * coefficients[:, 1] for coefficients in by_operand]
        )

    @property
    def _products(self) -> Float[np.ndarray, "2 2 frequencies features"]:
        return self.blocks[:, COS:, COS:].transpose(1, 2, 0, 3)

    @property
    def _has_sine(self) -> np.ndarray:
        return 2 * np.arange(len(self.blocks))[:, None] % self.size != 0


def plane_terms(maps: Float[np.ndarray, "size size features"]) -> Terms:
    size, _, features = maps.shape
    k = np.arange(size // 2 + 1)
    blocks = np.zeros((len(k), 3, 3, features))
    total = np.empty(features)
    for first in range(0, features, _FEATURES_AT_ONCE):
        chunk = slice(first, first + _FEATURES_AT_ONCE)
        centred = maps[..., chunk].astype(np.float64)
        centred -= centred.mean(axis=(0, 1))
        cos_cos, cos_sin, sin_cos, sin_sin = dft2(centred)
        # The constant is the cosine of frequency 0.
        table = [
            [np.zeros_like(cos_cos[0]), cos_cos[0], cos_sin[0]],
            [cos_cos[:, 0], cos_cos[k, k], cos_sin[k, k]],
            [sin_cos[:, 0], sin_cos[k, k], sin_sin[k, k]],
        ]
        blocks[1:, ..., chunk] = np.moveaxis(np.array(table), 2, 0)[1:]
        total[chunk] = np.einsum("abf,abf->f", centred, centred)
    return Terms(size, blocks, total)
