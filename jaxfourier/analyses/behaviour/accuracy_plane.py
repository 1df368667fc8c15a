"""Where in the plane of (a, b) are the wrong answers, and do they come with a carry?"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.inference.decoding import Completion
from jaxfourier.tasks.table import TASKS

_SHUFFLES = 9_999


class AccuracyPlane(Result[None]):
    """Only a sum has carries. For another task, those fields are None or empty."""

    COLUMNS = "a", "b", "carries", "right"
    AVERAGED = ("by_carries",)
    NOT_IN_JSON = COLUMNS

    a: Int[np.ndarray, " prompts"]
    b: Int[np.ndarray, " prompts"]
    carries: Int[np.ndarray, " prompts"] | None
    right: np.ndarray
    by_carries: Float[np.ndarray, " counts"]
    """The accuracy with no carry, one, and so on. NaN where no pair has so many."""
    carry_cost: float | None
    """The accuracy without a carry from the last digit, less that with one."""
    p_value: float | None
    """How often shuffling the right answers among the pairs gives as large a difference."""

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: getattr(self, name) for name in self.COLUMNS})


class PlaneObserver:
    def __init__(self, eval_set: EvalSet) -> None:
        self._pairs, self._is_sum = eval_set.examples.operands, TASKS[eval_set.task.name].is_sum
        self._right = np.zeros(len(self._pairs), bool)

    def add(self, completion: Completion, labels: Labels) -> None:
        self._right[labels.indices] = (to_host(completion.answers) == labels.answers)[
            labels.counted
        ]

    def result(self) -> AccuracyPlane:
        return accuracy_plane(self._pairs, self._right, self._is_sum)


def accuracy_plane(
    pairs: Int[np.ndarray, "prompts 2"], right: np.ndarray, is_sum: bool
) -> AccuracyPlane:
    a, b = pairs.T
    if not is_sum:
        return AccuracyPlane(a, b, None, right, np.zeros(0), None, None)
    by_place = TASKS["addition"].carries(pairs)
    assert by_place is not None
    carries = by_place.sum(axis=0)
    by_carries = accuracy_by(carries, right)
    return AccuracyPlane(a, b, carries, right, by_carries, *_carry_cost(by_place[0], right))


def accuracy_by(groups: Any, right: Any) -> Float[np.ndarray, " groups"]:
    """NaN for a group that has no member."""
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, right) / np.bincount(groups)


def _carry_cost(carries: np.ndarray, right: np.ndarray) -> tuple[float | None, float | None]:
    """The last digit's carry alone, since the others go with the size of the operands."""
    count, correct = int(carries.sum()), int(right.sum())
    if not 0 < count < len(right):
        return None, None
    shuffled = np.random.RandomState(0).hypergeometric(
        correct, len(right) - correct, count, _SHUFFLES
    )
    with_carry = np.append(shuffled, right[carries].sum())
    costs = (correct - with_carry) / (len(right) - count) - with_carry / count
    return float(costs[-1]), float(np.mean(np.abs(costs) >= abs(costs[-1]) - 1e-12))
