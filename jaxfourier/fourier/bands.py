"""Bands, the sets of Fourier components that users name as "low", "10,5,2" or "keep:modular"."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import Basis

NAMED_BANDS = ("low", "high", "modular")
KEEP = "keep:"
PERIOD_TOLERANCE = 0.005
OUTLIERS = 10
# A peak leaks into this many components on each side.
_NEIGHBOURS = 2
# A component is a peak if it is this many times the median of the components around it.
_PEAK_HEIGHT = 1.5
_MEDIAN_WINDOW = 21


@dataclass(frozen=True)
class Band:
    """A band's name, and the components that its filter removes."""

    name: str
    removed: tuple[int, ...]

    @property
    def is_set_of_periods(self) -> bool:
        return self.name not in ("low", "high") and not self.name.startswith(KEEP)


def parse_band(text: str, size: int, tau: int) -> Band:
    """Return the band that `text` names. The high band starts at component `tau`."""
    name = "".join(text.lower().split())
    everything = range(1, size // 2 + 1)  # The constant is in no band, so it always stays.
    match name.removeprefix(KEEP):
        case "low":
            chosen = set(range(1, tau))
        case "high":
            chosen = set(everything[tau - 1 :])
        case "modular":
            chosen = set(everything[size // 10 - 1 :: size // 10])
        case periods:
            chosen = {_component(period, size, text) for period in periods.split(",")}
    return Band(name, tuple(sorted(set(everything) - chosen if name.startswith(KEEP) else chosen)))


def off_peak_components(
    band: Band, magnitudes: Float[np.ndarray, " components"], tau: int, seed: int
) -> list[int] | None:
    """Draw other components as a control for a band, with as many low and high ones as it has.

    Args:
        band: The components to find a control for.
        magnitudes: The spectrum of the unembedding. Its peaks are avoided, as are the band and the
            last-digit periods with their neighbours.
        tau: The first component of the high band.
        seed: Chooses the draw.

    Returns:
        The components, or None if too few are left to draw from.
    """
    size = 2 * (len(magnitudes) - 1)
    random = np.random.RandomState(seed)
    is_avoided = np.zeros(len(magnitudes), bool)
    is_avoided[[*band.removed, *parse_band("modular", size, tau).removed]] = True
    is_avoided = ndimage.binary_dilation(is_avoided, iterations=_NEIGHBOURS)
    is_avoided |= magnitudes > _PEAK_HEIGHT * ndimage.median_filter(magnitudes, _MEDIAN_WINDOW)
    drawn: list[int] = []
    for side in (range(1, tau), range(tau, len(magnitudes))):
        candidates = [k for k in side if not is_avoided[k]]
        if (count := sum(k in side for k in band.removed)) > len(candidates):
            return None
        drawn += random.permutation(candidates)[:count].tolist()
    return drawn


def largest_high_components(
    magnitudes: Float[np.ndarray, " components"], basis: Basis
) -> list[int]:
    """Return the k of the high band's largest components, with the largest first."""
    start = basis.first_high_component
    return (start + np.argsort(-magnitudes[start:], kind="stable")[:OUTLIERS]).tolist()


def _component(word: str, size: int, band: str) -> int:
    try:
        period = float(word)
    except ValueError:
        period = math.nan
    if not 0 < period < math.inf:
        raise InputError(
            f"There is no band {band!r:.80}. A band is {', '.join(NAMED_BANDS)}, or periods with "
            f"commas between, such as 10,5,2.5. Put {KEEP} before it to keep only that band."
        )
    nearest, *others = sorted(range(1, size // 2 + 1), key=lambda k: abs(size / k - period))
    if abs(size / nearest - period) > PERIOD_TOLERANCE * size / nearest:
        raise InputError(
            f"Period {period:g} is not on a bin. Valid periods are {size}/k for k = 1.."
            f"{size // 2}, to within {PERIOD_TOLERANCE:.1%}; the nearest are "
            f"{' and '.join(f'{size / k:.4g}' for k in [nearest, *others[:1]])}."
        )
    return nearest
