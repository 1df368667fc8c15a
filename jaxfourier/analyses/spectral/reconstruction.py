"""Reconstructs one prompt's final logits from their largest Fourier components."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.analyses.core.result import Result
from jaxfourier.fourier import dft, keep
from jaxfourier.fourier.basis import basis_over
from jaxfourier.inference.decoding import Completion

LARGEST = 10


class Reconstruction(Result[None]):
    """The largest Fourier components of one prompt's final logits, largest first.

    The constant component is left out, since it does not affect the answer.
    """

    AXES = {"order": 0}
    COLUMNS, AVERAGED = ("periods", "magnitude", "is_high"), ()

    prompt: str
    """The text of the prompt."""
    answer: int
    """The number that the model ranks first, or with `classes` the index of that class."""
    logits: Float[np.ndarray, " size"]
    """The final logits of the numbers that the transform covers."""
    periods: Float[np.ndarray, " largest"]
    """The period of each component."""
    magnitude: Float[np.ndarray, " largest"]
    """The magnitude of each component."""
    is_high: Bool[np.ndarray, " largest"]
    """Whether each component is in the high band."""
    waves: Float[np.ndarray, "largest size"]
    """Each component's contribution to the logits."""
    slowest_wave: Float[np.ndarray, " size"]
    """The contribution of component 1, which has the longest period."""
    classes: list[str] | None = None
    """The ordered classes that take the place of the numbers, or None."""


def reconstruct(
    prompt: str,
    completion: Completion,
    largest: int = LARGEST,
    classes: Sequence[str] | None = None,
) -> Reconstruction:
    """Return the largest Fourier components of a prompt's final logits.

    This always uses the default basis, since the components add up to the logits only if the basis
    is orthonormal.
    """
    logits = np.asarray(completion.number_logits, np.float64)[0]
    basis = basis_over(len(logits), classes)
    signal = logits[: basis.size]
    magnitude = np.hypot(*dft(signal))
    chosen = 1 + np.argsort(-magnitude[1:], kind="stable")[:largest]
    return Reconstruction(
        prompt=prompt,
        answer=int(logits.argmax()),
        logits=signal,
        periods=basis.periods[chosen],
        magnitude=magnitude[chosen],
        is_high=chosen >= basis.first_high_component,
        waves=np.array([keep(signal, [k]) for k in chosen]),
        slowest_wave=np.asarray(keep(signal, [1])),
        classes=list(classes) if classes else None,
    )
