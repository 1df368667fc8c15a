"""Spectra over many prompts: each batch is reduced on its device, and summed on the host."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from jaxfourier.fourier.basis import Basis

# A variance this far below the mean square is float32 rounding, and nothing can explain it.
CONSTANT_BELOW = 1e-11


@dataclass(frozen=True)
class Spectra:
    """The spectra of what modules or attention heads add to the logits, over many prompts.

    The leading axes are (attention or MLP, layer) for modules, and (layer, head) for attention
    heads.
    """

    periods: Float[np.ndarray, " components"]
    magnitude: Float[np.ndarray, "*units components"]
    """The mean magnitude. Signed coefficients would cancel, since phases follow the answer."""
    baseline: Float[np.ndarray, "*units components"]
    """The same mean for states of the same norms that point in random directions."""
    variance: Float[np.ndarray, "*units components"]
    """The variance over prompts of the cosine coefficient, plus that of the sine coefficient."""
    explained: Float[np.ndarray, "*units components"]
    """The share of that variance which the cosine and sine of ω · answer explain."""


def over_layers(modules: Spectra) -> Spectra:
    """Return the spectra of attention and of the MLPs, each averaged over the layers."""
    variance = modules.variance.mean(axis=1)
    explained = share((modules.explained * modules.variance).mean(axis=1), variance)
    magnitude, baseline = modules.magnitude.mean(axis=1), modules.baseline.mean(axis=1)
    return Spectra(modules.periods, magnitude, baseline, variance, explained)


class Moments(NamedTuple):
    """The moments of one batch. They are centred on its own mean, which keeps float32 accurate."""

    norm: Float[np.ndarray | Array, "*units"]
    magnitude: Float[np.ndarray | Array, "*units components"]
    mean: Float[np.ndarray | Array, "*units 2 components"]
    scatter: Float[np.ndarray | Array, "*units components"]
    with_waves: Float[np.ndarray | Array, "*units 2 2 components"]


def answer_waves(
    basis: Basis, answers: Int[np.ndarray, " prompts"], counted: np.ndarray
) -> Float[np.ndarray, "prompts 2 components"]:
    """Return the cosine and sine of ω · answer, or zero for a prompt that is not counted."""
    angles = basis.angles(np.ones(1, int), np.arange(basis.size))[0]
    steps = np.outer(answers, basis.components) % basis.size
    return np.stack([np.cos(angles)[steps], np.sin(angles)[steps]], axis=1) * counted[:, None, None]


def batch_moments(
    flat: Float[Array, "*units prompts coefficients"],
    norms: Float[Array, "*units prompts"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> Moments:
    """Return the moments of the counted prompts of one batch.

    The last axis of `flat` holds the cosine coefficients, and then the sine coefficients.
    """
    weights = counted.astype(flat.dtype)

    def total(values: Array) -> Array:
        return jnp.einsum("p,...pk->...k", weights, values, precision="highest")

    mean = total(flat) / jnp.maximum(weights.sum(), 1)
    cosine, sine = jnp.split(flat, 2, axis=-1)
    centred = jnp.split(flat - mean[..., None, :], 2, axis=-1)
    with_waves = [
        [total(coefficients * waves[:, wave]) for wave in (0, 1)] for coefficients in centred
    ]
    return Moments(
        norm=(norms * weights).sum(axis=-1),
        magnitude=total(jnp.sqrt(cosine**2 + sine**2)),
        mean=mean.reshape(*mean.shape[:-1], 2, -1),
        scatter=total(centred[0] ** 2 + centred[1] ** 2),
        with_waves=jnp.stack([jnp.stack(by_wave, axis=-2) for by_wave in with_waves], axis=-3),
    )


def wave_sums(waves: Float[np.ndarray, "prompts 2 components"]) -> dict[str, np.ndarray]:
    """Return the number of counted prompts, the sum of their waves, and that of their products."""
    count = np.array(waves[:, 0, 0].sum())  # The constant's cosine is 1 for each counted prompt.
    return {"count": count, "w": waves.sum(axis=0), "ww": np.einsum("pvk,pwk->kvw", waves, waves)}


class MomentSums:
    """Adds up the moments of many batches, in float64."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}

    def add(self, moments: Moments, waves: dict[str, np.ndarray]) -> None:
        """Add one batch. `waves` are that batch's `wave_sums`."""
        norm, magnitude, mean, scatter, with_waves = (
            np.asarray(moment, float) for moment in moments
        )
        batch = waves | {
            "norm": norm,
            "magnitude": magnitude,
            "x": waves["count"] * mean,
            "xx": scatter + waves["count"] * np.square(mean).sum(axis=-2),
            "xw": with_waves + mean[..., None, :] * waves["w"],
        }
        for name, value in batch.items():
            self._sums[name] = self._sums.get(name, 0) + value

    def spectra(
        self, basis: Basis, gram: Float[np.ndarray, "components 2 2"], width: int
    ) -> Spectra:
        """Return the spectra of all the batches so far.

        Each coefficient x is regressed on its component's two waves w, with an intercept. `gram` is
        the Gram matrix of the two rows that read each component's coefficients from a state.
        """
        mean = {name: value / self._sums["count"] for name, value in self._sums.items()}
        x, w = mean["x"], mean["w"]
        variance = mean["xx"] - np.square(x).sum(axis=-2)
        variance[variance <= CONSTANT_BELOW * mean["xx"]] = 0
        covariance = mean["xw"] - x[..., None, :] * w
        eigenvalues, axes = np.linalg.eigh(mean["ww"] - np.einsum("vk,wk->kvw", w, w))
        # A wave may not vary: the sine at k = N/2, or both if every answer has the same phase.
        squared_covariances = np.square(np.einsum("...cvk,kvw->...ckw", covariance, axes)).sum(
            axis=-3
        )
        fitted = share(
            squared_covariances, np.where(eigenvalues > CONSTANT_BELOW, eigenvalues, 0)
        ).sum(axis=-1)
        return Spectra(
            periods=basis.periods,
            magnitude=mean["magnitude"],
            baseline=mean["norm"][..., None] * _random_state_magnitudes(gram, width),
            variance=variance,
            explained=np.minimum(share(fitted, variance), 1),
        )


def share(part: Any, whole: Any) -> Any:
    """Return `part / whole`, or 0 where `whole` is not positive."""
    return np.where(whole > 0, part, 0) / np.where(whole > 0, whole, 1)


def _random_state_magnitudes(
    gram: Float[np.ndarray, "components 2 2"], width: int
) -> Float[np.ndarray, " components"]:
    """Return the exact mean magnitude of each component over all states of norm 1.

    A Gaussian state's two coefficients fill an ellipse, so their mean length is an elliptic
    integral. Its norm is independent of its direction, so the mean norm divides out.
    """
    minor, major = np.linalg.eigvalsh(gram).clip(0).T
    gaussian = np.sqrt(2 * major / np.pi) * special.ellipe(1 - share(minor, major))
    return gaussian / (np.sqrt(2) * special.poch(width / 2, 0.5))
