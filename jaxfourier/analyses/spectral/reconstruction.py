"""Do a few Fourier components of the final logits give the answer?"""

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.analyses.core.result import Result
from jaxfourier.fourier import dft, keep
from jaxfourier.fourier.basis import basis_for, high_band_start
from jaxfourier.inference.decoding import Completion

LARGEST = 10


class Reconstruction(Result[None]):
    """The largest components come first. The constant is left out, since it moves no answer."""

    AXES = {"order": 0}
    COLUMNS, AVERAGED = ("periods", "magnitude", "is_high"), ()

    prompt: str
    answer: int
    logits: Float[np.ndarray, " size"]
    periods: Float[np.ndarray, " largest"]
    magnitude: Float[np.ndarray, " largest"]
    is_high: Bool[np.ndarray, " largest"]
    waves: Float[np.ndarray, "largest size"]
    """Each component's part of the logits."""
    slowest_wave: Float[np.ndarray, " size"]


def reconstruct(prompt: str, completion: Completion, largest: int = LARGEST) -> Reconstruction:
    """In the default basis, since only an orthonormal one adds up to the logits again."""
    logits = np.asarray(completion.number_logits, np.float64)[0]
    basis = basis_for(len(logits))
    signal = logits[: basis.size]
    magnitude = np.hypot(*dft(signal))
    chosen = 1 + np.argsort(-magnitude[1:], kind="stable")[:largest]
    return Reconstruction(
        prompt=prompt,
        answer=int(logits.argmax()),
        logits=signal,
        periods=basis.periods[chosen],
        magnitude=magnitude[chosen],
        is_high=chosen >= high_band_start(basis.size),
        waves=np.array([keep(signal, [k]) for k in chosen]),
        slowest_wave=np.asarray(keep(signal, [1])),
    )
