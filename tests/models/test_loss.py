import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfourier.models.loss import cross_entropy


def at_margins():
    """Logits whose answer leads by 0 to 40, with the loss and its gradient in float64."""
    random, margins = np.random.default_rng(0), np.linspace(0, 40, 81)
    rows, answers = np.arange(len(margins)), random.integers(114, size=len(margins))
    logits = random.normal(5, 3, (len(margins), 114)).astype(np.float32)
    logits[rows, answers] = -np.inf
    logits[rows, answers] = logits.max(axis=1) + margins
    odds = np.exp(logits.astype(float) - logits[rows, answers, None])
    odds[rows, answers] = 0
    against = odds.sum(axis=1)
    odds[rows, answers] = -against
    return logits, answers, np.log1p(against), odds / (1 + against[:, None])


def test_the_loss_and_its_gradient_match_float64_at_margins_from_0_to_40():
    logits, answers, losses, gradients = at_margins()
    assert losses[0] > 0.5
    assert losses[-1] < 1e-16
    ours = cross_entropy(jnp.asarray(logits), answers)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, losses, rtol=1e-5, atol=0)
    ours = jax.grad(lambda at: cross_entropy(at, answers).sum())(jnp.asarray(logits))
    np.testing.assert_allclose(ours, gradients, rtol=1e-5, atol=0)


def test_the_usual_form_fails_there():
    logits, answers, losses, _ = at_margins()
    usual = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
    assert np.abs(usual / losses - 1)[-40:].min() > 0.5


def test_a_very_wrong_answer_costs_its_margin():
    loss, gradient = jax.value_and_grad(cross_entropy)(jnp.array([500.0, -500, 0]), jnp.array(1))
    assert loss == 1000
    np.testing.assert_allclose(gradient, [1, -1, 0])
