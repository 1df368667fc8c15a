"""The metrics that the circuit analyses score a model's logits by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.errors import InputError, calling_user_code, listed
from jaxfourier.fourier.bands import KEEP, NAMED_BANDS, parse_band
from jaxfourier.inference.forward import unembed
from jaxfourier.inference.model import Model
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, log_probabilities
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PADDING

LOGIT, DIFFERENCE, LOG_PROBABILITY = NAMES = "logit", "logit_difference", "log_probability"

Rows = Int[np.ndarray, " prompts"]
Stream = Float[Array, "prompts positions width"]
UserMetric = Callable[[Any, Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Metric:
    """A differentiable value for each prompt, computed from the logits at its last positions."""

    name: str
    classes: Int[np.ndarray, " classes"] | None
    """The rows of the output layer that it reads. None stands for all of them."""
    of_stream: Callable[[Stream, Rows], Float[Array, " prompts"]]
    """It takes a batch's last residual stream at those positions, and its prompts' indices."""
    positions: int = 1
    weights: Callable[[Rows], Float[np.ndarray, "prompts classes"]] | None = None
    """If the metric is a weighted sum of the logits, the function that returns the weights."""


def logit_metric(
    model: Model,
    answers: Int[np.ndarray, " problems"],
    others: Int[np.ndarray, " problems"] | None = None,
) -> Metric:
    """Return the logit of each answer, less that of another if given. Both are output rows."""
    classes = np.unique(answers if others is None else [answers, others])

    def weights(rows: Rows) -> np.ndarray:
        right = (answers[rows, None] == classes).astype(np.float32)
        return right if others is None else right - (others[rows, None] == classes)

    return _weighted_sum(model, LOGIT if others is None else DIFFERENCE, classes, weights)


def period_metric(model: Model, answers: Int[np.ndarray, " problems"], period: object) -> Metric:
    """Return the part of the right answer's logit that some Fourier components carry."""
    basis = model.basis()
    text = ",".join(map(str, listed(period)))
    if basis.is_over_classes and text.strip().lower().removeprefix(KEEP) in NAMED_BANDS:
        raise InputError(f"The band {text} is for the number line. With classes, give periods.")
    band = parse_band(text, basis.size, basis.first_high_component)
    if not band.removed:
        raise InputError(f"The band {band.name} has no component among {basis.size} numbers.")
    # Keeping the components and then reading one logit is a circular convolution with this kernel.
    kernel = np.fft.irfft(np.isin(basis.components, band.removed), basis.size).astype(np.float32)
    return _weighted_sum(
        model,
        f"period {band.name}" if band.is_set_of_periods else f"{band.name} band",
        model.number_classes[: basis.size],
        lambda rows: kernel[(answers[rows, None] - np.arange(basis.size)) % basis.size],
    )


def user_metric(model: Model, function: UserMetric, problems: Problems) -> Metric:
    """Return a metric that calls the user's function, and checks what it returns."""
    named = {**problems.variables, "answer": problems.answer_column}
    columns = {
        name: column
        for name, column in named.items()
        if column is not None and column.dtype.kind in "iufb"
    }

    def of_stream(stream: Stream, rows: Rows) -> Array:
        logits = model.gather(unembed(model, stream))[:, 0]
        batch_columns = {name: column[rows] for name, column in columns.items()}
        with calling_user_code(f"The metric, given the columns {sorted(columns)} and JAX arrays,"):
            values = jnp.asarray(function(logits, batch_columns), logits.dtype)
        if values.shape != rows.shape:
            raise InputError(
                f"The metric must return a value for each prompt, of shape {rows.shape}; got "
                f"shape {values.shape}."
            )
        return values

    name = getattr(function, "__name__", "")
    return Metric(name if name.isidentifier() else "metric", None, of_stream)


def log_probability_metric(model: Model, answers: ScoredAnswers) -> Metric:
    """Return the answers' log-probability. The prompts must end with their `forced` tokens."""
    forced_counts = (answers.forced != PADDING).sum(axis=1)

    def of_stream(stream: Stream, rows: Rows) -> Array:
        prompt_ends = stream.shape[1] - 1 - forced_counts[rows]
        return log_probabilities(model, stream, prompt_ends, answers.take(rows))

    positions = int(forced_counts.max()) + 1 if answers.classes.shape[1] > 1 else 1
    return Metric(LOG_PROBABILITY, answers.softmax_tokens, of_stream, positions)


def _weighted_sum(
    model: Model, name: str, classes: np.ndarray, weights: Callable[[Rows], np.ndarray]
) -> Metric:
    def of_stream(stream: Stream, rows: Rows) -> Array:
        return _dot(unembed(model, stream, classes), weights(rows))

    return Metric(name, classes, of_stream, weights=weights)


@jax.jit
def _dot(
    logits: Float[Array, "prompts 1 classes"], weights: Float[Array, "prompts classes"]
) -> Float[Array, " prompts"]:
    return (logits[:, 0] * weights).sum(axis=-1)
