"""The real Fourier bases over the numbers: the orthonormal default, and the paper's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.errors import InputError, require_choice
from jaxfourier.fourier.kernels import AnyArray, dft

BasisName = Literal["default", "paper"]

# The paper's cut between the low and the high band: component 50 of 520.
HIGH_BAND_PERIOD = 10.4
MIN_COUNT = 10


@dataclass(frozen=True)
class Basis:
    """A Fourier basis. Component k has period `size` / k, and is sampled at 0..`points` - 1."""

    size: int
    points: int
    """The number of samples: `size`, or one more in the paper's basis, which is not orthogonal."""
    is_over_classes: bool = False
    """Whether the samples are the user's classes. Their periods are not divided into bands."""

    @property
    def first_high_component(self) -> int:
        """The first component in which peaks are looked for."""
        return 1 if self.is_over_classes else high_band_start(self.size)

    @property
    def components(self) -> Int[np.ndarray, " components"]:
        return np.arange(self.size // 2 + 1)

    @property
    def periods(self) -> Float[np.ndarray, " components"]:
        return np.concatenate([[np.inf], self.size / self.components[1:]])

    def angles(
        self, components: Int[np.ndarray, " components"], numbers: Int[np.ndarray, " numbers"]
    ) -> Float[np.ndarray, "components numbers"]:
        return 2 * np.pi * (np.outer(components, numbers) % self.size) / self.size

    def coefficients(self, signal: Float[AnyArray, "numbers *other"]) -> Any:
        """Transform the first `points` entries of the first axis.

        Returns:
            An array (2, components, ...) of the cosine and the sine coefficients.
        """
        if self.points == self.size:
            cosines, sines = dft(signal[: self.size], axis=0)
            return cosines.__array_namespace__().stack([cosines, sines])
        # In the paper's basis, the last point has the same phases as the first. That basis also
        # scales the cosine of N/2 like any other, which leaves it too long.
        xp = signal.__array_namespace__()
        wrapped = xp.concatenate([signal[:1] + signal[self.size], signal[1 : self.size]])
        cosines, sines = dft(wrapped, axis=0)
        return xp.stack([xp.concatenate([cosines[:-1], cosines[-1:] * math.sqrt(2)]), sines])


def basis_for(count: int, name: str = "default") -> Basis:
    """Return the basis for `count` numbers.

    Its size is the largest multiple of 10 that fits, so that periods 2, 2.5, 5 and 10 fall exactly
    on components.
    """
    require_choice("basis", name, get_args(BasisName))
    extra = int(name == "paper")
    if count < MIN_COUNT + extra:
        raise InputError(f"A transform needs at least {MIN_COUNT + extra} numbers; got {count}.")
    size = (count - extra) // 10 * 10
    return Basis(size, size + extra)


def basis_over(count: int, classes: Sequence[str] | None, name: str = "default") -> Basis:
    """Return the basis over all the ordered `classes`, or without them over `count` numbers."""
    if not classes:
        return basis_for(count, name)
    if name != "default":
        require_choice("basis", name, get_args(BasisName))
        raise InputError(f'basis = "{name}" is for the number line, and not for classes.')
    return Basis(len(classes), len(classes), is_over_classes=True)


def high_band_start(size: int) -> int:
    """Return the first component of the high band."""
    return math.ceil(round(size / HIGH_BAND_PERIOD, 9))
