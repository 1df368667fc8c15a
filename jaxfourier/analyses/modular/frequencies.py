"""Finds the key frequencies. A large norm is not enough, since harmonics have one too."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.neurons import Neurons, contributions
from jaxfourier.analyses.modular.passes import Score
from jaxfourier.fourier.circle import Terms, Waves
from jaxfourier.fourier.moments import share

# These two are shares of the largest amplitude.
MIN_AMPLITUDE = 0.02
MIN_HARMONIC_AMPLITUDE = 0.1
HARMONICS = (2, 3, 4)
TUNED_FIT = 0.5
MIN_FROM_TUNED = 0.5
MIN_EXPLAINED = 0.1
MAX_KEY_SHARE = 0.5


@dataclass(frozen=True)
class Frequency:
    """The measurements that decide whether one frequency is a key frequency."""

    frequency: int
    """The frequency k. Its angular frequency is w = 2πk / P."""
    is_key: bool
    """Whether the model uses this frequency to compute its answer."""
    embedding_norm: float
    """The norm of this frequency in the embedding."""
    readout_norm: float
    """The norm of this frequency in W_L, the map from the MLP neurons to the logits."""
    amplitude: float
    """The coefficient of cos w(a + b − c) in the logits, where c is a logit's class."""
    tuned_neurons: int
    """The number of neurons that have this frequency, with a fit of at least 50%."""
    from_tuned: float
    """The share of `amplitude` that those neurons write."""
    dropped: Score
    """The score when this frequency's waves of a + b are removed from the logits."""
    kept: Score
    """The score when the logits keep only those waves and the mean of each class."""


def measure_frequencies(
    embedding: Waves, readout: Waves, terms: Terms, neurons: Neurons, waves: LogitWaves
) -> list[Frequency]:
    """Measure every frequency from k = 1 on, and mark the key frequencies."""
    amplitudes = waves.amplitudes
    intact, *ablated = waves.without_each()
    by_neuron = contributions(terms.sum_waves, readout, terms.size).real
    is_large = _large_enough(amplitudes, terms.size)
    rows = []
    for k, dropped in enumerate(ablated, 1):
        is_tuned = (neurons.frequency == k) & (neurons.fit >= TUNED_FIT)
        from_tuned = float(share(by_neuron[k, is_tuned].sum(), amplitudes[k]))
        is_needed = (dropped.loss, -dropped.margin) > (intact.loss, -intact.margin)
        rows.append(
            Frequency(
                frequency=k,
                is_key=bool(is_large[k] and from_tuned >= MIN_FROM_TUNED and is_needed),
                embedding_norm=float(np.linalg.norm(embedding[k])),
                readout_norm=float(np.linalg.norm(readout[k])),
                amplitude=float(amplitudes[k]),
                tuned_neurons=int(is_tuned.sum()),
                from_tuned=from_tuned,
                dropped=dropped,
                kept=waves.kept([k]),
            )
        )
    # With few pairs, the neurons of a model that memorised fit some frequency by chance, so that
    # most frequencies pass the tests above.
    key = [row.frequency for row in rows if row.is_key]
    is_plausible = intact.accuracy >= MASTERED or len(key) <= MAX_KEY_SHARE * len(rows)
    if is_plausible and waves.fit(key).explained >= MIN_EXPLAINED:
        return rows
    return [replace(row, is_key=False) for row in rows]


def _large_enough(
    amplitudes: Float[np.ndarray, " frequencies"], size: int
) -> Bool[np.ndarray, " frequencies"]:
    """Return whether each amplitude is large enough. A possible harmonic must be larger."""
    relative = share(amplitudes, amplitudes[1:].max())
    is_strong = relative >= MIN_HARMONIC_AMPLITUDE
    multiples = np.outer(HARMONICS, np.flatnonzero(is_strong)) % size
    is_harmonic = np.isin(np.arange(len(amplitudes)), np.minimum(multiples, size - multiples))
    return is_strong | ((relative >= MIN_AMPLITUDE) & ~is_harmonic)
