"""What survives when attention is constant, or the ReLU is a line or a parabola?"""

from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.passes import CircleModel, Maps, States, score
from jaxfourier.fourier.moments import share

DEGREES = {"linear": 1, "quadratic": 2}
_NEURONS_AT_ONCE = 64
# Of a power's norm. Less than this is float32 rounding, as where an input takes two values.
_INDEPENDENT_ABOVE = 1e-5


@dataclass(frozen=True)
class Replacement:
    attention: str
    activation: str
    loss: float
    accuracy: float
    signal: float
    """The key frequencies' summed amplitude, over the intact model's."""


def replace_parts(model: CircleModel, intact: States, key: list[int]) -> list[Replacement]:
    def signal_in(logits: Maps) -> float:
        return LogitWaves(logits).amplitudes[key].sum()

    rows, whole = [], signal_in(intact.logits)
    mean_pattern = intact.pattern.mean(axis=(0, 1), dtype=np.float64)
    for attention, states in (("own", intact), ("mean", model.states(mean_pattern))):
        variants = {"relu": states.logits}
        for name, degree in DEGREES.items():
            change = fit_polynomials(states.inputs, states.neurons, degree) - states.neurons
            variants[name] = states.logits + model.written(change)
        for activation, logits in variants.items():
            scored, signal = score(logits), float(share(signal_in(logits), whole))
            rows.append(Replacement(attention, activation, scored.loss, scored.accuracy, signal))
    return rows


def fit_polynomials(inputs: Maps, outputs: Maps, degree: int) -> Maps:
    """Each neuron's least-squares polynomial in its own input, over all pairs."""
    fitted = np.empty(outputs.shape, outputs.dtype)
    for first in range(0, outputs.shape[-1], _NEURONS_AT_ONCE):
        some = slice(first, first + _NEURONS_AT_ONCE)
        x, y = (maps[..., some].astype(np.float64) for maps in (inputs, outputs))
        x -= x.mean(axis=(0, 1))
        orthonormal = [np.full_like(x, 1 / len(x))]
        for _ in range(degree):
            power = orthonormal[-1] * x
            rest = power - sum(_dot(power, earlier) * earlier for earlier in orthonormal)
            norm = np.sqrt(_dot(rest, rest))
            is_new = norm > _INDEPENDENT_ABOVE * np.sqrt(_dot(power, power))
            orthonormal.append(rest * share(is_new, norm))
        fitted[..., some] = sum(_dot(y, each) * each for each in orthonormal)
    return fitted


def _dot(left: Maps, right: Maps) -> np.ndarray:
    return np.einsum("abf,abf->f", left, right)
