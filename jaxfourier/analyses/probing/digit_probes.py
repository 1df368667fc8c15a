"""Can a, b and the answer be read digit by digit from the stream? After Levy and Geva."""

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.probing.linear_probe import FOLDS, held_out_folds
from jaxfourier.analyses.probing.probes import MAX_PROMPTS
from jaxfourier.devices import to_host
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.sites import stream_sites

NUMBERS = ("a", "b", "answer")
_RIDGE = 0.01


class DigitProbes(Result[None]):
    """Depth 0 is the embedding, and depth i + 1 the stream after layer i. Digit 0 is the last."""

    AXES = {"number": NUMBERS, "after_layer": -1, "digit": 0}
    COLUMNS = AVERAGED = "accuracy", "chance"

    prompts: int
    accuracy: Float[np.ndarray, "numbers depths digits"]
    """On numbers that the probe was not fitted on. NaN where a digit never varies."""
    chance: Float[np.ndarray, "numbers 1 digits"]
    """The share of the commonest digit. A number that is too short has 0 there."""


class DigitObserver:
    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        asked, self._sites = eval_set.examples.take(slice(MAX_PROMPTS)), stream_sites(model.config)
        self._numbers = [*asked.operands.T.tolist(), eval_set.whole_answers[: len(asked)].tolist()]
        self._states = np.zeros((len(self._sites), len(asked), model.config.width), np.float32)

    def add(self, completion: Completion, labels: Labels) -> None:
        [rows] = np.nonzero(labels.indices < self._states.shape[1])
        for kept, site in zip(self._states, self._sites, strict=True):
            kept[labels.indices[rows]] = to_host(completion.states[site])[rows]

    def result(self) -> DigitProbes:
        places = max(len(str(abs(value))) for values in self._numbers for value in values)
        accuracy = np.full((len(NUMBERS), len(self._sites), places), np.nan)
        chance = np.zeros((len(NUMBERS), 1, places))
        for row, values in enumerate(self._numbers):
            digits = np.array(
                [[*map(int, str(abs(value)).zfill(places)[::-1])] for value in values]
            )
            chance[row] = [np.bincount(place).max() / len(place) for place in digits.T]
            if len(np.unique(digits, axis=0)) >= FOLDS:
                accuracy[row] = [read_digits(states, digits) for states in self._states]
        return DigitProbes(self._states.shape[1], np.where(chance < 1, accuracy, np.nan), chance)


def read_digits(
    states: Float[np.ndarray, "samples width"], digits: Int[np.ndarray, "samples places"]
) -> Float[np.ndarray, " places"]:
    """A ridge regression on each place's (cos, sin) of 2π digit / 10, read as the nearest digit."""
    scaled = states / (states.std(axis=0, dtype=float) + 1e-12 + 1e-5 * np.abs(states).max())
    circle, read = np.exp(2j * np.pi * digits / 10), np.zeros(digits.shape, complex)
    for is_held_out in held_out_folds(digits):
        centred, known = scaled - scaled[~is_held_out].mean(axis=0), circle[~is_held_out]
        fitted = centred[~is_held_out]
        gram = fitted.T @ fitted + _RIDGE * len(fitted) * np.eye(fitted.shape[1])
        weights = linalg.cho_solve(linalg.cho_factor(gram), fitted.T @ known.view(float))
        read[is_held_out] = (centred[is_held_out] @ weights).view(complex) + known.mean(axis=0)
    return (np.round(np.angle(read) * 10 / (2 * np.pi)) % 10 == digits).mean(axis=0)
