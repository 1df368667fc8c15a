"""Reads the replies that `ask` has saved for the user's own problems, and judges words in them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfourier import storage
from jaxfourier.answers.journal import FORMAT_WITH_ROWS, records_in
from jaxfourier.answers.parsing import Unreadable
from jaxfourier.answers.reasoning import without_reasoning
from jaxfourier.tasks.text_answers import WORD_END

_FIRST_LINE_BYTES = 10**7
# A number before an operator starts some working, and is not the answer.
_LEADING_NUMBER = re.compile(rf"\s*(-?[0-9]{{1,999}}){WORD_END}(?! *[-+*×/=]| x )")


def own_records(path: Path) -> list[dict[str, Any]] | None:
    """Return the records of a file that `ask` wrote for problems, or None for any other file."""
    if not storage.exists(path) or path.is_dir():
        return None
    with storage.reaching(path), path.open("rb") as file:
        first_line = file.readline(_FIRST_LINE_BYTES)
    try:
        first = json.loads(first_line)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(first, dict) and first.get("format") == FORMAT_WITH_ROWS and "row" in first
    return records_in(path) if is_ours else None


def leading_number(reply: str, truncated: bool) -> int | None:
    """Return the whole number that a reply begins with, unless it may have been cut short."""
    found = _LEADING_NUMBER.match(reply)
    return int(found[1]) if found and not (truncated and found.end() == len(reply)) else None


def leading_class(reply: str, classes: Sequence[str]) -> int | None:
    """Return the index of the longest class that a reply begins with, in exactly its spelling."""
    found = (i for i, label in enumerate(classes) if re.match(_pattern(label), reply.lstrip()))
    return max(found, key=lambda index: len(classes[index]), default=None)


def class_in(reply: str, prompt: str, classes: Sequence[str]) -> int:
    """Return the index of the class that a reply names. The right answer is not used.

    If it names several, those that only repeat the prompt are ignored.

    Raises:
        Unreadable: If it names no class, or leaves several.
    """
    text = without_reasoning(reply)
    if exact := [index for index, label in enumerate(classes) if label.strip() == text.strip()][:1]:
        return exact[0]
    named = [index for index, label in enumerate(classes) if _has_words(text, label)]
    if len(named) > 1:
        named = [index for index in named if not _has_words(prompt, classes[index])] or named
    if len(named) != 1:
        raise Unreadable("several classes" if named else "no class")
    return named[0]


def begins_with(reply: str, answer: str) -> bool:
    """Return whether a reply begins with the answer's whole words, in any letter case."""
    return bool(re.match(_pattern(answer), without_reasoning(reply).strip(), re.IGNORECASE))


def _has_words(text: str, words: str) -> bool:
    return bool(re.search(_pattern(words), text, re.IGNORECASE))


def _pattern(words: str) -> str:
    return rf"(?<!\w){re.escape(words.strip())}{WORD_END}"
