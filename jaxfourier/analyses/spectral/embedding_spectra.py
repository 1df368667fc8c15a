"""Finds the periods that stand out in the embeddings of the number tokens."""

import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.analyses.probing.linear_probe import kappas, modulus_of
from jaxfourier.config.settings import PAPER_MAX_OPERAND
from jaxfourier.fourier.bands import largest_high_components
from jaxfourier.fourier.basis import MIN_COUNT, Basis, basis_over
from jaxfourier.fourier.significance import LEVEL, order_test, shuffle_test
from jaxfourier.fourier.transform import magnitudes_in
from jaxfourier.inference.model import Model

# With six tokens, one order in 60 gives the same circle, which is more than the test's level.
_FEWEST_TOKENS_TO_TEST = 7

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Component:
    """One of the largest high-band components of an embedding."""

    period: float
    """The component's period, in numbers."""
    magnitude: float
    """The norm of its cosine and sine coefficients, over all columns of the embedding."""
    p_value: float
    """How often shuffled numbers give as sharp a peak anywhere in the high band."""
    is_outlier: bool
    """Whether `p_value` is significant at the 1% level."""
    modulus: int
    """The smallest whole number after which the component repeats: 5 for period 2.5."""
    kappa: float | None
    """Cohen's κ of a linear probe for the number modulo `modulus`, or None with too few numbers."""


@dataclass(frozen=True)
class Spectrum:
    """The Fourier spectrum of one set of number embeddings."""

    count: int
    """The number of number tokens."""
    size: int
    """The length of the transform, which covers the first `size` numbers."""
    outliers: list[Component]
    """The largest components of the high band, largest first, whether significant or not."""
    high_band_median: float
    """The median magnitude in the high band."""
    magnitudes: list[float]
    """The magnitude of each component k, starting at 0. Component k has period `size` / k."""
    tokens: list[str] | None = None
    """The ordered tokens, if they are not the numbers. The transform then covers all of them, and
    every period counts as the high band."""

    @property
    def basis(self) -> Basis:
        return basis_over(self.count, self.tokens)

    @property
    def outlier_periods(self) -> set[float]:
        """The periods of the significant outliers, rounded to two decimals."""
        return {round(peak.period, 2) for peak in self.outliers if peak.is_outlier}


class EmbeddingSpectra(Result["EmbeddingSpectra"]):
    """The Fourier spectra of a model's number embeddings."""

    AXES = {"component": 0}
    AVERAGED = ()

    name: str
    """The name of the model or the arm."""
    bare: Spectrum
    """The spectrum of the tokens without a leading space, which are the answers."""
    spaced: Spectrum | None
    """The spectrum of the tokens with a leading space, which are the operands. It is None if there
    are too few of them."""

    def to_frame(self) -> pd.DataFrame:
        frames = []
        for tokens, form in (
            ("given" if self.bare.tokens else "bare", self.bare),
            ("spaced", self.spaced),
        ):
            if form:
                columns = {"period": form.basis.periods, "magnitude": form.magnitudes}
                frames.append(self.unfold({"tokens": tokens, **columns}))
        return pd.concat(frames, ignore_index=True)

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> "EmbeddingSpectra":
        spaced = [seed.spaced for seed in seeds if seed.spaced]
        return cls(
            name,
            _mean_spectrum([seed.bare for seed in seeds]),
            _mean_spectrum(spaced) if spaced else None,
        )


def embedding_spectra(
    name: str,
    bare: Float[np.ndarray, "numbers width"],
    spaced: Float[np.ndarray, "spaced width"],
    max_operand: int = PAPER_MAX_OPERAND,
) -> EmbeddingSpectra:
    """Return the spectra of the bare and the spaced number tokens.

    The bare tokens are the answers. The spaced tokens are operands, so they end at `max_operand`.
    """
    spaced = spaced[: max_operand + 1]
    return EmbeddingSpectra(
        name, _spectrum_of(bare), _spectrum_of(spaced) if len(spaced) >= MIN_COUNT else None
    )


def token_spectra(
    name: str, rows: Float[np.ndarray, "tokens width"], tokens: Sequence[str]
) -> EmbeddingSpectra:
    """Return the spectrum of the embeddings of any ordered tokens."""
    if len(tokens) < _FEWEST_TOKENS_TO_TEST:
        logger.warning(
            "%d tokens have so few orders that no period can be an outlier, even of a perfect "
            "circle. Compare the magnitudes instead.",
            len(tokens),
        )
    return EmbeddingSpectra(name, _spectrum_of(rows, list(tokens)), None)


def model_spectra(model: Model) -> EmbeddingSpectra:
    """Return the spectra of a model's number embeddings, or of the classes in their place."""
    if model.classes:
        return token_spectra(model.name, model.token_embedding(model.number_classes), model.classes)
    max_operand = model.training.task.max_operand if model.training else PAPER_MAX_OPERAND
    bare, spaced = model.number_embedding(), model.number_embedding(spaced=True)
    return embedding_spectra(model.name, bare, spaced, max_operand)


def _mean_spectrum(spectra: list[Spectrum]) -> Spectrum:
    def p_value_and_kappa(k: int) -> tuple[float, float | None]:
        """Return the median p-value and the mean κ of component k over the seeds.

        A seed in which k is not among the largest components counts as a p-value of 1.
        """
        peaks = [peak for seed in spectra for peak in seed.outliers if peak.period == seed.size / k]
        p_values = [peak.p_value for peak in peaks] + [1.0] * (len(spectra) - len(peaks))
        return statistics.median_high(p_values), spread([peak.kappa for peak in peaks]).mean

    magnitudes = np.mean([seed.magnitudes for seed in spectra], axis=0)
    return _summarise(magnitudes, spectra[0].count, spectra[0].tokens, p_value_and_kappa)


def _summarise(
    magnitudes: Float[np.ndarray, " components"],
    count: int,
    tokens: list[str] | None,
    p_value_and_kappa: Callable[[int], tuple[float, float | None]],
) -> Spectrum:
    basis = basis_over(count, tokens)
    size = basis.size
    largest = []
    for k in largest_high_components(magnitudes, basis):
        p_value, kappa = p_value_and_kappa(k)
        component = Component(
            period=size / k,
            magnitude=float(magnitudes[k]),
            p_value=p_value,
            is_outlier=p_value <= LEVEL,
            modulus=modulus_of(size, k),
            kappa=kappa,
        )
        largest.append(component)
    median = float(np.median(magnitudes[basis.first_high_component :]))
    return Spectrum(count, size, largest, median, magnitudes.tolist(), tokens)


def _spectrum_of(
    rows: Float[np.ndarray, "numbers width"], tokens: list[str] | None = None
) -> Spectrum:
    basis = basis_over(len(rows), tokens)
    size = basis.size
    magnitudes = np.linalg.norm(magnitudes_in(jnp.asarray(rows), basis, 0), axis=1)
    p_values = order_test(rows) if tokens else shuffle_test(rows[:size])
    moduli = {k: modulus_of(size, k) for k in largest_high_components(magnitudes, basis)}
    kappa = kappas(rows[:size], np.arange(size), moduli.values())
    return _summarise(
        magnitudes, len(rows), tokens, lambda k: (float(p_values[k]), kappa[moduli[k]])
    )
