"""Shows where in the (a, b) plane the wrong answers are, and whether they involve a carry."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.core.result import Result
from jaxfourier.tasks.table import TASKS

_SHUFFLES = 9_999


class AccuracyPlane(Result[None]):
    """Which operand pairs the model answers correctly, and how that depends on carries.

    Carries are counted only for addition. For other tasks, the fields about them are None or empty.
    """

    COLUMNS = "a", "b", "carries", "right"
    AVERAGED = ("by_carries",)
    NOT_IN_JSON = COLUMNS

    a: Int[np.ndarray, " prompts"]
    """The operand a of each prompt."""
    b: Int[np.ndarray, " prompts"]
    """The operand b of each prompt."""
    carries: Int[np.ndarray, " prompts"] | None
    """The number of decimal places that carry in each prompt."""
    right: np.ndarray
    """Whether the model answered each prompt correctly."""
    by_carries: Float[np.ndarray, " counts"]
    """The accuracy with no carry, with one carry, and so on. It is NaN where no pair has that
    number of carries."""
    carry_cost: float | None
    """The accuracy without a carry from the last digit, minus the accuracy with one."""
    p_value: float | None
    """How often shuffling the correct answers among the pairs gives a difference at least as large
    as `carry_cost`, in either direction."""

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: getattr(self, name) for name in self.COLUMNS})


def accuracy_plane(
    pairs: Int[np.ndarray, "prompts 2"], right: np.ndarray, is_sum: bool
) -> AccuracyPlane:
    """Summarise which pairs were answered correctly, and test the effect of a carry on sums."""
    a, b = pairs.T
    if not is_sum:
        return AccuracyPlane(
            a, b, carries=None, right=right, by_carries=np.zeros(0), carry_cost=None, p_value=None
        )
    by_place = TASKS["addition"].carries(pairs)
    assert by_place is not None
    carries = by_place.sum(axis=0)
    by_carries = accuracy_by(carries, right)
    carry_cost, p_value = _carry_cost(by_place[0], right)
    return AccuracyPlane(a, b, carries, right, by_carries, carry_cost, p_value)


def accuracy_by(groups: Any, right: Any) -> Float[np.ndarray, " groups"]:
    """Return the accuracy in each group, or NaN for a group that has no member."""
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, right) / np.bincount(groups)


def _carry_cost(carries: np.ndarray, right: np.ndarray) -> tuple[float | None, float | None]:
    """Return the drop in accuracy with a carry, and its p-value in a permutation test.

    Only the last digit's carry is tested, because the others correlate with the operands' size.
    """
    count, correct = int(carries.sum()), int(right.sum())
    if not 0 < count < len(right):
        return None, None
    shuffled = np.random.RandomState(0).hypergeometric(
        correct, len(right) - correct, count, _SHUFFLES
    )
    with_carry = np.append(shuffled, right[carries].sum())
    costs = (correct - with_carry) / (len(right) - count) - with_carry / count
    return float(costs[-1]), float(np.mean(np.abs(costs) >= abs(costs[-1]) - 1e-12))
