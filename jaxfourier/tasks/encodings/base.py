"""Defines `NumberEncoding`, the base class of all ways of writing numbers as tokens."""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxfourier.config.settings import Arm, TaskSettings
from jaxfourier.tasks.tokenizer import PADDING, Prompts, Tokenizer, followed_by, indices_in

Targets = Int[np.ndarray, "prompts targets"]
"""Each answer as `NumberEncoding.spell` gives it, padded on the right."""

_NUMBER = re.compile("([0-9]+)")


class TokenTable(NamedTuple):
    """What the model reads for each id, where ids are not simply rows of the embedding."""

    rows: Int[np.ndarray, " ids"]
    features: Float[np.ndarray, "ids features"]
    """The values that are added to the leading entries of each id's embedding row."""


class OnePlace(NamedTuple):
    """One place of many answers, as questions whose answer is a single class."""

    prompts: Shaped[np.ndarray, "prompts _length"]
    answers: Int[np.ndarray, " prompts"]
    """The class of each answer at that place.

    It is PADDING if the answer has no such place, or its token is not in the number space.
    """


class NumberEncoding(Tokenizer):
    """A tokenizer together with a way of writing numbers, in prompts and in answers.

    This class leaves numbers in the tokenizer's own pieces. Other ways are its subclasses, and
    have a line in `ENCODINGS`. No encoding has state that changes.
    """

    is_autoregressive = True
    """Whether an answer is written token by token. Otherwise one position gives all of it."""
    has_number_rows = True
    """Whether each number of the number space has its own row of the embedding."""
    is_standard = True
    """Whether transformers would tokenize a prompt in the same way."""

    def __init__(self, plain: Tokenizer) -> None:
        super().__init__(plain.name, plain._backend, plain.source)
        self._plain = plain
        self.doubles_start = plain.doubles_start

    @classmethod
    def for_task(cls, plain: Tokenizer, task: TaskSettings) -> "NumberEncoding":
        return cls(plain)

    @property
    def plain(self) -> Tokenizer:
        return self._plain

    # How the encoding shapes a model.

    def check_arm(self, arm: Arm) -> None:
        """Raise an InputError if the arm's other settings cannot work with this encoding."""

    def config_changes(self, width: int) -> dict[str, Any]:
        """Return the fields that a model of this width needs in its config."""
        return {}

    def index_prompts(self, prompts: Prompts) -> tuple[Prompts, TokenTable | None]:
        """Return the prompts as int32 ids, and their table unless they are embedding rows."""
        return prompts, None

    def last_id(self, vocabulary: int) -> int:
        """Return the highest token id that a model with this many embedding rows can read."""
        return vocabulary - 1

    # The number space.

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        return self._plain.number_ids

    @cached_property
    def spaced_number_ids(self) -> Int[np.ndarray, " spaced"]:
        return self._plain.spaced_number_ids

    @property
    def embedded_number_ids(self) -> Int[np.ndarray, " _numbers"]:
        """The ids of the numbers 0, 1, 2, … whose embedding the analyses show."""
        return self.number_ids

    @property
    def group_digits(self) -> int | None:
        """How many digits each token of a long number stands for, where that is fixed."""
        return 1 if len(self._bare_run) == 10 and not self._is_modular else None

    def number_classes(self, place: int) -> Int[np.ndarray, " numbers"]:
        """Return the output layer's row for each number, at one place of the answer."""
        return self.number_ids

    def uses_whole_vocabulary(self, head: str) -> bool:
        """Return whether the softmax is over all tokens, given the value of `train.head`."""
        return head == "vocabulary"

    # Answers of several tokens.

    @cached_property
    def end_id(self) -> int:
        """The end mark of an answer of several tokens: a new line."""
        return self.encode_piece("\n")[-1]

    @cached_property
    def minus_id(self) -> int:
        return self.encode_piece("-")[-1]

    @cached_property
    def answer_ids(self) -> Int[np.ndarray, " classes"]:
        """All tokens that such an answer may hold. The number space comes first."""
        others = sorted(self._digits_of.keys() - {*self.number_ids.tolist()})
        return np.array([*self.number_ids, *others, self.minus_id, self.end_id], np.int32)

    def spell(self, answer: int, reverse: bool = False) -> list[int]:
        """Return an answer's tokens, with its sign and its end mark."""
        pieces = self.encode_piece(str(abs(answer)))
        sign = [self.minus_id] if answer < 0 else []
        return [*sign, *(pieces[::-1] if reverse else pieces), self.end_id]

    def read(self, ids: Sequence[int], reverse: bool = False) -> tuple[int | None, int | None]:
        """Return the number that these tokens start with, and the token after it, or None."""
        sign = int(bool(ids) and ids[0] == self.minus_id)
        pieces = list(itertools.takewhile(self._digits_of.__contains__, ids[sign:]))
        text = "".join(self._digits_of[token] for token in (pieces[::-1] if reverse else pieces))
        next_token = next(iter(ids[sign + len(pieces) :]), None)
        is_number = text.strip("0") if sign else text  # -0 is not a number.
        return (-1) ** sign * int(text) if is_number else None, next_token

    def teacher_forced(self, prompts: Prompts, targets: Targets) -> Shaped[np.ndarray, "prompts _"]:
        """Return the model's inputs: each prompt, followed by its answer without the end mark."""
        has_next = targets[:, 1:] != PADDING
        return followed_by(prompts, np.where(has_next, targets[:, :-1], PADDING))

    def target_classes(self, targets: Targets, tokens: Int[np.ndarray, " _rows"]) -> Targets:
        """Return each target's index among the logits, if those are the logits of `tokens`."""
        return indices_in(tokens, targets)

    def at_place(self, prompts: Prompts, targets: Targets, place: int, reverse: bool) -> OnePlace:
        """Ask for one token of each answer, counted from the lowest, after those before it."""
        first = targets[:, 0] == self.minus_id  # The digits start after any minus sign.
        end = (targets != PADDING).sum(axis=1) - 1
        index = first + place if reverse else end - 1 - place
        has_place = (first <= index) & (index < end)
        tokens = targets[np.arange(len(index)), np.where(has_place, index, 0)]
        earlier_tokens = np.where(np.arange(targets.shape[1]) < index[:, None], targets, PADDING)
        answers = np.where(has_place, indices_in(self.number_ids, tokens), PADDING)
        return OnePlace(followed_by(prompts, earlier_tokens), answers)

    @cached_property
    def _digits_of(self) -> dict[int, str]:
        pieces = self._backend.get_vocab().items()
        return {token: piece for piece, token in pieces if piece.isascii() and piece.isdigit()}


class SeparateNumbers(NumberEncoding):
    """The base of encodings that write numbers themselves. The tokenizer gets the other text."""

    is_standard = False
    _adds_a_space = False

    def __init__(self, plain: Tokenizer) -> None:
        super().__init__(plain)
        self._encode_text = lru_cache(4_096)(plain.encode_piece)

    def encode_number(self, digits: str) -> list[int]:
        raise NotImplementedError

    @cached_property
    def spaced_number_ids(self) -> Int[np.ndarray, " spaced"]:
        return np.zeros(0, np.int32)

    def encode_piece(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(_NUMBER.split(text)):
            ids += self.encode_number(part) if index % 2 else self._encode_text(part)
        return ids

    def _encode_batch(self, texts: list[str], with_special: bool) -> list[list[int]]:
        return [
            (self._plain.start_ids if with_special else []) + self.encode_piece(text)
            for text in texts
        ]
