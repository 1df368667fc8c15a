"""Which periods stand out in the embeddings of the number tokens?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.fourier import spectrum
from jaxfourier.fourier.bands import largest_high_components
from jaxfourier.fourier.basis import MIN_COUNT, basis_for, high_band_start
from jaxfourier.models.model import Model
from jaxfourier.settings import PAPER_MAX_OPERAND


@dataclass(frozen=True)
class Component:
    period: float
    magnitude: float


@dataclass(frozen=True)
class Spectrum:
    count: int
    """How many numbers there are. The first `size` of them are transformed."""
    size: int
    outliers: list[Component]
    """The largest components of the high band, largest first."""
    high_band_median: float
    magnitudes: list[float]


@dataclass(frozen=True)
class EmbeddingSpectra:
    name: str
    bare: Spectrum
    spaced: Spectrum | None


def embedding_spectra(
    name: str,
    bare: Float[np.ndarray, "numbers width"],
    spaced: Float[np.ndarray, "spaced width"],
    max_operand: int = PAPER_MAX_OPERAND,
) -> EmbeddingSpectra:
    """Answers are the bare tokens. Spaced tokens stand for operands, so they stop at the last."""
    spaced = spaced[: max_operand + 1]
    return EmbeddingSpectra(
        name, _spectrum_of(bare), _spectrum_of(spaced) if len(spaced) >= MIN_COUNT else None
    )


def model_spectra(model: Model) -> EmbeddingSpectra:
    max_operand = model.training.task.max_operand if model.training else PAPER_MAX_OPERAND
    bare, spaced = model.number_embedding(), model.number_embedding(spaced=True)
    return embedding_spectra(model.name, bare, spaced, max_operand)


def mean_spectra(name: str, seeds: Sequence[EmbeddingSpectra]) -> EmbeddingSpectra:
    def mean(spectra: list[Spectrum]) -> Spectrum:
        return _summarise(np.mean([each.magnitudes for each in spectra], axis=0), spectra[0].count)

    spaced = [seed.spaced for seed in seeds if seed.spaced]
    return EmbeddingSpectra(
        name, mean([seed.bare for seed in seeds]), mean(spaced) if spaced else None
    )


def _summarise(magnitudes: Float[np.ndarray, " components"], count: int) -> Spectrum:
    size, largest = basis_for(count).size, largest_high_components(magnitudes)
    return Spectrum(
        count=count,
        size=size,
        outliers=[Component(size / k, float(magnitudes[k])) for k in largest],
        high_band_median=float(np.median(magnitudes[high_band_start(size) :])),
        magnitudes=magnitudes.tolist(),
    )


def _spectrum_of(rows: Float[np.ndarray, "numbers width"]) -> Spectrum:
    return _summarise(np.linalg.norm(spectrum(rows, axis=0), axis=1), len(rows))
