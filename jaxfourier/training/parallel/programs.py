"""Compiles the training step and the evaluation of one run, mapped over runs and devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxfourier.devices import shard_map
from jaxfourier.training.parallel.sharding import DATA_AXIS, RUN_AXIS
from jaxfourier.training.planning import costs
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step.batches import Batch, BatchShape, Sequences, training_batches
from jaxfourier.training.step.state import TrainState, state_arrays
from jaxfourier.training.step.step_config import StepConfig
from jaxfourier.training.step.train_step import Chunk, evaluate_batch, train_chunk

BY_RUN: Any = PartitionSpec(RUN_AXIS)
BY_RUN_AND_MICROBATCH: Any = PartitionSpec(RUN_AXIS, None, DATA_AXIS)
REPLICATED: Any = PartitionSpec()
BATCH_SPEC = PartitionSpec(DATA_AXIS)
_SAMPLE_SPEC = PartitionSpec(RUN_AXIS, DATA_AXIS)

_BEYOND_CACHE_BYTES = 64 * 2**20
# Update each weight while its gradient is still in the cache. Give only matrix multiplications to
# the YNN library, and leave the rest to XLA.
_LARGE_MODEL_CPU_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


class Programs(NamedTuple):
    train: Any
    """Maps (state, chunks, their batches, the longest chunk's length) to (state, losses)."""
    evaluate: Any
    """Maps (weights, batch) to (sums, samples)."""


def state_specs(step_config: StepConfig, layout: Layout) -> TrainState:
    tables = state_arrays(step_config, layout.sharding)
    specs = {
        table: {name: arrays[name].spec for name in arrays} for table, arrays in tables.items()
    }
    return TrainState.from_tables(specs)


@lru_cache(maxsize=8)
def compiled_programs(step_config: StepConfig, layout: Layout, mesh: Mesh) -> Programs:
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    step_config = replace(step_config, precision=replace(step_config.precision, for_cpu=is_cpu))

    def over_runs(function: Callable[..., Any], *by_run: Any) -> Any:
        if layout.runs_per_device > 1:
            return jax.vmap(function)(*by_run)
        result = function(*jax.tree.map(lambda leaf: leaf[0], by_run))
        return jax.tree.map(lambda leaf: leaf[None], result)

    def train(state: TrainState, chunks: Chunk, batches: Batch, longest: jax.Array) -> Any:
        lockstep = longest if layout.in_lockstep else None
        one_run = partial(train_chunk, step_config, layout.sharding, lockstep=lockstep)
        return over_runs(one_run, state, chunks, batches)

    def evaluate(weights: dict[str, jax.Array], batch: Any) -> Any:
        return over_runs(
            partial(evaluate_batch, step_config, layout.sharding, batch=batch), weights
        )

    specs = state_specs(step_config, layout)
    # With the memory-optimised scheduler, CPU devices mix up their transfers, often silently.
    is_lone_cpu = is_cpu and layout.sharding.data == 1
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if layout.deterministic else {}
    return Programs(
        jax.jit(
            shard_map(
                train, mesh, (specs, BY_RUN, BY_RUN_AND_MICROBATCH, REPLICATED), (specs, BY_RUN)
            ),
            donate_argnums=0,
            compiler_options=options | (cpu_options(step_config) if is_lone_cpu else {}),
        ),
        jax.jit(
            shard_map(evaluate, mesh, (specs.weights, BATCH_SPEC), (BY_RUN, _SAMPLE_SPEC)),
            compiler_options=options,
        ),
    )


@lru_cache(maxsize=8)
def packing_program(shape: BatchShape, accumulate: int, mesh: Mesh) -> Any:
    """Return the program that builds the runs' batches from the training set and their orders.

    It packs all steps of a dispatch at once, so it adds no kernel launches to a step. Each device
    packs its own `accumulate` microbatches.
    """

    def pack(sequences: Sequences, orders: jax.Array) -> Batch:
        microbatches = accumulate * jax.lax.axis_index(DATA_AXIS) + jnp.arange(accumulate)
        return jax.vmap(lambda order: training_batches(shape, sequences, order, microbatches))(
            orders
        )

    return jax.jit(shard_map(pack, mesh, (REPLICATED, BY_RUN), BY_RUN_AND_MICROBATCH))


def cpu_options(step_config: StepConfig) -> dict[str, str]:
    """Return compiler options for training on a CPU, if they help and this XLA knows them."""
    if costs.state_bytes(step_config) < _BEYOND_CACHE_BYTES:
        return {}
    try:
        jax.jit(lambda: 0, compiler_options=_LARGE_MODEL_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _LARGE_MODEL_CPU_OPTIONS
