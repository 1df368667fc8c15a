"""Training's forward pass, on weights as the devices hold them."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfourier.models.attention import answer_rows
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.decoder import Decoder
from jaxfourier.models.layers import Numerics
from jaxfourier.models.sites import MODULE_SITES, Layer, Site, Tap
from jaxfourier.models.tabled import tabled_logits
from jaxfourier.models.weights import bind, bind_block, outer_weights
from jaxfourier.tasks.modular import Form
from jaxfourier.tasks.packing import Rows
from jaxfourier.training.sharding import STACKED, Division, held_arrays

_Carry = tuple[Array, Array | None]
_Pass = tuple[Decoder, Float[Array, "prompts width"], list[list[Array]]]
"""A decoder for the head, the final states, and for runs of layers each site's stacked outputs."""


class Answers(NamedTuple):
    logits: Float[Array, "prompts classes"]
    head: Float[Array, "_tokens width"] | None = None
    outputs: Float[Array, "sites layers prompts width"] | None = None
    """What each module writes at the answer position, if that was asked for."""


def answer(
    config: DecoderConfig,
    form: Form | None,
    classes: int,
    division: Division,
    weights: dict[str, Array],
    rows: Rows,
    numerics: Numerics,
    with_outputs: bool = False,
) -> Answers:
    """With a `form`, the logits come from tables over the tokens."""
    if form is not None:
        held = held_arrays(config, division)
        whole = {name: at.gathered(weights[name]) for name, at in held.items()}
        tokens = jnp.asarray(rows.tokens)[rows.paths]
        return Answers(tabled_logits(config, form, whole, tokens)[:, :classes])
    capture = tuple(MODULE_SITES.values()) if with_outputs else ()
    run = _in_a_loop if division.loops_over_layers else _unrolled
    decoder, final, by_layer = run(config, division, weights, rows, numerics, capture)
    logits = decoder.logits(final, slice(classes))
    if not with_outputs:
        return Answers(logits)
    outputs = jnp.stack([jnp.concatenate(site) for site in zip(*by_layer, strict=True)])
    return Answers(logits, decoder.head_rows, outputs)


def _unrolled(
    config: DecoderConfig,
    _division: Division,
    weights: dict[str, Array],
    rows: Rows,
    numerics: Numerics,
    capture: tuple[str, ...],
) -> _Pass:
    decoder, last = bind(config, weights), config.layers - 1
    final, kept = decoder(rows, answers_only=True, numerics=numerics, capture=capture)
    by_layer = [
        [
            kept[Site(name, at)][None, slice(None) if at == last else answer_rows(rows)]
            for name in capture
        ]
        for at in range(config.layers)
    ]
    return decoder, final, by_layer


def _in_a_loop(
    config: DecoderConfig,
    division: Division,
    weights: dict[str, Array],
    rows: Rows,
    numerics: Numerics,
    capture: tuple[str, ...],
) -> _Pass:
    held = held_arrays(config, division)

    def under(prefix: str) -> dict[str, Array]:
        return {name: part for name, part in weights.items() if name.startswith(prefix)}

    def run_block(
        prefix: str, carry: _Carry, parts: dict[str, Array], layer: Layer
    ) -> tuple[_Carry, list[Array]]:
        whole = {name.removeprefix(prefix): held[name].gathered(parts[name]) for name in parts}
        (state, key), tap, is_last = carry, Tap(capture, {}), prefix != STACKED
        own = replace(numerics, dropout=replace(numerics.dropout, key=key))
        state = bind_block(config, whole)(state, rows, layer, is_last, own, tap)
        outputs = [at if is_last else at[answer_rows(rows)] for at in tap.captured.values()]
        return (state, own.dropout.key), outputs

    # Gathered weights are never kept for the backward pass: together they are the whole model.
    kept = None if division.recompute else jax.checkpoint_policies.dots_saveable
    outer = {at: held[at].gathered(weights[at]) for at in outer_weights(weights)}
    shell = bind(config.without_depth, outer)
    carry = shell.embed(rows, numerics), numerics.dropout.key
    last, by_layer = config.layers - 1, []
    if last:
        body = jax.checkpoint(partial(run_block, STACKED), policy=kept, prevent_cse=False)
        layers = under(STACKED), jnp.arange(last)
        carry, stacked = jax.lax.scan(lambda before, at: body(before, *at), carry, layers)
        by_layer.append(stacked)
    prefix = f"blocks.{last}."
    (state, _), outputs = run_block(prefix, carry, under(prefix), last)
    return shell, shell.final_norm(state), [*by_layer, [output[None] for output in outputs]]
