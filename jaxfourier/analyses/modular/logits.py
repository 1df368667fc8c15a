"""Which waves of a + b do the logits hold, and what is the model without them?"""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import logsumexp

from jaxfourier.analyses.modular.passes import Logits, Maps, Score, score_answers, score_of, sums
from jaxfourier.fourier import dft
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.circle import keep_frequencies
from jaxfourier.fourier.moments import share

# Below this, a sum of exponentials may have lost its terms to underflow.
_LEAST_EXACT = 1e-280


@dataclass(frozen=True)
class LogitFit:
    explained: float
    """The share of the variance that the key frequencies' cos(w(a + b - c)) explain."""
    profile: Float[np.ndarray, " size"]
    """The mean logit at each a + b - c."""
    fitted: Float[np.ndarray, " size"]


class LogitWaves:
    def __init__(self, logits: Maps) -> None:
        self.logits, self.size = logits, len(logits)
        self._on_device = jax.device_put(logits)
        # A wave of a + b sees the logits only through their mean at each sum.
        self._by_sum = np.zeros((self.size, self.size))
        for a, row in enumerate(logits):
            self._by_sum += np.roll(row, a, axis=0)
        self._by_sum /= self.size

    @property
    def profile(self) -> Float[np.ndarray, " size"]:
        by_class = self._by_sum[sums(self.size), np.arange(self.size)]
        return by_class.mean(axis=1) - self._by_sum.mean()

    @property
    def amplitudes(self) -> Float[np.ndarray, " frequencies"]:
        """The coefficient of each cos(w(a + b - c))."""
        cosines = self._cosines
        return cosines @ self.profile / np.square(cosines).sum(axis=1)

    def fit(self, frequencies: list[int]) -> LogitFit:
        fitted = self.amplitudes[frequencies] @ self._cosines[frequencies]
        # The softmax ignores a pair's mean logit.
        variance = self.logits.var(axis=-1, dtype=np.float64).mean()
        return LogitFit(float(share(np.square(fitted).mean(), variance)), self.profile, fitted)

    def kept(self, frequencies: list[int]) -> Score:
        """Only these waves, and each class's mean: the restricted loss."""
        return score_answers(
            keep_frequencies(self._by_sum, [0, *frequencies]), np.arange(self.size)
        )

    def without(self, frequencies: list[int]) -> Logits:
        """On the training pairs, their loss is the excluded loss."""
        return _less(self._on_device, keep_frequencies(self._by_sum, frequencies))

    def without_each(self) -> list[Score]:
        """The score of `without([k])` for every k. Entry 0 drops nothing.

        A wave is the same for all pairs of one sum. So their softmaxes under all frequencies are
        one matrix product, and each logit is exponentiated once instead of once for each.
        """
        size, numbers = self.size, np.arange(self.size)
        rows = np.stack(dft(np.eye(size), axis=0))  # The basis, as (2, frequencies, numbers).
        rows[:, 0] = 0
        coefficients, found = rows @ self._by_sum, []
        for total in range(size):
            logits = self.logits[numbers, (total - numbers) % size].astype(np.float64)
            waves = np.einsum("tk,tkc->kc", rows[..., total], coefficients)
            wrong, lost = (np.delete(it - it[:, [total]], total, axis=1) for it in (logits, waves))
            found.append(_odds_and_hits(wrong, lost, total))
        odds, hits = (np.concatenate(each).T for each in zip(*found, strict=True))
        return list(map(score_of, odds, hits))

    @property
    def _cosines(self) -> Float[np.ndarray, "frequencies size"]:
        basis = Basis(self.size, self.size)
        return np.cos(basis.angles(basis.components, np.arange(self.size)))


@jax.jit
def _less(logits: Logits, by_sum: Float[Array, "size size"]) -> Logits:
    return logits - by_sum[sums(len(logits))]


def _odds_and_hits(
    wrong: Float[np.ndarray, "pairs others"], lost: Float[np.ndarray, "waves others"], answer: int
) -> tuple[Float[np.ndarray, "pairs waves"], Bool[np.ndarray, "pairs waves"]]:
    """Both are the wrong classes' logits less the answer's: of each pair, and of each wave."""
    top, least, most = wrong.max(axis=1, keepdims=True), lost.min(axis=1), lost.max(axis=1)
    total = np.exp(wrong - top) @ np.exp(least - lost.T)
    odds = np.log(total.clip(_LEAST_EXACT)) + top - least
    # Bounds on the best wrong class settle most pairs. The others are worked out in full.
    hits = np.minimum(odds, top - least) < 0
    misses = np.maximum(odds - np.log(wrong.shape[1]), top - most) > 0
    pairs, waves = np.nonzero(~(hits | misses) | (total < _LEAST_EXACT))
    left = wrong[pairs] - lost[waves]
    # A tie goes to the lower class.
    hits[pairs, waves] = (left[:, :answer] < 0).all(axis=1) & (left[:, answer:] <= 0).all(axis=1)
    is_lost = total[pairs, waves] < _LEAST_EXACT
    if is_lost.any():
        odds[pairs[is_lost], waves[is_lost]] = logsumexp(left[is_lost], axis=1)
    return odds, hits
