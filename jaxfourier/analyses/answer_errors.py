"""How far off are the wrong answers?"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.observing import Truth
from jaxfourier.cluster import to_host
from jaxfourier.models.answering import NOT_A_NUMBER, Reply


@dataclass(frozen=True)
class AnswerErrors:
    total: int
    wrong: int
    """Wrong numbers. Answers that are no number count as `unparsed` alone."""
    unparsed: int
    multiple_of_10: int
    within_2: int
    within_5: int
    """Wrong, but by no more than that."""
    loss: float
    accuracy: float
    accuracy_mod_2: float
    accuracy_mod_5: float
    accuracy_mod_10: float
    histogram: dict[int, int]
    """Answer minus truth, to how often. Right answers are left out."""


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
    def count(matches: Callable[[int], bool]) -> int:
        return sum(often for miss, often in misses.items() if matches(miss))

    right = total - unparsed - misses.total()
    return AnswerErrors(
        total=total,
        wrong=misses.total(),
        unparsed=unparsed,
        multiple_of_10=count(lambda miss: miss % 10 == 0),
        within_2=count(lambda miss: abs(miss) <= 2),
        within_5=count(lambda miss: abs(miss) <= 5),
        loss=summed_loss / total,
        accuracy=right / total,
        accuracy_mod_2=(right + count(lambda miss: miss % 2 == 0)) / total,
        accuracy_mod_5=(right + count(lambda miss: miss % 5 == 0)) / total,
        accuracy_mod_10=(right + count(lambda miss: miss % 10 == 0)) / total,
        histogram=dict(sorted(misses.items())),
    )
