"""Defines `Problems`, which holds prompts and answers as text. Tasks and files both give one."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from jaxfourier.config.settings import OPERAND_NAMES
from jaxfourier.errors import InputError, suggestion

SPLITS = ("train", "validation", "test")

Rows = slice | Int[np.ndarray, " _chosen"]


def column_key(name: object) -> str:
    """Return the form in which columns are compared: "Corrupt Prompt" is "corrupt_prompt"."""
    words = str(name).strip().lstrip("\ufeff#").strip(' "').lower().replace("-", " ").split()
    return "_".join(words)


def is_whole(column: np.ndarray) -> bool:
    """Return whether a column holds integers. Those too large for int64 are Python's own."""
    return column.dtype.kind in "iu" or (len(column) > 0 and type(column[0]) is int)


@dataclass(frozen=True, eq=False, repr=False)
class Problems:
    """Prompts with their answers, as `problems` and `examples` return them.

    Attributes:
        name: The file or the task that they come from.
        prompts: The text of each prompt.
        answers: The text of each right answer, or None if there is no such column.
        corrupt_prompts, corrupt_answers: Each problem's partner for patching, or None if there is
            no such column. An entry is None for a problem without a partner.
        variables: The other columns by name, as NumPy arrays (problems,).
        splits: The indices of the problems in each split. It is empty without a column `split`.
        classes: The ordered answers that take the place of the number line, or None.
        shots: The few-shot examples that the analyses put before each prompt, or None.
    """

    name: str
    prompt_column: Any
    """An array of the prompts, or an object that words a task's prompts when they are needed."""
    answer_column: np.ndarray | None
    """Integers if every answer is written as a plain whole number, and otherwise text."""
    variables: Mapping[str, np.ndarray] = field(default_factory=dict)
    splits: Mapping[str, np.ndarray] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    shots: "Problems | None" = None
    corrupt_prompt_column: np.ndarray | None = None
    corrupt_answer_column: np.ndarray | None = None
    """Always text, since an entry may be None."""
    templates: np.ndarray | None = None
    """The index of each prompt's template, in a built-in task."""
    origins: "Origins | None" = None

    def __len__(self) -> int:
        return len(self.prompt_column)

    def __repr__(self) -> str:
        [first] = self.texts(slice(1))
        return f"<Problems of {self.name}: {len(self):,} prompts, such as {first!r:.80}>"

    @property
    def prompts(self) -> list[str]:
        return self.texts(slice(None))

    @property
    def answers(self) -> list[str] | None:
        return None if self.answer_column is None else list(map(str, self.answer_column.tolist()))

    @property
    def corrupt_prompts(self) -> list[str | None] | None:
        return None if self.corrupt_prompt_column is None else self.corrupt_prompt_column.tolist()

    @property
    def corrupt_answers(self) -> list[str | None] | None:
        return None if self.corrupt_answer_column is None else self.corrupt_answer_column.tolist()

    def to_frame(self) -> Any:
        """Return a pandas table with a row for each problem. `problems` reads it again.

        The table has neither the classes nor the few-shot examples.
        """
        import pandas as pd  # It takes a while to import, and training does not need it.

        columns = {
            "prompt": self.prompts,
            "answer": self.answers,
            "corrupt_prompt": self.corrupt_prompts,
            "corrupt_answer": self.corrupt_answers,
            "split": np.array([*SPLITS, None])[self._split_indices] if self.splits else None,
        }
        present = {name: column for name, column in columns.items() if column is not None}
        return pd.DataFrame(present | dict(self.variables))

    def texts(self, rows: Rows) -> list[str]:
        return self.prompt_column[rows].tolist()

    def take(self, rows: Rows) -> "Problems":
        """Return the problems at these indices, in that order."""

        def part(column: Any) -> Any:
            return None if column is None else column[rows]

        indices = self._split_indices[rows] if self.splits else np.zeros(0, int)
        splits = {name: np.flatnonzero(indices == index) for index, name in enumerate(SPLITS)}
        return replace(
            self,
            prompt_column=part(self.prompt_column),
            answer_column=part(self.answer_column),
            variables={name: part(column) for name, column in self.variables.items()},
            splits={name: members for name, members in splits.items() if len(members)},
            corrupt_prompt_column=part(self.corrupt_prompt_column),
            corrupt_answer_column=part(self.corrupt_answer_column),
            templates=part(self.templates),
            origins=self.origins and self.origins.take(rows),
        )

    @cached_property
    def operands(self) -> Shaped[np.ndarray, "problems operands"]:
        """The variables a, b, c and so on, for as long as they exist and are whole numbers."""
        names = itertools.takewhile(self.whole_variables.__contains__, OPERAND_NAMES)
        columns = [self.variables[name] for name in names]
        return np.column_stack(columns) if columns else np.zeros((len(self), 0), int)

    @property
    def whole_variables(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in self.variables.items() if is_whole(column)}

    @property
    def right_answers(self) -> np.ndarray:
        """Return `answer_column`, or raise an InputError if there is none."""
        if self.answer_column is None:
            found = ", ".join(map(ascii, self.variables)) or "none"
            raise InputError(
                f"{self.name} has no column answer, and the right answers are needed. Its unused "
                f"columns are: {found:.600}. Say which to use: --column answer=NAME."
            )
        return self.answer_column

    def variable(self, name: object) -> np.ndarray:
        """Return a variable by its name. The name "answer" gives the right answers."""
        if (key := column_key(name)) == "answer":
            return self.right_answers
        if key not in self.variables:
            hint = suggestion(key, [*self.variables, "answer"])
            raise InputError(f"{self.name} has no variable {name!r:.80}. {hint}")
        return self.variables[key]

    def where(self, index: int) -> str:
        """Return the place of one problem for a message, such as "Line 7 of days.csv"."""
        return self.origins.describe(index) if self.origins else f"A problem of {self.name}"

    @cached_property
    def _split_indices(self) -> np.ndarray:
        """Each problem's index in SPLITS, or -1 if it is in no split."""
        indices = np.full(len(self), -1, np.int8)
        for name, members in self.splits.items():
            indices[members] = SPLITS.index(name)
        return indices


@dataclass(frozen=True, eq=False)
class Origins:
    """Where in the user's data each problem stands."""

    names: tuple[str, ...]
    """The name of each file or table."""
    unit: str
    """What is counted: "Line" in a file, and "Row" in a table."""
    sources: np.ndarray
    """Each problem's index in `names`."""
    numbers: np.ndarray

    def take(self, rows: Rows) -> "Origins":
        return replace(self, sources=self.sources[rows], numbers=self.numbers[rows])

    def describe(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]} of {self.names[self.sources[index]]}"
