"""Finds the frequency that each neuron computes, and the frequency that it writes to."""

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
    """The frequency that each MLP neuron computes and writes to.

    A dead neuron has 0 in every array.
    """

    frequency: Int[np.ndarray, " neurons"]
    """The frequency whose eight terms explain most of the neuron's variance. The terms are the
    products of 1, cos and sin of wa and of wb, except the constant."""
    fit: Float[np.ndarray, " neurons"]
    """The share of the neuron's variance that this frequency explains."""
    writes_to: Int[np.ndarray, " neurons"]
    """The largest frequency component of the neuron's weights in W_L, its map to the logits."""
    write_share: Float[np.ndarray, " neurons"]
    """That frequency's share of the squared norm of those weights, without the constant."""
    dead: int
    """The number of neurons whose standard deviation is at most 10⁻⁴ of the largest."""
    well_fitted: int
    """The number of neurons whose `fit` is above 85%."""
    write_to_their_own: int
    """The number of live neurons for which `writes_to` equals `frequency`."""


def describe_neurons(terms: Terms, readout: Waves) -> Neurons:
    """Assign frequencies to the neurons, from their Fourier terms and the transform of W_L."""
    is_alive = terms.total > DEAD_BELOW**2 * terms.total.max()
    activation_power = terms.squares[1:]
    readout_power = np.abs(readout[1:]) ** 2
    frequency = np.where(is_alive, activation_power.argmax(axis=0) + 1, DEAD)
    writes_to = np.where(is_alive, readout_power.argmax(axis=0) + 1, DEAD)
    fit = is_alive * share(activation_power.max(axis=0), terms.total)
    return Neurons(
        frequency=frequency,
        fit=fit,
        writes_to=writes_to,
        write_share=is_alive * share(readout_power.max(axis=0), readout_power.sum(axis=0)),
        dead=int((~is_alive).sum()),
        well_fitted=int((fit > WELL_FITTED).sum()),
        write_to_their_own=int((is_alive & (frequency == writes_to)).sum()),
    )


def contributions(waves: Waves, readout: Waves, size: int) -> Waves:
    """Return what each neuron's wave of an angle x adds to the logits' wave of x - wc."""
    return waves * readout.conj() / size**1.5
