"""Counts the kinds of wrong answers, for both a model's answers and answers from a file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar


@dataclass(frozen=True)
class ErrorCounts:
    """Counts of wrong answers by the size of the error.

    With ordered classes, an error is counted in classes, and the fields about tens and moduli are
    None. With other words, so are all the fields about an error's size.
    """

    total: int
    """The number of answers."""
    wrong: int
    """The number of answers that are a wrong number. This does not include `unparsed`."""
    unparsed: int
    """The number of answers that could not be read as a number."""
    multiple_of_10: int | None
    """The number of wrong answers that are off by a multiple of 10."""
    within_2: int | None
    """The number of wrong answers that are off by at most 2."""
    within_5: int | None
    """The number of wrong answers that are off by at most 5."""
    accuracy: float
    """The share of all answers that are correct."""
    accuracy_mod_2: float | None
    """The share of all answers that are correct modulo 2."""
    accuracy_mod_5: float | None
    """The share of all answers that are correct modulo 5."""
    accuracy_mod_10: float | None
    """The share of all answers that are correct modulo 10."""
    histogram: dict[int, int]
    """How often each error (the answer minus the correct answer) occurs. Correct answers are left
    out."""
    last_number_accuracy: float | None = field(default=None, kw_only=True)
    """For text answers that all hold a number, the share whose last number is correct."""

    @property
    def scale(self) -> str:
        """What the errors are measured on: "numbers", "classes", or "unordered" for nothing."""
        if self.within_2 is None:
            return "unordered"
        return "classes" if self.multiple_of_10 is None else "numbers"


Counts = TypeVar("Counts", bound=ErrorCounts)


def on_scale(counts: Counts, scale: str) -> Counts:
    """Return the counts without those that have no meaning for this kind of answer."""
    if scale == "numbers":
        return counts
    unset: dict[str, Any] = dict.fromkeys(
        ("multiple_of_10", "accuracy_mod_2", "accuracy_mod_5", "accuracy_mod_10")
    )
    if scale == "unordered":
        unset |= {"within_2": None, "within_5": None, "histogram": {}}
    return replace(counts, **unset)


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
