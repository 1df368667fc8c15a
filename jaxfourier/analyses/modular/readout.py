"""Describes what W_L, the map from the MLP neurons to the logits, reads from the neurons."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.modular.passes import Maps
from jaxfourier.fourier.circle import circle_waves, keep_frequencies, plane_terms
from jaxfourier.fourier.moments import share


@dataclass(frozen=True)
class MapFit:
    """How well W_L reads the cosine and sine of w(a + b) from the neurons, at one key frequency.

    u and v are W_L's cosine and sine vectors at that frequency. Projecting the neurons onto each of
    them gives a map over (a, b).
    """

    frequency: int
    """The key frequency k, with w = 2πk / P."""
    cos_explained: float
    """The share of the u map's variance that cos w(a + b) explains."""
    sin_explained: float | None
    """The share of the v map's variance that sin w(a + b) explains. It is None for the frequency of
    period 2, which has no sine."""


@dataclass(frozen=True)
class Readout:
    """The structure of W_L, the map from the MLP neurons to the logits."""

    rank: int
    """The number of cosine and sine vectors that the key frequencies have in W_L."""
    residual: float
    """The Frobenius norm of W_L without its key frequencies, divided by that of the whole W_L."""
    singular_values: Float[np.ndarray, " _rank"]
    """The singular values of W_L, largest first."""
    maps: list[MapFit]
    """The fit for each key frequency."""


def read_maps(
    neuron_logit_map: Float[np.ndarray, "size neurons"], neurons: Maps, key: list[int]
) -> Float[np.ndarray, "key 2 size size"]:
    """Project the neurons onto W_L's cosine and sine vectors, for each key frequency."""
    waves = circle_waves(neuron_logit_map)[key]
    directions = np.stack([waves.real, -waves.imag], axis=1).astype(neurons.dtype)
    return np.tensordot(directions, neurons, axes=(-1, -1))


def describe_readout(
    neuron_logit_map: Float[np.ndarray, "size neurons"],
    maps: Float[np.ndarray, "key 2 size size"],
    key: list[int],
) -> Readout:
    """Measure how much of W_L the key frequencies hold, and fit the maps from `read_maps`."""
    fits = []
    for k, pair in zip(key, maps, strict=True):
        terms = plane_terms(np.moveaxis(pair, 0, -1))
        u, v = terms.sum_waves[k]
        cos, sin = share(np.square([u.real, v.imag]), terms.total).tolist()
        fits.append(MapFit(k, cos, None if 2 * k == terms.size else sin))
    rest = neuron_logit_map - keep_frequencies(neuron_logit_map, key)
    return Readout(
        rank=sum(1 if fit.sin_explained is None else 2 for fit in fits),
        residual=float(share(np.linalg.norm(rest), np.linalg.norm(neuron_logit_map))),
        singular_values=np.linalg.svd(neuron_logit_map, compute_uv=False),
        maps=fits,
    )
