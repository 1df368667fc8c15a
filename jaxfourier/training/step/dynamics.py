"""Module spectra and last-digit accuracy, from the pass that validates a run anyway."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.fourier.basis import basis_for
from jaxfourier.fourier.moments import Moments, batch_moments
from jaxfourier.runs.run import DIGIT_MODULI


class Sample(NamedTuple):
    """Of one microbatch of a batch."""

    moments: Moments
    gram: Float[np.ndarray | Array, "components 2 2"]
    right_modulo: Int[np.ndarray | Array, " moduli"]
    answers: Int[np.ndarray | Array, " prompts"]
    """-1 for a repeat that fills the batch."""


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
    flat = jnp.matmul(outputs, rows.reshape(-1, rows.shape[-1]).T, precision="highest")

    turn = jnp.arange(size, dtype=outputs.dtype) * (2 * np.pi / size)
    steps = jnp.outer(answers, components) % size
    waves = jnp.stack([jnp.cos(turn)[steps], jnp.sin(turn)[steps]], axis=1)
    misses = (guesses - answers) % np.array(DIGIT_MODULI)[:, None]
    return Sample(
        batch_moments(flat, jnp.linalg.norm(outputs, axis=-1), waves, counted),
        jnp.einsum("ckd,skd->kcs", rows, rows, precision="highest"),
        ((misses == 0) & (guesses < len(unembedding)) & counted).sum(axis=-1),
        jnp.where(counted, answers, -1),
    )
