"""Where does each head look, and how does that vary with the operands?"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.fourier.circle import plane_terms
from jaxfourier.fourier.moments import share
from jaxfourier.tasks.modular import Form

_CONSTANT_BELOW = 1e-6


@dataclass(frozen=True)
class Head:
    head: int
    on_a: float
    on_b: float
    on_equals: float
    deviation: float
    """Of the weight on a, over all pairs."""
    frequency: int | None
    """The one that explains most of that variance, if there is any."""
    fit: float | None


def on_operands(
    pattern: Float[np.ndarray, "size size heads length"], form: Form
) -> Float[np.ndarray, "heads 2 size size"]:
    return pattern[..., [form.index("{a}"), form.index("{b}")]].transpose(2, 3, 0, 1)


def describe_heads(pattern: Float[np.ndarray, "size size heads length"], form: Form) -> list[Head]:
    terms = plane_terms(pattern[..., form.index("{a}")])
    fits, deviations = share(terms.squares, terms.total), np.sqrt(terms.total) / terms.size
    heads = []
    for head, means in enumerate(pattern.mean(axis=(0, 1), dtype=np.float64)):
        on = [float(means[np.array(form) == word].sum()) for word in ("{a}", "{b}", "=")]
        k = int(fits[:, head].argmax()) if deviations[head] > _CONSTANT_BELOW else None
        fit = None if k is None else float(fits[k, head])
        heads.append(Head(head, on[0], on[1], on[2], float(deviations[head]), k, fit))
    return heads
