"""Runs a modular model on every pair, and scores logits."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.errors import Unanalysable
from jaxfourier.inference.batching import one_batch
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.models.grokking.tabled import compiled_logits
from jaxfourier.models.loss import log_odds_against
from jaxfourier.models.weights import EMBEDDING, HEAD
from jaxfourier.tasks import modular
from jaxfourier.tasks.modular import Circle, Form

_CAPTURED = ("embed", "attn_pattern", "attn_out", "neuron_inputs", "neurons")

Logits = Float[np.ndarray | Array, "size size size"]
Maps = Float[np.ndarray, "size size features"]


@dataclass(frozen=True)
class Score:
    """The loss, accuracy and margin of a set of logits."""

    loss: float
    """The mean cross-entropy of the correct answer."""
    accuracy: float
    """The share of pairs whose correct answer is ranked first."""
    margin: float
    """The mean log odds of the correct answer. It still tells scores apart when the loss is 0."""


@dataclass(frozen=True)
class States:
    """The activations for every pair (a, b). All but `embedded` are at the answer position."""

    embedded: Maps
    """The embeddings of all positions, concatenated."""
    pattern: Float[np.ndarray, "size size heads length"]
    """The attention pattern."""
    residual: Maps
    """The residual stream after attention."""
    inputs: Maps
    """The MLP neurons before the activation function."""
    neurons: Maps
    """The MLP neurons after the activation function."""
    logits: Maps


@dataclass(frozen=True)
class CircleModel:
    """A model whose operands and answers are numbered around the circle."""

    model: Model
    form: Form
    circle: Circle

    @property
    def size(self) -> int:
        return self.circle.size

    @property
    def embedding(self) -> Float[np.ndarray, "size width"]:
        return self._weight(EMBEDDING)[self.circle.first]

    @property
    def head(self) -> Float[np.ndarray, "size width"]:
        """The weights of the output layer, in the order of the circle."""
        return self._weight(HEAD)[self.circle.first]

    @cached_property
    def neuron_logit_map(self) -> Float[np.ndarray, "size neurons"]:
        """W_L, the product of the output layer and the MLP's output matrix."""
        return self.head @ self._weight("blocks.0.mlp_output.weight").T

    def logits(self) -> Maps:
        logits = pair_logits(self.model, self.form, self.prompts)
        return logits[:, self.circle.first].reshape((self.size,) * 3)

    def states(self, pattern: Float[np.ndarray, "heads length"] | None = None) -> States:
        """Return the activations of all pairs. If given, `pattern` replaces their attention."""
        hooks = {} if pattern is None else {Site("attn_pattern"): partial(_fixed_pattern, pattern)}
        model, pairs = self.model, self.size**2
        batch = one_batch(model, self.prompts)
        final_state, captured = forward(model, batch, _CAPTURED, hooks=hooks, answers_only=True)
        logits, embedded, attention, attention_output, inputs, neurons = (
            np.asarray(value)
            .reshape(len(final_state), -1)[:pairs]
            .reshape(self.size, self.size, -1)
            for value in (
                unembed(model, final_state),
                *(captured[Site(name)] for name in _CAPTURED),
            )
        )
        return States(
            embedded=embedded,
            pattern=attention.reshape(self.size, self.size, model.config.heads, -1),
            residual=embedded[..., -model.config.width :] + attention_output,
            inputs=inputs,
            neurons=neurons,
            logits=logits[..., self.circle.first],
        )

    def neuron_logits(self, neurons: Maps) -> Maps:
        """Return what these neuron activations add to the logits."""
        flat = neurons.reshape(self.size**2, -1) @ self.neuron_logit_map.T.astype(neurons.dtype)
        return flat.reshape((self.size,) * 3)

    @cached_property
    def prompts(self) -> Int[np.ndarray, "pairs length"]:
        pairs = modular.all_pairs(self.circle.first, self.circle.second)
        return modular.prompts_of(self.form, pairs, self.model.config.vocabulary - 1)

    def _weight(self, name: str) -> np.ndarray:
        return np.asarray(self.model.weights_on_one_device[name], np.float64)


def pair_logits(
    model: Model, form: Form, prompts: Int[np.ndarray, "pairs length"]
) -> Float[np.ndarray, "pairs numbers"]:
    """Return the logits of the numbers for each prompt. The logit of "=" is dropped."""
    all_logits = compiled_logits(model.config, form, model.weights_on_one_device, prompts)
    logits = np.asarray(all_logits)[:, : model.modulus]
    if not np.isfinite(logits).all():
        raise Unanalysable(f"The logits of {model.name} overflow, so it cannot be analysed.")
    return logits


def sum_table(size: int) -> Int[np.ndarray, "size size"]:
    """Return (a + b) mod size for every pair (a, b)."""
    return np.add.outer(np.arange(size), np.arange(size)) % size


def score(logits: Logits, where: Bool[np.ndarray, "size size"] | None = None) -> Score:
    """Score the logits against a + b, on the pairs in the mask `where` or else on all pairs."""
    return score_answers(logits, sum_table(len(logits)), where)


def score_answers(logits: Any, answers: np.ndarray, where: np.ndarray | None = None) -> Score:
    """Score the logits against the given answers, on the mask `where` or else on all of them."""
    odds, hits = jax.device_get(_odds_and_hits(logits, answers))
    if where is not None:
        odds, hits = odds[where], hits[where]
    return score_of(odds, hits)


def score_of(odds: Float[np.ndarray, "*pairs"], hits: Bool[np.ndarray, "*pairs"]) -> Score:
    """Build a score from the log odds against each answer, and whether it is ranked first."""
    odds = odds.astype(np.float64)
    return Score(float(np.logaddexp(0, odds).mean()), float(hits.mean()), float(-odds.mean()))


@jax.jit
def _odds_and_hits(logits: Array, answers: Array) -> tuple[Array, Array]:
    return log_odds_against(logits, answers), logits.argmax(axis=-1) == answers


def _fixed_pattern(mean: Float[np.ndarray, "heads length"], pattern: Array) -> Array:
    return jnp.zeros_like(pattern) + mean[:, None].astype(pattern.dtype)
