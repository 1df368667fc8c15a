"""FoNE (Zhou et al.): each number is one token, whose embedding has a circle for each digit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxfourier.config.settings import Arm, TaskSettings
from jaxfourier.errors import InputError, require_count
from jaxfourier.tasks.encodings.base import OnePlace, SeparateNumbers, Targets, TokenTable
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import Prompts, Tokenizer

# The sign has a place of its own, with plus and minus opposite each other on the circle.
_MINUS_DIGIT = 5
_SHOWN_DIGITS = 3


class FourierEncoding(SeparateNumbers):
    """The id of the number n is n plus the tokenizer's size, however large that is.

    Its embedding is that of the token "0", plus the cosine and sine of each of its places. The
    output layer is fixed, and gives ten logits for each place of the answer at once.
    """

    is_autoregressive = False
    has_number_rows = False

    def __init__(self, plain: Tokenizer, digits: int, is_signed: bool) -> None:
        super().__init__(plain)
        self._digits = digits
        self._places = digits + is_signed
        self._first_id = plain.size

    @classmethod
    def for_task(cls, plain: Tokenizer, task: TaskSettings) -> "FourierEncoding":
        if task.reverse_answer:
            raise InputError("task.reverse_answer is for answers of several tokens. Leave it out.")
        lowest, highest = task_of(task).answer_range(task)
        digits = max(len(str(max(highest, -lowest))), task_of(task).operand_digits(task))
        return cls(plain, digits, is_signed=lowest < 0)

    def check_arm(self, arm: Arm) -> None:
        if arm.embedding.edits or arm.embedding.is_from_a_run:
            raise InputError(
                'with task.number_tokens = "fourier", numbers have no embedding rows to edit or '
                "to take from a run."
            )
        if arm.train.loss_on == "sequence":
            raise InputError(
                'with task.number_tokens = "fourier", the model predicts the digits of its '
                'answer and no tokens, so train.loss_on cannot be "sequence".'
            )
        if arm.model.tied_head is False:
            raise InputError(
                'with task.number_tokens = "fourier", the output layer is fixed. Leave out '
                "model.tied_head."
            )

    def config_changes(self, width: int) -> dict[str, Any]:
        if 2 * self._places > width:
            raise InputError(
                f"a Fourier token takes two entries for each of the answer's {self._places} "
                f"places, so model.width must be {2 * self._places} or more, and it is {width}."
            )
        return {"fourier_places": self._places, "tied_head": True, "head_bias": False}

    def index_prompts(self, prompts: Prompts) -> tuple[Prompts, TokenTable]:
        is_number = prompts >= self._first_id
        ids, first_indices, indices = np.unique(
            prompts[is_number], return_index=True, return_inverse=True
        )
        # Number them in order of first appearance, on which a run folder's data hash depends.
        order = np.argsort(first_indices)
        indexed = np.where(is_number, 0, prompts).astype(np.int32)
        indexed[is_number] = self._first_id + np.argsort(order)[indices]
        rows = np.r_[np.arange(self._first_id), np.full(len(ids), self.number_ids[0])]
        features = self._features_of([token - self._first_id for token in ids[order].tolist()])
        features = np.pad(features, ((self._first_id, 0), (0, 0)))
        return indexed, TokenTable(rows.astype(np.int32), features)

    def last_id(self, vocabulary: int) -> int:
        return self._first_id + 10**self._digits - 1

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        return self._plain.number_ids[:10]

    @property
    def embedded_number_ids(self) -> Int[np.ndarray, " _numbers"]:
        return self._first_id + np.arange(10 ** min(_SHOWN_DIGITS, self._digits))

    @property
    def group_digits(self) -> int:
        return 1

    def number_classes(self, place: int) -> Int[np.ndarray, " numbers"]:
        require_count("place", place, 0, self._places - 1)
        return np.arange(10 * place, 10 * place + 10, dtype=np.int32)

    def uses_whole_vocabulary(self, head: str) -> bool:
        return False

    @cached_property
    def answer_ids(self) -> Int[np.ndarray, " classes"]:
        return self.number_ids

    def encode_number(self, digits: str) -> list[int]:
        if len(digits.lstrip("0")) > self._digits:
            raise InputError(self._too_long(digits))
        return [self._first_id + int(digits[-self._digits :])]

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return "".join(
            str(token - self._first_id)
            if token >= self._first_id
            else self._plain.decode([token], with_special)
            for token in ids
        )

    def spell(self, answer: int, reverse: bool = False) -> list[int]:
        """Return the digit of each place from the lowest, then the sign. These are not tokens."""
        text = str(abs(answer)).zfill(self._digits)
        if len(text) > self._digits or (answer < 0 and self._places == self._digits):
            raise InputError(self._too_long(str(answer)))
        return [*map(int, text[::-1]), _MINUS_DIGIT if answer < 0 else 0][: self._places]

    def read(self, ids: Sequence[int], reverse: bool = False) -> tuple[int | None, int | None]:
        value = int("".join(map(str, ids[: self._digits]))[::-1])
        signs = {(): 1, (0,): 1, (_MINUS_DIGIT,): -1 if value else None}
        sign = signs.get(tuple(ids[self._digits :]))
        return None if sign is None else sign * value, self.end_id

    def teacher_forced(self, prompts: Prompts, targets: Targets) -> Shaped[np.ndarray, "prompts _"]:
        return prompts

    def target_classes(self, targets: Targets, tokens: Int[np.ndarray, " _rows"]) -> Targets:
        return targets

    def at_place(self, prompts: Prompts, targets: Targets, place: int, reverse: bool) -> OnePlace:
        require_count("place", place, 0, self._places - 1)
        return OnePlace(prompts, targets[:, place])

    def _features_of(self, values: list[int]) -> Float[np.ndarray, "values features"]:
        """Return the cosine and the sine of each place of each value.

        The angles are built digit by digit, since a float cannot hold thirty digits.
        """
        text = "".join(str(value).zfill(self._digits) for value in values).encode()
        digits = np.frombuffer(text, np.uint8).reshape(len(values), self._digits) - ord("0")
        features = np.empty((len(values), self._digits, 2), np.float32)
        turn = np.zeros(len(values))
        for place in range(self._digits):
            turn = (turn + digits[:, -1 - place]) / 10
            features[:, place] = np.c_[np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)]
        return features.reshape(len(values), 2 * self._digits)

    def _too_long(self, number: str) -> str:
        signs = "" if self._places > self._digits else ", with no sign"
        return f"This model's Fourier token holds {self._digits} digits{signs}; got {number:.80}."
