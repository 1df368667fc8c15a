"""What does W_L read from the neurons?"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.modular.passes import Maps
from jaxfourier.fourier.circle import circle_waves, keep_frequencies, plane_terms
from jaxfourier.fourier.moments import share


@dataclass(frozen=True)
class MapFit:
    """The share of the u map's variance in cos w(a + b), and of the v map's in sin w(a + b)."""

    frequency: int
    cos_explained: float
    sin_explained: float | None
    """Frequency size/2 has no sine."""


@dataclass(frozen=True)
class Readout:
    rank: int
    residual: float
    """What the key frequencies leave of W_L, relative and in the Frobenius norm."""
    singular_values: Float[np.ndarray, " _rank"]
    maps: list[MapFit]


def read_maps(
    neuron_logit_map: Float[np.ndarray, "size neurons"], neurons: Maps, key: list[int]
) -> Float[np.ndarray, "key 2 size size"]:
    """The neurons along each u_k and v_k."""
    waves = circle_waves(neuron_logit_map)[key]
    directions = np.stack([waves.real, -waves.imag], axis=1).astype(neurons.dtype)
    return np.tensordot(directions, neurons, axes=(-1, -1))


def describe_readout(
    neuron_logit_map: Float[np.ndarray, "size neurons"],
    maps: Float[np.ndarray, "key 2 size size"],
    key: list[int],
) -> Readout:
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
