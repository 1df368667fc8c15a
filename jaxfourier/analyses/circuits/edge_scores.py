"""Scores every edge by attribution patching: EAP (Syed et al.) and EAP-IG (Hanna et al.)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float
from scipy import stats

from jaxfourier.analyses.circuits.graph import EMBED, Graph
from jaxfourier.analyses.circuits.passes import Passes, ScoredPrompts, SenderOutputs, by_node
from jaxfourier.devices import to_host
from jaxfourier.inference.forward import Start
from jaxfourier.inference.running import require_memory
from jaxfourier.models.context import Site

Scores = Float[np.ndarray, "senders receivers"]


def score_edges(prompts: ScoredPrompts, steps: int) -> tuple[Scores, float, float, float]:
    """Return the scores, the clean and the corrupt metric, and the standard error of their gap."""
    graph = prompts.graph
    senders, receivers = len(graph.senders), len(graph.receivers)
    require_memory("The scores of the edges", 8 * senders * receivers)
    scores, metrics = np.zeros((senders, receivers)), []
    for batch in prompts.batches("Edge attribution", 2 + steps, 3 * senders + 3 * receivers):
        clean_stream, clean = batch.forward(batch.clean, graph.sender_sites)
        corrupt_stream, corrupt = batch.forward(batch.corrupt, graph.sender_sites)
        embeddings = corrupt[Site(EMBED)], clean[Site(EMBED)]
        shapes = _receiver_shapes(graph, clean)
        differences = _differences(list(clean.values()), list(corrupt.values()))
        del clean, corrupt
        # Plain EAP takes the gradient on the clean prompt, and EAP-IG on the way there.
        fractions = [1.0] if steps == 1 else (np.arange(steps) / steps).tolist()
        gradients = _summed_gradients(batch, shapes, embeddings, fractions)
        # All the work is queued before any result is read, so that an accelerator stays busy.
        products = [_products(differences, gradients.pop(site)) for site in graph.receiver_sites]
        for columns, product in zip(graph.receiver_sites.values(), products, strict=True):
            scores[:, columns] += to_host(product) / steps
        metrics.append([batch.values(clean_stream), batch.values(corrupt_stream)])
    by_prompt = np.concatenate(metrics, axis=1)
    clean_mean, corrupt_mean = prompts.mean(by_prompt.sum(axis=1)).tolist()
    # A single pair says nothing about the spread, so its gap is taken as it is.
    gap_error = stats.sem(by_prompt[0] - by_prompt[1]) if len(prompts) > 1 else 0
    return (
        prompts.mean(np.where(graph.edges, scores, 0)),
        clean_mean,
        corrupt_mean,
        float(gap_error),
    )


def _receiver_shapes(graph: Graph, outputs: dict[Site, Array]) -> dict[Site, tuple[int, ...]]:
    """Return the shape at each receiver's site, from the senders' outputs in one pass."""
    every_position = outputs[Site(EMBED)].shape[:2]
    shapes = {}
    for site in graph.receiver_sites:
        is_module = site.name in ("mlp_in", "resid")
        shape = outputs[Site("mlp_out" if is_module else "head_out", site.layer)].shape
        is_attended = site.name in ("key_in", "value_in")
        shapes[site] = (*every_position, *shape[2:]) if is_attended else shape
    return shapes


def _summed_gradients(
    batch: Passes,
    shapes: dict[Site, tuple[int, ...]],
    embeddings: tuple[Array, Array],
    fractions: list[float],
) -> dict[Site, Array]:
    """Sum the metric's gradients over embeddings that lie between the corrupt and the clean."""
    zeros = {
        shape: batch.model.batch_of_zeros(shape, embeddings[0].dtype)
        for shape in set(shapes.values())
    }
    offsets = {site: zeros[shape] for site, shape in shapes.items()}

    def metric(offsets: dict[Site, Array], embedding: Array) -> Array:
        return batch.run(batch.clean, start=Start(0, embedding), offsets=offsets)[0]

    # Differentiating takes the host longer than a pass takes a GPU, so it is done only once. Unlike
    # `jax.jit`, this keeps the layers' own programs, and compile time does not grow with depth.
    gradients_of = jaxpr_as_fun(jax.make_jaxpr(jax.grad(metric))(offsets, embeddings[0]))
    flat_offsets, structure = jax.tree.flatten(offsets)
    total: list[Array] = []
    for step, fraction in enumerate(fractions):
        gradients = gradients_of(*flat_offsets, _between(*embeddings, fraction))
        total = _add(total, gradients) if total else gradients
        del gradients
        if step:  # Tracing has counted the first pass.
            batch.count_pass()
    return jax.tree.unflatten(structure, total)


@jax.jit
def _between(corrupt: Array, clean: Array, fraction: float) -> Array:
    return corrupt + fraction * (clean - corrupt)


@partial(jax.jit, donate_argnums=0)
def _add(total: list[Array], gradients: list[Array]) -> list[Array]:
    return jax.tree.map(jnp.add, total, gradients)


@jax.jit
def _differences(clean: list[Array], corrupt: list[Array]) -> SenderOutputs:
    length = clean[0].shape[1]
    pairs = zip(clean, corrupt, strict=True)
    return jnp.concatenate([by_node(first - second, length) for first, second in pairs], axis=2)


@jax.jit
def _products(differences: SenderOutputs, gradient: Array) -> Float[Array, "senders nodes"]:
    by_receiver = by_node(gradient, differences.shape[1])
    # Summing over the tokens afterwards spares the compiler from transposing the large arrays.
    products = jnp.einsum("plsw,plrw->plsr", differences, by_receiver, precision="highest")
    return products.sum(axis=(0, 1))
