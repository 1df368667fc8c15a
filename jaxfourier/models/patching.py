"""Activation patching: read or replace the value at one site and position of each prompt.

Prompts are padded and not packed, since a shared row could not take a value for each.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.cluster import to_host
from jaxfourier.models import answering
from jaxfourier.models.attention import Earlier, answer_rows
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.model import Model
from jaxfourier.models.sites import Site
from jaxfourier.models.weights import bind
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import Rows
from jaxfourier.tasks.tokenizer import Prompts

# These have one shape, so one program serves them all.
_STREAM = ("embed", "attn_out", "mlp_out", "resid")
_MAX_BATCH_PROMPTS = 128
_MAX_BATCH_TOKENS = 4_096

Positions = Int[np.ndarray, " prompts"] | int


class _Inputs(NamedTuple):
    rows: Rows
    positions: Int[np.ndarray | Array, " prompts"]
    states: Float[np.ndarray | Array, "prompts ..."]
    preamble: Earlier | None


class Patcher:
    def __init__(self, model: Model, usual_count: int, preamble: Sequence[int] = ()) -> None:
        """Prompts go in batches of about `usual_count`, so that all calls share a compilation."""
        self._model, self._usual_count = model, usual_count
        self._preamble = answering.read_preamble(model, preamble)

    def states(
        self, prompts: Prompts, sites: Sequence[Site], positions: Positions
    ) -> dict[Site, np.ndarray]:
        """The sites have one name, or are all among those that make up the residual stream."""
        _, states = self._run(prompts, sites, positions, None)
        return {site: states[:, at] for at, site in enumerate(sites)}

    def logits(
        self, prompts: Prompts, site: Site, positions: Positions, states: np.ndarray | None
    ) -> Float[np.ndarray, "prompts numbers"]:
        """With `states` in place of the site's values, or with None, as they are."""
        return self._run(prompts, [site], positions, states)[0]

    def _run(
        self,
        prompts: Prompts,
        wanted: Sequence[Site],
        positions: Positions,
        states: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        model, (count, length) = self._model, prompts.shape
        sites, chosen = _sites(model.config, wanted[0].name), None if states is None else wanted[0]
        columns = [sites.index(site) for site in wanted]
        devices, shape = model.mesh.size, state_shape(model.config, sites[0].name, length)
        most = min(_MAX_BATCH_PROMPTS, _MAX_BATCH_TOKENS // length, self._usual_count)
        size = devices * max(1, math.ceil(most / devices))
        values = np.broadcast_to(0 if states is None else states, (count, *shape))
        places = np.broadcast_to(positions, count).astype(np.int32)
        common = (
            model.weights,
            np.array([site == chosen for site in sites]),
            model.tokenizer.number_ids,
        )
        results = []
        for start in range(0, count, size):
            at = np.minimum(np.arange(start, start + size), count - 1)
            trees = packing.pad(prompts[at].reshape(devices, -1, length))
            rows = Rows(*(np.concatenate(field) for field in trees))
            own = model.shared_out((rows, places[at], values[at].astype(np.float32)))
            inputs = _Inputs(own[0], own[1], own[2], self._preamble)
            logits, read = _patched(model.config, model.mesh, sites, inputs, *common)
            results.append((to_host(logits), to_host(read)[:, columns]))
        logits, read = (np.concatenate(parts)[:count] for parts in zip(*results, strict=True))
        return logits, read


def state_shape(config: DecoderConfig, name: str, length: int) -> tuple[int, ...]:
    """At one position."""
    if name == "attn_pattern":
        return config.heads, length
    widths = dict.fromkeys(("neuron_inputs", "neurons"), config.mlp_width)
    widths |= {"key": config.key_width, "value": config.key_width, "heads": config.query_width}
    return (widths.get(name, config.width),)


def stream_sites(config: DecoderConfig) -> list[Site]:
    """The residual stream at the start, and after each layer."""
    return [Site("embed"), *(Site("resid", layer) for layer in range(config.layers))]


def _sites(config: DecoderConfig, name: str) -> tuple[Site, ...]:
    names = _STREAM if name in _STREAM else (name,)
    return tuple(
        Site(each, layer)
        for each in names
        for layer in range(1 if each == "embed" else config.layers)
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _patched(
    config: DecoderConfig,
    mesh: Mesh,
    sites: tuple[Site, ...],
    inputs: _Inputs,
    weights: dict[str, Array],
    is_chosen: Bool[Array, " sites"],
    number_ids: Int[Array, " numbers"],
) -> tuple[Float[Array, "prompts numbers"], Float[Array, "prompts sites ..."]]:
    def on_device(
        inputs: _Inputs, weights: dict[str, Array], is_chosen: Array, number_ids: Array
    ) -> tuple[Array, Array]:
        rows, positions, states, preamble = inputs
        own = jnp.arange(len(positions))
        is_pattern = sites[0].name == "attn_pattern"
        place = (own, slice(None), positions) if is_pattern else (rows.paths[own, positions],)

        def put(applies: Array, value: Array) -> Array:
            return value.at[place].set(jnp.where(applies, states, value[place]))

        decoder = bind(config, weights)
        final, kept = decoder(
            rows,
            answers_only=False,
            capture={site.name for site in sites},
            edits={site: Partial(put, is_chosen[at]) for at, site in enumerate(sites)},
            preamble=preamble,
        )
        logits = decoder.logits(final[answer_rows(rows)], number_ids)
        return logits, jnp.stack([kept[site][place] for site in sites], axis=1)

    return answering.by_prompt(on_device, mesh, inputs, weights, is_chosen, number_ids)
