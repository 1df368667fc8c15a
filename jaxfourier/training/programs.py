"""The compiled programs: one run's step and evaluation, mapped over the mesh."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxfourier.training import costs
from jaxfourier.training.layout import Layout
from jaxfourier.training.sharding import DATA_AXIS, RUN_AXIS, held_arrays
from jaxfourier.training.step import (
    Recipe,
    State,
    Stretch,
    evaluate_batch,
    state_like,
    train_stretch,
)

_BY_RUN: Any = PartitionSpec(RUN_AXIS)
_BY_RUN_AND_PIECE: Any = PartitionSpec(RUN_AXIS, None, DATA_AXIS)
STRETCH_SPECS = Stretch(_BY_RUN_AND_PIECE, _BY_RUN, _BY_RUN, _BY_RUN, _BY_RUN, _BY_RUN)
BATCH_SPEC = PartitionSpec(DATA_AXIS)
_SAMPLE_SPEC = PartitionSpec(RUN_AXIS, DATA_AXIS)

_BEYOND_CACHE_BYTES = 64 * 2**20
# Update each weight while its gradient is still in the cache, and leave all but products to XLA.
_LARGE_MODEL_CPU_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


class Programs(NamedTuple):
    train: Any
    """(state, stretches, the longest one's length) to (state, losses)."""
    evaluate: Any
    """(weights, batch) to (sums, samples)."""


def state_specs(recipe: Recipe, layout: Layout) -> State:
    held = held_arrays(recipe.config, layout.division)
    return state_like(recipe, {name: array.spec for name, array in held.items()})


@lru_cache(maxsize=8)
def compiled_programs(recipe: Recipe, layout: Layout, mesh: Mesh) -> Programs:
    def over_runs(function: Callable[..., Any], *by_run: Any) -> Any:
        if layout.runs_per_device > 1:
            return jax.vmap(function)(*by_run)
        result = function(*jax.tree.map(lambda leaf: leaf[0], by_run))
        return jax.tree.map(lambda leaf: leaf[None], result)

    def train(state: State, stretches: Stretch, longest: jax.Array) -> Any:
        lockstep = longest if layout.in_lockstep else None
        one_run = partial(train_stretch, recipe, layout.division, lockstep=lockstep)
        return over_runs(one_run, state, stretches)

    def evaluate(weights: dict[str, jax.Array], batch: Any) -> Any:
        return over_runs(partial(evaluate_batch, recipe, layout.division, batch=batch), weights)

    specs, on_mesh = state_specs(recipe, layout), partial(jax.shard_map, mesh=mesh, check_vma=False)
    # With the memory-optimised scheduler, CPU devices mix up their transfers, often silently.
    is_lone_cpu = mesh.devices.flat[0].platform == "cpu" and layout.division.data == 1
    return Programs(
        jax.jit(
            on_mesh(
                train, in_specs=(specs, STRETCH_SPECS, PartitionSpec()), out_specs=(specs, _BY_RUN)
            ),
            donate_argnums=0,
            compiler_options=cpu_options(recipe) if is_lone_cpu else {},
        ),
        jax.jit(
            on_mesh(
                evaluate, in_specs=(specs.weights, BATCH_SPEC), out_specs=(_BY_RUN, _SAMPLE_SPEC)
            )
        ),
    )


def cpu_options(recipe: Recipe) -> dict[str, str]:
    """Settings for the training program, where they help and this XLA still knows them."""
    if costs.state_bytes(recipe) < _BEYOND_CACHE_BYTES:
        return {}
    try:
        jax.jit(lambda: 0, compiler_options=_LARGE_MODEL_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _LARGE_MODEL_CPU_OPTIONS
