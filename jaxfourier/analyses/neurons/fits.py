"""Fits each neuron as a sinusoid in a, b or the answer, and as a simple rule on one of them.

Both fits are scored on held-out pairs. Kantamneni and Tegmark describe such neurons as waves, and
Nikankin et al. as a bag of heuristics.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_MODULUS = 20
_ROUND_PERIODS = (*range(2, MAX_MODULUS + 1), 2.5, 10 / 3, 25, 50, 100)
# With this many frequencies per DFT bin, a wave that lies between two of them loses at most 5%.
_OVERSAMPLING = 4
_CHUNK_NEURONS = 2_048
_TIE_BREAK = 1e-6
_ROUNDING = 1e-11

Variables = Mapping[str, Int[np.ndarray, " pairs"]]
Values = Float[np.ndarray, "pairs neurons"]
PerNeuron = Float[np.ndarray, " neurons"]


class WaveFits(NamedTuple):
    """The best sinusoid for each neuron: its variable, its period and its held-out R²."""

    variable: np.ndarray
    period: PerNeuron
    explained: PerNeuron


class RuleFits(NamedTuple):
    """The best rule for each neuron: its description and its held-out R²."""

    text: list[str]
    explained: PerNeuron


def fit_waves(variables: Variables, values: Values) -> WaveFits:
    """Fit each neuron's best sinusoid on the first half of the pairs, and score it on the rest."""
    half = len(values) // 2
    grids = {name: _frequencies(numbers) for name, numbers in variables.items()}
    names = np.repeat(list(grids), list(map(len, grids.values())))
    angles = np.hstack([2 * np.pi * np.outer(variables[name], grids[name]) for name in grids])
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    waves -= waves[:half].mean(axis=0)
    # Orthonormalise on the first half, so that a matrix multiplication gives the coefficients.
    fitted = waves[:half].swapaxes(0, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(fitted.swapaxes(1, 2) @ fitted)
    scales = np.where(eigenvalues > 1e-9 * half, eigenvalues, np.inf) ** -0.5
    orthonormal = waves.swapaxes(0, 1) @ (eigenvectors * scales[:, None])
    waves = orthonormal.swapaxes(0, 1).astype(np.float32, order="C")

    best, explained = [], []
    for chunk in np.array_split(values, math.ceil(values.shape[1] / _CHUNK_NEURONS), axis=1):
        centred = chunk - chunk[:half].mean(axis=0)
        coefficients = (waves[:half].reshape(half, -1).T @ centred[:half]).reshape(
            len(names), 2, -1
        )
        chosen = np.square(coefficients).sum(axis=1).argmax(axis=0)
        best.append(chosen)
        weights = coefficients[chosen, :, np.arange(len(chosen))]
        explained.append(_r_squared(centred[half:], (waves[half:, chosen] * weights).sum(axis=-1)))
    chosen = np.concatenate(best)
    frequencies = np.concatenate(list(grids.values()))
    return WaveFits(names[chosen], 1 / frequencies[chosen], np.concatenate(explained))


def fit_rules(variables: Variables, values: Values) -> RuleFits:
    """Fit each neuron's best rule on the first half of the pairs, and score it on the rest.

    A rule is a range or a residue class of one variable. It predicts one value for the pairs that
    satisfy it, and another value for all others.
    """
    half = len(values) // 2
    neurons = np.arange(values.shape[1])
    centred = values - values[:half].mean(axis=0, dtype=np.float64)
    gains = np.full(len(neurons), -1.0)
    rules = np.zeros((len(neurons), 4), int)
    for variable, numbers in enumerate(variables.values()):
        for bounds, counts, sums in _candidates(numbers[:half], centred[:half]):
            spread = counts * (1 - counts / half)
            new_gains = np.square(sums) / np.where(spread > 0, spread, np.inf)[:, None]
            # A rule and its complement fit equally well. This makes the narrower one win.
            new_gains *= 1 - _TIE_BREAK * counts[:, None] / half
            best = new_gains.max(axis=0)
            # If several rules hold on the same pairs, the first one wins.
            is_better = best > gains * (1 + _ROUNDING)
            gains[is_better] = best[is_better]
            rules[is_better] = np.c_[np.full(len(bounds), variable), bounds][
                new_gains.argmax(0)[is_better]
            ]
    variable_indices, moduli, lowest, highest = rules.T
    numbers = np.stack(list(variables.values()), axis=1)[:, variable_indices]
    numbers = np.where(moduli > 0, numbers % np.maximum(moduli, 1), numbers)
    inside = ((lowest <= numbers) & (numbers <= highest)).astype(float)
    inside -= inside[:half].mean(axis=0)
    slope = (inside * centred)[:half].sum(0) / np.maximum(np.square(inside[:half]).sum(0), 1e-9)
    names = list(variables)
    texts = [_describe_rule(names[variable], *bounds) for variable, *bounds in rules.tolist()]
    return RuleFits(texts, _r_squared(centred[half:], slope * inside[half:]))


def _frequencies(numbers: Int[np.ndarray, " pairs"]) -> Float[np.ndarray, " frequencies"]:
    size = _OVERSAMPLING * (int(np.ptp(numbers)) + 1)
    return np.union1d(np.arange(1, size // 2 + 1) / size, 1 / np.array(_ROUND_PERIODS))


def _candidates(
    numbers: Int[np.ndarray, " pairs"], centred: Values
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield groups of candidate rules.

    A rule is a row (modulus, lowest, highest), where a modulus of 0 means a range. Each group comes
    with the number of pairs that satisfy each rule, and the sum of their values.
    """
    distinct = np.unique(numbers)
    below = (numbers < np.append(distinct, distinct[-1] + 1)[:, None]).astype(float)
    counts, sums = below.sum(axis=1), below @ centred
    for first, lowest in enumerate(distinct):
        bounds = np.column_stack(np.broadcast_arrays(0, lowest, distinct[first:]))
        yield bounds, counts[first + 1 :] - counts[first], sums[first + 1 :] - sums[first]
    for modulus in range(2, MAX_MODULUS + 1):
        residues = np.arange(modulus)
        inside = (numbers % modulus == residues[:, None]).astype(float)
        bounds = np.c_[np.full(modulus, modulus), residues, residues]
        yield bounds, inside.sum(axis=1), inside @ centred


def _describe_rule(variable: str, modulus: int, lowest: int, highest: int) -> str:
    if not modulus:
        return f"{variable} in {lowest}..{highest}"
    operand = f"({variable})" if " " in variable else variable
    return f"{operand} mod {modulus} = {lowest}"


def _r_squared(values: Values, predicted: Values) -> PerNeuron:
    """Return R². It is 0 for a fit that is no better than the mean, and for a constant neuron."""
    total = values.var(axis=0, dtype=np.float64)
    unexplained = np.square(values - predicted).mean(axis=0, dtype=np.float64)
    return np.where(total > 1e-12, 1 - unexplained / np.maximum(total, 1e-12), 0).clip(0)
