"""From gradients to new weights: clipping, Grokfast, orthogonal gradients, and the optimiser.

An optimiser's state may be any tree. Outside this file it is tables of arrays by name, which
placement, memory plans and checkpoints handle as they do the weights.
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
"""The table of the leaves that are not shaped like a weight, such as counts. They are flat."""
GROKFAST = "grokfast"
_TINY = 1e-30

Specs = Mapping[str, ArraySpec]


def initial_state(optimizer: Optimizer, weights: Arrays) -> Tables:
    tables = _as_tables(_built(optimizer, optimizer.hyper).init(weights), weights)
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
    """All arrays are as a device holds them. `specs` are those of each table, and of "weights"."""
    own, tables, kept = {name: specs["weights"][name] for name in weights}, dict(tables), {}
    if optimizer.clip_norm:
        gradients = _clipped(gradients, own, optimizer.clip_norm, sharding)
    if optimizer.grokfast:
        gradients, kept[GROKFAST] = _grokfast(
            *optimizer.grokfast, hyper, gradients, tables.pop(GROKFAST)
        )
    if optimizer.is_orthogonal:
        whole = jax.tree.map(_orthogonal, _whole(gradients, own), _whole(weights, own))
        gradients = _held(whole, own)

    def converted(convert: Callable[[Arrays, Specs], Arrays], state: Tables) -> Tables:
        return {key: it if key == OTHER else convert(it, specs[key]) for key, it in state.items()}

    if optimizer.name in ELEMENTWISE:
        updates, tables = _update(optimizer, hyper, weights, tables, gradients)
    else:
        inputs = _whole(weights, own), converted(_whole, tables), _whole(gradients, own)
        with jax.default_matmul_precision("highest"):
            updates, tables = _update(optimizer, hyper, *inputs)
        updates, tables = _held(updates, own), converted(_held, tables)
    return optax.apply_updates(weights, updates), tables | kept


def _clipped(gradients: Arrays, specs: Specs, limit: float, sharding: ShardingSpec) -> Arrays:
    split = {name: part for name, part in gradients.items() if specs[name].axis is not None}
    if not split:
        return optax.clip_by_global_norm(limit).update(gradients, optax.EmptyState())[0]
    # Optax would see only this device's part of the norm.
    whole = {name: part for name, part in gradients.items() if name not in split}
    own, common = (optax.tree.norm(part, squared=True) for part in (split, whole))
    scale = limit / jnp.maximum(jnp.sqrt(sharding.summed(own) + common), limit)
    return optax.tree.scale(scale, gradients)


def _grokfast(
    alpha: float, gain: float, hyper: Hyperparameters, gradients: Arrays, means: Arrays
) -> tuple[Arrays, Arrays]:
    """The mean starts as the first gradient, as in the authors' code."""
    new = jnp.where(hyper.is_active, jnp.where(hyper.step == 0, 1.0, 1 - alpha), 0.0)
    means = optax.incremental_update(gradients, means, new)
    return optax.tree.add_scale(gradients, gain, means), means


def _orthogonal(gradient: Array, weight: Array) -> Array:
    """For one weight, and back at the gradient's norm, as in the authors' code."""
    rest = gradient - weight * (weight * gradient).sum() / (jnp.square(weight).sum() + _TINY)
    return rest * (optax.tree.norm(gradient) / (optax.tree.norm(rest) + _TINY))


def _whole(arrays: Arrays, specs: Specs) -> Arrays:
    return {
        name: weight
        for array, part in arrays.items()
        for name, weight in specs[array].weights_in(part).items()
    }


def _held(weights: Arrays, specs: Specs) -> Arrays:
    return {array: spec.part_of(weights) for array, spec in specs.items()}


def _update(
    optimizer: Optimizer, hyper: Hyperparameters, weights: Arrays, tables: Tables, gradients: Arrays
) -> tuple[Arrays, Tables]:
    def stored(path: tuple[Any, ...], leaf: Any) -> Any:
        table, key = _place(path, leaf, weights)
        if _is_key(leaf):
            return jax.random.wrap_key_data(tables[table][key].reshape(*leaf.shape, -1))
        return tables[table][key].reshape(leaf.shape).astype(leaf.dtype)

    built = _built(optimizer, hyper)
    state = jax.tree.map_with_path(stored, jax.eval_shape(built.init, weights))
    updates, state = built.update(gradients, state, weights)
    return updates, _as_tables(state, weights)


def _built(optimizer: Optimizer, hyper: Hyperparameters) -> optax.GradientTransformation:
    """A surplus step changes nothing. The count is there since a checkpoint needs some state."""
    inner = optimizer.transformation(hyper)
    if optimizer.name == ADAMW:
        return inner

    def init(weights: Arrays) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "state": inner.init(weights)}

    def update(gradients: Arrays, old: Any, weights: Arrays) -> Any:
        updates, state = inner.update(gradients, old["state"], weights)
        taken = updates, {"count": old["count"] + 1, "state": state}
        return optax.tree.where(hyper.is_active, taken, (optax.tree.zeros_like(updates), old))

    return optax.GradientTransformation(init, update)


def _as_tables(state: Any, weights: Arrays) -> Tables:
    tables: Tables = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        leaf = leaf if hasattr(leaf, "shape") else jnp.asarray(leaf)
        table, key = _place(path, leaf, weights)
        if _is_key(leaf):
            leaf = jax.random.key_data(leaf)
        elif leaf.dtype in (jnp.bfloat16, jnp.float16):
            leaf = widened(leaf)
        tables.setdefault(table, {})[key] = leaf.reshape(-1) if table == OTHER else leaf
    return tables


def _place(path: tuple[Any, ...], leaf: Any, weights: Mapping[str, Any]) -> tuple[str, str]:
    *above, name = (jax.tree_util.keystr((key,), simple=True) for key in path)
    table = ".".join(re.sub(r"\W", "_", key) for key in above)  # It may name a file.
    if name in weights and weights[name].shape == leaf.shape:
        return table, name
    return OTHER, f"{table}.{name}".lstrip(".").replace("/", "_")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
