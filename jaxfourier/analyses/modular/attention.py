"""Describes where each attention head attends, and how that varies with the operands."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.fourier.circle import plane_terms
from jaxfourier.fourier.moments import share
from jaxfourier.tasks.modular import Form

_CONSTANT_BELOW = 1e-6


@dataclass(frozen=True)
class Head:
    """The attention pattern of one attention head at the answer position."""

    head: int
    """The index of the attention head."""
    on_a: float
    """Its mean attention weight on a, over all pairs."""
    on_b: float
    """Its mean attention weight on b."""
    on_equals: float
    """Its mean attention weight on "=", or 0 if the prompt has no such token."""
    deviation: float
    """The standard deviation of the weight on a, over all pairs."""
    frequency: int | None
    """The frequency that explains most of that weight's variance, or None if it is constant."""
    fit: float | None
    """The share of the variance that this frequency explains."""


def on_operands(
    pattern: Float[np.ndarray, "size size heads length"], form: Form
) -> Float[np.ndarray, "heads 2 size size"]:
    """Return each attention head's weight on a and on b, for every pair."""
    return pattern[..., [form.index("{a}"), form.index("{b}")]].transpose(2, 3, 0, 1)


def describe_heads(pattern: Float[np.ndarray, "size size heads length"], form: Form) -> list[Head]:
    """Summarise the attention pattern of each attention head over all pairs."""
    terms = plane_terms(pattern[..., form.index("{a}")])
    fits = share(terms.squares, terms.total)
    deviations = np.sqrt(terms.total) / terms.size
    heads = []
    for head, means in enumerate(pattern.mean(axis=(0, 1), dtype=np.float64)):
        on_a, on_b, on_equals = (
            float(means[np.array(form) == word].sum()) for word in ("{a}", "{b}", "=")
        )
        k = int(fits[:, head].argmax()) if deviations[head] > _CONSTANT_BELOW else None
        fit = None if k is None else float(fits[k, head])
        heads.append(Head(head, on_a, on_b, on_equals, float(deviations[head]), k, fit))
    return heads
