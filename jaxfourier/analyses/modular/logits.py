"""Extracts the waves of a + b from the logits, and scores the model with or without them."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import logsumexp

from jaxfourier.analyses.modular.passes import (
    Logits,
    Maps,
    Score,
    score_answers,
    score_of,
    sum_table,
)
from jaxfourier.fourier import dft
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.circle import keep_frequencies
from jaxfourier.fourier.moments import share

# Below this, a sum of exponentials may have lost its terms to underflow.
_UNDERFLOW_BELOW = 1e-280


@dataclass(frozen=True)
class LogitFit:
    """A fit of the logits by cos w(a + b − c) at the key frequencies, where c is the class."""

    explained: float
    """The share of the logits' variance that the fit explains, after each pair's mean logit is
    subtracted."""
    profile: Float[np.ndarray, " size"]
    """The mean logit at each value of a + b − c, minus the mean of all logits."""
    fitted: Float[np.ndarray, " size"]
    """The fit at each value of a + b − c."""


class LogitWaves:
    """The logits of all pairs, decomposed into waves of a + b."""

    def __init__(self, logits: Maps) -> None:
        self.logits = logits
        self.size = len(logits)
        self._on_device = jax.device_put(logits)
        # The waves of a + b depend only on the mean of the logits at each sum.
        self._by_sum = np.zeros((self.size, self.size))
        for a, row in enumerate(logits):
            self._by_sum += np.roll(row, a, axis=0)
        self._by_sum /= self.size

    @property
    def profile(self) -> Float[np.ndarray, " size"]:
        """The mean logit at each value of a + b - c, minus the mean of all logits."""
        by_class = self._by_sum[sum_table(self.size), np.arange(self.size)]
        return by_class.mean(axis=1) - self._by_sum.mean()

    @property
    def amplitudes(self) -> Float[np.ndarray, " frequencies"]:
        """The coefficient of cos(w(a + b - c)) for each frequency."""
        cosines = self._cosines
        return cosines @ self.profile / np.square(cosines).sum(axis=1)

    def fit(self, frequencies: list[int]) -> LogitFit:
        """Fit the logits by cos(w(a + b - c)) at these frequencies."""
        fitted = self.amplitudes[frequencies] @ self._cosines[frequencies]
        # The softmax ignores a pair's mean logit.
        variance = self.logits.var(axis=-1, dtype=np.float64).mean()
        return LogitFit(float(share(np.square(fitted).mean(), variance)), self.profile, fitted)

    def kept(self, frequencies: list[int]) -> Score:
        """Score the logits with only these waves and each class's mean: the restricted loss."""
        return score_answers(
            keep_frequencies(self._by_sum, [0, *frequencies]), np.arange(self.size)
        )

    def without(self, frequencies: list[int]) -> Logits:
        """Return the logits without these waves.

        Their loss on the training pairs is the excluded loss.
        """
        return _subtract_by_sum(self._on_device, keep_frequencies(self._by_sum, frequencies))

    def without_each(self) -> list[Score]:
        """Return the score of `without([k])` for every k. Entry 0 removes nothing.

        A wave has the same value for all pairs with the same sum. So one matrix multiplication
        gives the softmax denominators of these pairs for all frequencies, and each logit is
        exponentiated once instead of once per frequency.
        """
        size, numbers = self.size, np.arange(self.size)
        rows = np.stack(dft(np.eye(size), axis=0))  # The basis, as (2, frequencies, numbers).
        rows[:, 0] = 0
        coefficients = rows @ self._by_sum
        results = []
        for answer in range(size):
            logits = self.logits[numbers, (answer - numbers) % size].astype(np.float64)
            waves = np.einsum("tk,tkc->kc", rows[..., answer], coefficients)
            wrong = np.delete(logits - logits[:, [answer]], answer, axis=1)
            removed = np.delete(waves - waves[:, [answer]], answer, axis=1)
            results.append(_odds_and_hits(wrong, removed, answer))
        odds, hits = (np.concatenate(arrays).T for arrays in zip(*results, strict=True))
        return list(map(score_of, odds, hits))

    @property
    def _cosines(self) -> Float[np.ndarray, "frequencies size"]:
        basis = Basis(self.size, self.size)
        return np.cos(basis.angles(basis.components, np.arange(self.size)))


@jax.jit
def _subtract_by_sum(logits: Logits, by_sum: Float[Array, "size size"]) -> Logits:
    return logits - by_sum[sum_table(len(logits))]


def _odds_and_hits(
    wrong: Float[np.ndarray, "pairs others"],
    removed: Float[np.ndarray, "waves others"],
    answer: int,
) -> tuple[Float[np.ndarray, "pairs waves"], Bool[np.ndarray, "pairs waves"]]:
    """Return the log odds against the answer, and whether it ranks first, without each wave.

    Args:
        wrong: For each pair, the logits of the wrong classes minus the logit of the answer.
        removed: The same differences for each wave that is removed.
        answer: The correct class, which all these pairs share.
    """
    top = wrong.max(axis=1, keepdims=True)
    lowest, highest = removed.min(axis=1), removed.max(axis=1)
    total = np.exp(wrong - top) @ np.exp(lowest - removed.T)
    odds = np.log(total.clip(_UNDERFLOW_BELOW)) + top - lowest
    # Bounds on the best wrong class decide most pairs. The others are computed in full.
    hits = np.minimum(odds, top - lowest) < 0
    misses = np.maximum(odds - np.log(wrong.shape[1]), top - highest) > 0
    pairs, waves = np.nonzero(~(hits | misses) | (total < _UNDERFLOW_BELOW))
    remaining = wrong[pairs] - removed[waves]
    # A tie goes to the lower class.
    beats_lower = (remaining[:, :answer] < 0).all(axis=1)
    hits[pairs, waves] = beats_lower & (remaining[:, answer:] <= 0).all(axis=1)
    has_underflow = total[pairs, waves] < _UNDERFLOW_BELOW
    if has_underflow.any():
        odds[pairs[has_underflow], waves[has_underflow]] = logsumexp(
            remaining[has_underflow], axis=1
        )
    return odds, hits
