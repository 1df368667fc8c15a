"""Bands, the sets of Fourier components that users name as "low", "10,5,2" or "keep:modular"."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import Basis

NAMED_BANDS = ("low", "high", "modular")
EACH = "each"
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
    component: int | None = None
    """If the name gives a single period, to remove or to keep, the k of that period."""

    @property
    def is_set_of_periods(self) -> bool:
        return self.name not in ("low", "high") and not self.name.startswith(KEEP)


def band_name(text: object) -> str:
    """Return the name of a band as results show it: in lower case and without spaces."""
    return "".join(str(text).lower().split())


def expand_each(name: str, size: int) -> list[str]:
    """Replace "each" or "keep:each" by a band for each component. Other names stay as they are."""
    if name.removeprefix(KEEP) != EACH:
        return [name]
    return [name.removesuffix(EACH) + period_name(k, size) for k in range(1, size // 2 + 1)]


def period_name(component: int, size: int) -> str:
    """Return a component's period as text, with enough digits to tell it from its neighbours."""
    names = (f"{size / component:.{digits}g}" for digits in itertools.count(4))
    return next(name for name in names if _nearest_components(float(name), size)[0] == component)


def parse_band(text: str, size: int, tau: int) -> Band:
    """Return the band that `text` names. The high band starts at component `tau`."""
    name, component = band_name(text), None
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
            component = min(chosen) if len(chosen) == 1 else None
    removed = set(everything) - chosen if name.startswith(KEEP) else chosen
    return Band(name, tuple(sorted(removed)), component)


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
            f"commas between, such as 10,5,2.5. {EACH} gives a band for every single component. "
            f"Put {KEEP} before a band to keep only that band."
        )
    nearest, *others = _nearest_components(period, size)
    if abs(size / nearest - period) > PERIOD_TOLERANCE * size / nearest:
        raise InputError(
            f"Period {period:g} is not on a bin. Valid periods are {size}/k for k = 1.."
            f"{size // 2}, to within {PERIOD_TOLERANCE:.1%}; the nearest are "
            f"{' and '.join(f'{size / k:.4g}' for k in [nearest, *others[:1]])}."
        )
    return nearest


def _nearest_components(period: float, size: int) -> list[int]:
    """Return the few components around a period, with the nearest first."""
    middle = int(min(size / period, size // 2))
    around = range(max(1, middle - 1), min(size // 2, middle + 2) + 1)
    return sorted(around, key=lambda k: abs(size / k - period))
