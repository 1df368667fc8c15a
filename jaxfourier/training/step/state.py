"""Defines `TrainState`, which holds the weights of a run and the state of its optimiser."""

import math
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxfourier.models.weights import weight_shapes
from jaxfourier.training.parallel.sharding import ArraySpec, ShardingSpec, WeightLocation
from jaxfourier.training.step.optimizers import Arrays, Tables
from jaxfourier.training.step.step_config import StepConfig
from jaxfourier.training.step.update import OTHER, initial_state


class TrainState(NamedTuple):
    weights: Any
    optimizer: dict[str, Any]
    """The tables of the optimiser's state, by name. Frozen weights have no entries in them."""

    @classmethod
    def from_tables(cls, tables: dict[str, Any]) -> Self:
        optimizer = dict(tables)
        return cls(optimizer.pop("weights"), optimizer)

    @property
    def tables(self) -> Tables:
        return {"weights": self.weights, **self.optimizer}


def fresh_state(step_config: StepConfig, weights: Arrays) -> TrainState:
    """Return the state of a run that starts from these weights.

    It is built in host memory, because no single device may have room for all of it.
    """
    host = jax.local_devices(backend="cpu")[0] if _has_cpu_backend() else None
    with jax.default_device(host):
        return jax.device_get(_state_of(step_config, weights))


@cache
def abstract_state(step_config: StepConfig, sharding: ShardingSpec | None = None) -> TrainState:
    """Return the shapes and dtypes of a run's state, without making any arrays.

    By default, these are the arrays of a checkpoint. With `sharding`, they are the arrays as laid
    out for the devices, each with its whole shape and not that of one shard.
    """
    if sharding is None:
        shapes = weight_shapes(step_config.config).items()
        weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes}
        return jax.eval_shape(partial(_state_of, step_config), weights)
    saved = abstract_state(step_config).tables
    tables = {
        table: {
            name: jax.ShapeDtypeStruct(spec.shape, saved[table][spec.places[0].name].dtype)
            for name, spec in specs.items()
        }
        for table, specs in state_arrays(step_config, sharding).items()
    }
    return TrainState.from_tables(tables)


def state_arrays(step_config: StepConfig, sharding: ShardingSpec) -> Tables:
    """Return the `ArraySpec` of each array of the state, by table and name.

    An array of the optimiser that is shaped like a weight is laid out like that weight.
    """
    tables = abstract_state(step_config).tables
    specs = {}
    for table, entries in tables.items():
        specs[table] = {
            name: array._replace(places=places)
            for name, array in step_config.arrays(sharding).items()
            if (places := tuple(place for place in array.places if place.name in entries))
        }
    for name, leaf in tables.get(OTHER, {}).items():
        specs[OTHER][name] = ArraySpec((WeightLocation(name, (0,), leaf.shape),), leaf.shape, None)
    return specs


def _state_of(step_config: StepConfig, weights: Arrays) -> TrainState:
    trained = {name: weights[name] for name in weights if name not in step_config.frozen}
    return TrainState(dict(weights), initial_state(step_config.optimizer, trained))


def _has_cpu_backend() -> bool:
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


def count_values(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
