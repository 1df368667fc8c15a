"""The forward pass of training and evaluation: embedding, transformer blocks, output layer.

It uses the ordinary modules of the transformer, but it takes the weights in the form in which the
devices store them (see `parallel/sharding.py`). An array may be sharded over devices, may stack the
weights of several layers, or may join the query, key and value matrices. Each block's weights are
gathered and separated just before that block runs.

The batch is a `PackedBatch`, in which a "row" is one token position. Prompts with a common prefix
may share the rows of that prefix.
"""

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
from jaxfourier.training.parallel.sharding import ShardingSpec, head_name, split_qkv, stacks
from jaxfourier.training.step.step_config import StepConfig

_Carry = tuple[Array, Array | None]
"""What one block passes to the next: the residual stream, and dropout's key."""


class ForwardOutputs(NamedTuple):
    """The results of the forward pass. The last two are None unless `with_outputs` is set."""

    logits: Float[Array, "prompts classes"]
    head: Float[Array, "_tokens width"] | None = None
    """The matrix of the output layer, which is also called the unembedding."""
    outputs: Float[Array, "sites layers prompts width"] | None = None
    """What each layer's attention and MLP add to the residual stream at the answer position."""


def forward_pass(
    step_config: StepConfig,
    sharding: ShardingSpec,
    weights: dict[str, Array],
    context: BlockContext,
    with_outputs: bool = False,
    every_row: bool = False,
) -> ForwardOutputs:
    """Run the model on one microbatch, and return its logits.

    Args:
        step_config: The model's architecture, and the number of classes that it predicts.
        sharding: How the weights are divided among devices, and whether layers are recomputed.
        weights: The arrays that this device holds. A model with a tied embedding may have an entry
            HEAD too, which is then the bfloat16 copy of the embedding.
        context: The microbatch, the precision and the dropout.
        with_outputs: Whether to return also the unembedding and the output of each attention and
            MLP module, which the record of the training dynamics needs.
        every_row: Whether to return logits for all rows, as a loss on the whole sequence needs.
            By default, there are logits only at the positions that predict an answer.
    """
    config = step_config.config
    specs = step_config.arrays(sharding)
    specs = specs | {HEAD: specs[head_name(config)]}  # A tied embedding's copy is sharded like it.
    rows, precision = context.rows, context.precision

    def gather(shards: dict[str, Array]) -> dict[str, Array]:
        """Return whole weights from this device's shards, with query, key and value separated."""
        return split_qkv(config, {name: specs[name].gathered(shards[name]) for name in shards})

    # The one-layer model of modular arithmetic has a faster way to compute the same logits.
    if step_config.form is not None:
        tokens = jnp.asarray(rows.tokens)[rows.paths]
        logits = tabled_logits(config, step_config.form, gather(weights), tokens, precision)
        return ForwardOutputs(logits[:, : step_config.classes])

    def shards_with_prefix(prefix: str) -> dict[str, Array]:
        return {name: shard for name, shard in weights.items() if name.startswith(prefix)}

    def run_block(
        prefix: str, carry: _Carry, layer_inputs: tuple[dict[str, Array], Layer]
    ) -> tuple[_Carry, list[Array]]:
        """Apply one transformer block. Return the new carry, and any captured module outputs."""
        shards, layer = layer_inputs
        residual, dropout_key = carry
        block_weights = {
            name.removeprefix(prefix): weight for name, weight in gather(shards).items()
        }
        block = bind_block(config, block_weights)
        # Nothing reads the other rows after the last block, so it computes only the answer rows.
        answers_only = not every_row and prefix == f"blocks.{config.layers - 1}."
        hooks = Hooks(capture=tuple(MODULE_SITES.values()) if with_outputs else (), functions={})
        dropout = replace(context.dropout, key=dropout_key)
        block_context = BlockContext(
            rows=rows,
            layer=layer,
            answers_only=answers_only,
            precision=precision,
            dropout=dropout,
            hooks=hooks,
        )
        residual = block(residual, block_context)
        module_outputs = [
            output if answers_only else output[answer_rows(rows)]
            for output in hooks.captured.values()
        ]
        return (residual, dropout.key), module_outputs

    # The weights outside the blocks form a model with no layers, which embeds and unembeds.
    outer = gather(outer_weights(weights))
    outer.setdefault(HEAD, outer[EMBEDDING])
    # Keep only the embedding rows that prompts can read. The gradient of the other rows is then a
    # constant zero, which nothing has to write.
    rows_read = {EMBEDDING: step_config.read_rows, "positions": rows.paths.shape[-1]}
    outer |= {name: outer[name][:count] for name, count in rows_read.items() if name in outer}
    outer_model = bind(replace(config.without_depth, tied_head=False), outer)
    carry = outer_model.embed(context), context.dropout.key

    # The first layers may be stacked, and each stack runs in one `scan`.
    outputs_by_layer = []
    stacked_layers = stacks(config, sharding, step_config.frozen)
    for prefix, layers in stacked_layers.items():
        # Gathered weights are never saved for the backward pass: together they are the whole model.
        policy = None if sharding.recompute else jax.checkpoint_policies.dots_saveable
        scan_body = jax.checkpoint(partial(run_block, prefix), policy=policy, prevent_cse=False)
        stack_inputs = shards_with_prefix(prefix), jnp.array(layers)
        carry, module_outputs = jax.lax.scan(scan_body, carry, stack_inputs)
        outputs_by_layer.append(module_outputs)

    # The remaining layers, which always include the last one, are unrolled.
    first_unrolled_layer = sum(map(len, stacked_layers.values()))
    for layer in range(first_unrolled_layer, config.layers):
        prefix = f"blocks.{layer}."
        carry, module_outputs = run_block(prefix, carry, (shards_with_prefix(prefix), layer))
        outputs_by_layer.append([output[None] for output in module_outputs])
    residual, _ = carry

    # If every row of the output layer is a class, multiply by the whole matrix, with any padding,
    # and cut the logits afterwards. Slicing the matrix would copy it at every step.
    used_rows = slice(None if step_config.classes == config.head_rows else step_config.classes)
    logits = outer_model.logits(residual, used_rows, precision)[:, : step_config.classes]
    if not with_outputs:
        return ForwardOutputs(logits)
    outputs_by_site = [jnp.concatenate(outputs) for outputs in zip(*outputs_by_layer, strict=True)]
    return ForwardOutputs(
        logits=logits, head=outer_model.head_rows, outputs=jnp.stack(outputs_by_site)
    )
