"""Writes numbers in groups of one, two or three digits, with one token for each group."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.encodings.base import SeparateNumbers
from jaxfourier.tasks.tokenizer import Tokenizer


class DigitGroups(SeparateNumbers):
    """An encoding with one token for each group of digits, counted from the last digit.

    A group uses the bare token of its value, so 007 is the token "7". Groups for which the
    tokenizer has no token get new ids after its last one.
    """

    def __init__(self, plain: Tokenizer, digits: int) -> None:
        super().__init__(plain)
        known = plain.number_ids[: 10**digits].tolist()
        self._digits = digits
        self._added = 10**digits - len(known)
        self._ids = [*known, *range(plain.size, plain.size + self._added)]

    @classmethod
    def for_task(cls, plain: Tokenizer, task: TaskSettings) -> "DigitGroups":
        assert isinstance(task.number_tokens, int)
        return cls(plain, task.number_tokens)

    @property
    def size(self) -> int:
        return self._plain.size + self._added

    @property
    def group_digits(self) -> int:
        return self._digits

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        return np.array(self._ids, np.int32)

    def encode_number(self, digits: str) -> list[int]:
        size = self._digits
        ends = range(len(digits) % size or size, len(digits) + 1, size)
        return [self._ids[int(digits[max(0, end - size) : end])] for end in ends]

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        texts = []
        for is_number, tokens in itertools.groupby(ids, self._digits_of.__contains__):
            if is_number:
                first, *others = map(self._digits_of.__getitem__, tokens)
                texts += [str(int(first)), *others]
            else:
                texts.append(self._plain.decode(list(tokens), with_special))
        return "".join(texts)

    @cached_property
    def _digits_of(self) -> dict[int, str]:
        return {token: f"{value:0{self._digits}}" for value, token in enumerate(self._ids)}
