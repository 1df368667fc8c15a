"""Logit lens: after which layer does the residual stream hold the answer?"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.analyses.observing import Truth
from jaxfourier.cluster import to_host
from jaxfourier.models.answering import Reply
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.model import Model
from jaxfourier.models.patching import stream_sites
from jaxfourier.models.weights import bind

_TOLERANCES = np.array([0, 2, 10])


@dataclass(frozen=True)
class Lens:
    """Accuracies. Entry 0 reads the embedding, and entry i + 1 the stream after layer i."""

    exact: Float[np.ndarray, " depths"]
    within_2: Float[np.ndarray, " depths"]
    within_10: Float[np.ndarray, " depths"]


class LensObserver:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._sites = stream_sites(model.config)
        self._hits = np.zeros((len(_TOLERANCES), len(self._sites)))
        self._count = 0

    def add(self, reply: Reply, truth: Truth) -> None:
        model, states = self._model, [reply.states[site] for site in self._sites]
        top = _top_numbers(model.config, model.weights, states, model.tokenizer.number_ids)
        misses = np.abs(to_host(top) - truth.answers)[:, truth.counted]
        self._hits += (misses <= _TOLERANCES[:, None, None]).sum(axis=-1)
        self._count += misses.shape[1]

    def result(self) -> Lens:
        return Lens(*(self._hits / self._count))


@partial(jax.jit, static_argnums=0)
def _top_numbers(
    config: DecoderConfig,
    weights: dict[str, Array],
    states: list[Array],
    number_ids: Int[Array, " numbers"],
) -> Int[Array, "depths prompts"]:
    """Each state passes the final norm with its own scale, as if the model ended there."""
    decoder = bind(config, weights)
    # Prompts lead, so that each device keeps its own.
    rows = jnp.stack(states, axis=1).reshape(-1, config.width)
    logits = decoder.logits(decoder.final_norm(rows), number_ids)
    return logits.argmax(axis=-1).reshape(-1, len(states)).T
