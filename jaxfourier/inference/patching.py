"""Activation patching: read or replace the value at one site and position of each prompt.

Prompts are padded and not packed, since a shared row could not take a value for each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.forward import forward, padded_rows, start_at
from jaxfourier.inference.model import SPLIT, STATIC, Model, per_device
from jaxfourier.models.context import Site
from jaxfourier.tasks.packing import PackedBatch
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_STREAM = ("embed", "resid")
_MAX_BATCH_PROMPTS = 128
_MAX_BATCH_TOKENS = 4_096

Positions = Int[np.ndarray, " prompts"] | int


class Patcher:
    def __init__(self, model: Model, usual_count: int, preamble: Sequence[int] = ()) -> None:
        """Prompts go in batches of about `usual_count`, so that all calls share a compilation."""
        self._model, self._usual_count = model, usual_count
        self._preamble = decoding.read_preamble(model, preamble)
        self._latest: tuple[Prompts, dict[Site, Array]] | None = None

    def states(
        self, prompts: Prompts, sites: Sequence[Site], positions: Positions
    ) -> dict[Site, np.ndarray]:
        model, parts = self._model, []
        names = tuple(sorted({*_STREAM, *(site.name for site in sites)}))
        for chosen, rows, places in self._batches(prompts, positions):
            kept = self._unpatched(prompts[chosen], rows, names)
            read = (_read(model.mesh, site.name, kept[site], *places) for site in sites)
            parts.append(list(map(to_host, read)))
        by_site = zip(sites, zip(*parts, strict=True), strict=True)
        return {site: np.concatenate(each)[: len(prompts)] for site, each in by_site}

    def logits(
        self,
        prompts: Prompts,
        site: Site,
        positions: Positions,
        states: np.ndarray | None,
        only_once: bool = False,
    ) -> Float[np.ndarray, "prompts numbers"]:
        """With `states` in place of the site's values, or with None, as they are.

        Unless these prompts are patched `only_once`, it pays to keep their unpatched streams.
        """
        model, parts = self._model, []
        for chosen, rows, places in self._batches(prompts, positions):
            patches, start = {}, None
            if states is not None:
                values = model.shard_batch(states[chosen].astype(np.float32))
                put = _put_pattern if site.name == "attn_pattern" else _put_row
                patches = {site: Partial(put, *places, values)}
            if site.layer and len(prompts) <= len(chosen) and not only_once:
                start = start_at(site.layer, self._unpatched(prompts[chosen], rows, _STREAM))
            stream, _ = forward(
                model, rows, (), preamble=self._preamble, patches=patches, start=start
            )
            lengths = model.shard_batch(
                (prompts[chosen] != PADDING).sum(axis=1, dtype=np.int32) - 1
            )
            last = _read(model.mesh, "resid", stream, rows.paths, lengths)
            parts.append(to_host(decoding.completion_of(model, last).number_logits))
        return np.concatenate(parts)[: len(prompts)]

    def _batches(
        self, prompts: Prompts, positions: Positions
    ) -> Iterator[tuple[Int[np.ndarray, " batch"], PackedBatch, tuple[Any, Any]]]:
        """Each one's prompts, their rows, and the paths and positions that find a place in them."""
        (count, length), devices = prompts.shape, self._model.mesh.size
        most = min(_MAX_BATCH_PROMPTS, _MAX_BATCH_TOKENS // length, self._usual_count)
        size = devices * max(1, math.ceil(most / devices))
        places = np.broadcast_to(positions, count).astype(np.int32)
        for start in range(0, count, size):
            chosen = np.minimum(np.arange(start, start + size), count - 1)
            rows, own = (
                padded_rows(self._model, prompts[chosen]),
                self._model.shard_batch(places[chosen]),
            )
            yield chosen, rows, (rows.paths, own)

    def _unpatched(
        self, prompts: Prompts, rows: PackedBatch, names: tuple[str, ...]
    ) -> dict[Site, Array]:
        """The latest batch's values are kept."""
        if self._latest:
            known, kept = self._latest
            if np.array_equal(known, prompts) and all(Site(name) in kept for name in names):
                return kept
        self._latest = None
        _, kept = forward(self._model, rows, names, preamble=self._preamble)
        self._latest = prompts, kept
        return kept


def _put_row(paths: Array, positions: Array, states: Array, value: Array) -> Array:
    return value.at[paths[jnp.arange(len(paths)), positions]].set(states)


def _put_pattern(paths: Array, positions: Array, states: Array, value: Array) -> Array:
    return value.at[jnp.arange(len(paths)), :, positions].set(states)


@per_device(STATIC, SPLIT, SPLIT, SPLIT)
def _read(name: str, value: Array, paths: Array, positions: Array) -> Float[Array, "prompts ..."]:
    own = jnp.arange(len(paths))
    return value[own, :, positions] if name == "attn_pattern" else value[paths[own, positions]]
