"""Turns gradients into new weights: clipping, Grokfast, orthogonal gradients and the optimiser.

An optimiser's state may be any tree. Outside this file it is stored as tables, which are
dictionaries of arrays by name. Device placement, memory plans and checkpoints can then handle it in
the same way as the weights.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxfourier.models.precision import widened
from jaxfourier.training.parallel.sharding import ArraySpec, ShardingSpec
from jaxfourier.training.step.optimizers import (
    ADAMW,
    ELEMENTWISE,
    Arrays,
    Hyperparameters,
    Optimizer,
    Tables,
    zeros_like,
)

OTHER = "other"
"""The name of the table for leaves that are not shaped like a weight, such as step counts.

These leaves are stored flattened.
"""
GROKFAST = "grokfast"
_TINY = 1e-30

Specs = Mapping[str, ArraySpec]


def initial_state(optimizer: Optimizer, weights: Arrays) -> Tables:
    """Return the optimiser's state before the first step, as tables."""
    tables = _as_tables(_masked_transformation(optimizer, optimizer.hyper).init(weights), weights)
    return tables | ({GROKFAST: jax.tree.map(zeros_like, weights)} if optimizer.grokfast else {})


def apply_gradients(
    optimizer: Optimizer,
    hyper: Hyperparameters,
    sharding: ShardingSpec,
    specs: Mapping[str, Specs],
    weights: Arrays,
    tables: Tables,
    gradients: Arrays,
) -> tuple[Arrays, Tables]:
    """Take one optimiser step, and return the new weights and the new optimiser state.

    All arrays, including the results, are in the form in which this device holds them.

    Args:
        optimizer: The optimiser, and what is done to the gradients before it.
        hyper: The hyperparameters of this step.
        sharding: How the run is divided among devices.
        specs: The `ArraySpec` of each array, for each table of the state and for "weights".
        weights: The weights that train.
        tables: The optimiser's state.
        gradients: The gradient of each array in `weights`.
    """
    weight_specs = {name: specs["weights"][name] for name in weights}
    tables = dict(tables)
    grokfast_state = {}
    if optimizer.clip_norm:
        gradients = _clipped(gradients, weight_specs, optimizer.clip_norm, sharding)
    if optimizer.grokfast:
        alpha, gain = optimizer.grokfast
        gradients, grokfast_state[GROKFAST] = _grokfast(
            alpha, gain, hyper, gradients, tables.pop(GROKFAST)
        )
    if optimizer.is_orthogonal:
        whole_gradients = jax.tree.map(
            _orthogonal,
            _gather_weights(gradients, weight_specs),
            _gather_weights(weights, weight_specs),
        )
        gradients = _shard_weights(whole_gradients, weight_specs)

    def converted(convert: Callable[[Arrays, Specs], Arrays], state: Tables) -> Tables:
        return {
            key: table if key == OTHER else convert(table, specs[key])
            for key, table in state.items()
        }

    if optimizer.name in ELEMENTWISE:
        updates, tables = _update(optimizer, hyper, weights, tables, gradients)
    else:
        whole_inputs = (
            _gather_weights(weights, weight_specs),
            converted(_gather_weights, tables),
            _gather_weights(gradients, weight_specs),
        )
        with jax.default_matmul_precision("highest"):
            updates, tables = _update(optimizer, hyper, *whole_inputs)
        updates, tables = _shard_weights(updates, weight_specs), converted(_shard_weights, tables)
    return optax.apply_updates(weights, updates), tables | grokfast_state


def _clipped(gradients: Arrays, specs: Specs, limit: float, sharding: ShardingSpec) -> Arrays:
    sharded = {
        name: gradient for name, gradient in gradients.items() if specs[name].axis is not None
    }
    if not sharded:
        return optax.clip_by_global_norm(limit).update(gradients, optax.EmptyState())[0]
    # Optax would see only this device's part of the norm.
    replicated = {name: gradient for name, gradient in gradients.items() if name not in sharded}
    sharded_square, replicated_square = (
        optax.tree.norm(gradient, squared=True) for gradient in (sharded, replicated)
    )
    scale = limit / jnp.maximum(
        jnp.sqrt(sharding.summed(sharded_square) + replicated_square), limit
    )
    return optax.tree.scale(scale, gradients)


def _grokfast(
    alpha: float, gain: float, hyper: Hyperparameters, gradients: Arrays, means: Arrays
) -> tuple[Arrays, Arrays]:
    """Return the gradients with their slow part amplified, and the new moving averages.

    The average starts as the first gradient, as in the authors' code.
    """
    step_size = jnp.where(hyper.is_active, jnp.where(hyper.step == 0, 1.0, 1 - alpha), 0.0)
    means = optax.incremental_update(gradients, means, step_size)
    return optax.tree.add_scale(gradients, gain, means), means


def _orthogonal(gradient: Array, weight: Array) -> Array:
    """Return the part of the gradient that is orthogonal to its weight.

    The result is rescaled to the norm of the gradient, as in the authors' code.
    """
    projected = gradient - weight * (weight * gradient).sum() / (jnp.square(weight).sum() + _TINY)
    return projected * (optax.tree.norm(gradient) / (optax.tree.norm(projected) + _TINY))


def _gather_weights(arrays: Arrays, specs: Specs) -> Arrays:
    """Return each weight whole and under its own name, from the arrays that this device holds."""
    return {
        name: weight
        for array_name, shard in arrays.items()
        for name, weight in specs[array_name].weights_in(shard).items()
    }


def _shard_weights(weights: Arrays, specs: Specs) -> Arrays:
    """Return the arrays that this device holds. This is the inverse of `_gather_weights`."""
    return {array_name: spec.part_of(weights) for array_name, spec in specs.items()}


def _update(
    optimizer: Optimizer, hyper: Hyperparameters, weights: Arrays, tables: Tables, gradients: Arrays
) -> tuple[Arrays, Tables]:
    def stored_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        table, key = _table_and_key(path, leaf, weights)
        if _is_key(leaf):
            return jax.random.wrap_key_data(tables[table][key].reshape(*leaf.shape, -1))
        return tables[table][key].reshape(leaf.shape).astype(leaf.dtype)

    transformation = _masked_transformation(optimizer, hyper)
    state = jax.tree.map_with_path(stored_leaf, jax.eval_shape(transformation.init, weights))
    updates, state = transformation.update(gradients, state, weights)
    return updates, _as_tables(state, weights)


def _masked_transformation(
    optimizer: Optimizer, hyper: Hyperparameters
) -> optax.GradientTransformation:
    """Return the optimiser's transformation, wrapped so that an inactive step changes nothing.

    The wrapper also counts the steps, because a checkpoint needs some state. The fused AdamW needs
    no wrapper.
    """
    inner = optimizer.transformation(hyper)
    if optimizer.name == ADAMW:
        return inner

    def init(weights: Arrays) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "state": inner.init(weights)}

    def update(gradients: Arrays, old_state: Any, weights: Arrays) -> Any:
        updates, state = inner.update(gradients, old_state["state"], weights)
        if_active = updates, {"count": old_state["count"] + 1, "state": state}
        return optax.tree.where(
            hyper.is_active, if_active, (optax.tree.zeros_like(updates), old_state)
        )

    return optax.GradientTransformation(init, update)


def _as_tables(state: Any, weights: Arrays) -> Tables:
    tables: Tables = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        leaf = leaf if hasattr(leaf, "shape") else jnp.asarray(leaf)
        table, key = _table_and_key(path, leaf, weights)
        if _is_key(leaf):
            leaf = jax.random.key_data(leaf)
        elif leaf.dtype in (jnp.bfloat16, jnp.float16):
            leaf = widened(leaf)
        tables.setdefault(table, {})[key] = leaf.reshape(-1) if table == OTHER else leaf
    return tables


def _table_and_key(path: tuple[Any, ...], leaf: Any, weights: Mapping[str, Any]) -> tuple[str, str]:
    """Return the table and the key under which a leaf of the optimiser's state is stored."""
    *parent_keys, name = (jax.tree_util.keystr((key,), simple=True) for key in path)
    table = ".".join(re.sub(r"\W", "_", key) for key in parent_keys)  # It may name a file.
    if name in weights and weights[name].shape == leaf.shape:
        return table, name
    return OTHER, f"{table}.{name}".lstrip(".").replace("/", "_")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
