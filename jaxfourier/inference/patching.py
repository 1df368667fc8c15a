"""Activation patching: read or replace the value at one site and position of each prompt.

Prompts are padded and not packed, since a shared row could not take a value for each.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import Batch, batches
from jaxfourier.inference.forward import forward, start_at
from jaxfourier.inference.hooks import replace_at
from jaxfourier.inference.model import SPLIT, Model, per_device
from jaxfourier.models.context import Site
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_RESIDUAL_SITES = ("embed", "resid")
_MAX_BATCH_PROMPTS = 128
_MAX_BATCH_TOKENS = 4_096

Positions = Int[np.ndarray, " prompts"] | int


class Patcher:
    """Reads and patches the activations of one model."""

    def __init__(self, model: Model, usual_count: int, preamble: Sequence[int] = ()) -> None:
        """Prepare for batches of about `usual_count` prompts, so that all share a compilation."""
        self._model, self._usual_count = model, usual_count
        self._preamble = decoding.read_preamble(model, preamble)
        self._latest: tuple[Prompts, dict[Site, Array]] | None = None

    def states(
        self, prompts: Prompts, sites: Sequence[Site], positions: Positions
    ) -> dict[Site, np.ndarray]:
        """Return the value at each site, at one position of each prompt."""
        model = self._model
        batch_states = []
        names = tuple(sorted({*_RESIDUAL_SITES, *(site.name for site in sites)}))
        for batch in self._batches(prompts):
            captured = self._unpatched(prompts[batch.filled_indices], batch, names)
            batch_positions = self._for_batch(np.broadcast_to(positions, len(prompts)), batch)
            batch_states.append(
                [to_host(_state_at(model.mesh, captured[site], batch_positions)) for site in sites]
            )
        by_site = zip(sites, zip(*batch_states, strict=True), strict=True)
        return {site: np.concatenate(arrays)[: len(prompts)] for site, arrays in by_site}

    def logits(
        self,
        prompts: Prompts,
        site: Site,
        positions: Positions,
        states: np.ndarray | None,
        only_once: bool = False,
    ) -> Float[np.ndarray, "prompts numbers"]:
        """Return the number logits with `states` in place of the site's values.

        If `states` is None, nothing is patched. Unless these prompts are patched `only_once`, their
        unpatched residual streams are kept, so that later patches can skip the earlier layers.
        """
        model = self._model
        batch_logits = []
        for batch in self._batches(prompts):
            hooks = {}
            start = None
            if states is not None:
                batch_positions = self._for_batch(np.broadcast_to(positions, len(prompts)), batch)
                values = self._for_batch(states.astype(np.float32), batch)
                hooks = {site: partial(replace_at, batch_positions, values)}
            if site.layer and len(batch.indices) == len(prompts) and not only_once:
                unpatched = self._unpatched(prompts[batch.filled_indices], batch, _RESIDUAL_SITES)
                start = start_at(site.layer, unpatched)
            stream, _ = forward(
                model, batch.inputs, hooks=hooks, preamble=self._preamble, start=start
            )
            last_positions = self._for_batch((prompts != PADDING).sum(axis=1) - 1, batch)
            completion = decoding.completion_of(
                model, _state_at(model.mesh, stream, last_positions)
            )
            batch_logits.append(to_host(completion.number_logits))
        return np.concatenate(batch_logits)[: len(prompts)]

    def _batches(self, prompts: Prompts) -> Iterator[Batch]:
        max_prompts = min(
            _MAX_BATCH_PROMPTS, _MAX_BATCH_TOKENS // prompts.shape[1], self._usual_count
        )
        size = max(1, math.ceil(max_prompts / self._model.mesh.size))
        return batches(self._model, prompts, "padded", size, shrink=False)

    def _for_batch(self, per_prompt: np.ndarray, batch: Batch) -> Array:
        return self._model.shard_batch(per_prompt[batch.filled_indices])

    def _unpatched(
        self, prompts: Prompts, batch: Batch, names: tuple[str, ...]
    ) -> dict[Site, Array]:
        """Return the values of a pass without patches. Those of the latest batch are kept."""
        if self._latest:
            latest_prompts, captured = self._latest
            if np.array_equal(latest_prompts, prompts) and all(
                Site(name) in captured for name in names
            ):
                return captured
        self._latest = None
        _, captured = forward(self._model, batch.inputs, names, preamble=self._preamble)
        self._latest = prompts, captured
        return captured


@per_device(SPLIT, SPLIT)
def _state_at(value: Array, positions: Int[Array, " prompts"]) -> Float[Array, "prompts ..."]:
    return value[jnp.arange(len(value)), ..., positions, :]
