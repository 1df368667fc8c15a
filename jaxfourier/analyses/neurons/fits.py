"""Is a neuron a wave in a, b or the answer, or a rule on one of them? Both are scored held out.

Kantamneni and Tegmark read such neurons as waves, and Nikankin et al. as a bag of heuristics.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_MODULUS = 20
_ROUND_PERIODS = (*range(2, MAX_MODULUS + 1), 2.5, 10 / 3, 25, 50, 100)
# Frequencies this much closer than a transform's lose at most 5% of a wave between two.
_OVERSAMPLING = 4
_NEURONS_AT_ONCE = 2_048
_TIE = 1e-6
_ROUNDING = 1e-11

Variables = Mapping[str, Int[np.ndarray, " pairs"]]
Values = Float[np.ndarray, "pairs neurons"]
PerNeuron = Float[np.ndarray, " neurons"]


class Waves(NamedTuple):
    variable: np.ndarray
    period: PerNeuron
    explained: PerNeuron


class Rules(NamedTuple):
    text: list[str]
    explained: PerNeuron


def fit_waves(variables: Variables, values: Values) -> Waves:
    """The best single sinusoid on the first half of the pairs, and its R² on the second."""
    half = len(values) // 2
    grids = {name: _frequencies(numbers) for name, numbers in variables.items()}
    names = np.repeat(list(grids), list(map(len, grids.values())))
    angles = np.hstack([2 * np.pi * np.outer(variables[name], grids[name]) for name in grids])
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    waves -= waves[:half].mean(axis=0)
    # Orthonormal on the first half, so that a product gives the coefficients.
    sizes, axes = np.linalg.eigh(np.einsum("nfi,nfj->fij", waves[:half], waves[:half]))
    scales = np.where(sizes > 1e-9 * half, sizes, np.inf) ** -0.5
    waves = np.einsum("nfi,fij->nfj", waves, axes * scales[:, None]).astype(np.float32)

    best, explained = [], []
    for part in np.array_split(values, math.ceil(values.shape[1] / _NEURONS_AT_ONCE), axis=1):
        centred = part - part[:half].mean(axis=0)
        fitted = (waves[:half].reshape(half, -1).T @ centred[:half]).reshape(len(names), 2, -1)
        best.append(chosen := np.square(fitted).sum(axis=1).argmax(axis=0))
        weights = fitted[chosen, :, np.arange(len(chosen))]
        explained.append(_explained(centred[half:], (waves[half:, chosen] * weights).sum(axis=-1)))
    chosen = np.concatenate(best)
    frequencies = np.concatenate(list(grids.values()))
    return Waves(names[chosen], 1 / frequencies[chosen], np.concatenate(explained))


def fit_rules(variables: Variables, values: Values) -> Rules:
    """The same for one level inside a range or a residue, and another outside it."""
    half, neurons = len(values) // 2, np.arange(values.shape[1])
    centred = values - values[:half].mean(axis=0, dtype=np.float64)
    gains, rules = np.full(len(neurons), -1.0), np.zeros((len(neurons), 4), int)
    for place, numbers in enumerate(variables.values()):
        for ends, counts, sums in _candidates(numbers[:half], centred[:half]):
            spread = counts * (1 - counts / half)
            found = np.square(sums) / np.where(spread > 0, spread, np.inf)[:, None]
            # A rule and its complement fit alike. The narrower one wins, and not by rounding.
            found *= 1 - _TIE * counts[:, None] / half
            best = found.max(axis=0)
            # Of rules that hold on the same pairs, the first one wins.
            is_better = best > gains * (1 + _ROUNDING)
            gains[is_better] = best[is_better]
            rules[is_better] = np.c_[np.full(len(ends), place), ends][found.argmax(0)[is_better]]
    places, moduli, lowest, highest = rules.T
    numbers = np.stack(list(variables.values()), axis=1)[:, places]
    numbers = np.where(moduli > 0, numbers % np.maximum(moduli, 1), numbers)
    inside = ((lowest <= numbers) & (numbers <= highest)).astype(float)
    inside -= inside[:half].mean(axis=0)
    slope = (inside * centred)[:half].sum(0) / np.maximum(np.square(inside[:half]).sum(0), 1e-9)
    names = list(variables)
    texts = [_worded(names[place], *ends) for place, *ends in rules.tolist()]
    return Rules(texts, _explained(centred[half:], slope * inside[half:]))


def _frequencies(numbers: Int[np.ndarray, " pairs"]) -> Float[np.ndarray, " frequencies"]:
    size = _OVERSAMPLING * (int(np.ptp(numbers)) + 1)
    return np.union1d(np.arange(1, size // 2 + 1) / size, 1 / np.array(_ROUND_PERIODS))


def _candidates(
    numbers: Int[np.ndarray, " pairs"], centred: Values
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Groups of rules as (modulus or 0, lowest, highest), with the count and sum inside each."""
    seen = np.unique(numbers)
    below = (numbers < np.append(seen, seen[-1] + 1)[:, None]).astype(float)
    counts, sums = below.sum(axis=1), below @ centred
    for first, lowest in enumerate(seen):
        ends = np.column_stack(np.broadcast_arrays(0, lowest, seen[first:]))
        yield ends, counts[first + 1 :] - counts[first], sums[first + 1 :] - sums[first]
    for modulus in range(2, MAX_MODULUS + 1):
        residues = np.arange(modulus)
        inside = (numbers % modulus == residues[:, None]).astype(float)
        ends = np.c_[np.full(modulus, modulus), residues, residues]
        yield ends, inside.sum(axis=1), inside @ centred


def _worded(variable: str, modulus: int, lowest: int, highest: int) -> str:
    if not modulus:
        return f"{variable} in {lowest}..{highest}"
    return f"{f'({variable})' if ' ' in variable else variable} mod {modulus} = {lowest}"


def _explained(values: Values, predicted: Values) -> PerNeuron:
    """0 for a fit that is no better than the mean, and for a neuron that never varies."""
    total = values.var(axis=0, dtype=np.float64)
    left = np.square(values - predicted).mean(axis=0, dtype=np.float64)
    return np.where(total > 1e-12, 1 - left / np.maximum(total, 1e-12), 0).clip(0)
