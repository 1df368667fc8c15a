"""How far off are the wrong answers?"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.error_counts import ErrorCounts, count_errors
from jaxfourier.analyses.observing import Truth
from jaxfourier.cluster import to_host
from jaxfourier.models.answering import NOT_A_NUMBER, Reply


@dataclass(frozen=True)
class AnswerErrors(ErrorCounts):
    loss: float


class ErrorObserver:
    def __init__(self) -> None:
        self._total, self._unparsed, self._loss = 0, 0, 0.0
        self._misses: Counter[int] = Counter()

    def add(self, reply: Reply, truth: Truth) -> None:
        truths, answers = truth.answers[truth.counted], to_host(reply.answers)[truth.counted]
        right_logits = to_host(reply.number_logits)[truth.counted.nonzero()[0], truths]
        losses = to_host(reply.log_total)[truth.counted] - right_logits
        is_number = answers != NOT_A_NUMBER
        self._total += len(truths)
        self._unparsed += int((~is_number).sum())
        self._loss += float(losses.sum(dtype=np.float64))
        self._misses.update((answers - truths)[is_number & (answers != truths)].tolist())

    def result(self) -> AnswerErrors:
        return _summarise(self._total, self._unparsed, self._loss, self._misses)


def pool_errors(seeds: Iterable[AnswerErrors]) -> AnswerErrors:
    total, unparsed, loss, misses = 0, 0, 0.0, Counter[int]()
    for errors in seeds:
        total += errors.total
        unparsed += errors.unparsed
        loss += errors.loss * errors.total
        misses.update(errors.histogram)
    return _summarise(total, unparsed, loss, misses)


def _summarise(total: int, unparsed: int, summed_loss: float, misses: Counter[int]) -> AnswerErrors:
    return AnswerErrors(**vars(count_errors(total, unparsed, misses)), loss=summed_loss / total)
