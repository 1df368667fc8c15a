"""How far off are the wrong answers?"""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxfourier.analyses.behaviour.error_counts import ErrorCounts, count_errors
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.inference.decoding import NOT_A_NUMBER, Completion


class AnswerErrors(ErrorCounts, Result["AnswerErrors"]):
    AVERAGED = "loss", "accuracy", "accuracy_mod_2", "accuracy_mod_5", "accuracy_mod_10"
    COLUMNS = "total", "wrong", "unparsed", "multiple_of_10", "within_2", "within_5", *AVERAGED

    loss: float

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> "AnswerErrors":
        total, unparsed = sum(seed.total for seed in seeds), sum(seed.unparsed for seed in seeds)
        misses = sum((Counter(seed.histogram) for seed in seeds), Counter())
        return _summarise(total, unparsed, sum(seed.loss * seed.total for seed in seeds), misses)


class ErrorObserver:
    def __init__(self) -> None:
        self._total, self._unparsed, self._loss = 0, 0, 0.0
        self._misses: Counter[int] = Counter()

    def add(self, completion: Completion, labels: Labels) -> None:
        truths, answers = (
            labels.answers[labels.counted],
            to_host(completion.answers)[labels.counted],
        )
        right_logits = to_host(completion.number_logits)[labels.counted.nonzero()[0], truths]
        losses = to_host(completion.log_total)[labels.counted] - right_logits
        is_number = answers != NOT_A_NUMBER
        self._total += len(truths)
        self._unparsed += int((~is_number).sum())
        self._loss += float(losses.sum(dtype=np.float64))
        self._misses.update((answers - truths)[is_number & (answers != truths)].tolist())

    def result(self) -> AnswerErrors:
        return _summarise(self._total, self._unparsed, self._loss, self._misses)


def _summarise(total: int, unparsed: int, summed_loss: float, misses: Counter[int]) -> AnswerErrors:
    return AnswerErrors(**vars(count_errors(total, unparsed, misses)), loss=summed_loss / total)
