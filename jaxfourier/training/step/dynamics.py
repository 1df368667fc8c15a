"""Measures the spectra of the modules and the last-digit accuracy during each validation pass."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.fourier.basis import basis_for
from jaxfourier.fourier.moments import Moments, batch_moments
from jaxfourier.runs.run import DIGIT_MODULI


class Sample(NamedTuple):
    """The statistics of the training dynamics from one microbatch."""

    moments: Moments
    gram: Float[np.ndarray | Array, "components 2 2"]
    right_modulo: Int[np.ndarray | Array, " moduli"]
    answers: Int[np.ndarray | Array, " prompts"]
    """The correct answer of each prompt, or -1 for a repeated prompt that only fills the batch."""


def take_sample(
    unembedding: Float[Array, "numbers width"],
    outputs: Float[Array, "sites layers prompts width"],
    guesses: Int[Array, " prompts"],
    answers: Int[Array, " prompts"],
    counted: Bool[Array, " prompts"],
) -> Sample:
    """Reduce one batch of validation prompts to what the dynamics need, on its device."""
    basis = basis_for(len(unembedding))
    size, components = basis.size, jnp.arange(basis.size // 2 + 1)
    rows = basis.coefficients(unembedding).astype(outputs.dtype)
    projections = jnp.matmul(outputs, rows.reshape(-1, rows.shape[-1]).T, precision="highest")

    angles = jnp.arange(size, dtype=outputs.dtype) * (2 * np.pi / size)
    angle_indices = jnp.outer(answers, components) % size
    waves = jnp.stack([jnp.cos(angles)[angle_indices], jnp.sin(angles)[angle_indices]], axis=1)
    errors_modulo = (guesses - answers) % np.array(DIGIT_MODULI)[:, None]
    return Sample(
        batch_moments(projections, jnp.linalg.norm(outputs, axis=-1), waves, counted),
        jnp.einsum("ckd,skd->kcs", rows, rows, precision="highest"),
        ((errors_modulo == 0) & (guesses < len(unembedding)) & counted).sum(axis=-1),
        jnp.where(counted, answers, -1),
    )
