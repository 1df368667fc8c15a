"""Patches the paths from some senders to some receivers that pass through no other attention head.

The method follows Wang et al., "Interpretability in the Wild".
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.circuits.graph import EMBED, Graph
from jaxfourier.analyses.circuits.passes import (
    DENOISE,
    Activations,
    Passes,
    ScoredPrompts,
    swapped_to_denoise,
)
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import InputError
from jaxfourier.inference.batching import PaddedBatch
from jaxfourier.inference.forward import start_at


class PathPatching(Result[None]):
    """What patching the paths from the senders to the receivers does to the metric.

    Attributes:
        effect: The mean change of the metric when all the senders are patched together.
        share: That effect as a share of the way from the unpatched prompts' metric to that of
            their partners.
        by_sender: (senders,): the effect of each sender alone.
        senders, receivers: Their names. A sender that comes after all receivers is left out.
        clean, corrupt: The mean metric without a patch.
        prompts: The number of pairs of prompts.
        direction, metric_name: Which prompts were patched, and what was measured.
    """

    effect: float
    share: float
    by_sender: Float[np.ndarray, " senders"]
    senders: list[str]
    receivers: list[str]
    clean: float
    corrupt: float
    prompts: int
    direction: str
    metric_name: str

    def to_frame(self) -> pd.DataFrame:
        """Return each sender's effect and share. If there are several, the last row is "all"."""
        effects = dict(zip(self.senders, self.by_sender, strict=True))
        effects |= {"all": self.effect} if len(self.senders) > 1 else {}
        frame = pd.DataFrame(effects.items(), columns=["sender", "effect"])
        gap = (self.clean - self.corrupt) * (1 if self.direction == DENOISE else -1)
        return frame.assign(share=frame.effect / (gap or np.nan))


def patch_paths(
    prompts: ScoredPrompts, senders: object, receivers: object, direction: str
) -> PathPatching:
    """Measure the effect of all the senders together, and of each alone."""
    graph = prompts.graph
    is_receiver = graph.choose_receivers(receivers)
    is_sender = graph.choose_senders(senders) & graph.edges[:, is_receiver].any(axis=1)
    if not is_sender.any():
        raise InputError(
            f"There is no path from {senders!r:.80} to {receivers!r:.80}. A sender must come "
            "before a receiver."
        )
    alone = np.eye(len(is_sender), dtype=bool)[is_sender]
    choices = [*alone, is_sender] if len(alone) > 1 else [is_sender]
    vectors = 2 * len(graph.senders) + len(graph.receivers)
    totals = np.zeros(2 + len(choices))
    for batch in prompts.batches("Path patching", 2 + 2 * len(choices), vectors):
        base, source = swapped_to_denoise(direction, batch.clean, batch.corrupt)
        base_total, unpatched = batch.run(base, {*graph.sender_sites, "resid"})
        source_total, sources = batch.run(source, graph.sender_sites)
        patched = [
            _patched_total(batch, base, graph, unpatched, sources, chosen, is_receiver)
            for chosen in choices
        ]
        totals += jax.device_get([base_total, source_total, *patched])

    base_mean, source_mean, *patched_means = prompts.mean(totals).tolist()
    effects = np.array(patched_means) - base_mean
    clean, corrupt = swapped_to_denoise(direction, base_mean, source_mean)
    return PathPatching(
        effect=float(effects[-1]),
        share=float(effects[-1] / ((source_mean - base_mean) or np.nan)),
        by_sender=effects[: len(alone)],
        senders=np.array(graph.senders)[is_sender].tolist(),
        receivers=np.array(graph.receivers)[is_receiver].tolist(),
        clean=clean,
        corrupt=corrupt,
        prompts=len(prompts),
        direction=direction,
        metric_name=prompts.metric.name,
    )


def _patched_total(
    batch: Passes,
    base: PaddedBatch,
    graph: Graph,
    unpatched: Activations,
    sources: Activations,
    is_sender: Bool[np.ndarray, " senders"],
    is_receiver: Bool[np.ndarray, " receivers"],
) -> Float[Array, ""]:
    """Record what the receivers get from the patched senders, and run again with only that."""
    sending = [site for site, nodes in graph.sender_sites.items() if is_sender[nodes].any()]
    receiving = [site for site, nodes in graph.receiver_sites.items() if is_receiver[nodes].any()]
    hooks = {
        site: partial(_chosen_or_held, is_sender[nodes], sources[site], unpatched[site])
        for site, nodes in graph.sender_sites.items()
        if site in sending or site.name == "head_out"
    }
    first_layer = min(sending[0].layer, receiving[0].layer)
    start = None if sending[0].name == EMBED else start_at(first_layer, unpatched)
    _, received = batch.forward(base, receiving, hooks=hooks, start=start)
    hooks = {
        site: partial(_chosen, is_receiver[graph.receiver_sites[site]], received[site])
        for site in receiving
    }
    return batch.run(base, hooks=hooks, start=start_at(receiving[0].layer, unpatched))[0]


@jax.jit
def _chosen(is_chosen: Bool[Array, " nodes"], source: Array, value: Array) -> Array:
    return jnp.where(is_chosen[:, None], source, value)


def _chosen_or_held(is_chosen: np.ndarray, source: Array, held: Array, _value: Array) -> Array:
    return _chosen(is_chosen, source, held)
