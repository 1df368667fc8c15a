"""Compares a generated text with the right answer, as a whole and by its last number."""

import re
from collections.abc import Sequence

# What makes 12 a part of a longer number, as in 12,000, 12.5 or 12/25.
_MORE_DIGITS = r"(?:,[0-9]{3}(?![0-9])|[./][0-9]+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?[0-9]+{_MORE_DIGITS}*")
WORD_END = rf"(?!(?<=\w)\w|(?<=[0-9]){_MORE_DIGITS})"
"""A pattern for the place at which a word or a number does not go on."""


def last_number(text: str) -> str | None:
    """Return the last number in a text as it is written, or None if the text has none."""
    return next(reversed(_NUMBER.findall(text)), None)


def last_number_accuracy(given: Sequence[str], right_answers: Sequence[str]) -> float | None:
    """Return the share of texts whose last number is right, or None if an answer has no number."""
    if not all(numbers := list(map(last_number, right_answers))):
        return None
    hits = sum(last_number(text) == number for text, number in zip(given, numbers, strict=True))
    return hits / len(numbers)


def answer_part(generated: str, right_answer: str) -> str:
    """Return the part of a text that is its answer, for a model that has no end mark.

    Such a model writes on after its answer. If it begins with the right answer and that word ends
    there, the rest is ignored. Otherwise its answer has as many lines as the right one.
    """
    if re.match(re.escape(right_answer) + WORD_END, generated):
        return right_answer
    return "\n".join(generated.split("\n")[: right_answer.count("\n") + 1])
