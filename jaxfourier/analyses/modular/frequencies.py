"""Which frequencies are key? A large norm is not enough, since harmonics have one too."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.neurons import Neurons, contributions
from jaxfourier.analyses.modular.passes import Score
from jaxfourier.fourier.circle import Terms, Waves
from jaxfourier.fourier.moments import share

# Shares of the largest amplitude.
LEAST_AMPLITUDE = 0.02
LEAST_FOR_A_HARMONIC = 0.1
HARMONICS = (2, 3, 4)
TUNED_FIT = 0.5
LEAST_FROM_TUNED = 0.5
LEAST_EXPLAINED = 0.1
SPARSE = 0.5


@dataclass(frozen=True)
class Frequency:
    frequency: int
    is_key: bool
    embedding_norm: float
    readout_norm: float
    """In W_L."""
    amplitude: float
    tuned_neurons: int
    from_tuned: float
    """The share of the amplitude that they write."""
    dropped: Score
    kept: Score


def weigh_frequencies(
    embedding: Waves, readout: Waves, terms: Terms, neurons: Neurons, waves: LogitWaves
) -> list[Frequency]:
    amplitudes, (whole, *without) = waves.amplitudes, waves.without_each()
    written = contributions(terms.sum_waves, readout, terms.size).real
    is_large = _large_enough(amplitudes, terms.size)
    weighed = []
    for k, dropped in enumerate(without, 1):
        is_tuned = (neurons.frequency == k) & (neurons.fit >= TUNED_FIT)
        from_tuned = float(share(written[k, is_tuned].sum(), amplitudes[k]))
        is_needed = (dropped.loss, -dropped.margin) > (whole.loss, -whole.margin)
        weighed.append(
            Frequency(
                frequency=k,
                is_key=bool(is_large[k] and from_tuned >= LEAST_FROM_TUNED and is_needed),
                embedding_norm=float(np.linalg.norm(embedding[k])),
                readout_norm=float(np.linalg.norm(readout[k])),
                amplitude=float(amplitudes[k]),
                tuned_neurons=int(is_tuned.sum()),
                from_tuned=from_tuned,
                dropped=dropped,
                kept=waves.kept([k]),
            )
        )
    # With few pairs, a memoriser's neurons fit some frequency by chance, and most then pass.
    key = [each.frequency for each in weighed if each.is_key]
    is_plausible = whole.accuracy >= MASTERED or len(key) <= SPARSE * len(weighed)
    if is_plausible and waves.fit(key).explained >= LEAST_EXPLAINED:
        return weighed
    return [replace(each, is_key=False) for each in weighed]


def _large_enough(
    amplitudes: Float[np.ndarray, " frequencies"], size: int
) -> Bool[np.ndarray, " frequencies"]:
    relative = share(amplitudes, amplitudes[1:].max())
    is_strong = relative >= LEAST_FOR_A_HARMONIC
    multiples = np.outer(HARMONICS, np.flatnonzero(is_strong)) % size
    is_harmonic = np.isin(np.arange(len(amplitudes)), np.minimum(multiples, size - multiples))
    return is_strong | ((relative >= LEAST_AMPLITUDE) & ~is_harmonic)
