"""Tokenizers that write numbers as a task asks: in groups of digits, or as one Fourier token."""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.config.settings import FOURIER, TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import Tokenizer

# FoNE gives a sign a place of its own, with plus and minus opposite each other on the circle.
_MINUS_DIGIT = 5
_NUMBER = re.compile("([0-9]+)")


def tokenizer_for(task: TaskSettings, plain: Tokenizer) -> Tokenizer:
    if task.number_tokens == FOURIER:
        lowest, highest = task_of(task).answer_range(task)
        digits = max(len(str(max(highest, -lowest))), task.digits or len(str(task.max_operand)))
        return FourierTokenizer(plain, digits, is_signed=lowest < 0)
    if isinstance(task.number_tokens, int):
        return GroupedTokenizer(plain, task.number_tokens)
    return plain


class _NumbersApart(Tokenizer):
    """The plain tokenizer gets only the text between the numbers."""

    _adds_a_space = False

    def __init__(self, plain: Tokenizer) -> None:
        super().__init__(plain.name, plain._backend, plain.source)
        self._plain, self.doubles_start = plain, plain.doubles_start
        self._between = lru_cache(4_096)(plain.encode_piece)

    @property
    def plain(self) -> Tokenizer:
        return self._plain

    @cached_property
    def spaced_number_ids(self) -> Int[np.ndarray, " spaced"]:
        return np.zeros(0, np.int32)

    def encode_piece(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(_NUMBER.split(text)):
            ids += self._number(part) if place % 2 else self._between(part)
        return ids

    def _encode_batch(self, texts: list[str], with_special: bool) -> list[list[int]]:
        return [self._plain.start_ids * with_special + self.encode_piece(text) for text in texts]

    def _number(self, digits: str) -> list[int]:
        raise NotImplementedError


class GroupedTokenizer(_NumbersApart):
    """Groups count from the last digit. A group is the bare token of its value: 007 is "7"."""

    def __init__(self, plain: Tokenizer, digits: int) -> None:
        super().__init__(plain)
        known = plain.number_ids[: 10**digits].tolist()
        self._digits, self._added = digits, 10**digits - len(known)
        self._ids = [*known, *range(plain.size, plain.size + self._added)]

    @property
    def size(self) -> int:
        return self._plain.size + self._added

    @property
    def group_digits(self) -> int:
        return self._digits

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        return np.array(self._ids, np.int32)

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        parts = []
        for is_number, run in itertools.groupby(ids, self._digits_of.__contains__):
            if is_number:
                first, *others = map(self._digits_of.__getitem__, run)
                parts += [str(int(first)), *others]
            else:
                parts.append(self._plain.decode(list(run), with_special))
        return "".join(parts)

    @cached_property
    def _digits_of(self) -> dict[int, str]:
        return {token: f"{value:0{self._digits}}" for value, token in enumerate(self._ids)}

    def _number(self, digits: str) -> list[int]:
        size = self._digits
        ends = range(len(digits) % size or size, len(digits) + 1, size)
        return [self._ids[int(digits[max(0, end - size) : end])] for end in ends]


class FourierTokenizer(_NumbersApart):
    """FoNE. Each number gets an id past the vocabulary when it is first seen.

    Its embedding is that of the token "0", plus the cosine and sine of each of its places.
    """

    def __init__(self, plain: Tokenizer, digits: int, is_signed: bool) -> None:
        super().__init__(plain)
        self.digits, self.places = digits, digits + is_signed
        self._ids: dict[int, int] = {}
        self._values: list[int] = []
        self._features = np.zeros((0, 2 * digits), np.float32)

    @property
    def group_digits(self) -> int:
        return 1

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        return self._plain.number_ids[:10]

    @property
    def last_id(self) -> int:
        return self.size + len(self._values) - 1

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return "".join(
            str(self._values[token - self.size])
            if token >= self.size
            else self._plain.decode([token], with_special)
            for token in ids
        )

    def spell(self, answer: int, reverse: bool = False) -> list[int]:
        """Not tokens, but the digit of each place from the lowest."""
        text = str(abs(answer)).zfill(self.digits)
        if len(text) > self.digits or (answer < 0 and self.places == self.digits):
            raise InputError(self._too_long(str(answer)))
        return [*map(int, text[::-1]), _MINUS_DIGIT * (answer < 0)][: self.places]

    def read(self, ids: Sequence[int], reverse: bool = False) -> tuple[int | None, int | None]:
        value = int("".join(map(str, ids[: self.digits]))[::-1])
        signs = {(): 1, (0,): 1, (_MINUS_DIGIT,): -1 if value else None}
        sign = signs.get(tuple(ids[self.digits :]))
        return None if sign is None else sign * value, self.end_id

    def looked_up(self, ids: Any) -> tuple[Any, Float[np.ndarray, "*ids features"] | None]:
        if len(self._features) <= len(self._values):
            self._features = self._features_of([*self._values, 0])
            self._features[-1] = 0  # For the tokens that are no number.
        is_number = ids >= self.size
        features = self._features[np.where(is_number, ids - self.size, -1)]
        return np.where(is_number, self.number_ids[0], ids), features

    def _features_of(self, values: list[int]) -> Float[np.ndarray, "values features"]:
        """Digit by digit, since a float holds no number of thirty."""
        text = "".join(str(value).zfill(self.digits) for value in values).encode()
        digits = np.frombuffer(text, np.uint8).reshape(len(values), -1) - ord("0")
        features, turn = np.empty((len(values), self.digits, 2), np.float32), np.zeros(len(values))
        for place in range(self.digits):
            turn = (turn + digits[:, -1 - place]) / 10
            features[:, place] = np.c_[np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)]
        return features.reshape(len(values), -1)

    def _number(self, digits: str) -> list[int]:
        if len(digits.lstrip("0")) > self.digits:
            raise InputError(self._too_long(digits))
        if (value := int(digits[-self.digits :])) not in self._ids:
            self._values.append(value)
            self._ids[value] = self.last_id
        return [self._ids[value]]

    def _too_long(self, number: str) -> str:
        signs = "" if self.places > self.digits else ", with no sign"
        return f"This model's Fourier token holds {self.digits} digits{signs}; got {number:.80}."
