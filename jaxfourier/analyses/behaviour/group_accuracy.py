"""Breaks the accuracy down by the values of the problems' variables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxfourier.analyses.behaviour.accuracy_plane import accuracy_by
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import InputError
from jaxfourier.tasks.problems import Problems, column_key

MOST_DEFAULT_GROUPS = 50
MAX_GROUPS = 5_000


class GroupAccuracy(Result[None]):
    """The accuracy for each value of some variables. Every list has an entry for each group."""

    AXES = {"group": 0}
    AVERAGED = ("accuracy",)

    variable: list[str]
    """The name of the variable."""
    value: list[int | float | str]
    """Its value in this group. Numbers are in rising order, and texts in the alphabet's."""
    count: list[int]
    """The number of prompts."""
    accuracy: list[float]
    """The share of them whose whole answer is right."""

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(vars(self))


def default_variables(problems: Problems) -> list[str]:
    """Return the variables that have a few values each."""
    counts = {name: pd.Series(column).nunique() for name, column in problems.variables.items()}
    return [name for name, count in counts.items() if 1 < count <= MOST_DEFAULT_GROUPS]


def checked_variables(problems: Problems, names: Sequence[str]) -> list[str]:
    for name in names:
        if (count := pd.Series(problems.variable(name)).nunique()) > MAX_GROUPS:
            raise InputError(f"{name} has {count:,} values; the limit is {MAX_GROUPS:,} groups.")
    return list(dict.fromkeys(map(column_key, names)))


def group_accuracy(problems: Problems, names: Sequence[str], right: np.ndarray) -> GroupAccuracy:
    """Return the accuracy by each named variable. `right` has an entry for each problem."""
    result = GroupAccuracy([], [], [], [])
    for name in names:
        values, groups = np.unique(problems.variable(name), return_inverse=True)
        result.variable.extend([name] * len(values))
        result.value.extend(values.tolist())
        result.count.extend(np.bincount(groups).tolist())
        result.accuracy.extend(accuracy_by(groups, right).tolist())
    return result
