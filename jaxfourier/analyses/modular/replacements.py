"""Measures what remains when attention is constant, or the ReLU becomes a line or a parabola."""

from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.passes import CircleModel, Maps, States, score
from jaxfourier.fourier.moments import share

DEGREES = {"linear": 1, "quadratic": 2}
_CHUNK_NEURONS = 64
# A power of the input is new only if this share of its norm is orthogonal to the lower powers.
# Less is float32 rounding, as when the input takes only two values.
_INDEPENDENT_ABOVE = 1e-5


@dataclass(frozen=True)
class Replacement:
    """The scores of the model with its attention pattern, its activation or both replaced."""

    attention: str
    """The attention pattern: "own" for the model's own, or "mean" for its mean over all pairs."""
    activation: str
    """The activation: "relu" for the model's own, or "linear" or "quadratic" for each neuron's
    least-squares polynomial in its input."""
    loss: float
    """The loss over all pairs."""
    accuracy: float
    """The accuracy over all pairs."""
    signal: float
    """The sum of the key frequencies' amplitudes, divided by that of the intact model."""


def replace_parts(model: CircleModel, intact: States, key: list[int]) -> list[Replacement]:
    """Score every combination of an attention pattern and an activation."""

    def signal_in(logits: Maps) -> float:
        return LogitWaves(logits).amplitudes[key].sum()

    rows = []
    intact_signal = signal_in(intact.logits)
    mean_pattern = intact.pattern.mean(axis=(0, 1), dtype=np.float64)
    for attention, states in (("own", intact), ("mean", model.states(mean_pattern))):
        variants = {"relu": states.logits}
        for name, degree in DEGREES.items():
            change = fit_polynomials(states.inputs, states.neurons, degree) - states.neurons
            variants[name] = states.logits + model.neuron_logits(change)
        for activation, logits in variants.items():
            scored = score(logits)
            signal = float(share(signal_in(logits), intact_signal))
            rows.append(Replacement(attention, activation, scored.loss, scored.accuracy, signal))
    return rows


def fit_polynomials(inputs: Maps, outputs: Maps, degree: int) -> Maps:
    """Return each neuron's least-squares polynomial in its own input, evaluated on all pairs."""
    fitted = np.empty(outputs.shape, outputs.dtype)
    for first in range(0, outputs.shape[-1], _CHUNK_NEURONS):
        chunk = slice(first, first + _CHUNK_NEURONS)
        x, y = (maps[..., chunk].astype(np.float64) for maps in (inputs, outputs))
        x -= x.mean(axis=(0, 1))
        orthonormal = [np.full_like(x, 1 / len(x))]
        for _ in range(degree):
            power = orthonormal[-1] * x
            orthogonal = power - sum(_dot(power, earlier) * earlier for earlier in orthonormal)
            norm = np.sqrt(_dot(orthogonal, orthogonal))
            is_new = norm > _INDEPENDENT_ABOVE * np.sqrt(_dot(power, power))
            orthonormal.append(orthogonal * share(is_new, norm))
        fitted[..., chunk] = sum(_dot(y, polynomial) * polynomial for polynomial in orthonormal)
    return fitted


def _dot(left: Maps, right: Maps) -> np.ndarray:
    return np.einsum("abf,abf->f", left, right)
