"""One unfiltered pass over a split, which any number of analyses watch."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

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

# Always the same, so that every choice of analyses shares one compilation.
_CAPTURED = ("embed", "heads", "attn_out", "mlp_out", "resid")


Found = TypeVar("Found", bound=Result, covariant=True)


class Labels(NamedTuple):
    answers: Int[np.ndarray, " prompts"]
    counted: Bool[np.ndarray, " prompts"]
    """False for a repeat that fills the last batch."""
    indices: Int[np.ndarray, " _counted"]
    """The places in the split of those that count."""


class Observer(Protocol[Found]):
    """It keeps sums or a sample, so that memory does not grow with the prompts."""

    def add(self, completion: Completion, labels: Labels) -> None: ...

    def result(self) -> Found: ...


def observe(model: Model, eval_set: EvalSet, observers: Iterable[Observer]) -> None:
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
    size, counted = len(batch.filled_indices), len(batch.indices)
    answers = np.pad(eval_set.examples.answers[batch.indices], (0, size - counted))
    return Labels(answers, np.arange(size) < counted, batch.indices)


def require_finite(model: Model, completion: Completion) -> None:
    if not np.isfinite(to_host(completion.log_total)).all():
        way_out = "Choose an earlier step." if model.training else "Try it in float32."
        raise Unanalysable(f"{model.name} gives logits that are not finite. {way_out}")
