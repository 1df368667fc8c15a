"""Turns the cells of a table into `Problems`, and refuses those that cannot be used."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxfourier.config.settings import MAX_CLASSES
from jaxfourier.errors import InputError, require_choice, require_count
from jaxfourier.tasks.problems import SPLITS, Origins, Problems, column_key

STANDARD_COLUMNS = ("prompt", "answer", "corrupt_prompt", "corrupt_answer", "split")
MAX_PROBLEMS = 5_000_000
MAX_COLUMNS = 200

_SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(
    ("val", "valid", "dev"), "validation"
)
# A number that Python writes in the same way, so that no text is lost by storing its value.
PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,999}")
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,999})(?:\.0*)?\s*")

Cells = dict[str, list[str]]
"""The text of each cell, by the key of its column. A missing cell is empty."""


class ColumnNames:
    """Maps the standard columns to the names that the user's data has for them."""

    def __init__(self, given: Mapping[str, str] | None = None) -> None:
        if not isinstance(given := {} if given is None else given, Mapping):
            raise InputError('columns maps our names to the file\'s, as in {"prompt": "clean"}.')
        self.chosen = {column_key(name): column_key(theirs) for name, theirs in given.items()}
        for name, theirs in self.chosen.items():
            require_choice("column", name, STANDARD_COLUMNS)
            if not theirs:
                raise InputError(f"--column {name} needs the file's name for it: {name}=THEIRS.")
        if len(set(self.chosen.values())) < len(self.chosen):
            raise InputError("--column names one of the file's columns twice.")

    def __getitem__(self, name: str) -> str | None:
        return self.chosen.get(name, None if name in self.chosen.values() else name)

    def missing(self, found: Collection[str]) -> list[str]:
        return [name for name in {"prompt": 0} | self.chosen if self[name] not in found]

    def require(self, source: str, found: Collection[str]) -> None:
        if missing := self.missing(found):
            names = " and no ".join(self[name] or name for name in missing)
            flags = " ".join(f"--column {name}=NAME" for name in missing)
            raise InputError(
                f"{source} has no column {names}. Its columns are "
                f"{', '.join(map(ascii, filter(None, found))):.600}. Say which to use: {flags}. "
                "In Python that is columns=, and in a study task.columns."
            )


def require_size(source: str, problems: int, columns: int = 0) -> None:
    if problems > MAX_PROBLEMS:
        raise InputError(f"{source} has more than the limit of {MAX_PROBLEMS:,} problems.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has more than the limit of {MAX_COLUMNS} columns.")


def problems_of(cells: Cells, origins: Origins, names: ColumnNames) -> Problems:
    """Check the cells, and return them as problems. Prompts and answers stay as they are."""
    [source] = origins.names
    if not len(origins.numbers):
        raise InputError(f"{source} has no problems. Add a row for each.")
    names.require(source, cells)
    standard = {name: cells.pop(names[name] or "", None) for name in STANDARD_COLUMNS}
    prompts, answers = standard["prompt"], standard["answer"]
    assert prompts is not None
    for name, column in (("prompt", prompts), ("answer", answers or [])):
        if empty := [index for index, text in enumerate(column) if not text.strip()][:1]:
            raise InputError(f"{origins.describe(empty[0])} has an empty {name}.")
    if standard["corrupt_answer"] and not standard["corrupt_prompt"]:
        ColumnNames({"corrupt_prompt": "corrupt_prompt"} | names.chosen).require(
            source, [*cells, *(names[name] or "" for name in standard if standard[name])]
        )
    return Problems(
        name=source,
        prompt_column=np.array(prompts, object),
        answer_column=None if answers is None else answer_column(answers),
        variables={
            # `columns` may have put another column in this one's place.
            f"original_{name}" if name in STANDARD_COLUMNS else name: variable_column(column)
            for name, column in cells.items()
            if name
        },
        splits=_splits(standard["split"], origins),
        corrupt_prompt_column=_optional_texts(standard["corrupt_prompt"]),
        corrupt_answer_column=_optional_texts(standard["corrupt_answer"]),
        origins=origins,
    )


def answer_column(texts: Sequence[str]) -> np.ndarray:
    if all(map(PLAIN_NUMBER.fullmatch, texts)):
        return whole_numbers(texts)
    return np.array(texts, object)


def variable_column(texts: Sequence[str]) -> np.ndarray:
    """Return a column as integers, as floats or as text, whichever is the first to fit it all."""
    if all(map(_WHOLE_NUMBER.fullmatch, texts)):
        return whole_numbers(text.partition(".")[0] for text in texts)
    try:
        values = np.array([text.strip() or "nan" for text in texts], object).astype(float)
    except ValueError:
        return np.array([text.strip() for text in texts], object)
    # A spreadsheet may write a whole number as 1.2E+03.
    is_exactly_whole = (values == values.round()) & (np.abs(values) < 2**53)
    return values.astype(np.int64) if is_exactly_whole.all() else values


def whole_numbers(texts: Iterable[str]) -> np.ndarray:
    values = list(map(int, texts))
    return np.array(values, np.int64 if max(map(abs, values)) < 2**62 else object)


def with_classes(problems: Problems, classes: Any) -> Problems:
    """Return the problems with these ordered classes, after checking that each answer is one."""
    if classes is None:
        return problems
    labels = checked_labels("classes", classes)
    known = set(labels)
    columns = {"answer": problems.answers, "corrupt_answer": problems.corrupt_answers}
    for name, column in columns.items():
        for index, answer in enumerate(column or []):
            if answer is not None and answer not in known:
                alike = [label for label in labels if _loosely(label) == _loosely(answer)]
                hint = f" The class {alike[0]!r:.80} differs in spaces or case." if alike else ""
                raise InputError(
                    f"{problems.where(index)} has the {name} {answer!r:.80}, which is not among "
                    f"the classes.{hint}"
                )
    return replace(problems, classes=labels)


def checked_labels(argument: str, given: Any) -> tuple[str, ...]:
    """Return an ordered list of classes or tokens as text."""
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise InputError(f"{argument} must be an ordered list of texts; got {given!r:.80}.")
    labels = list(given)
    require_count(f"The number of {argument}", len(labels), 2, MAX_CLASSES)
    texts: dict[str, None] = {}
    for label in labels:
        if not isinstance(label, str | Integral) or label == "":
            raise InputError(f"Each of the {argument} must be a text; got {label!r:.80}.")
        if str(label) in texts:
            raise InputError(f"{argument} has {label!r:.80} twice.")
        texts[str(label)] = None
    return tuple(texts)


def _loosely(text: str) -> str:
    return text.strip().casefold()


def _optional_texts(texts: list[str] | None) -> np.ndarray | None:
    return None if texts is None else np.array([t if t.strip() else None for t in texts], object)


def _splits(texts: list[str] | None, origins: Origins) -> dict[str, np.ndarray]:
    if texts is None:
        return {}
    labels = np.array([_SPLIT_NAMES.get(text.strip().lower(), "") for text in texts], object)
    if len(unknown := np.flatnonzero(labels == "")):
        raise InputError(
            f"{origins.describe(int(unknown[0]))} has the split {texts[unknown[0]]!r:.80}. Choose "
            f"from: {', '.join(SPLITS)}."
        )
    splits = {name: np.flatnonzero(labels == name) for name in SPLITS}
    return {name: rows for name, rows in splits.items() if len(rows)}
