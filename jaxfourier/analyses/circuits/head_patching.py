"""Patches or ablates one attention head or module at a time, and measures the metric's change."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.circuits.passes import (
    DIRECTIONS,
    Activations,
    Passes,
    ScoredPrompts,
    aligned,
    swapped_to_denoise,
)
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.inference.forward import start_at
from jaxfourier.models.context import Site
from jaxfourier.models.sites import HEAD_SITES, head_count, state_shape
from jaxfourier.tasks.tokenizer import PADDING

PATCHED_SITES = ("heads", "query", "key", "value", "attn_out", "mlp_out", "resid")
ZERO, MEAN, RESAMPLE = ABLATIONS = "zero", "mean", "resample"


class HeadPatching(Result[None]):
    """What replacing each attention head's or module's value does to the metric.

    Attributes:
        effect: The mean change of the metric, as (layers, heads). A site without attention heads
            has no such axis, and by position there is a last axis for the `tokens`.
        share: The effect as a share of the way from the unpatched prompts' metric to that of their
            partners. It is NaN in an ablation to zero or to the mean.
        clean, corrupt: The mean metric without a patch. `corrupt` is NaN without partners.
        tokens: By position, the last tokens of one prompt. Otherwise the list is empty.
        prompts: The number of prompts.
        site, method, metric_name: What was replaced, by what, and what was measured.
    """

    COLUMNS = AVERAGED = "effect", "share"

    effect: Float[np.ndarray, "layers *heads_and_positions"]
    share: Float[np.ndarray, "layers *heads_and_positions"]
    clean: float
    corrupt: float
    tokens: list[str]
    prompts: int
    site: str
    method: str
    metric_name: str

    def axes(self) -> Mapping[str, Sequence[object] | int]:
        heads = {"head": 0} if self.site in HEAD_SITES else {}
        positions = {"position": -len(self.tokens)} if self.tokens else {}
        return {"layer": 0} | heads | positions


def patch_heads(prompts: ScoredPrompts, name: str, method: str, by_position: bool) -> HeadPatching:
    """Replace the value at the site `name`, one part at a time.

    `method` is one of the `DIRECTIONS` or the `ABLATIONS`.
    """
    config = prompts.model.config
    length = prompts.run_length
    heads = head_count(config, name) if name in HEAD_SITES else 1
    shape = config.layers, heads, length if by_position else 1
    vectors = 4 * config.layers * -(-state_shape(config, name, 1)[0] // config.width)
    means = _mean_values(prompts, name, vectors) if method == MEAN else None
    patched_totals, totals = np.zeros(shape), np.zeros(2)
    label = "Patching" if method in DIRECTIONS else "Ablation"
    for batch in prompts.batches(label, 2 + patched_totals.size, vectors):
        base, source = swapped_to_denoise(method, batch.clean, batch.corrupt)
        base_total, unpatched = batch.run(base, (name, "resid"))
        if prompts.corrupt is None:
            source_total = base_total
            values = means(batch) if means else jax.tree.map(jnp.zeros_like, unpatched)
        else:
            source_total, values = batch.run(source, (name, "resid"))
        patched = []
        for layer, head, column in np.ndindex(shape):
            site = Site(name, layer)
            is_patched = np.zeros((length, heads), bool)
            is_patched[column if by_position else slice(None), head] = True
            hooks = {site: partial(_replaced, is_patched, values[site])}
            patched.append(batch.run(base, hooks=hooks, start=start_at(layer, unpatched))[0])
        patched_totals += np.reshape(jax.device_get(patched), shape)
        totals += [float(base_total), float(source_total)]

    base_mean, source_mean = prompts.mean(totals).tolist()
    source_mean = np.nan if prompts.corrupt is None else source_mean
    effect = prompts.mean(patched_totals) - base_mean
    effect = effect[:, slice(None) if name in HEAD_SITES else 0, slice(None) if by_position else 0]
    clean, corrupt = swapped_to_denoise(method, base_mean, source_mean)
    return HeadPatching(
        effect=effect,
        share=effect / ((source_mean - base_mean) or np.nan),
        clean=clean,
        corrupt=corrupt,
        tokens=_last_tokens(prompts, length) if by_position else [],
        prompts=len(prompts),
        site=name,
        method=method,
        metric_name=prompts.metric.name,
    )


def _mean_values(
    prompts: ScoredPrompts, name: str, vectors: int
) -> Callable[[Passes], Activations]:
    """Return a function that gives a batch its mean values at a site, in every layer.

    The mean is taken at each position from the end, over the prompts of the same template.
    """
    templates = prompts.problems.templates
    templates = np.zeros(len(prompts), int) if templates is None else templates
    groups = np.unique(templates, return_inverse=True)[1]
    sums: dict[Site, np.ndarray] = {}
    counts = np.zeros(1)
    for batch in prompts.batches("Taking means", 1, vectors):
        is_member = (groups[batch.rows] == np.arange(groups.max() + 1)[:, None]) & batch.counted
        is_counted = is_member[..., None] & (to_host(batch.clean.tokens) != PADDING)
        counts = counts + is_counted.sum(axis=1)
        for site, value in batch.forward(batch.clean, [name])[1].items():
            weights = is_counted[..., -value.shape[1] :].astype(np.float64)
            sums[site] = sums.get(site, 0) + np.einsum("gpl,plu->glu", weights, to_host(value))
    means = {
        site: (total / counts[:, -total.shape[1] :, None].clip(1)).astype(np.float32)
        for site, total in sums.items()
    }
    return lambda batch: {
        site: batch.model.shard_batch(mean[groups[batch.rows]]) for site, mean in means.items()
    }


def _last_tokens(prompts: ScoredPrompts, count: int) -> list[str]:
    ids = prompts.clean[prompts.suffix_lengths.argmax()]
    last_ids = ids[ids != PADDING][-count:].tolist()
    return [prompts.model.tokenizer.decode([token], True) for token in last_ids]


@jax.jit
def _replaced(is_patched: Bool[Array, "length heads"], source: Array, value: Array) -> Array:
    by_unit = is_patched.repeat(value.shape[-1] // is_patched.shape[1], axis=1)
    return jnp.where(aligned(by_unit[None], value), source, value)
