"""Decides how a model writes the answers of some problems: as one token, or as several.

That choice is made once, and training, the analyses and generation all follow it.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.tasks.encodings.base import NumberEncoding, OnePlace, Targets
from jaxfourier.tasks.files.columns import PLAIN_NUMBER
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.tasks.problems import Problems, is_whole
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import PADDING, Prompts, Tokenizer, followed_by, indices_in, padded

Scale = Literal["numbers", "classes", "unordered"]
"""What a class's index means: the number itself, a place in an ordered list, or nothing."""

_NUMBER_ANSWER = re.compile(rf"( *)({PLAIN_NUMBER.pattern})")


@dataclass(frozen=True, eq=False)
class AnswerFormat:
    """An answer that is one token of the number space. The other formats are subclasses."""

    encoding: NumberEncoding
    tokens: Int[np.ndarray, " classes"]
    """The tokens that the softmax is over if `train.head` is "numbers"."""

    has_several_tokens = False
    is_plain_number = True
    """Whether the analyses read the encoding's own number space, and not `tokens`."""

    @property
    def scale(self) -> Scale:
        return "numbers"

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The text of each class, if the user has ordered them."""
        return None

    def encode(self, answers: np.ndarray) -> tuple[np.ndarray, Targets | None]:
        """Return the answers for `Examples`, and their tokens if an answer has several.

        An answer of one token becomes its index in `tokens`.
        """
        return answers, None

    def spell(self, answer: int | str) -> list[int]:
        """Return an answer's tokens without an end mark, as in a few-shot example."""
        return self.encoding.encode_piece(str(answer))

    def at_place(self, prompts: Prompts, targets: Targets, place: int) -> OnePlace:
        """Ask for one token of each answer, after the tokens before it."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class OneToken(AnswerFormat):
    """An answer that is one token from a list: a class, a word, or a number after a space."""

    token_scale: Scale
    class_labels: tuple[str, ...] | None = None

    is_plain_number = False

    @property
    def scale(self) -> Scale:
        return self.token_scale

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.class_labels

    def encode(self, answers: np.ndarray) -> tuple[np.ndarray, Targets | None]:
        return class_indices(self, list(map(str, answers.tolist()))), None


@dataclass(frozen=True, eq=False)
class SeveralTokens(AnswerFormat):
    """A whole number in the tokens of its encoding, followed by an end mark."""

    reverse: bool
    most_tokens: int
    """How many tokens to generate: a little more than the longest right answer has."""
    end_id: int

    has_several_tokens = True

    def encode(self, answers: np.ndarray) -> tuple[np.ndarray, Targets | None]:
        spelled = [self.encoding.spell(answer, self.reverse) for answer in answers.tolist()]
        return answers, padded(spelled)

    def spell(self, answer: int | str) -> list[int]:
        if self.reverse:
            return self.encoding.spell(int(answer), reverse=True)[:-1]
        return super().spell(answer)

    def at_place(self, prompts: Prompts, targets: Targets, place: int) -> OnePlace:
        return self.encoding.at_place(prompts, targets, place, self.reverse)


@dataclass(frozen=True, eq=False)
class AnyText(SeveralTokens):
    """Any text, followed by an end mark. That is not a new line, since the text may hold those."""

    is_plain_number = False

    @property
    def scale(self) -> Scale:
        return "unordered"

    def encode(self, answers: np.ndarray) -> tuple[np.ndarray, Targets | None]:
        return answers, padded([[*self.spell(answer), self.end_id] for answer in answers.tolist()])

    def spell(self, answer: int | str) -> list[int]:
        if self.reverse and (number := _NUMBER_ANSWER.fullmatch(str(answer))):
            return self.encoding.encode_piece(number[1]) + super().spell(number[2])
        return self.encoding.encode_piece(str(answer))

    def text_of(self, ids: Sequence[int]) -> str:
        """Return the text of an answer's tokens. A reversed number is put back in order."""
        start = next((i for i, token in enumerate(ids) if self._decode([token]).strip()), 0)
        value, following = self.encoding.read(list(ids[start:]), reverse=True)
        if self.reverse and value is not None and following is None:
            return f"{self._decode(ids[:start])}{value}"
        return self._decode(ids)

    def at_place(self, prompts: Prompts, targets: Targets, place: int) -> OnePlace:
        """Ask for one token of each answer. A text has no lowest digit, so 0 is its first token."""
        if place >= targets.shape[1]:
            return OnePlace(prompts, np.full(len(prompts), PADDING))
        has_place = place < (targets != PADDING).sum(axis=1) - 1
        answers = np.where(has_place, indices_in(self.tokens, targets[:, place]), PADDING)
        return OnePlace(followed_by(prompts, targets[:, :place]), answers)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.encoding.decode(list(ids), with_special=True)


def format_of_task(task: TaskSettings, encoding: NumberEncoding) -> AnswerFormat:
    """Return the format in which a model that trains on this task writes its answers."""
    if task.files:
        problems = task_files(task).problems
        if task.reverse_answer and not any(map(_NUMBER_ANSWER.fullmatch, problems.answers or [])):
            raise InputError(
                f"task.reverse_answer is for answers that are one number, and {problems.name} has "
                "none. Leave it out, and reverse the numbers in the file."
            )
        return _format_of(problems, encoding, bool(task.number_tokens), task.reverse_answer)
    if not task.number_tokens:
        return AnswerFormat(encoding, encoding.number_ids)
    largest = max(map(abs, task_of(task).answer_range(task)))
    return _whole_numbers(encoding, largest, task.reverse_answer)


def format_of_problems(
    problems: Problems, encoding: NumberEncoding, trained: AnswerFormat | None
) -> AnswerFormat:
    """Return the format for the user's problems, on a model that may have been `trained` to one."""
    if isinstance(trained, AnyText) and not problems.classes:
        needed = _any_text(problems, encoding, trained.reverse)
        return replace(needed, tokens=np.union1d(needed.tokens, trained.tokens).astype(np.int32))
    if isinstance(trained, SeveralTokens):
        return _format_of(problems, encoding, splits_numbers=True, reverse=trained.reverse)
    # With a token for each digit, the token 5 may be the start of 52.
    splits_numbers = trained is None and not encoding.has_long_numbers
    chosen = _format_of(problems, encoding, splits_numbers, reverse=False)
    if (
        isinstance(trained, OneToken)
        and np.isin(_answer_tokens(problems, encoding), trained.tokens).all()
    ):
        return chosen if problems.classes or chosen.has_several_tokens else trained
    return chosen


def class_indices(answer_format: AnswerFormat, texts: Sequence[str]) -> Int[np.ndarray, " texts"]:
    """Return each text's index among the format's tokens, or PADDING if it is none of them."""
    ids = {text: answer_format.encoding.encode_piece(text) for text in set(texts)}
    single_ids = [ids[text][0] if len(ids[text]) == 1 else PADDING for text in texts]
    return indices_in(answer_format.tokens, np.array(single_ids, int))


def single_tokens(
    tokenizer: Tokenizer, texts: Sequence[str], kind: str
) -> Int[np.ndarray, " tokens"]:
    """Return the token of each text, or refuse one that is not a token of its own."""
    ids: dict[int, str] = {}
    for text in texts:
        pieces = tokenizer.encode_piece(text)
        if len(pieces) != 1:
            spaced = f" {text}"
            hint = f" {spaced!r:.80} is one." if len(tokenizer.encode_piece(spaced)) == 1 else ""
            raise Unanalysable(
                f"The {kind} {text!r:.80} has {len(pieces)} tokens in the tokenizer of "
                f"{tokenizer.name}, and must have one.{hint}"
            )
        if (other := ids.setdefault(pieces[0], text)) != text:
            raise Unanalysable(
                f"{other!r:.80} and {text!r:.80} are the same token of {tokenizer.name}."
            )
    return np.array(list(ids), np.int32)


def _format_of(
    problems: Problems, encoding: NumberEncoding, splits_numbers: bool, reverse: bool
) -> AnswerFormat:
    answers = problems.right_answers
    if not encoding.is_autoregressive and (problems.classes or not is_whole(answers)):
        raise InputError(
            f"A model with Fourier number tokens writes only whole numbers, unlike the answers of "
            f"{problems.name}."
        )
    if problems.classes:
        tokens = single_tokens(encoding, problems.classes, "class")
        return OneToken(encoding, tokens, "classes", problems.classes)
    if is_whole(answers):
        if splits_numbers or answers.min() < 0 or answers.max() >= len(encoding.number_ids):
            return _whole_numbers(encoding, int(np.abs(answers).max()), reverse)
        return AnswerFormat(encoding, encoding.number_ids)
    distinct = set(answers.tolist())
    may_go_on = splits_numbers and any(map(_NUMBER_ANSWER.fullmatch, distinct))
    if may_go_on or any(len(encoding.encode_piece(text)) != 1 for text in distinct):
        return _any_text(problems, encoding, reverse)
    tokens = _answer_tokens(problems, encoding)
    if np.isin(tokens, encoding.spaced_number_ids).all():
        return OneToken(encoding, encoding.spaced_number_ids, "numbers")
    return OneToken(encoding, tokens, "unordered")


def _answer_tokens(problems: Problems, encoding: NumberEncoding) -> Int[np.ndarray, " tokens"]:
    texts = {*(problems.answers or []), *filter(None, problems.corrupt_answers or [])}
    return np.array(sorted(set(itertools.chain(*map(encoding.encode_piece, texts)))), np.int32)


def _whole_numbers(encoding: NumberEncoding, largest: int, reverse: bool) -> SeveralTokens:
    # Room for a sign, the longest answer, one more group of digits, and the end mark.
    most_tokens = math.ceil(len(str(largest)) / (encoding.group_digits or 1)) + 3
    return SeveralTokens(encoding, encoding.answer_ids, reverse, most_tokens, encoding.end_id)


def _any_text(problems: Problems, encoding: NumberEncoding, reverse: bool) -> AnyText:
    end_id = min(encoding.end_ids) if encoding.end_ids else encoding.encode_piece("\0")[-1]
    text = AnyText(encoding, np.zeros(0, np.int32), reverse, 0, end_id)
    tokens, longest = set[int](), 0
    for answer in set(problems.answers or []):
        if end_id in (ids := text.spell(answer)):
            where = problems.where((problems.answers or []).index(answer))
            raise InputError(
                f"{where} has the end mark in its answer: {encoding.decode([end_id], True)!r}."
            )
        tokens.update(ids)
        longest = max(longest, len(ids))
    # A wrong answer may be longer than any right one, and still end in the right number.
    most_tokens = longest + longest // 4 + 2
    return replace(
        text, tokens=np.array(sorted({*tokens, end_id}), np.int32), most_tokens=most_tokens
    )
