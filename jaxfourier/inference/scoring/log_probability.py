"""The log-probability of answers of several tokens, for patching and for gradients.

Answers are scored with teacher forcing: the model reads the prompt and then the answer itself, so
each answer token is predicted from the right ones before it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.inference.forward import logits_of
from jaxfourier.inference.model import SPLIT, STATIC, WHOLE, Model, per_device
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import outer_weights
from jaxfourier.tasks.answer_formats import AnyText, SeveralTokens
from jaxfourier.tasks.encodings.base import Targets
from jaxfourier.tasks.tokenizer import PADDING, indices_in, last_positions

# The logits of only this many positions exist at a time, since a vocabulary may be large.
_POSITIONS_AT_ONCE = 256


class ScoredAnswers(NamedTuple):
    """What the model reads after each prompt, and which of its predictions are scored."""

    forced: Int[np.ndarray, "prompts forced"]
    """The answer's tokens before the last one that is scored, padded on the right."""
    offsets: Int[np.ndarray, "prompts positions"]
    """The positions whose predictions are scored, counted from the prompt's last token."""
    classes: Int[np.ndarray, "prompts targets"]
    """The right class of each softmax, or PADDING if it is not scored. A position has one softmax,
    or with FoNE one for each place."""
    softmax_tokens: Int[np.ndarray, " classes"] | None = None
    """The tokens that a softmax is over. None stands for the whole output layer."""

    @property
    def is_scored(self) -> Bool[np.ndarray, " prompts"]:
        """False for an answer that has no token at the chosen place."""
        return (self.classes != PADDING).any(axis=1)

    def take(self, rows: Int[np.ndarray, " chosen"]) -> "ScoredAnswers":
        return ScoredAnswers(
            self.forced[rows], self.offsets[rows], self.classes[rows], self.softmax_tokens
        )


def scored_answers(
    model: Model, answer_format: SeveralTokens, answers: Sequence[Any], place: int | None
) -> ScoredAnswers:
    """Prepare to score each whole answer, or only its token at `place`.

    A model that was trained here on such answers is scored as in its training: with the end mark,
    and with the softmax of its `train.head`. Any other model may follow its answer with any token,
    so it is scored without an end mark, and over the whole vocabulary.
    """
    _, targets = answer_format.encode(np.array(answers, object))
    assert targets is not None
    columns = np.arange(targets.shape[1])
    if not model.tokenizer.is_autoregressive:
        if place is not None:
            model.tokenizer.number_classes(place)  # Refuses a place that the output layer lacks.
            targets = np.where(columns == place, targets, PADDING)
        return ScoredAnswers(targets[:, :0], np.zeros((len(targets), 1), int), targets)

    trained_format = model.answer_format
    is_trained = type(trained_format) is type(answer_format)
    if place is None:
        counts = (targets != PADDING).sum(axis=1) - (0 if is_trained else 1)
        indices = np.where(columns < counts[:, None], columns, PADDING)[:, : max(1, counts.max())]
    else:
        indices = _indices_at(answer_format, targets, place)[:, None]
    offsets = indices.clip(0)
    tokens = np.where(indices == PADDING, PADDING, np.take_along_axis(targets, offsets, axis=1))
    forced = np.where(columns < offsets.max(axis=1)[:, None], targets, PADDING)[:, : offsets.max()]
    if is_trained and trained_format and model.training and model.training.head == "numbers":
        softmax_tokens = np.union1d(trained_format.tokens, tokens[tokens != PADDING])
        return ScoredAnswers(forced, offsets, indices_in(softmax_tokens, tokens), softmax_tokens)
    return ScoredAnswers(forced, offsets, tokens)


def log_probabilities(
    model: Model,
    stream: Float[Array, "prompts length width"],
    prompt_ends: Int[np.ndarray, " prompts"],
    answers: ScoredAnswers,
) -> Float[Array, " prompts"]:
    """Return each answer's log-probability. This is differentiable.

    Args:
        model: The model, and the devices that hold the batch.
        stream: The last layer's residual stream over each prompt and its `forced` tokens.
        prompt_ends: The position of each prompt's last token.
        answers: The answers of this batch.
    """
    positions, classes = model.shard_batch(
        (
            (prompt_ends[:, None] + answers.offsets).astype(np.int32),
            answers.classes.astype(np.int32),
        )
    )
    config, weights = model.config.without_depth, outer_weights(model.weights)
    return _log_probabilities(
        model.mesh, config, stream, positions, classes, weights, answers.softmax_tokens
    )


def _indices_at(
    answer_format: SeveralTokens, targets: Targets, place: int
) -> Int[np.ndarray, " prompts"]:
    """Return the index of each answer's token at this place, or PADDING if it has none."""
    if isinstance(answer_format, AnyText):  # Its tokens need not include those of these answers.
        answer_format = replace(answer_format, tokens=np.unique(targets[targets != PADDING]))
    # After a prompt of one token, the last position is the number of earlier answer tokens.
    prompts, classes = answer_format.at_place(np.zeros((len(targets), 1), int), targets, place)
    return np.where(classes == PADDING, PADDING, last_positions(prompts))


@per_device(STATIC, SPLIT, SPLIT, SPLIT, WHOLE, WHOLE)
def _log_probabilities(
    config: TransformerConfig,
    stream: Float[Array, "prompts length width"],
    positions: Int[Array, "prompts positions"],
    classes: Int[Array, "prompts targets"],
    weights: Any,
    softmax_tokens: Int[Array, " classes"] | None,
) -> Float[Array, " prompts"]:
    def at_one_position(inputs: tuple[Array, Array]) -> Array:
        state, right = inputs
        logits = logits_of(config, state, weights, softmax_tokens).reshape(len(right), -1)
        chosen = jax.nn.log_softmax(logits)[jnp.arange(len(right)), right]
        return jnp.where(right == PADDING, 0, chosen).sum()

    states = jnp.take_along_axis(stream, positions[..., None], axis=1).reshape(positions.size, -1)
    by_position = jax.lax.map(
        at_one_position,
        (states, classes.reshape(positions.size, -1)),
        batch_size=min(positions.size, _POSITIONS_AT_ONCE),
    )
    return by_position.reshape(positions.shape).sum(axis=1)
