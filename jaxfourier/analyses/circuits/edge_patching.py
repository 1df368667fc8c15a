"""Runs a model with only a circuit's edges. Every other edge carries its corrupt value."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfourier.analyses.circuits.graph import EMBED, Edges, Graph
from jaxfourier.analyses.circuits.passes import (
    ScoredPrompts,
    SenderOutputs,
    aligned,
    by_node,
)
from jaxfourier.models.context import Site
from jaxfourier.models.sites import Hook


def circuit_metrics(
    prompts: ScoredPrompts, circuits: Sequence[Edges]
) -> Float[np.ndarray, " circuits"]:
    """Return the mean metric on the clean prompts, with each circuit's edges alone left intact."""
    graph = prompts.graph
    vectors = 3 * len(graph.senders) + 8 * graph.config.heads
    totals = np.zeros(len(circuits))
    for batch in prompts.batches("Running circuits", 1 + len(circuits), vectors):
        _, corrupt = batch.forward(batch.corrupt, graph.sender_sites)
        for index, edges in enumerate(circuits):
            hooks = _EdgePatch(graph, corrupt, graph.edges & ~edges).hooks()
            totals[index] += float(batch.run(batch.clean, hooks=hooks)[0])
    return prompts.mean(totals)


class _EdgePatch:
    """The hooks for one pass in which some edges carry their senders' corrupt outputs.

    As the pass goes, it notes how far each sender is from its corrupt output. A receiver's input
    is then moved by the sum of those differences over its patched edges.
    """

    def __init__(self, graph: Graph, corrupt: dict[Site, Array], patched: Edges) -> None:
        self._graph, self._corrupt, self._patched = graph, corrupt, patched
        self._differences = _no_differences(corrupt[Site(EMBED)], len(graph.senders))

    def hooks(self) -> dict[Site, Hook]:
        return {site: partial(self._send, site) for site in self._graph.sender_sites} | {
            site: partial(self._receive, site) for site in self._graph.receiver_sites
        }

    def _send(self, site: Site, value: Array) -> Array:
        first = self._graph.sender_sites[site].start
        self._differences = _with_difference(self._differences, first, self._corrupt[site], value)
        return value

    def _receive(self, site: Site, value: Array) -> Array:
        patched = self._patched[:, self._graph.receiver_sites[site]]
        return _moved(value, self._differences, patched.astype(value.dtype))


@partial(jax.jit, static_argnums=1)
def _no_differences(embedding: Array, senders: int) -> SenderOutputs:
    return jnp.zeros_like(embedding)[:, :, None].repeat(senders, axis=2)


@partial(jax.jit, donate_argnums=0)
def _with_difference(
    differences: SenderOutputs, first: int, corrupt: Array, value: Array
) -> SenderOutputs:
    new = by_node(corrupt - value, differences.shape[1])
    return jax.lax.dynamic_update_slice_in_dim(differences, new, first, axis=2)


@jax.jit
def _moved(
    value: Array, differences: SenderOutputs, patched: Float[Array, "senders receivers"]
) -> Array:
    differences = aligned(differences, value)
    # With a copy of the small matrix for each token, the compiler need not transpose the large one.
    by_token = jnp.broadcast_to(patched.T, (*value.shape[:2], *patched.T.shape))
    return value + jnp.matmul(by_token, differences, precision="highest").reshape(value.shape)
