"""Holds questions as text, with the few-shot examples that may come before them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import Order, TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.answer_formats import AnswerFormat
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PromptError

ANSWER_CUE = " Answer: "
MAX_SHOTS = 256
_AFTER_ANSWER = "\n"


@dataclass(frozen=True)
class Question:
    a: int | None
    b: int | None
    text: str
    answer: int | str | None
    row: int | None = None
    """The problem's index. It tells questions apart where a and b do not, as in a file."""
    origin: str | None = None
    """Where it stands in the user's data, for messages."""


class _StoredTask(TaskSettings):
    """A task with the defaults that the digests in answers files leave out."""

    order: Order | None = "ascending"


@dataclass(frozen=True)
class Quiz:
    task: TaskSettings | None
    """The task, or None if the questions are the user's own problems."""
    problems: Problems
    """All the problems, of which the questions may be a part."""
    shots: list[Question]
    questions: list[Question]

    @property
    def is_of_pairs(self) -> bool:
        """Whether the operands a and b identify each question."""
        return bool(self.task and self.task.is_of_pairs)

    @property
    def identity(self) -> str:
        """The text whose digest an answers file stores. It must stay the same in every release."""
        examples = "".join(example.text for example in self.shots)
        if self.task is None or self.task.files:
            problems = self.problems
            return json.dumps([problems.prompts, problems.answers, problems.classes, examples])
        task = _StoredTask.model_construct(**dict(self.task))
        return task.model_dump_json(exclude_defaults=True) + examples


def questions_at(problems: Problems, places: Int[np.ndarray, " chosen"]) -> list[Question]:
    chosen = problems.take(places)
    count = len(chosen)
    pairs = chosen.operands.tolist() if chosen.operands.shape[1] == 2 else [(None, None)] * count
    answers = [None] * count if chosen.answer_column is None else chosen.answer_column.tolist()
    origins = [chosen.where(index) if chosen.origins else None for index in range(count)]
    rows = zip(pairs, chosen.prompts, answers, places.tolist(), origins, strict=True)
    return [
        Question(a=a, b=b, text=text, answer=answer, row=row, origin=origin)
        for (a, b), text, answer, row, origin in rows
    ]


@contextmanager
def naming_origins(questions: Sequence[Question]) -> Iterator[None]:
    """Add to the error for a prompt that cannot be encoded where the user's data has it."""
    try:
        yield
    except PromptError as error:
        if origin := questions[error.index].origin:
            raise InputError(f"{origin}: {error}") from None
        raise


def encode_shots(
    tokenizer: NumberEncoding,
    shots: Sequence[Question],
    context: int,
    answer_format: AnswerFormat | None = None,
) -> list[int]:
    """Return the tokens of the few-shot examples, with one line for each.

    Each prompt and its answer are encoded separately. Otherwise, the answer's token would include
    the space before it.
    """
    tokens: list[int] = []
    for example in shots:
        assert example.answer is not None
        with naming_origins([example]):
            tokens += tokenizer.encode([example.text], context, len(tokens))[0].tolist()
        if answer_format:
            tokens += answer_format.spell(example.answer)
        else:
            tokens += tokenizer.encode_piece(str(example.answer))
        tokens += tokenizer.encode_piece(_AFTER_ANSWER)
    return tokens


def as_chat(shots: Sequence[Question], question: Question) -> list[dict[str, str]]:
    texts = [
        *(text for example in shots for text in (example.text, str(example.answer))),
        question.text,
    ]
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def shots_as_text(shots: Sequence[Question]) -> str:
    return "".join(f"{example.text}{example.answer}{_AFTER_ANSWER}" for example in shots)
