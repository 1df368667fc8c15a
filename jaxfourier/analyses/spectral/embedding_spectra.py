"""Which periods stand out in the embeddings of the number tokens?"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.analyses.probing.linear_probe import kappas, modulus_of
from jaxfourier.config.settings import PAPER_MAX_OPERAND
from jaxfourier.fourier import spectrum
from jaxfourier.fourier.bands import largest_high_components
from jaxfourier.fourier.basis import MIN_COUNT, basis_for, high_band_start
from jaxfourier.fourier.significance import LEVEL, shuffle_test
from jaxfourier.inference.model import Model


@dataclass(frozen=True)
class Component:
    period: float
    magnitude: float
    p_value: float
    """How often shuffled numbers give as sharp a peak anywhere in the high band."""
    is_outlier: bool
    modulus: int
    kappa: float | None
    """Of a probe for the number modulo that."""


@dataclass(frozen=True)
class Spectrum:
    count: int
    """How many numbers there are. The first `size` of them are transformed."""
    size: int
    outliers: list[Component]
    """The largest components of the high band, largest first, whether they beat chance or not."""
    high_band_median: float
    magnitudes: list[float]


class EmbeddingSpectra(Result["EmbeddingSpectra"]):
    AXES, AVERAGED = {"component": 0}, ()

    name: str
    bare: Spectrum
    spaced: Spectrum | None

    def to_frame(self) -> pd.DataFrame:
        frames = []
        for tokens, form in (("bare", self.bare), ("spaced", self.spaced)):
            if form:
                columns = {"period": basis_for(form.count).periods, "magnitude": form.magnitudes}
                frames.append(self.unfold({"tokens": tokens, **columns}))
        return pd.concat(frames, ignore_index=True)

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> "EmbeddingSpectra":
        spaced = [seed.spaced for seed in seeds if seed.spaced]
        return cls(name, _mean([seed.bare for seed in seeds]), _mean(spaced) if spaced else None)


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


def _mean(spectra: list[Spectrum]) -> Spectrum:
    def judged(k: int) -> tuple[float, float | None]:
        """The median seed's p-value. A seed in which it is no peak at all counts as 1."""
        own = [peak for each in spectra for peak in each.outliers if peak.period == each.size / k]
        chances = [peak.p_value for peak in own] + [1.0] * (len(spectra) - len(own))
        return statistics.median_high(chances), spread([peak.kappa for peak in own]).mean

    magnitudes = np.mean([each.magnitudes for each in spectra], axis=0)
    return _summarise(magnitudes, spectra[0].count, judged)


def _summarise(
    magnitudes: Float[np.ndarray, " components"],
    count: int,
    judged: Callable[[int], tuple[float, float | None]],
) -> Spectrum:
    size, largest = basis_for(count).size, []
    for k in largest_high_components(magnitudes):
        chance, kappa = judged(k)
        peak = size / k, float(magnitudes[k]), chance, chance <= LEVEL
        largest.append(Component(*peak, modulus_of(size, k), kappa))
    median = float(np.median(magnitudes[high_band_start(size) :]))
    return Spectrum(count, size, largest, median, magnitudes.tolist())


def _spectrum_of(rows: Float[np.ndarray, "numbers width"]) -> Spectrum:
    size, magnitudes = basis_for(len(rows)).size, np.linalg.norm(spectrum(rows, axis=0), axis=1)
    chances = shuffle_test(rows[:size])
    moduli = {k: modulus_of(size, k) for k in largest_high_components(magnitudes)}
    kappa = kappas(rows[:size], np.arange(size), moduli.values())
    return _summarise(magnitudes, len(rows), lambda k: (float(chances[k]), kappa[moduli[k]]))
