"""Runs one unfiltered pass over a split, and shows each batch to any number of analyses."""

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.errors import Unanalysable
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import Batch, batches
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model

# These are always captured, so that every choice of analyses shares one compilation.
_CAPTURED = ("embed", "heads", "attn_out", "mlp_out", "resid")


ResultT = TypeVar("ResultT", bound=Result, covariant=True)


class Labels(NamedTuple):
    """The correct answers for one batch."""

    answers: Int[np.ndarray, " prompts"]
    counted: Bool[np.ndarray, " prompts"]
    """Whether each row is a real prompt. It is False for the repeats that fill the last batch."""
    indices: Int[np.ndarray, " _counted"]
    """The index in the split of each real prompt."""


class Observer(Protocol[ResultT]):
    """An analysis that receives the shared pass batch by batch.

    It keeps only sums or a sample, so that its memory does not grow with the number of prompts.
    """

    def add(self, completion: Completion, labels: Labels) -> None: ...

    def result(self) -> ResultT: ...


class AccuracyObserver(Generic[ResultT]):
    """Records whether each prompt is answered correctly, and gives that to `summarise`."""

    def __init__(self, prompts: int, summarise: Callable[[np.ndarray], ResultT]) -> None:
        self._right = np.zeros(prompts, bool)
        self._summarise = summarise

    def add(self, completion: Completion, labels: Labels) -> None:
        is_right = to_host(completion.answers) == labels.answers
        self._right[labels.indices] = is_right[labels.counted]

    def result(self) -> ResultT:
        return self._summarise(self._right)


def observe(model: Model, eval_set: EvalSet, observers: Iterable[Observer]) -> None:
    """Run the model on all prompts, and pass each batch to every observer."""
    progress = Progress(model.name, len(eval_set.examples))
    preamble = decoding.read_preamble(model, eval_set.preamble)
    for batch in batches(model, eval_set.examples.prompts, "prefill"):
        prefilled = decoding.prefill(model, batch, preamble=preamble)
        completion = decoding.complete(model, prefilled, eval_set.head, _CAPTURED)
        require_finite(model, completion)
        labels = labels_of(batch, eval_set)
        for observer in observers:
            observer.add(completion, labels)
        progress.advance(len(batch.indices))


def labels_of(batch: Batch, eval_set: EvalSet) -> Labels:
    size, real_count = len(batch.filled_indices), len(batch.indices)
    answers = np.pad(eval_set.examples.answers[batch.indices], (0, size - real_count))
    return Labels(answers, np.arange(size) < real_count, batch.indices)


def require_finite(model: Model, completion: Completion) -> None:
    if not np.isfinite(to_host(completion.log_total)).all():
        advice = "Choose an earlier step." if model.training else "Try it in float32."
        raise Unanalysable(f"{model.name} gives logits that are not finite. {advice}")
