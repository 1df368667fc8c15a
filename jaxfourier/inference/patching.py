"""Activation patching: read or replace the value at one site and some positions of each prompt.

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
from jaxfourier.inference.model import SPLIT, STATIC, Model, per_device
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, log_probabilities
from jaxfourier.models.context import Site
from jaxfourier.models.sites import position_axis
from jaxfourier.tasks.tokenizer import Prompts, followed_by, last_positions

_RESIDUAL_SITES = ("embed", "resid")
_MAX_BATCH_PROMPTS = 128
_MAX_BATCH_TOKENS = 4_096

Positions = Int[np.ndarray, " prompts"] | Int[np.ndarray, "prompts positions"] | int
"""One position of each prompt, or several. With several, the states have an axis for them after
the prompts. A negative position is not patched."""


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
        """Return the value at each site, at the given positions of each prompt."""
        model = self._model
        batch_states = []
        names = tuple(sorted({*_RESIDUAL_SITES, *(site.name for site in sites)}))
        for batch in self._batches(prompts):
            captured = self._unpatched(prompts[batch.filled_indices], batch, names)
            columns = [self._for_batch(column, batch) for column in _columns(positions, prompts)]
            by_column = [
                [
                    to_host(_state_at(model.mesh, site.name, captured[site], column))
                    for column in columns
                ]
                for site in sites
            ]
            batch_states.append(
                [
                    np.stack(states, 1) if np.ndim(positions) == 2 else states[0]
                    for states in by_column
                ]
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
        for batch, stream in self._streams(prompts, site, positions, states, only_once):
            last_states = _state_at(
                model.mesh, "resid", stream, self._for_batch(last_positions(prompts), batch)
            )
            batch_logits.append(to_host(decoding.completion_of(model, last_states).number_logits))
        return np.concatenate(batch_logits)[: len(prompts)]

    def log_probabilities(
        self,
        prompts: Prompts,
        answers: ScoredAnswers,
        site: Site,
        positions: Positions,
        states: np.ndarray | None,
    ) -> Float[np.ndarray, " prompts"]:
        """Return each answer's log-probability with `states` in place of the site's values.

        The positions are those of the prompts. The answer's tokens follow them, and see the patch.
        """
        sequences, ends = followed_by(prompts, answers.forced), last_positions(prompts)
        batch_scores = []
        for batch, stream in self._streams(sequences, site, positions, states):
            rows = batch.filled_indices
            scores = log_probabilities(self._model, stream, ends[rows], answers.take(rows))
            batch_scores.append(to_host(scores))
        return np.concatenate(batch_scores)[: len(prompts)]

    def _streams(
        self,
        prompts: Prompts,
        site: Site,
        positions: Positions,
        states: np.ndarray | None,
        only_once: bool = False,
    ) -> Iterator[tuple[Batch, Array]]:
        """Yield each batch, and its residual stream after the last layer with the patch."""
        patches = []
        if states is not None:
            by_column = states.swapaxes(0, 1) if np.ndim(positions) == 2 else states[None]
            patches = list(
                zip(_columns(positions, prompts), by_column.astype(np.float32), strict=True)
            )
        for batch in self._batches(prompts):
            batch_patches = [[self._for_batch(part, batch) for part in patch] for patch in patches]
            hooks = {site: partial(_replace_all, site.name, batch_patches)} if patches else {}
            start = None
            if site.layer and len(batch.indices) == len(prompts) and not only_once:
                unpatched = self._unpatched(prompts[batch.filled_indices], batch, _RESIDUAL_SITES)
                start = start_at(site.layer, unpatched)
            stream, _ = forward(
                self._model, batch.inputs, hooks=hooks, preamble=self._preamble, start=start
            )
            yield batch, stream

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


def _columns(positions: Positions, prompts: Prompts) -> list[np.ndarray]:
    """Return the positions as a list of arrays that each have one position for every prompt."""
    given = np.asarray(positions)
    return list(given.T) if given.ndim == 2 else [np.broadcast_to(given, len(prompts))]


def _replace_all(name: str, patches: Sequence[Sequence[Array]], value: Array) -> Array:
    for positions, states in patches:
        value = replace_at(name, positions, states, value)
    return value


@per_device(STATIC, SPLIT, SPLIT)
def _state_at(
    name: str, value: Array, positions: Int[Array, " prompts"]
) -> Float[Array, "prompts ..."]:
    return jnp.moveaxis(value, position_axis(name), 1)[jnp.arange(len(value)), positions]
