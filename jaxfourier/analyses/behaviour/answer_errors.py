"""Measures how far a model's wrong answers are from the correct ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from jaxfourier.analyses.behaviour.error_counts import ErrorCounts, count_errors, on_scale
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.devices import to_host
from jaxfourier.inference.decoding import NOT_A_NUMBER, Completion


class AnswerErrors(ErrorCounts, Result["AnswerErrors"]):
    """A model's loss and accuracy on a split, and the sizes of its errors."""

    AVERAGED = "loss", "accuracy", "accuracy_mod_2", "accuracy_mod_5", "accuracy_mod_10"
    COLUMNS = "total", "wrong", "unparsed", "multiple_of_10", "within_2", "within_5", *AVERAGED

    loss: float
    """The mean cross-entropy of the correct answer's tokens."""

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> "AnswerErrors":
        total = sum(seed.total for seed in seeds)
        unparsed = sum(seed.unparsed for seed in seeds)
        errors = sum((Counter(seed.histogram) for seed in seeds), Counter())
        if (scale := seeds[0].scale) == "unordered":
            errors = Counter({1: sum(seed.wrong for seed in seeds)})
        pooled = _summarise(total, unparsed, sum(seed.loss * seed.total for seed in seeds), errors)
        last_numbers = spread([seed.last_number_accuracy for seed in seeds]).mean
        return replace(on_scale(pooled, scale), last_number_accuracy=last_numbers)

    def columns(self) -> dict[str, str]:
        return super().columns() | {name: name for name in self._optional_fields()}

    def averaged(self) -> Sequence[str]:
        return [*self.AVERAGED, *self._optional_fields()]

    def _optional_fields(self) -> list[str]:
        return [] if self.last_number_accuracy is None else ["last_number_accuracy"]


class ErrorObserver:
    def __init__(self, scale: str = "numbers") -> None:
        self._scale = scale
        self._total = 0
        self._unparsed = 0
        self._loss = 0.0
        self._errors: Counter[int] = Counter()

    def add(self, completion: Completion, labels: Labels) -> None:
        truths = labels.answers[labels.counted]
        answers = to_host(completion.answers)[labels.counted]
        right_logits = to_host(completion.number_logits)[labels.counted.nonzero()[0], truths]
        losses = to_host(completion.log_total)[labels.counted] - right_logits
        is_number = answers != NOT_A_NUMBER
        self._total += len(truths)
        self._unparsed += int((~is_number).sum())
        self._loss += float(losses.sum(dtype=np.float64))
        self._errors.update((answers - truths)[is_number & (answers != truths)].tolist())

    def result(self) -> AnswerErrors:
        errors = _summarise(self._total, self._unparsed, self._loss, self._errors)
        return on_scale(errors, self._scale)


def _summarise(total: int, unparsed: int, summed_loss: float, errors: Counter[int]) -> AnswerErrors:
    return AnswerErrors(**vars(count_errors(total, unparsed, errors)), loss=summed_loss / total)
