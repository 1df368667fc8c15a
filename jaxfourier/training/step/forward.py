"""Training's forward pass, on weights as the devices hold them."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfourier.models.attention import answer_rows
from jaxfourier.models.context import MODULE_SITES, BlockContext, Hooks, Layer
from jaxfourier.models.grokking.tabled import tabled_logits
from jaxfourier.models.weights import EMBEDDING, HEAD, bind, bind_block, outer_weights
from jaxfourier.training.parallel.sharding import ShardingSpec, head_name, stacks, unjoined
from jaxfourier.training.step.step_config import StepConfig

_Carry = tuple[Array, Array | None]
"""The residual stream, and dropout's key."""


class Answers(NamedTuple):
    logits: Float[Array, "prompts classes"]
    head: Float[Array, "_tokens width"] | None = None
    outputs: Float[Array, "sites layers prompts width"] | None = None
    """What each module writes at the answer position, if that was asked for."""


def answer(
    step_config: StepConfig,
    sharding: ShardingSpec,
    weights: dict[str, Array],
    context: BlockContext,
    with_outputs: bool = False,
    every_row: bool = False,
) -> Answers:
    """Return the logits where the prompts answer, or with `every_row`, at all rows of the batch.

    A tied model's `weights` may have a head too, which then stands for the embedding's copy.
    """
    config, specs = step_config.config, step_config.arrays(sharding)
    specs = specs | {HEAD: specs[head_name(config)]}
    rows, precision = context.rows, context.precision

    def whole(parts: dict[str, Array]) -> dict[str, Array]:
        return unjoined(config, {name: specs[name].gathered(parts[name]) for name in parts})

    if step_config.form is not None:
        tokens = jnp.asarray(rows.tokens)[rows.paths]
        logits = tabled_logits(config, step_config.form, whole(weights), tokens, precision)
        return Answers(logits[:, : step_config.classes])

    def under(prefix: str) -> dict[str, Array]:
        return {name: part for name, part in weights.items() if name.startswith(prefix)}

    def run_block(
        prefix: str, carry: _Carry, own: tuple[dict[str, Array], Layer]
    ) -> tuple[_Carry, list[Array]]:
        parts, layer = own
        block = bind_block(config, {key.removeprefix(prefix): w for key, w in whole(parts).items()})
        state, key = carry
        answers_only = not every_row and prefix == f"blocks.{config.layers - 1}."
        hooks = Hooks(tuple(MODULE_SITES.values()) if with_outputs else (), {})
        dropout = replace(context.dropout, key=key)
        state = block(state, BlockContext(rows, layer, answers_only, precision, dropout, hooks))
        outputs = [
            out if answers_only else out[answer_rows(rows)] for out in hooks.captured.values()
        ]
        return (state, dropout.key), outputs

    outer = whole(outer_weights(weights))
    outer.setdefault(HEAD, outer[EMBEDDING])
    # The other rows' gradient is then zeros that nothing has to write.
    read_rows = {EMBEDDING: step_config.read_rows, "positions": rows.paths.shape[-1]}
    outer |= {name: outer[name][:count] for name, count in read_rows.items() if name in outer}
    shell = bind(replace(config.without_depth, tied_head=False), outer)
    carry, by_layer = (shell.embed(context), context.dropout.key), []
    looped = stacks(config, sharding, step_config.frozen)
    for prefix, numbers in looped.items():
        # Gathered weights are never kept for the backward pass: together they are the whole model.
        kept = None if sharding.recompute else jax.checkpoint_policies.dots_saveable
        body = jax.checkpoint(partial(run_block, prefix), policy=kept, prevent_cse=False)
        carry, outputs = jax.lax.scan(body, carry, (under(prefix), jnp.array(numbers)))
        by_layer.append(outputs)
    for layer in range(sum(map(len, looped.values())), config.layers):
        prefix = f"blocks.{layer}."
        carry, outputs = run_block(prefix, carry, (under(prefix), layer))
        by_layer.append([output[None] for output in outputs])

    # A padded head takes part whole, or the step would copy it.
    used = slice(None if step_config.classes == config.head_rows else step_config.classes)
    logits = shell.logits(carry[0], used, precision)[:, : step_config.classes]
    if not with_outputs:
        return Answers(logits)
    by_site = [jnp.concatenate(site) for site in zip(*by_layer, strict=True)]
    return Answers(logits, shell.head_rows, jnp.stack(by_site))
