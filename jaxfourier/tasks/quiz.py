"""Holds questions as text, with the few-shot examples that may come before them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import Order, TaskSettings
from jaxfourier.tasks.dataset import Problems
from jaxfourier.tasks.encodings.base import NumberEncoding

ANSWER_CUE = " Answer: "
MAX_SHOTS = 256
_AFTER_ANSWER = "\n"


@dataclass(frozen=True)
class Question:
    a: int
    b: int
    text: str
    answer: int


class _StoredTask(TaskSettings):
    """A task with the defaults that the digests in answers files leave out."""

    order: Order | None = "ascending"


@dataclass(frozen=True)
class Quiz:
    task: TaskSettings
    shots: list[Question]
    questions: list[Question]

    @property
    def identity(self) -> str:
        """The text whose digest an answers file stores. It must stay the same in every release."""
        task = _StoredTask.model_construct(**dict(self.task))
        examples = "".join(example.text for example in self.shots)
        return task.model_dump_json(exclude_defaults=True) + examples


def questions_at(problems: Problems, places: Int[np.ndarray, " chosen"]) -> list[Question]:
    pairs, answers = problems.operands[places].tolist(), problems.answers[places].tolist()
    rows = zip(pairs, problems.texts(places), answers, strict=True)
    return [Question(a, b, text, answer) for (a, b), text, answer in rows]


def encode_shots(
    tokenizer: NumberEncoding, shots: Sequence[Question], context: int, reverse: bool = False
) -> list[int]:
    """Return the tokens of the few-shot examples, with one line for each.

    Each prompt and its answer are encoded separately. Otherwise, the answer's token would include
    the space before it.
    """
    tokens: list[int] = []
    for example in shots:
        tokens += tokenizer.encode([example.text], context, len(tokens))[0].tolist()
        answer = tokenizer.spell(example.answer, True)[:-1] if reverse else None
        tokens += answer or tokenizer.encode_piece(str(example.answer))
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
