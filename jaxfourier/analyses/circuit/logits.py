"""Which waves of a + b do the logits hold, and what is the model without them?"""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxfourier.analyses.circuit.passes import Logits, Maps, Score, score, sums
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.circle import keep_frequencies
from jaxfourier.fourier.moments import share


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
        return score(keep_frequencies(self._by_sum, [0, *frequencies])[sums(self.size)])

    def without(self, frequencies: list[int]) -> Logits:
        """On the training pairs, their loss is the excluded loss."""
        return _less(self._on_device, keep_frequencies(self._by_sum, frequencies))

    @property
    def _cosines(self) -> Float[np.ndarray, "frequencies size"]:
        basis = Basis(self.size, self.size)
        return np.cos(basis.angles(basis.components, np.arange(self.size)))


@jax.jit
def _less(logits: Logits, by_sum: Float[Array, "size size"]) -> Logits:
    return logits - by_sum[sums(len(logits))]
