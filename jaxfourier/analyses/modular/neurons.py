"""Which frequency does each neuron compute, and which does it write to?"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.fourier.circle import Terms, Waves
from jaxfourier.fourier.moments import share

# Weight decay leaves an unused neuron tiny rather than zero.
DEAD_BELOW = 1e-4
WELL_FITTED = 0.85
DEAD = 0


@dataclass(frozen=True)
class Neurons:
    frequency: Int[np.ndarray, " neurons"]
    """The one whose eight terms explain most of the neuron's variance, or 0 if it is dead."""
    fit: Float[np.ndarray, " neurons"]
    writes_to: Int[np.ndarray, " neurons"]
    write_share: Float[np.ndarray, " neurons"]
    dead: int
    well_fitted: int
    write_to_their_own: int


def describe_neurons(terms: Terms, readout: Waves) -> Neurons:
    is_alive = terms.total > DEAD_BELOW**2 * terms.total.max()
    own, written = terms.squares[1:], np.abs(readout[1:]) ** 2
    frequency, writes_to = (
        np.where(is_alive, power.argmax(axis=0) + 1, DEAD) for power in (own, written)
    )
    fit = is_alive * share(own.max(axis=0), terms.total)
    return Neurons(
        frequency=frequency,
        fit=fit,
        writes_to=writes_to,
        write_share=is_alive * share(written.max(axis=0), written.sum(axis=0)),
        dead=int((~is_alive).sum()),
        well_fitted=int((fit > WELL_FITTED).sum()),
        write_to_their_own=int((is_alive & (frequency == writes_to)).sum()),
    )


def contributions(waves: Waves, readout: Waves, size: int) -> Waves:
    """What each neuron's wave of some angle adds to the logits' wave of that angle less w c."""
    return waves * readout.conj() / size**1.5
