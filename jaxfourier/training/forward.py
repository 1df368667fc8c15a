"""Training's forward pass, on weights as the devices hold them."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.decoder import Decoder
from jaxfourier.models.layers import Numerics
from jaxfourier.models.sites import Layer, Tap
from jaxfourier.models.tabled import tabled_logits
from jaxfourier.models.weights import bind, bind_block
from jaxfourier.tasks.modular import Form
from jaxfourier.tasks.packing import Rows
from jaxfourier.training.sharding import STACKED, Division, held_arrays

_Carry = tuple[Array, Array | None]


def answer_logits(
    config: DecoderConfig,
    form: Form | None,
    classes: int,
    division: Division,
    weights: dict[str, Array],
    rows: Rows,
    numerics: Numerics,
) -> Float[Array, "prompts classes"]:
    """With a `form`, they come from tables over the tokens."""
    if form is None:
        decoder, final = _answer_states(config, division, weights, rows, numerics)
        return decoder.logits(final, slice(classes))
    whole = {name: at.gathered(weights[name]) for name, at in held_arrays(config, division).items()}
    return tabled_logits(config, form, whole, jnp.asarray(rows.tokens)[rows.paths])[:, :classes]


def _answer_states(
    config: DecoderConfig,
    division: Division,
    weights: dict[str, Array],
    rows: Rows,
    numerics: Numerics,
) -> tuple[Decoder, Float[Array, "prompts width"]]:
    """Each prompt's final state, and a decoder whose head reads it."""
    if not division.loops_over_layers:
        decoder = bind(config, weights)
        return decoder, decoder(rows, answers_only=True, numerics=numerics)[0]

    held = held_arrays(config, division)

    def under(prefix: str) -> dict[str, Array]:
        return {name: part for name, part in weights.items() if name.startswith(prefix)}

    def run_block(prefix: str, carry: _Carry, parts: dict[str, Array], layer: Layer) -> _Carry:
        whole = {name.removeprefix(prefix): held[name].gathered(parts[name]) for name in parts}
        state, key = carry
        own = replace(numerics, dropout=replace(numerics.dropout, key=key))
        state = bind_block(config, whole)(state, rows, layer, prefix != STACKED, own, Tap((), {}))
        return state, own.dropout.key

    # Gathered weights are never kept for the backward pass: together they are the whole model.
    kept = None if division.recompute else jax.checkpoint_policies.dots_saveable
    outer = {at: held[at].gathered(weights[at]) for at in weights if not at.startswith("blocks.")}
    shell = bind(replace(config, layers=0), outer)
    carry = shell.embed(rows, numerics), numerics.dropout.key
    last = config.layers - 1
    if last:
        body = jax.checkpoint(partial(run_block, STACKED), policy=kept, prevent_cse=False)
        layers = under(STACKED), jnp.arange(last)
        carry, _ = jax.lax.scan(lambda before, at: (body(before, *at), None), carry, layers)
    prefix = f"blocks.{last}."
    state, _ = run_block(prefix, carry, under(prefix), last)
    return shell, shell.final_norm(state)
