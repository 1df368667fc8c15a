from dataclasses import replace

import numpy as np
import pytest

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors, ErrorObserver
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.inference.decoding import NOT_A_NUMBER, Completion


def count(answers, loss, counted=None):
    size, observer = len(answers), ErrorObserver()
    reply = Completion(np.zeros((size, 99)), np.full(size, loss), np.array(answers), {})
    observer.add(reply, Labels(np.full(size, 50), np.arange(size) < (counted or size), None))
    return observer.result()


def test_counts():
    assert count([50, 51, 48, 40, 70, 70, 55, NOT_A_NUMBER, 0], 2.0, counted=8) == AnswerErrors(
        total=8,
        wrong=6,
        unparsed=1,
        multiple_of_10=3,
        within_2=2,
        within_5=3,
        loss=2.0,
        accuracy=1 / 8,
        accuracy_mod_2=5 / 8,
        accuracy_mod_5=5 / 8,
        accuracy_mod_10=4 / 8,
        histogram={-10: 1, -2: 1, 1: 1, 5: 1, 20: 2},
    )


def test_pooling_equals_counting_together():
    pooled = AnswerErrors.pool("arm", [count([50, 52, NOT_A_NUMBER], 1.0), count([52], 5.0)])
    assert pooled.loss == pytest.approx(2.0)
    assert replace(pooled, loss=2.0) == count([50, 52, NOT_A_NUMBER, 52], 2.0)
