"""Probes the residual stream for each decimal digit of a, b and the answer (Levy and Geva)."""

from collections.abc import Mapping, Sequence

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
from jaxfourier.tasks.problems import is_whole

MAX_VARIABLES = 8
_RIDGE = 0.01


class DigitProbes(Result[None]):
    """The accuracy of a circular probe for each digit of a, b and the answer.

    The axes are the number, the depth and the digit. Depth 0 is the embedding, and
    depth i + 1 is the residual stream after layer i. Digit 0 is the last digit.
    """

    AXES = {"number": 0, "after_layer": -1, "digit": 0}
    COLUMNS = AVERAGED = "accuracy", "chance"

    prompts: int
    """The number of prompts that were probed."""
    accuracy: Float[np.ndarray, "numbers depths digits"]
    """The accuracy on numbers that the probe was not fitted on. It is NaN where a digit never
    varies, or where there are too few distinct numbers."""
    chance: Float[np.ndarray, "numbers 1 digits"]
    """The share of the most common digit. A number that is too short counts as having the digit 0.
    """
    numbers: list[str]
    """The name of each number: the operands or other numeric columns, and then the answer."""

    def axes(self) -> Mapping[str, Sequence[object] | int]:
        return {**self.AXES, "number": self.numbers}


def numbers_of(eval_set: EvalSet) -> dict[str, np.ndarray]:
    """Return the whole numbers of each prompt by name, with the answer last if it is one."""
    names = list(eval_set.problems.whole_variables)[:MAX_VARIABLES]
    numbers = {name: eval_set.variable(name) for name in names}
    if eval_set.answer_format.scale == "numbers":
        answers = eval_set.variable("answer")
        numbers["answer"] = answers if is_whole(answers) else eval_set.examples.answers
    return numbers


class DigitObserver:
    """Keeps the residual stream of the split's first prompts, and fits the probes at the end."""

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        examples = eval_set.examples.take(slice(MAX_PROMPTS))
        numbers = numbers_of(eval_set)
        self._names = list(numbers)
        self._sites = stream_sites(model.config)
        self._numbers = [values[: len(examples)].tolist() for values in numbers.values()]
        self._states = np.zeros((len(self._sites), len(examples), model.config.width), np.float32)

    def add(self, completion: Completion, labels: Labels) -> None:
        [rows] = np.nonzero(labels.indices < self._states.shape[1])
        for site_states, site in zip(self._states, self._sites, strict=True):
            site_states[labels.indices[rows]] = to_host(completion.states[site])[rows]

    def result(self) -> DigitProbes:
        places = max(len(str(abs(value))) for values in self._numbers for value in values)
        accuracy = np.full((len(self._names), len(self._sites), places), np.nan)
        chance = np.zeros((len(self._names), 1, places))
        for row, values in enumerate(self._numbers):
            digits = np.array(
                [[*map(int, str(abs(value)).zfill(places)[::-1])] for value in values]
            )
            chance[row] = [np.bincount(place).max() / len(place) for place in digits.T]
            if len(np.unique(digits, axis=0)) >= FOLDS:
                accuracy[row] = [read_digits(states, digits) for states in self._states]
        accuracy = np.where(chance < 1, accuracy, np.nan)
        return DigitProbes(self._states.shape[1], accuracy, chance, self._names)


def read_digits(
    states: Float[np.ndarray, "samples width"], digits: Int[np.ndarray, "samples places"]
) -> Float[np.ndarray, " places"]:
    """Return the cross-validated accuracy of a circular probe for each decimal place.

    A ridge regression predicts the cosine and sine of 2π · digit / 10. The predicted digit is the
    one with the nearest angle.
    """
    scaled = states / (states.std(axis=0, dtype=float) + 1e-12 + 1e-5 * np.abs(states).max())
    circle = np.exp(2j * np.pi * digits / 10)
    predicted = np.zeros(digits.shape, complex)
    for is_held_out in held_out_folds(digits):
        centred = scaled - scaled[~is_held_out].mean(axis=0)
        targets = circle[~is_held_out]
        training = centred[~is_held_out]
        gram = training.T @ training + _RIDGE * len(training) * np.eye(training.shape[1])
        weights = linalg.cho_solve(linalg.cho_factor(gram), training.T @ targets.view(float))
        predicted[is_held_out] = (centred[is_held_out] @ weights).view(complex) + targets.mean(
            axis=0
        )
    return (np.round(np.angle(predicted) * 10 / (2 * np.pi)) % 10 == digits).mean(axis=0)
