"""Counts the kinds of wrong answers, whether a model gave them just now or a file holds them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ErrorCounts:
    total: int
    wrong: int
    """Wrong numbers. Answers that are no number count as `unparsed` alone."""
    unparsed: int
    multiple_of_10: int
    within_2: int
    within_5: int
    """Wrong, but by no more than that."""
    accuracy: float
    accuracy_mod_2: float
    accuracy_mod_5: float
    accuracy_mod_10: float
    histogram: dict[int, int]
    """Answer minus truth, to how often. Right answers are left out."""


def count_errors(total: int, unparsed: int, misses: Counter[int]) -> ErrorCounts:
    def count(matches: Callable[[int], bool]) -> int:
        return sum(often for miss, often in misses.items() if matches(miss))

    right = total - unparsed - misses.total()
    return ErrorCounts(
        total=total,
        wrong=misses.total(),
        unparsed=unparsed,
        multiple_of_10=count(lambda miss: miss % 10 == 0),
        within_2=count(lambda miss: abs(miss) <= 2),
        within_5=count(lambda miss: abs(miss) <= 5),
        accuracy=right / total,
        accuracy_mod_2=(right + count(lambda miss: miss % 2 == 0)) / total,
        accuracy_mod_5=(right + count(lambda miss: miss % 5 == 0)) / total,
        accuracy_mod_10=(right + count(lambda miss: miss % 10 == 0)) / total,
        histogram=dict(sorted(misses.items())),
    )
