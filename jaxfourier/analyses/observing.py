"""One unfiltered pass over a split, which any number of analyses watch."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Int

from jaxfourier.analyses.progress import Progress
from jaxfourier.analyses.questions import Questions
from jaxfourier.cluster import to_host
from jaxfourier.errors import Unanalysable
from jaxfourier.models import answering
from jaxfourier.models.answering import Batch, Reply
from jaxfourier.models.model import Model

# Always the same, so that every choice of analyses shares one compilation.
_CAPTURED = ("embed", "heads", "attn_out", "mlp_out", "resid")


Result = TypeVar("Result", covariant=True)


class Truth(NamedTuple):
    answers: Int[np.ndarray, " prompts"]
    counted: Bool[np.ndarray, " prompts"]
    """False for a repeat that fills the last batch."""
    indices: Int[np.ndarray, " _counted"]
    """The places in the split of those that count."""


class Observer(Protocol[Result]):
    """It keeps sums or a sample, so that memory does not grow with the prompts."""

    def add(self, reply: Reply, truth: Truth) -> None: ...

    def result(self) -> Result: ...


def observe(model: Model, questions: Questions, observers: Iterable[Observer]) -> None:
    progress = Progress(model.name, len(questions.examples))
    preamble = answering.read_preamble(model, questions.preamble)
    for batch in answering.batches(model, questions.examples.prompts):
        context = answering.read_context(model, batch, preamble=preamble)
        reply = answering.reply(model, context, questions.head, _CAPTURED)
        require_finite(model, reply)
        truth = truth_of(batch, questions)
        for observer in observers:
            observer.add(reply, truth)
        progress.advance(len(batch.indices))


def truth_of(batch: Batch, questions: Questions) -> Truth:
    size, counted = len(batch.tokens), len(batch.indices)
    answers = np.pad(questions.examples.answers[batch.indices], (0, size - counted))
    return Truth(answers, np.arange(size) < counted, batch.indices)


def require_finite(model: Model, reply: Reply) -> None:
    if not np.isfinite(to_host(reply.log_total)).all():
        way_out = "Choose an earlier step." if model.training else "Try it in float32."
        raise Unanalysable(f"{model.name} gives logits that are not finite. {way_out}")
