"""Cross-entropy that keeps its relative accuracy however small it is.

The usual form, log-sum-exp minus the answer's logit, rounds to zero below 1e-7 in float32, and its
gradient turns to noise. Leaving the answer out of the sum avoids that, with no need for float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.config.settings import Loss


def cross_entropy(
    logits: Float[Array, "*prompts classes"], answers: Int[np.ndarray | Array, "*prompts"]
) -> Float[Array, "*prompts"]:
    return jax.nn.softplus(log_odds_against(logits, answers))


def log_odds_against(
    logits: Float[Array, "*prompts classes"], answers: Int[np.ndarray | Array, "*prompts"]
) -> Float[Array, "*prompts"]:
    """Return the log of the ratio of the wrong classes' total probability to the answer's."""
    is_answer = jnp.arange(logits.shape[-1]) == answers[..., None]
    wrong = jax.nn.logsumexp(jnp.where(is_answer, -jnp.inf, logits), axis=-1)
    return wrong - jnp.where(is_answer, logits, 0).sum(axis=-1)


def stablemax_cross_entropy(
    logits: Float[Array, "*prompts classes"], answers: Int[np.ndarray | Array, "*prompts"]
) -> Float[Array, "*prompts"]:
    """Return the cross-entropy with StableMax in place of the softmax (Prieto et al.).

    StableMax replaces exp(x) by x + 1 for x >= 0, and by 1 / (1 - x) for x < 0.
    """
    return cross_entropy(_stablemax_logits(logits), answers)


def shared_row_losses(
    loss: Loss,
    logits: Float[Array, "rows classes"],
    rows: Int[np.ndarray | Array, "*targets"],
    targets: Int[np.ndarray | Array, "*targets"],
) -> Float[Array, "*targets"]:
    """Return the loss of each target, given the row of logits that predicts it.

    Prompts with a common prefix share its rows, so each row's normaliser is computed once. This
    is the usual form: a prompt's tokens cannot all be predicted, so the mean is never tiny.
    """
    logits = _stablemax_logits(logits) if loss == "stablemax" else logits
    return jax.nn.logsumexp(logits, axis=-1)[rows] - logits[rows, targets]


def _stablemax_logits(logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    sign = jnp.where(logits < 0, -1, 1)
    return sign * jnp.log1p(sign * logits)


LOSSES = {"cross-entropy": cross_entropy, "stablemax": stablemax_cross_entropy}
