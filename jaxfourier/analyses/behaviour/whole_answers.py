"""Scores greedy answers of several tokens: overall, by digit, by carries and by length."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from jaxfourier.analyses.behaviour.accuracy_plane import accuracy_by
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.error_counts import count_errors, on_scale
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.errors import Unanalysable
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.generation import whole_answers
from jaxfourier.inference.model import Model
from jaxfourier.tasks.answer_formats import AnyText, SeveralTokens
from jaxfourier.tasks.dataset import Examples
from jaxfourier.tasks.sampling import lengths_of
from jaxfourier.tasks.text_answers import answer_part, last_number_accuracy
from jaxfourier.tasks.tokenizer import PADDING

_LOSS_BATCH = 128
_MAX_LOSS_LOGITS = 2**26


@dataclass(frozen=True)
class GeneratedAnswers:
    """Problems, together with the model's greedy answers to them."""

    examples: Examples
    given: list[Any]
    """The model's answer to each problem: a text, or a number, or None if it fails to be one."""

    @property
    def right(self) -> np.ndarray:
        return np.array(self.given, object) == self.examples.answers

    @property
    def last_number_accuracy(self) -> float | None:
        """The share of texts whose last number is right, if every right answer has a number."""
        truths = self.examples.answers.tolist()
        return last_number_accuracy(self.given, truths) if isinstance(truths[0], str) else None


class PlaceAccuracy(Result[None]):
    """The accuracy on answers of several tokens, overall and broken down in three ways.

    An entry is NaN if no problem falls into its group.
    """

    COLUMNS, AVERAGED = ("accuracy",), ("accuracy", "by_place", "by_carries", "by_length")

    accuracy: float
    """The share of prompts whose whole answer is correct."""
    by_place: Float[np.ndarray, " digits"]
    """The accuracy of each decimal digit, starting from the last, among the correct answers that
    are long enough to have that digit."""
    by_carries: Float[np.ndarray, " counts"]
    """The accuracy of the whole answer with no carry, with one carry, and so on. It is empty unless
    the task is addition or subtraction."""
    by_length: Float[np.ndarray, " lengths"]
    """The accuracy of the whole answer by the number of digits of the longer operand, starting from
    one digit."""

    def to_frame(self) -> pd.DataFrame:
        kinds = {"place": 0, "carries": 0, "length": 1}
        rows = (
            (kind, value, share)
            for kind, first in kinds.items()
            for value, share in enumerate(getattr(self, f"by_{kind}").tolist(), first)
        )
        return pd.DataFrame(rows, columns=["by", "value", "accuracy"])


def generate_answers(model: Model, eval_set: EvalSet, examples: Examples) -> GeneratedAnswers:
    """Generate the model's greedy answer to each example."""
    answer_format = eval_set.answer_format
    assert isinstance(answer_format, SeveralTokens)
    predictions: list[Any] = [None] * len(examples)
    progress = Progress(model.name, len(examples))
    by_batch = whole_answers(
        model, eval_set.preamble, examples.prompts, answer_format, eval_set.head
    )
    for indices, values in by_batch:
        for index, value in zip(indices, values, strict=True):
            predictions[index] = value
        progress.advance(len(indices))
    if isinstance(answer_format, AnyText):
        assert examples.targets is not None
        # Decoded like the model's answers, since an encoding may not keep a leading zero.
        spelled = (row[row != PADDING][:-1].tolist() for row in examples.targets)
        truths = list(map(answer_format.text_of, spelled))
        examples = replace(examples, answers=np.array(truths, object))
        if not _writes_end_mark(model):
            predictions = list(map(answer_part, predictions, truths))
    return GeneratedAnswers(examples, predictions)


def _writes_end_mark(model: Model) -> bool:
    return isinstance(model.answer_format, AnyText)


def whole_errors(model: Model, eval_set: EvalSet, answered: GeneratedAnswers) -> AnswerErrors:
    """Return the error counts of the whole answers, and the loss on their tokens."""
    if isinstance(eval_set.answer_format, AnyText):
        wrong = Counter({1: int((~answered.right).sum())})
        counts = on_scale(count_errors(len(answered.given), 0, wrong), "unordered")
        counts = replace(counts, last_number_accuracy=answered.last_number_accuracy)
        return AnswerErrors(**vars(counts), loss=_loss(model, eval_set))
    pairs = zip(answered.given, answered.examples.answers.tolist(), strict=True)
    errors = Counter(
        predicted - truth for predicted, truth in pairs if predicted not in (None, truth)
    )
    counts = count_errors(len(answered.given), answered.given.count(None), errors)
    return AnswerErrors(**vars(counts), loss=_loss(model, eval_set))


def place_accuracy(answered: GeneratedAnswers, eval_set: EvalSet) -> PlaceAccuracy:
    """Break the accuracy down by decimal place, by number of carries and by operand length."""
    truths, operands = answered.examples.answers.tolist(), answered.examples.operands
    places, hits = list[int](), list[bool]()
    for predicted, truth in zip(answered.given, truths, strict=True):
        true_digits = str(abs(truth))[::-1]
        digits = "" if predicted is None else str(abs(predicted)).zfill(len(true_digits))[::-1]
        places += range(len(true_digits))
        hits += [digits[place : place + 1] == digit for place, digit in enumerate(true_digits)]
    carries = eval_set.operation.carries(operands)
    by_carries = (
        np.zeros(0) if carries is None else accuracy_by(carries.sum(axis=0), answered.right)
    )
    by_length = np.zeros(0)
    if operands.size:
        by_length = accuracy_by(lengths_of(operands.max(axis=1)) - 1, answered.right)
    return PlaceAccuracy(
        float(answered.right.mean()), accuracy_by(places, hits), by_carries, by_length
    )


def _loss(model: Model, eval_set: EvalSet) -> float:
    """Return the mean loss over the answer tokens, with teacher forcing as in training."""
    encoding = model.tokenizer
    targets = eval_set.whole.targets
    total = 0.0
    assert targets is not None
    uses_all_classes = (
        encoding.uses_whole_vocabulary(eval_set.head) or not encoding.is_autoregressive
    )
    class_ids = None if uses_all_classes else eval_set.answer_format.tokens
    classes = targets if class_ids is None else encoding.target_classes(targets, class_ids)
    preamble = decoding.read_preamble(model, eval_set.preamble)
    is_counted = targets != PADDING
    if isinstance(eval_set.answer_format, AnyText) and not _writes_end_mark(model):
        is_counted &= targets != eval_set.answer_format.end_id
    class_count = model.config.vocabulary if class_ids is None else len(class_ids)
    most_prompts = min(_LOSS_BATCH, _MAX_LOSS_LOGITS // (class_count * targets.shape[1]) or 1)
    size = math.ceil(most_prompts / model.mesh.size)
    for batch in batches(model, eval_set.whole.teacher_forced(encoding), "padded", size):
        inputs, indices = batch.inputs, batch.indices
        if encoding.is_autoregressive:
            inputs = inputs._replace(targets=model.shard_batch(targets[batch.filled_indices]))
        residual, _ = forward(model, inputs, preamble=preamble, answers_only=True)
        logits = to_host(unembed(model, residual, class_ids))[: len(indices)]
        logits = logits.reshape(*targets[indices].shape, -1)
        target_logits = np.take_along_axis(logits, classes[indices, :, None], axis=-1)[..., 0]
        losses = (special.logsumexp(logits, axis=-1) - target_logits) * is_counted[indices]
        total += losses.sum(dtype=float)
    if not np.isfinite(total):
        raise Unanalysable(f"{model.name} gives logits that are not finite.")
    return float(total / is_counted.sum())
