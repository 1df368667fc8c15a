"""A loss of the user's own: how the step calls it, and how it is checked and recognised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxfourier.errors import InputError, calling_user_code
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS

LossFunction = Callable[[Array, Array, Mapping[str, Array]], Array]
Shapes = Mapping[str, tuple[int, ...]]

_SIGNATURE = "your loss(logits, targets, weights)"
_PROBE_TARGETS = 4


@dataclass(frozen=True, eq=False)
class CustomLoss:
    """The step holds token rows in its own order. The user's function gets them by token id."""

    function: LossFunction
    tokens: Int[np.ndarray, " vocabulary"]
    """The token of each row of the embedding and of the output layer."""
    has_whole_vocabulary: bool
    """Whether there is a logit for each token. Otherwise, the classes keep their order."""

    def of_each_target(
        self,
        logits: Float[Array, "*targets classes"],
        targets: Int[Array | np.ndarray, "*targets"],
        weights: Mapping[str, Array],
    ) -> Float[Array, "*targets"]:
        """Call the function on each target alone, since the step may divide or pad a batch.

        A term that depends only on the weights is still computed once.
        """
        rows = np.argsort(self.tokens)
        by_token = weights.keys() & {EMBEDDING, HEAD, HEAD_BIAS}
        weights = {**weights, **{name: weights[name][rows] for name in by_token}}
        if self.has_whole_vocabulary:
            logits, targets = logits[..., rows], jnp.asarray(self.tokens)[targets]
        alone = logits.reshape(-1, 1, logits.shape[-1]), jnp.reshape(targets, (-1, 1))
        return jax.vmap(self.function, (0, 0, None))(*alone, weights).reshape(targets.shape)


def checked_fingerprint(function: Any, classes: int, shapes: Shapes) -> list[float]:
    """Try the user's loss on made-up arrays, so that it fails here and not in the training loop.

    Returns:
        Its value, and the norms of its gradients by the logits and by the weights. They tell one
        loss from another.
    """
    if function is None:
        raise InputError(
            'train.loss = "custom" stands for your own, and a run folder holds no code. Give it in '
            "Python, also to resume: jaxfourier.sweep(..., loss=function)."
        )
    if not callable(function):
        raise InputError(
            f"loss must be a function (logits, targets, weights); got {function!r:.80}."
        )

    def made_up() -> tuple[Array, Array, dict[str, Array]]:
        targets = jnp.arange(_PROBE_TARGETS) * 7 % classes
        logits = _wave((_PROBE_TARGETS, classes)) * jnp.arange(1, _PROBE_TARGETS + 1)[:, None]
        return logits, targets, {name: _wave(shape) / 10 for name, shape in shapes.items()}

    with calling_user_code(_SIGNATURE):
        result = jax.eval_shape(lambda: function(*made_up()))
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise InputError(f"{_SIGNATURE} must return one float, such as a mean; got {result!r:.80}.")

    def probe() -> tuple[Array, ...]:
        logits, targets, weights = made_up()
        value, gradients = jax.value_and_grad(function, (0, 2))(logits, targets, weights)
        alone = jax.vmap(jax.grad(function), (0, 0, None))(
            logits[:, None], targets[:, None], weights
        )
        mismatch = optax.tree.norm(gradients[0] - alone[:, 0] / _PROBE_TARGETS)
        return value, *map(optax.tree.norm, gradients), mismatch

    with calling_user_code(_SIGNATURE), jax.default_matmul_precision("highest"):
        value, by_logits, by_weights, mismatch = map(float, jax.jit(probe)())
    if mismatch > 1e-3 * by_logits:
        raise InputError(
            f"{_SIGNATURE} must be a mean over the batch, plus any term of the weights, because "
            "batches are divided among devices. Yours is a sum, or it relates the examples."
        )
    return np.nan_to_num([value, by_logits, by_weights], posinf=0, neginf=0).tolist()


def _wave(shape: tuple[int, ...]) -> Array:
    # A short period keeps the cosine's argument small, so that all devices round it alike.
    return jnp.cos(jnp.arange(np.prod(shape), dtype=jnp.int32) % 97).reshape(shape)
