"""Which components of the module spectra are largest, and are they evidence?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.seed_statistics import Spread, spread
from jaxfourier.fourier.bands import OUTLIERS, largest_high_components
from jaxfourier.fourier.basis import high_band_start
from jaxfourier.fourier.moments import Spectra, over_layers
from jaxfourier.models.sites import MODULE_SITES

# A fixed rule of thumb, and no significance test.
ABOVE_BASELINE = 2.0
EXPLAINED = 0.25


@dataclass(frozen=True)
class Peak:
    site: str
    period: float
    over_median: Spread
    """Over the high band's median: the paper's evidence, which W_U alone can produce."""
    over_baseline: Spread
    explained: Spread
    stands_out: bool


def find_peaks(seeds: Sequence[Spectra]) -> list[Peak]:
    """For attention and for the MLPs, the high band's largest components, over layers and seeds."""
    pooled = [over_layers(spectra) for spectra in seeds]
    magnitude, baseline, explained = (
        np.stack([getattr(each, name) for each in pooled], axis=1)
        for name in ("magnitude", "baseline", "explained")
    )
    periods = seeds[0].periods
    median = np.median(magnitude[..., high_band_start(int(periods[1])) :], axis=-1)
    peaks = []
    for row, site in enumerate(MODULE_SITES):
        for k in largest_high_components(magnitude[row].mean(axis=0)):
            over_baseline = _ratio(magnitude[row, :, k], baseline[row, :, k])
            share = spread(explained[row, :, k].tolist())
            is_above = (over_baseline.mean or 0) >= ABOVE_BASELINE
            peaks.append(
                Peak(
                    site=site,
                    period=float(periods[k]),
                    over_median=_ratio(magnitude[row, :, k], median[row]),
                    over_baseline=over_baseline,
                    explained=share,
                    stands_out=is_above and (share.mean or 0) >= EXPLAINED,
                )
            )
    return peaks


def strongest_heads(heads: Spectra) -> list[list[int]]:
    """[layer, head] of those with the most variance that the answer explains, strongest first."""
    written = (heads.variance * heads.explained).sum(axis=-1)
    order = np.argsort(-written, axis=None, kind="stable")[: min(OUTLIERS, (written > 0).sum())]
    return np.stack(np.unravel_index(order, written.shape), axis=1).tolist()


def _ratio(above: np.ndarray, below: np.ndarray) -> Spread:
    return spread((above[below > 0] / below[below > 0]).tolist())
