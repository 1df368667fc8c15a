"""Which periods does each module, or each head, write into the logits over a split?"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import special

from jaxfourier.analyses.observing import Truth
from jaxfourier.cluster import to_host
from jaxfourier.fourier.basis import basis_for
from jaxfourier.models.answering import Reply
from jaxfourier.models.model import Model
from jaxfourier.models.sites import Site

MEASURES = ("magnitude", "baseline", "variance", "explained")
# A variance this far below the mean square is float32 rounding, and nothing can explain it.
_CONSTANT_BELOW = 1e-11


@dataclass(frozen=True)
class Spectra:
    """The leading axes are (attention or MLP, layer) for modules, and (layer, head) for heads."""

    periods: Float[np.ndarray, " components"]
    magnitude: Float[np.ndarray, "*units components"]
    """The mean over prompts. Signed coefficients would cancel, since phases follow the answer."""
    baseline: Float[np.ndarray, "*units components"]
    """The same mean for states of the same norms that point in random directions."""
    variance: Float[np.ndarray, "*units components"]
    """Of the cosine and the sine coefficient over prompts, summed."""
    explained: Float[np.ndarray, "*units components"]
    """The share of that variance which the cosine and sine of ω · answer explain."""


def over_layers(modules: Spectra) -> Spectra:
    """Attention and the MLPs, each as the mean of its layers."""
    variance = modules.variance.mean(axis=1)
    explained = _share((modules.explained * modules.variance).mean(axis=1), variance)
    magnitude, baseline = modules.magnitude.mean(axis=1), modules.baseline.mean(axis=1)
    return Spectra(modules.periods, magnitude, baseline, variance, explained)


class _Moments(NamedTuple):
    """Of one batch. They are centred on its own mean, which keeps float32 accurate."""

    norm: Float[Array, "*units"]
    magnitude: Float[Array, "*units components"]
    mean: Float[Array, "*units 2 components"]
    scatter: Float[Array, "*units components"]
    with_waves: Float[Array, "*units 2 2 components"]


class _SpectraObserver:
    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        matrix = model.unembedding(unembedding)
        self._basis = basis_for(len(matrix), basis)
        rows = self._basis.rows() @ matrix[: self._basis.points]
        self._per_unit_norm = _random_state_magnitudes(rows)
        self._reader = model.on_every_device(rows.reshape(-1, matrix.shape[1]).T.astype(np.float32))
        self._layers = range(model.config.layers)
        self._sums: dict[str, np.ndarray] = {}

    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> _Moments:
        raise NotImplementedError

    def add(self, reply: Reply, truth: Truth) -> None:
        angles = self._basis.angles(self._basis.components, truth.answers).T
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=1) * truth.counted[:, None, None]
        found = self._moments(reply, waves.astype(np.float32), truth.counted)
        norm, magnitude, mean, scatter, with_waves = (to_host(at).astype(float) for at in found)
        count, wave_sum = truth.counted.sum(), waves.sum(axis=0)
        for name, value in {
            "count": count,
            "norm": norm,
            "magnitude": magnitude,
            "x": count * mean,
            "xx": scatter + count * np.square(mean).sum(axis=-2),
            "xw": with_waves + mean[..., None, :] * wave_sum,
            "w": wave_sum,
            "ww": np.einsum("pvk,pwk->kvw", waves, waves),
        }.items():
            self._sums[name] = self._sums.get(name, 0) + value

    def result(self) -> Spectra:
        """Regresses each coefficient x on its component's two waves w, with an intercept."""
        mean = {name: value / self._sums["count"] for name, value in self._sums.items()}
        x, w = mean["x"], mean["w"]
        variance = mean["xx"] - np.square(x).sum(axis=-2)
        variance[variance <= _CONSTANT_BELOW * mean["xx"]] = 0
        covariance = mean["xw"] - x[..., None, :] * w
        strengths, axes = np.linalg.eigh(mean["ww"] - np.einsum("vk,wk->kvw", w, w))
        # A wave may not vary: the sine at k = N/2, or both if every answer has the same phase.
        along = np.square(np.einsum("...cvk,kvw->...ckw", covariance, axes)).sum(axis=-3)
        fitted = _share(along, np.where(strengths > _CONSTANT_BELOW, strengths, 0)).sum(axis=-1)
        return Spectra(
            periods=self._basis.periods,
            magnitude=mean["magnitude"],
            baseline=mean["norm"][..., None] * self._per_unit_norm,
            variance=variance,
            explained=np.minimum(_share(fitted, variance), 1),
        )


class ModuleObserver(_SpectraObserver):
    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> _Moments:
        states = reply.module_states(len(self._layers))
        return _module_moments(states, self._reader, waves, counted)


class HeadObserver(_SpectraObserver):
    """A head writes its values through its rows of the output matrix. The bias is no head's."""

    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        super().__init__(model, unembedding, basis)
        shape = model.config.heads, model.config.head_width, -1
        outputs = (model.weights[f"blocks.{at}.attention.output.weight"] for at in self._layers)
        self._readers = [_head_readers(output.reshape(shape), self._reader) for output in outputs]

    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> _Moments:
        layers = [
            _head_moments(reply.states[Site("heads", at)], *self._readers[at], waves, counted)
            for at in self._layers
        ]
        return jax.tree.map(lambda *each: np.stack(list(map(to_host, each))), *layers)


def _random_state_magnitudes(
    rows: Float[np.ndarray, "2 components width"],
) -> Float[np.ndarray, " components"]:
    """The exact mean magnitude of each component over all states of norm 1.

    A Gaussian state's two coefficients fill an ellipse, so their mean length is an elliptic
    integral. Its norm is independent of its direction, so the mean norm divides out.
    """
    minor, major = np.linalg.eigvalsh(np.einsum("ckd,skd->kcs", rows, rows)).clip(0).T
    gaussian = np.sqrt(2 * major / np.pi) * special.ellipe(1 - _share(minor, major))
    return gaussian / (np.sqrt(2) * special.poch(rows.shape[-1] / 2, 0.5))


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), 0)


@jax.jit
def _module_moments(
    states: list[list[Array]],
    reader: Float[Array, "width coefficients"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> _Moments:
    stacked = jnp.stack([jnp.stack(layers) for layers in states])
    coefficients = jnp.matmul(stacked, reader, precision="highest")
    return _reduce(coefficients, jnp.linalg.norm(stacked, axis=-1), waves, counted)


@jax.jit
def _head_readers(
    output: Float[Array, "heads inner width"], reader: Float[Array, "width coefficients"]
) -> tuple[Float[Array, "heads inner coefficients"], Float[Array, "heads inner inner"]]:
    """Gives a head's coefficients and its norm without forming its full-width output."""
    output = output.astype(reader.dtype)
    gram = jnp.matmul(output, output.mT, precision="highest")
    return jnp.matmul(output, reader, precision="highest"), gram


@jax.jit
def _head_moments(
    heads: Float[Array, "prompts width"],
    reader: Float[Array, "heads inner coefficients"],
    gram: Float[Array, "heads inner inner"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> _Moments:
    values = heads.reshape(len(heads), len(reader), -1).swapaxes(0, 1)
    squares = (jnp.matmul(values, gram, precision="highest") * values).sum(axis=-1)
    coefficients = jnp.matmul(values, reader, precision="highest")
    return _reduce(coefficients, jnp.sqrt(squares.clip(0)), waves, counted)


def _reduce(
    flat: Float[Array, "*units prompts coefficients"],
    norms: Float[Array, "*units prompts"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> _Moments:
    weights = counted.astype(flat.dtype)

    def total(values: Array) -> Array:
        return jnp.einsum("p,...pk->...k", weights, values, precision="highest")

    mean = total(flat) / weights.sum()
    cosine, sine = jnp.split(flat, 2, axis=-1)
    centred = jnp.split(flat - mean[..., None, :], 2, axis=-1)
    with_waves = [[total(part * waves[:, wave]) for wave in (0, 1)] for part in centred]
    return _Moments(
        norm=(norms * weights).sum(axis=-1),
        magnitude=total(jnp.sqrt(cosine**2 + sine**2)),
        mean=mean.reshape(*mean.shape[:-1], 2, -1),
        scatter=total(centred[0] ** 2 + centred[1] ** 2),
        with_waves=jnp.stack([jnp.stack(each, axis=-2) for each in with_waves], axis=-3),
    )
