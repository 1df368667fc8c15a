"""Gradients of an answer's score with respect to activations, for users and for the analyses."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.inference.batching import PaddedBatch
from jaxfourier.inference.forward import Stream, forward
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, log_probabilities
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import LastTokens, Site
from jaxfourier.models.sites import at_positions, site_shape, state_shape
from jaxfourier.models.weights import bind, outer_weights


def logit_gradients(
    model: Model,
    inputs: PaddedBatch | LastTokens,
    classes: Int[np.ndarray, " prompts"],
    sites: Collection[Site],
    **options: Any,
) -> tuple[dict[Site, Array], dict[Site, Array]]:
    """Differentiate one logit of each prompt, at the last position of its row.

    Args:
        model: The model, and the devices that hold the batch.
        inputs: The batch. Any padding must come before the tokens.
        classes: For each prompt, the row of the output layer whose logit is differentiated.
        sites: Where the gradients are taken.
        options: Further arguments of `forward`, such as `capture` or `cache`.

    Returns:
        The gradients, and the values that `capture` names. Both are shaped as `forward` gives them.
    """
    config, weights = model.config.without_depth, outer_weights(model.weights)
    sharded_classes = model.shard_batch(classes.astype(np.int32))

    def chosen_logits(stream: Stream) -> Array:
        return _one_logit_per_prompt(model.mesh, config, stream, sharded_classes, weights)

    return _gradients(model, inputs, chosen_logits, sites, **options)


def log_probability_gradients(
    model: Model, inputs: PaddedBatch, answers: ScoredAnswers, sites: Collection[Site]
) -> dict[Site, Array]:
    """Differentiate the log-probability of each answer, at the positions of its prompt.

    Args:
        model: The model, and the devices that hold the batch.
        inputs: The prompts, padded on the left, and then their answers' `forced` tokens. The last
            column must hold a token.
        answers: The answers of this batch.
        sites: Where the gradients are taken.

    Returns:
        The gradients, shaped as `forward` would give the values for the prompts alone.
    """
    count, length = inputs.tokens.shape
    prompt_length = length - int(answers.offsets.max())

    def scores(stream: Stream) -> Array:
        return log_probabilities(model, stream, np.full(count, prompt_length - 1), answers)

    gradients, _ = _gradients(model, inputs, scores, sites)
    return {
        site: gradient[at_positions(site.name, slice(prompt_length))]
        for site, gradient in gradients.items()
    }


def _gradients(
    model: Model,
    inputs: PaddedBatch | LastTokens,
    scores_of: Callable[[Stream], Array],
    sites: Collection[Site],
    **options: Any,
) -> tuple[dict[Site, Array], dict[Site, Array]]:
    """Differentiate one score of each prompt, which `scores_of` reads from the last layer.

    A zero is added to the value at each site, and the scores are differentiated by these offsets.
    No prompt affects another, so one backward pass serves them all.
    """

    def scores_with(offsets: dict[Site, Array]) -> tuple[Array, dict[Site, Array]]:
        stream, captured = forward(model, inputs, offsets=offsets, **options)
        return scores_of(stream), captured

    zeros = {
        name: model.batch_of_zeros(_shape(model.config, name, inputs), np.float32)
        for name in {site.name for site in sites}
    }
    offsets = {site: zeros[site.name] for site in sites}
    scores, backward, captured = jax.vjp(scores_with, offsets, has_aux=True)
    [gradients] = backward(model.shard_batch(np.ones(scores.shape, scores.dtype)))
    return gradients, captured


def _shape(config: TransformerConfig, name: str, inputs: Any) -> tuple[int, ...]:
    if isinstance(inputs, PaddedBatch):
        return site_shape(config, name, *inputs.tokens.shape)
    return len(inputs.tokens), *state_shape(config, name, 1)


@per_device(STATIC, SPLIT, SPLIT, WHOLE)
def _one_logit_per_prompt(
    config: TransformerConfig, stream: Stream, classes: Int[Array, " prompts"], weights: Any
) -> Float[Array, " prompts"]:
    last_states = stream.reshape(len(classes), -1, config.width)[:, -1:]
    return jax.vmap(bind(config, weights).logits)(last_states, classes[:, None]).ravel()
