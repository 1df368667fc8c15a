"""Is the whole greedy answer right? And by digit, by the number of carries and by length."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from jaxfourier.analyses.behaviour.accuracy_plane import accuracy_by
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.error_counts import count_errors
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.errors import Unanalysable
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.generation import whole_numbers
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import Examples
from jaxfourier.tasks.sampling import lengths_of
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import PADDING

_LOSS_BATCH = 128


@dataclass(frozen=True)
class Answered:
    examples: Examples
    given: list[int | None]

    @property
    def right(self) -> np.ndarray:
        return np.array(self.given, object) == self.examples.answers


class PlaceAccuracy(Result[None]):
    """NaN stands where no problem is of that kind."""

    COLUMNS, AVERAGED = ("accuracy",), ("accuracy", "by_place", "by_carries", "by_length")

    accuracy: float
    by_place: Float[np.ndarray, " digits"]
    """Of each decimal digit from the last, in the answers that have it."""
    by_carries: Float[np.ndarray, " counts"]
    """Of the whole answer with no carry, one, and so on. Only sums and differences have them."""
    by_length: Float[np.ndarray, " lengths"]
    """By the digits of the longer operand, from one."""

    def to_frame(self) -> pd.DataFrame:
        kinds = {"place": 0, "carries": 0, "length": 1}
        rows = (
            (kind, value, share)
            for kind, first in kinds.items()
            for value, share in enumerate(getattr(self, f"by_{kind}").tolist(), first)
        )
        return pd.DataFrame(rows, columns=["by", "value", "accuracy"])


def answer(model: Model, eval_set: EvalSet, examples: Examples) -> Answered:
    given: list[int | None] = [None] * len(examples)
    progress, how = Progress(model.name, len(examples)), (eval_set.task, eval_set.head)
    for indices, values in whole_numbers(model, eval_set.preamble, examples.prompts, *how):
        for index, value in zip(indices, values, strict=True):
            given[index] = value
        progress.advance(len(indices))
    return Answered(examples, given)


def whole_errors(model: Model, eval_set: EvalSet, answered: Answered) -> AnswerErrors:
    pairs = zip(answered.given, answered.examples.answers.tolist(), strict=True)
    misses = Counter(given - truth for given, truth in pairs if given not in (None, truth))
    counts = count_errors(len(answered.given), answered.given.count(None), misses)
    return AnswerErrors(**vars(counts), loss=_loss(model, eval_set))


def place_accuracy(answered: Answered, eval_set: EvalSet) -> PlaceAccuracy:
    truths, operands = answered.examples.answers.tolist(), answered.examples.operands
    places, hits = list[int](), list[bool]()
    for given, truth in zip(answered.given, truths, strict=True):
        wanted = str(abs(truth))[::-1]
        digits = "" if given is None else str(abs(given)).zfill(len(wanted))[::-1]
        places += range(len(wanted))
        hits += [digits[place : place + 1] == digit for place, digit in enumerate(wanted)]
    carries = TASKS[eval_set.task.name].carries(operands)
    by_carries = (
        np.zeros(0) if carries is None else accuracy_by(carries.sum(axis=0), answered.right)
    )
    by_length = accuracy_by(lengths_of(operands.max(axis=1)) - 1, answered.right)
    return PlaceAccuracy(
        float(answered.right.mean()), accuracy_by(places, hits), by_carries, by_length
    )


def _loss(model: Model, eval_set: EvalSet) -> float:
    """As in training: the mean over the answers' tokens, each given the right ones before it."""
    encoding, targets, total = model.tokenizer, eval_set.whole.targets, 0.0
    assert targets is not None
    is_whole = encoding.uses_whole_vocabulary(eval_set.head) or not encoding.is_autoregressive
    among = None if is_whole else encoding.answer_ids
    classes = targets if among is None else encoding.target_classes(targets, among)
    preamble = decoding.read_preamble(model, eval_set.preamble)
    size = math.ceil(_LOSS_BATCH / model.mesh.size)
    for batch in batches(model, eval_set.whole.teacher_forced(encoding), "padded", size):
        inputs, chosen = batch.inputs, batch.indices
        if encoding.is_autoregressive:
            inputs = inputs._replace(targets=model.shard_batch(targets[batch.filled_indices]))
        stream, _ = forward(model, inputs, preamble=preamble, answers_only=True)
        logits = to_host(unembed(model, stream, among))[: len(chosen)]
        logits = logits.reshape(*targets[chosen].shape, -1)
        right = np.take_along_axis(logits, classes[chosen, :, None], axis=-1)[..., 0]
        losses = (special.logsumexp(logits, axis=-1) - right) * (targets[chosen] != PADDING)
        total += losses.sum(dtype=float)
    if not np.isfinite(total):
        raise Unanalysable(f"{model.name} gives logits that are not finite.")
    return float(total / (targets != PADDING).sum())
