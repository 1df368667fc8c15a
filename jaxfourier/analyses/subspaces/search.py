"""Learns a subspace in which copying a state from a source problem changes one variable."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.subspaces.variables import NO_ANSWER
from jaxfourier.devices import to_host
from jaxfourier.errors import Unanalysable
from jaxfourier.fourier.projection import random_directions
from jaxfourier.inference.forward import Start, forward, start_at, unembed
from jaxfourier.inference.model import Model
from jaxfourier.inference.running import require_memory
from jaxfourier.inference.suffixes import SuffixBatch, suffix_batches
from jaxfourier.models.context import Site
from jaxfourier.tasks.tokenizer import Prompts

_BATCH_PROMPTS = 128
_BATCH_TOKENS = 1_024
# Adam's steps are about this share of the basis's entries, whatever the width.
_RELATIVE_RATE = 0.3

Basis = Float[np.ndarray, "rank units"]


class Interchanges(NamedTuple):
    """Several draws of a source for each problem, and the answers that should follow."""

    sources: Int[np.ndarray, "draws problems"]
    answers: Int[np.ndarray, "draws problems"]
    """NO_ANSWER marks a draw that is left out."""


class _Batch(NamedTuple):
    suffixes: SuffixBatch
    start: Start | None
    is_position: Bool[np.ndarray, "prompts length"]


class Intervener:
    """Holds some problems, read up to one site, and copies a subspace of states between them."""

    def __init__(
        self, model: Model, prompts: Prompts, site: Site, positions: Int[np.ndarray, " problems"]
    ) -> None:
        """`positions` count from the end of each prompt, so they are negative."""
        self._model, self._site = model, site
        config, length = model.config, int(-positions.min())
        cached = 2 * config.layers * config.key_width * prompts.shape[1]
        require_memory("The cached prompts", len(prompts) * (cached + length * config.width))
        size = min(_BATCH_PROMPTS, _BATCH_TOKENS / length) / model.mesh.size
        self._batches, states, order = [], [], []
        for batch in suffix_batches(model, [prompts], length, math.ceil(size)):
            wanted = site, Site("resid", site.layer - 1)
            _, captured = forward(model, batch.versions[0], wanted, cache=batch.cache)
            is_position = np.arange(-length, 0) == positions[batch.filled_indices, None]
            self._batches.append(_Batch(batch, start_at(site.layer, captured), is_position))
            states.append(to_host(captured[site])[is_position][: len(batch.indices)])
            order.append(batch.indices)
        self.states = np.concatenate(states)[np.argsort(np.concatenate(order))]
        """Each problem's value at the site and its position."""
        if not np.isfinite(self.states).all():
            raise Unanalysable(f"{model.name} has states that are not finite.")

    def learn(self, draws: Interchanges, rank: int, steps: int, seed: int) -> Basis:
        """Return the orthonormal basis that Adam finds, by the cross-entropy of the new answers."""
        units = self.states.shape[1]
        matrix = jnp.asarray(random_directions(rank, units, seed), jnp.float32)
        state = optax.scale_by_adam().init(matrix)
        random = np.random.RandomState(seed)
        progress = Progress(f"Searching for a subspace in {self._model.name}", steps)

        def loss(matrix: Array, batch: _Batch, draw: int) -> Array:
            answers = draws.answers[draw, batch.suffixes.filled_indices]
            return _cross_entropy(self._logits(batch, matrix, draws.sources[draw]), answers)

        for step in range(steps):
            batch = self._batches[random.randint(len(self._batches))]
            gradient = jax.grad(loss)(matrix, batch, random.randint(len(draws.sources)))
            rate = _RELATIVE_RATE / math.sqrt(units) * (1 - step / steps)
            matrix, state = _adam_step(matrix, gradient, state, rate)
            progress.advance(1)
        return to_host(_orthonormal(matrix))

    def predict(
        self, basis: Basis, sources: Int[np.ndarray, " problems"]
    ) -> Int[np.ndarray, " problems"]:
        """Return each problem's likeliest class, with this subspace copied from its source."""
        predictions = np.empty(len(sources), int)
        for batch in self._batches:
            indices = batch.suffixes.indices
            logits = to_host(self._logits(batch, jnp.asarray(basis, jnp.float32), sources))
            predictions[indices] = logits[: len(indices), -1].argmax(axis=-1)
        return predictions

    def _logits(self, batch: _Batch, matrix: Array, sources: np.ndarray) -> Array:
        model, suffixes = self._model, batch.suffixes
        source_states = self.states[sources[suffixes.filled_indices]]
        hooks = {self._site: partial(_interchange, matrix, source_states, batch.is_position)}
        stream, _ = forward(
            model,
            suffixes.versions[0],
            hooks=hooks,
            cache=suffixes.cache,
            start=batch.start,
        )
        return unembed(model, stream[:, -1:], model.number_classes)


def _orthonormal(matrix: Float[Array, "rank units"]) -> Float[Array, "rank units"]:
    return jnp.linalg.qr(matrix.T).Q.T


@jax.jit
def _interchange(
    matrix: Float[Array, "rank units"],
    sources: Float[Array, "prompts units"],
    is_position: Bool[Array, "prompts length"],
    value: Float[Array, "prompts length units"],
) -> Float[Array, "prompts length units"]:
    with jax.default_matmul_precision("highest"):
        basis = _orthonormal(matrix)
        change = (sources[:, None] - value) @ basis.T @ basis
    return value + jnp.where(is_position[..., None], change, 0)


@jax.jit
def _cross_entropy(
    logits: Float[Array, "prompts 1 classes"], answers: Int[Array, " prompts"]
) -> Float[Array, ""]:
    is_counted = answers != NO_ANSWER
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, 0], answers.clip(0))
    return jnp.where(is_counted, losses, 0).sum() / is_counted.sum().clip(1)


@jax.jit
def _adam_step(
    matrix: Array, gradient: Array, state: optax.OptState, rate: float
) -> tuple[Array, optax.OptState]:
    update, state = optax.scale_by_adam().update(gradient, state)
    return matrix - rate * update, state
