"""The training step and the evaluation of one run, as pure functions that JAX compiles.

`train_chunk` takes several consecutive training steps in one loop. Each step runs the forward pass
(`forward.py`), differentiates the loss, and applies the optimiser (`update.py`). `evaluate_batch`
scores one batch.

The code is written for one run on one device. `parallel/programs.py` maps it over runs and devices.
When several devices share a run, each one sees only its own microbatches and, if the weights are
sharded, its own shard of them. `sharding.summed` adds a value up over those devices.

In mixed precision, the optimiser updates float32 weights, and the matrix multiplications read
bfloat16 copies of them. The copies are made again after each update.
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
from jaxfourier.training.step.forward import forward_pass
from jaxfourier.training.step.state import TrainState, state_arrays
from jaxfourier.training.step.step_config import StepConfig
from jaxfourier.training.step.update import apply_gradients


class Chunk(NamedTuple):
    """The inputs of some consecutive training steps of one run.

    The arrays are padded to a fixed number of steps, so that chunks of any length share one
    compiled program. Only the first `length` steps count.
    """

    order: Int[AnyArray, "#steps batch_size"]
    """The indices of each step's examples. In full-batch training, one row serves all steps."""
    learning_rates: Float[AnyArray, " steps"]
    weight_decay: Float[AnyArray, ""]
    seed: Int[AnyArray, ""]
    """The run's seed. Dropout's key is derived from it and the number of the step."""
    first_step: Int[AnyArray, ""]
    """The number of steps that the run has taken before this chunk."""
    length: Int[AnyArray, ""]
    """The number of steps to take."""


_Carry = tuple[TrainState, dict[str, Array], Array]
"""What one step passes to the next: the state, its bfloat16 copies, and the losses so far."""


def train_chunk(
    step_config: StepConfig,
    sharding: ShardingSpec,
    state: TrainState,
    chunk: Chunk,
    batches: Batch,
    lockstep: Int[AnyArray, ""] | None = None,
) -> tuple[TrainState, Float[Array, " steps"]]:
    """Train one run for the steps of a chunk.

    Args:
        step_config: The model's architecture, the loss, the optimiser and the precision.
        sharding: How the run is divided among devices and microbatches.
        state: The weights and the optimiser's state before the first step.
        chunk: The steps to take, with their learning rates.
        batches: The examples of `chunk.order`. The leading axes are (steps, microbatches).
        lockstep: The number of loop iterations, if this run must loop as often as other runs that
            train beside it. The iterations past `chunk.length` leave the state unchanged.

    Returns:
        The state after the last step, and the loss of each step. Only the first `chunk.length`
        losses have a meaning.
    """
    specs = state_arrays(step_config, sharding)
    optimizer = step_config.optimizer
    frozen = {
        name: state.weights[name]
        for name, spec in specs["weights"].items()
        if step_config.is_frozen(spec)
    }
    trained = {name: state.weights[name] for name in state.weights if name not in frozen}

    def bfloat16_copies(weights: dict[str, Array]) -> dict[str, Array]:
        """Return the copies that matrix multiplications read. Only mixed precision has any.

        The copy of a tied embedding is named HEAD, because only the output layer multiplies by it.
        Looking up a token's row still reads the float32 embedding.
        """
        names = filter(step_config.has_copy, weights)
        return {HEAD if name == EMBEDDING else name: rounded(weights[name]) for name in names}

    # Frozen weights never change, so they stay outside the loop and are copied only once.
    frozen_with_copies = frozen | bfloat16_copies(frozen)

    def take_step(index: Array, carry: _Carry) -> _Carry:
        old_state, copies, losses = carry
        has_single_batch = len(batches.answers) == 1  # As in full-batch training.
        batch = jax.tree.map(itemgetter(0 if has_single_batch else index), batches)
        step = chunk.first_step + index
        dropout_key = step_key(chunk.seed, step, cheap=step_config.precision.is_mixed)

        trained_with_copies = old_state.weights | copies
        loss, gradients = _loss_and_gradients(
            step_config, sharding, trained_with_copies, frozen_with_copies, batch, dropout_key
        )

        hyperparameters = optimizer.hyper._replace(
            learning_rate=chunk.learning_rates[index],
            weight_decay=chunk.weight_decay,
            step=step,
            is_active=lockstep is None or index < chunk.length,
        )
        new_weights, new_optimizer_state = apply_gradients(
            optimizer,
            hyperparameters,
            sharding,
            specs,
            weights=old_state.weights,
            tables=old_state.optimizer,
            gradients=gradients,
        )
        new_state = TrainState(weights=new_weights, optimizer=new_optimizer_state)
        return new_state, bfloat16_copies(new_weights), losses.at[index].set(loss)

    zero_losses = jnp.zeros_like(chunk.learning_rates)
    initial_carry = state._replace(weights=trained), bfloat16_copies(trained), zero_losses
    iterations = chunk.length if lockstep is None else lockstep
    state, _, losses = jax.lax.fori_loop(np.int32(0), iterations, take_step, initial_carry)
    return state._replace(weights=state.weights | frozen), losses


def evaluate_batch(
    step_config: StepConfig, sharding: ShardingSpec, weights: dict[str, Array], batch: Batch
) -> tuple[Float[Array, " 2"], Sample | None]:
    """Score one batch, at full precision and without dropout.

    Args:
        step_config: The model's architecture and the loss.
        sharding: How the run is divided among devices.
        weights: The weights, as this device holds them.
        batch: This device's part of the batch, which is a single microbatch.

    Returns:
        A pair. The first array holds the summed loss and the number of correct answers, over all
        the run's devices. The second is this device's `Sample` of the training dynamics, with a
        new leading axis of size 1, or None if the run records no dynamics.
    """
    microbatch = jax.tree.map(itemgetter(0), batch)
    targets = microbatch.answers
    counted = microbatch.counted  # 1 for a real target, and 0 for padding.
    number_count = step_config.dynamics_numbers
    context = BlockContext(microbatch.rows)
    logits, unembedding, module_outputs = forward_pass(
        step_config, sharding, weights, context, with_outputs=number_count > 0
    )
    logits = logits.reshape(*targets.shape, -1)

    # The user's loss may include a penalty, so evaluation reports the cross-entropy instead.
    loss_name = step_config.loss if isinstance(step_config.loss, str) else "cross-entropy"
    losses = LOSSES[loss_name](logits, targets)
    predictions = logits.argmax(axis=-1)
    # Greedy decoding is correct exactly when each token is, given the correct tokens before it.
    is_correct = ((predictions == targets) | (counted == 0)).all(axis=-1)
    loss_sum = (losses * counted).sum()
    correct_count = (is_correct * counted[:, 0]).sum()
    sums = sharding.summed(jnp.stack([loss_sum, correct_count]))
    if unembedding is None or module_outputs is None:
        return sums, None

    # The dynamics are measured on the first token of each answer.
    first_predictions, first_targets = predictions[:, 0], targets[:, 0]
    is_counted = counted[:, 0] > 0
    sample = take_sample(
        unembedding[:number_count], module_outputs, first_predictions, first_targets, is_counted
    )
    return sums, jax.tree.map(itemgetter(None), sample)


def _loss_and_gradients(
    step_config: StepConfig,
    sharding: ShardingSpec,
    trained: dict[str, Array],
    frozen: dict[str, Array],
    batch: Batch,
    dropout_key: Array,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Return the mean loss of the whole batch, and its gradients with respect to `trained`.

    Both are summed over all microbatches and devices. The gradient of a bfloat16 copy is returned
    in float32, under the name of the weight that was copied.
    """
    # Each microbatch divides by the count of the whole batch, so their losses add up to the mean.
    target_count = sharding.summed(batch.counted.sum())

    def microbatch_loss(weights: dict[str, Array], microbatch: Batch) -> Float[Array, ""]:
        all_weights = weights | frozen
        dropout = Dropout(step_config.dropout, dropout_key, microbatch.origins)
        context = BlockContext(microbatch.rows, precision=step_config.precision, dropout=dropout)
        every_row = step_config.loss_on == "sequence"
        logits = forward_pass(
            step_config, sharding, all_weights, context, every_row=every_row
        ).logits
        losses = _target_losses(step_config, sharding, all_weights, logits, microbatch)
        return (losses * microbatch.counted).sum() / target_count

    def differentiate(microbatch: Batch) -> tuple[Float[Array, ""], dict[str, Array]]:
        loss_and_gradients = jax.value_and_grad(microbatch_loss)(trained, microbatch)
        loss, gradients = jax.tree.map(widened, loss_and_gradients)
        if step_config.config.tied_head and HEAD in gradients:  # HEAD is the embedding's copy.
            gradients[EMBEDDING] += gradients.pop(HEAD)
        return loss, gradients

    def accumulate(totals: Any, microbatch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, differentiate(microbatch)), None

    # First sum over this device's microbatches.
    specs = step_config.arrays(sharding)
    if sharding.accumulate == 1:
        loss, gradients = differentiate(jax.tree.map(itemgetter(0), batch))
    else:
        zero_gradients = {
            name: widened(jnp.zeros_like(trained[name])) for name in trained if name in specs
        }
        zero_loss = jnp.zeros((), jnp.result_type(*zero_gradients.values()))
        (loss, gradients), _ = jax.lax.scan(accumulate, (zero_loss, zero_gradients), batch)

    # Then sum over the devices. For a sharded weight, the backward pass has already done so.
    sharded = {name: gradients[name] for name in gradients if specs[name].axis is not None}
    replicated = {name: gradients[name] for name in gradients.keys() - sharded}
    loss, replicated = sharding.summed((loss, replicated))
    return loss, sharded | replicated


def _target_losses(
    step_config: StepConfig,
    sharding: ShardingSpec,
    arrays: dict[str, Array],
    logits: Float[Array, "rows classes"],
    microbatch: Batch,
) -> Float[Array, "prompts targets"]:
    """Return the loss of each target token, including those that are only padding."""
    loss = step_config.loss  # The name of a built-in loss, or the user's own.
    targets = microbatch.answers
    if step_config.loss_on == "sequence":
        # Every row has logits, and prompts with a common prefix share rows.
        target_rows = jnp.asarray(microbatch.rows.queries)
        if isinstance(loss, str):
            return shared_row_losses(loss, logits, target_rows, targets)
        logits = logits[target_rows]
    logits = logits.reshape(*targets.shape, -1)
    if isinstance(loss, str):
        return LOSSES[loss](logits, targets)
    # The user's loss gets each weight whole and in float32, however the devices store it.
    weights = {
        name: widened(weight)
        for array_name, spec in step_config.arrays(sharding).items()
        for name, weight in spec.weights_in(arrays[array_name]).items()
    }
    return loss.of_each_target(logits, targets, weights)
