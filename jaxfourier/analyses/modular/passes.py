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
    loss: float
    accuracy: float
    margin: float
    """The mean log odds of the answer, which still tells scores apart where the loss is 0."""


@dataclass(frozen=True)
class States:
    """Over (a, b). All but the first are at the answer position."""

    embedded: Maps
    """Every position, side by side."""
    pattern: Float[np.ndarray, "size size heads length"]
    residual: Maps
    """After attention."""
    inputs: Maps
    neurons: Maps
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
        return self._weight(HEAD)[self.circle.first]

    @cached_property
    def neuron_logit_map(self) -> Float[np.ndarray, "size neurons"]:
        """W_L."""
        return self.head @ self._weight("blocks.0.mlp_output.weight").T

    def logits(self) -> Maps:
        logits = pair_logits(self.model, self.form, self.prompts)
        return logits[:, self.circle.first].reshape((self.size,) * 3)

    def states(self, pattern: Float[np.ndarray, "heads length"] | None = None) -> States:
        """With `pattern`, every pair attends by that one."""
        hooks = {} if pattern is None else {Site("attn_pattern"): partial(_replace, pattern)}
        model, pairs = self.model, self.size**2
        batch = one_batch(model, self.prompts)
        stream, captured = forward(model, batch, _CAPTURED, hooks=hooks, answers_only=True)
        logits, embedded, attention, attended, inputs, neurons = (
            np.asarray(value).reshape(len(stream), -1)[:pairs].reshape(self.size, self.size, -1)
            for value in (unembed(model, stream), *(captured[Site(name)] for name in _CAPTURED))
        )
        return States(
            embedded=embedded,
            pattern=attention.reshape(self.size, self.size, model.config.heads, -1),
            residual=embedded[..., -model.config.width :] + attended,
            inputs=inputs,
            neurons=neurons,
            logits=logits[..., self.circle.first],
        )

    def written(self, neurons: Maps) -> Maps:
        """What these neurons add to the logits."""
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
    """The logit of "=" is dropped."""
    every = compiled_logits(model.config, form, model.weights_on_one_device, prompts)
    logits = np.asarray(every)[:, : model.modulus]
    if not np.isfinite(logits).all():
        raise Unanalysable(f"The logits of {model.name} overflow, so it cannot be analysed.")
    return logits


def sums(size: int) -> Int[np.ndarray, "size size"]:
    return np.add.outer(np.arange(size), np.arange(size)) % size


def score(logits: Logits, where: Bool[np.ndarray, "size size"] | None = None) -> Score:
    return score_answers(logits, sums(len(logits)), where)


def score_answers(logits: Any, answers: np.ndarray, where: np.ndarray | None = None) -> Score:
    odds, hits = jax.device_get(_odds_and_hits(logits, answers))
    if where is not None:
        odds, hits = odds[where], hits[where]
    return score_of(odds, hits)


def score_of(odds: Float[np.ndarray, "*pairs"], hits: Bool[np.ndarray, "*pairs"]) -> Score:
    """From the log odds against each answer, and whether it is ranked first."""
    odds = odds.astype(np.float64)
    return Score(float(np.logaddexp(0, odds).mean()), float(hits.mean()), float(-odds.mean()))


@jax.jit
def _odds_and_hits(logits: Array, answers: Array) -> tuple[Array, Array]:
    return log_odds_against(logits, answers), logits.argmax(axis=-1) == answers


def _replace(mean: Float[np.ndarray, "heads length"], pattern: Array) -> Array:
    return jnp.zeros_like(pattern) + mean[:, None].astype(pattern.dtype)
