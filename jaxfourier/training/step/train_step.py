"""The pure functions that are compiled: many steps of one run, and its evaluation.

They are written for one device, which sees its own part of the weights and its own microbatches.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.models.context import BlockContext
from jaxfourier.models.dropout import Dropout, step_key
from jaxfourier.models.loss import LOSSES, shared_row_losses
from jaxfourier.models.precision import rounded, widened
from jaxfourier.models.weights import EMBEDDING, HEAD
from jaxfourier.tasks.packing import AnyArray
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.step.batches import Batch
from jaxfourier.training.step.dynamics import Sample, take_sample
from jaxfourier.training.step.forward import answer
from jaxfourier.training.step.state import TrainState, state_arrays
from jaxfourier.training.step.step_config import StepConfig
from jaxfourier.training.step.update import apply_gradients


class Chunk(NamedTuple):
    """Consecutive steps of one run. Only the first `length` are taken."""

    order: Int[AnyArray, "#steps batch_size"]
    """The training examples of each step, or one row for all steps if the batch is full."""
    learning_rates: Float[AnyArray, " steps"]
    weight_decay: Float[AnyArray, ""]
    seed: Int[AnyArray, ""]
    first_step: Int[AnyArray, ""]
    length: Int[AnyArray, ""]


_Carry = tuple[TrainState, dict[str, Array], Array]
"""The state, the bfloat16 copies of its matrices, and the losses."""


def train_chunk(
    step_config: StepConfig,
    sharding: ShardingSpec,
    state: TrainState,
    chunk: Chunk,
    batches: Batch,
    lockstep: Int[AnyArray, ""] | None = None,
) -> tuple[TrainState, Float[Array, " steps"]]:
    """The state after the chunk, and the loss of each step.

    `batches` are those of `chunk.order`.
    With `lockstep`, the loop goes round that often, and the steps past the chunk change nothing.
    """
    specs, optimizer = state_arrays(step_config, sharding), step_config.optimizer
    arrays = specs["weights"].items()
    frozen = {name: state.weights[name] for name, spec in arrays if step_config.is_frozen(spec)}
    trained = {name: state.weights[name] for name in state.weights if name not in frozen}

    def copies_of(weights: dict[str, Array]) -> dict[str, Array]:
        """A tied embedding's is the head alone, since looking a row up is no product."""
        copied = filter(step_config.has_copy, weights)
        return {HEAD if name == EMBEDDING else name: rounded(weights[name]) for name in copied}

    fixed = frozen | copies_of(frozen)

    def take_step(index: Array, carry: _Carry) -> _Carry:
        before, copies, losses = carry
        is_shared = len(batches.answers) == 1
        batch = jax.tree.map(itemgetter(0 if is_shared else index), batches)
        step = chunk.first_step + index
        key = step_key(chunk.seed, step, cheap=step_config.precision.is_mixed)
        read = before.weights | copies
        loss, gradients = _loss_and_gradients(step_config, sharding, read, fixed, batch, key)
        hyper = optimizer.hyper._replace(
            learning_rate=chunk.learning_rates[index],
            weight_decay=chunk.weight_decay,
            step=step,
            is_active=lockstep is None or index < chunk.length,
        )
        after = TrainState(*apply_gradients(optimizer, hyper, sharding, specs, *before, gradients))
        return after, copies_of(after.weights), losses.at[index].set(loss)

    no_losses = jnp.zeros_like(chunk.learning_rates)
    start = state._replace(weights=trained), copies_of(trained), no_losses
    steps = chunk.length if lockstep is None else lockstep
    state, _, losses = jax.lax.fori_loop(np.int32(0), steps, take_step, start)
    return state._replace(weights=state.weights | frozen), losses


def evaluate_batch(
    step_config: StepConfig, sharding: ShardingSpec, weights: dict[str, Array], batch: Batch
) -> tuple[Float[Array, " 2"], Sample | None]:
    """The summed loss and the count of right answers, at full precision and without dropout.

    The sample is of this device's microbatch, along a first axis of its own.
    """
    microbatch, numbers = jax.tree.map(itemgetter(0), batch), step_config.dynamics_numbers
    context = BlockContext(microbatch.rows)
    logits, head, outputs = answer(step_config, sharding, weights, context, numbers > 0)
    logits, counted = logits.reshape(*microbatch.answers.shape, -1), microbatch.counted
    # The user's loss may hold a penalty, so evaluation reports the cross-entropy instead.
    name = step_config.loss if isinstance(step_config.loss, str) else "cross-entropy"
    losses, guesses = LOSSES[name](logits, microbatch.answers), logits.argmax(axis=-1)
    # A greedy answer is right just if each token is, given the right ones before it.
    is_right = ((guesses == microbatch.answers) | (counted == 0)).all(axis=-1)
    sums = sharding.summed(jnp.stack([(losses * counted).sum(), (is_right * counted[:, 0]).sum()]))
    if head is None or outputs is None:
        return sums, None
    firsts = guesses[:, 0], microbatch.answers[:, 0], counted[:, 0] > 0
    sample = take_sample(head[:numbers], outputs, *firsts)
    return sums, jax.tree.map(itemgetter(None), sample)


def _loss_and_gradients(
    step_config: StepConfig,
    sharding: ShardingSpec,
    trained: dict[str, Array],
    frozen: dict[str, Array],
    batch: Batch,
    key: Array,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Of the whole batch's mean loss. A copy's gradient goes to its weight."""
    count = sharding.summed(batch.counted.sum())

    def loss_of(weights: dict[str, Array], microbatch: Batch) -> Float[Array, ""]:
        dropout = Dropout(step_config.dropout, key, microbatch.origins)
        context = BlockContext(microbatch.rows, precision=step_config.precision, dropout=dropout)
        every_row = step_config.loss_on == "sequence"
        logits = answer(
            step_config, sharding, weights | frozen, context, every_row=every_row
        ).logits
        losses = _target_losses(step_config, sharding, weights | frozen, logits, microbatch)
        return (losses * microbatch.counted).sum() / count

    def share_of(microbatch: Batch) -> tuple[Float[Array, ""], dict[str, Array]]:
        loss, gradients = jax.tree.map(widened, jax.value_and_grad(loss_of)(trained, microbatch))
        if step_config.config.tied_head and HEAD in gradients:
            gradients[EMBEDDING] += gradients.pop(HEAD)
        return loss, gradients

    def add(total: Any, microbatch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, share_of(microbatch)), None

    specs = step_config.arrays(sharding)
    if sharding.accumulate == 1:
        loss, gradients = share_of(jax.tree.map(itemgetter(0), batch))
    else:
        zeros = {name: widened(jnp.zeros_like(trained[name])) for name in trained if name in specs}
        nothing = jnp.zeros((), jnp.result_type(*zeros.values()))
        (loss, gradients), _ = jax.lax.scan(add, (nothing, zeros), batch)

    # The gradient of a gathered weight comes back summed already.
    split = {name: part for name, part in gradients.items() if specs[name].axis is not None}
    loss, whole = sharding.summed((loss, {key: gradients[key] for key in gradients.keys() - split}))
    return loss, split | whole


def _target_losses(
    step_config: StepConfig,
    sharding: ShardingSpec,
    arrays: dict[str, Array],
    logits: Float[Array, "rows classes"],
    microbatch: Batch,
) -> Float[Array, "prompts targets"]:
    loss, targets = step_config.loss, microbatch.answers
    if step_config.loss_on == "sequence":
        rows = jnp.asarray(microbatch.rows.queries)
        if isinstance(loss, str):
            return shared_row_losses(loss, logits, rows, targets)
        logits = logits[rows]
    logits = logits.reshape(*targets.shape, -1)
    if isinstance(loss, str):
        return LOSSES[loss](logits, targets)
    weights = {
        name: widened(weight)
        for array, spec in step_config.arrays(sharding).items()
        for name, weight in spec.weights_in(arrays[array]).items()
    }
    return loss.of_each_target(logits, targets, weights)
