"""Calls a loss function that the user supplies, checks it, and computes its fingerprint."""

import math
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
_MAX_PROBE_TARGETS = 1_024


@dataclass(frozen=True, eq=False)
class CustomLoss:
    """Adapts the user's loss function to the training step.

    The step stores the rows of the embedding and of the output layer in its own order. The user's
    function gets them in the order of the token ids.
    """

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
        token_indexed = weights.keys() & {EMBEDDING, HEAD, HEAD_BIAS}
        weights = {**weights, **{name: weights[name][rows] for name in token_indexed}}
        if self.has_whole_vocabulary:
            logits, targets = logits[..., rows], jnp.asarray(self.tokens)[targets]
        batches_of_one = logits.reshape(-1, 1, logits.shape[-1]), jnp.reshape(targets, (-1, 1))
        return jax.vmap(self.function, (0, 0, None))(*batches_of_one, weights).reshape(
            targets.shape
        )


def checked_fingerprint(
    function: Any, classes: int, task_targets: Int[np.ndarray, " _targets"], shapes: Shapes
) -> list[float]:
    """Try the user's loss on made-up arrays, so that it fails here and not in the training loop.

    Args:
        function: The user's loss.
        classes: The number of logits.
        task_targets: The targets that occur in training. Each is tried, since the loss may treat
            some classes differently.
        shapes: The shapes of the weights by name.

    Returns:
        The value of the loss, and the norms of its gradients with respect to the logits and the
        weights. These three numbers distinguish one loss function from another.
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

    distinct = np.unique(task_targets)
    distinct = distinct[:: math.ceil(len(distinct) / _MAX_PROBE_TARGETS)]
    count = max(4, len(distinct))

    def probe_inputs() -> tuple[Array, Array, dict[str, Array]]:
        logits = _cosine_pattern((count, classes)) * (1 + jnp.arange(count)[:, None] % 4)
        weights = {name: _cosine_pattern(shape) / 10 for name, shape in shapes.items()}
        return logits, jnp.asarray(np.resize(distinct, count)), weights

    with calling_user_code(_SIGNATURE):
        result = jax.eval_shape(lambda: function(*probe_inputs()))
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise InputError(f"{_SIGNATURE} must return one float, such as a mean; got {result!r:.80}.")

    def probe() -> tuple[Array, ...]:
        logits, targets, weights = probe_inputs()
        value, gradients = jax.value_and_grad(function, (0, 2))(logits, targets, weights)
        per_example = jax.vmap(jax.grad(function), (0, 0, None))(
            logits[:, None], targets[:, None], weights
        )
        mismatch = optax.tree.norm(gradients[0] - per_example[:, 0] / count)
        return value, *map(optax.tree.norm, gradients), mismatch

    with calling_user_code(_SIGNATURE), jax.default_matmul_precision("highest"):
        value, logit_norm, weight_norm, mismatch = map(float, jax.jit(probe)())
    if mismatch > 1e-3 * logit_norm:
        raise InputError(
            f"{_SIGNATURE} must be a mean over the batch, plus any term of the weights, because "
            "batches are divided among devices. Yours is a sum, divides by a sum of class "
            "weights, or relates the examples in another way."
        )
    return np.nan_to_num([value, logit_norm, weight_norm], posinf=0, neginf=0).tolist()


def _cosine_pattern(shape: tuple[int, ...]) -> Array:
    # A short period keeps the cosine's argument small, so that all devices round it alike.
    return jnp.cos(jnp.arange(np.prod(shape), dtype=jnp.int32) % 97).reshape(shape)
