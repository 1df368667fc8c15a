"""Counts the kinds of wrong answers, for both a model's answers and answers from a file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ErrorCounts:
    """Counts of wrong answers by the size of the error."""

    total: int
    """The number of answers."""
    wrong: int
    """The number of answers that are a wrong number. This does not include `unparsed`."""
    unparsed: int
    """The number of answers that could not be read as a number."""
    multiple_of_10: int
    """The number of wrong answers that are off by a multiple of 10."""
    within_2: int
    """The number of wrong answers that are off by at most 2."""
    within_5: int
    """The number of wrong answers that are off by at most 5."""
    accuracy: float
    """The share of all answers that are correct."""
    accuracy_mod_2: float
    """The share of all answers that are correct modulo 2."""
    accuracy_mod_5: float
    """The share of all answers that are correct modulo 5."""
    accuracy_mod_10: float
    """The share of all answers that are correct modulo 10."""
    histogram: dict[int, int]
    """How often each error (the answer minus the correct answer) occurs. Correct answers are left
    out."""


def count_errors(total: int, unparsed: int, misses: Counter[int]) -> ErrorCounts:
    """Summarise the errors. `misses` counts each nonzero value of answer minus correct answer."""

    def count(matches: Callable[[int], bool]) -> int:
        return sum(occurrences for error, occurrences in misses.items() if matches(error))

    right = total - unparsed - misses.total()
    return ErrorCounts(
        total=total,
        wrong=misses.total(),
        unparsed=unparsed,
        multiple_of_10=count(lambda error: error % 10 == 0),
        within_2=count(lambda error: abs(error) <= 2),
        within_5=count(lambda error: abs(error) <= 5),
        accuracy=right / total,
        accuracy_mod_2=(right + count(lambda error: error % 2 == 0)) / total,
        accuracy_mod_5=(right + count(lambda error: error % 5 == 0)) / total,
        accuracy_mod_10=(right + count(lambda error: error % 10 == 0)) / total,
        histogram=dict(sorted(misses.items())),
    )
