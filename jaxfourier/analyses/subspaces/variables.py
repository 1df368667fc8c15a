"""Variables such as `answer % 10`, and the answer that follows if one takes another's value."""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.config.settings import OPERAND_NAMES
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import possible_problems
from jaxfourier.tasks.problems import column_key, is_whole

ANSWER = "answer"
NO_ANSWER = -1
_EXPRESSION = re.compile(r"([^%/]+?)\s*(?:(%|//)\s*([1-9]\d{0,8}))?")

Rows = Int[np.ndarray, " pairs"]


class Variable(NamedTuple):
    """A column of the problems, or its remainder or quotient."""

    column: str
    operator: str | None
    divisor: int

    @classmethod
    def parse(cls, text: object) -> "Variable":
        if not isinstance(text, str) or not (match := _EXPRESSION.fullmatch(text.strip())):
            raise InputError(
                'A variable is "answer" or a column, alone or with % or // and a whole number, '
                f'such as "answer % 10" or "a // 10"; got {text!r:.80}.'
            )
        return cls(column_key(match[1]), match[2], int(match[3] or 1))

    def __str__(self) -> str:
        return f"{self.column} {self.operator} {self.divisor}" if self.operator else self.column

    def value(self, numbers: np.ndarray) -> np.ndarray:
        if self.operator is None:
            return numbers
        return numbers % self.divisor if self.operator == "%" else numbers // self.divisor

    def swapped(self, base: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Return the base numbers, with this variable's value taken from the source numbers."""
        if self.operator is None:
            return source
        change = self.value(source) - self.value(base)
        return base + (change if self.operator == "%" else change * self.divisor)


class CausalModel:
    """Gives the answer to a base problem if one variable had its value in a source problem."""

    def __init__(self, model: Model, eval_set: EvalSet, variable: Variable) -> None:
        self.variable = variable
        self.answers = eval_set.examples.answers
        """The class of each problem's answer."""
        self._classes = len(model.number_classes)
        if variable.column == ANSWER:
            self.column = self.answers
            self.is_numeric = eval_set.answer_format.scale != "unordered"
        else:
            self.column = eval_set.variable(variable.column)
            self.is_numeric = is_whole(self.column)
            self._prepare_lookup(model, eval_set)
        if variable.operator and not self.is_numeric:
            raise InputError(f"{variable} needs whole numbers, and {variable.column} is not one.")

    def answers_with(self, bases: Rows, sources: Rows) -> Int[np.ndarray, " pairs"]:
        """Return the class of each changed answer, or NO_ANSWER if it is unknown or unchanged."""
        changed = self.variable.swapped(self.column[bases], self.column[sources])
        if self.variable.column != ANSWER:
            keys = self._keys[bases].copy()
            keys[:, self._index] = changed
            changed = np.array([self._known.get(tuple(key), NO_ANSWER) for key in keys.tolist()])
        is_usable = (changed >= 0) & (changed < self._classes) & (changed != self.answers[bases])
        return np.where(is_usable, changed, NO_ANSWER)

    def _prepare_lookup(self, model: Model, eval_set: EvalSet) -> None:
        """Index the known answers by the problems' operands, or else by all their variables."""
        if eval_set.place is not None:
            raise Unanalysable(
                f"With answers of several tokens, the variable must be the answer, not "
                f"{self.variable.column}. Another {self.variable.column} would also change the "
                "answer's earlier tokens, which the model reads."
            )
        problems = eval_set.problems
        names = list(OPERAND_NAMES[: problems.operands.shape[1]])
        names = names if self.variable.column in names else list(problems.variables)
        self._index = names.index(self.variable.column)
        self._keys = np.column_stack([eval_set.variable(name).astype(object) for name in names])
        keys, answers = self._keys, self.answers
        if eval_set.task:
            keys, answers = possible_problems(eval_set.task, model.tokenizer)
        self._known = dict(zip(map(tuple, keys.tolist()), answers.tolist(), strict=True))
