"""Describes how one run's arrays are divided over the mesh, and gathers and splits them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array

from jaxfourier import distributed
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, weight_shapes

RUN_AXIS = "run"
DATA_AXIS = "data"
STACKED = "blocks.*"
_PROJECTIONS = ".query.", ".key.", ".value."
_JOINED = ".projections."
# Unrolled layers make the faster step, but their compile time grows with the depth.
_UNROLLED_LAYERS = 16
# Tensor cores and TPUs work in tiles, and a compiler pads an odd matrix anew at every step.
_ALIGNED_ROWS = 128


@dataclass(frozen=True)
class ShardingSpec:
    data: int = 1
    """The number of devices that share a run. Each takes its part of every batch."""
    shard: bool = False
    """Whether each device holds only its shard of the weights and of their moments."""
    recompute: bool = False
    """Whether the backward pass recomputes activations instead of storing them."""
    accumulate: int = 1
    """The number of microbatches that each device runs in turn for one step."""

    @property
    def microbatches(self) -> int:
        return self.data * self.accumulate

    def summed(self, tree: Any) -> Any:
        """Return the sum of each leaf over the devices that share a run."""
        return jax.lax.psum(tree, DATA_AXIS) if self.data > 1 else tree


class WeightLocation(NamedTuple):
    """The location of one weight within a device array, which may hold several weights."""

    name: str
    start: tuple[int, ...]
    """The weight's first index along each axis. In a stack of layers, axis 0 is the layer."""
    shape: tuple[int, ...]

    @property
    def end(self) -> np.ndarray:
        return np.add(self.start, (1, *self.shape)[-len(self.start) :])

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.end.tolist()))


class ArraySpec(NamedTuple):
    """Describes one array of a run as the devices hold it. Entries outside any weight are zero."""

    places: tuple[WeightLocation, ...]
    shape: tuple[int, ...]
    axis: int | None
    """The axis that is split over the devices, counted from the end. None means replicated."""

    @property
    def spec(self) -> PartitionSpec:
        axes = range(-len(self.shape), 0)
        return PartitionSpec(RUN_AXIS, *(DATA_AXIS if axis == self.axis else None for axis in axes))

    def gathered(self, part: Array) -> Array:
        """Join the shards of all devices. The backward pass sums the gradient and splits it."""
        if self.axis is None:
            return part
        return (_gather_for_gloo if distributed.uses_gloo() else _gather)(
            part, part.ndim + self.axis
        )

    def weights_in(self, part: Array) -> dict[str, Array]:
        """Return each weight in the array whole, given this device's shard of the array."""
        whole = self.gathered(part)
        return {place.name: whole[place.slices].reshape(place.shape) for place in self.places}

    def part_of(self, weights: Mapping[str, Array]) -> Array:
        """Return this device's shard of the array, from whole weights. This undoes `weights_in`."""
        whole = jnp.zeros(self.shape, weights[self.places[0].name].dtype)
        for place in self.places:
            block = weights[place.name].reshape(place.end - place.start)
            whole = jax.lax.dynamic_update_slice(whole, block, place.start)
        return whole if self.axis is None else _local_shard(whole, whole.ndim + self.axis)


def _gather(part: Array, axis: int) -> Array:
    return jax.lax.all_gather(part, DATA_AXIS, axis=axis, tiled=True)


def _local_shard(whole: Array, axis: int) -> Array:
    size = whole.shape[axis] // jax.lax.axis_size(DATA_AXIS)
    return jax.lax.dynamic_slice_in_dim(whole, size * jax.lax.axis_index(DATA_AXIS), size, axis)


def _sum_and_shard(axis: int, _: None, gradient: Array) -> tuple[Array]:
    return (_local_shard(jax.lax.psum(gradient, DATA_AXIS), axis),)


# A gather's own gradient is a reduce-scatter. Between CPU processes, one of a few megabytes can
# give wrong values: https://github.com/jax-ml/jax/issues/40830
_gather_for_gloo = jax.custom_vjp(_gather, nondiff_argnums=(1,))
_gather_for_gloo.defvjp(lambda part, axis: (_gather(part, axis), None), _sum_and_shard)


def stacks(
    config: TransformerConfig, sharding: ShardingSpec, frozen: frozenset[str]
) -> dict[str, list[int]]:
    """Return the layers that run in a loop, by the prefix of their stacked arrays' names.

    In a loop, the compiler cannot gather or recompute many layers before they are needed. All
    layers of one loop freeze the same weights. The last layer is never in a loop.
    """

    def frozen_in(layer: int) -> set[str]:
        prefix = f"blocks.{layer}."
        return {name.removeprefix(prefix) for name in frozen if name.startswith(prefix)}

    unrolled = 1 if sharding.shard or sharding.recompute else _UNROLLED_LAYERS
    groups = itertools.groupby(range(config.layers - unrolled), frozen_in)
    return {f"{STACKED}{number}.": list(layers) for number, (_, layers) in enumerate(groups)}


@cache
def array_specs(
    config: TransformerConfig, sharding: ShardingSpec, is_mixed: bool, frozen: frozenset[str]
) -> dict[str, ArraySpec]:
    """Return the `ArraySpec` of each array that holds the model's weights on the devices.

    In mixed precision, the query, key and value weights are joined side by side, and the output
    layer is padded to whole tiles.
    """
    stacked = {
        str(layer): (prefix, index)
        for prefix, layers in stacks(config, sharding, frozen).items()
        for index, layer in enumerate(layers)
    }
    shapes = weight_shapes(config)
    places: dict[str, list[WeightLocation]] = {}
    for name, shape in shapes.items():
        array, start = name, [0] * len(shape)
        if is_mixed and (projection := next((kind for kind in _PROJECTIONS if kind in name), None)):
            projection_names = [name.replace(projection, kind) for kind in _PROJECTIONS]
            if frozen.isdisjoint(projection_names) or frozen.issuperset(projection_names):
                start[-1] = sum(
                    shapes[other][-1] for other in projection_names[: projection_names.index(name)]
                )
                array = name.replace(projection, _JOINED)
        section, layer, inner = [*array.split(".", 2), "", ""][:3]
        if section == "blocks" and layer in stacked:
            prefix, index = stacked[layer]
            array, start = prefix + inner, [index, *start]
        places.setdefault(array, []).append(WeightLocation(name, tuple(start), shape))

    specs = {}
    for array, array_places in places.items():
        axes = len(array_places[0].shape)
        sizes = np.max([place.end for place in array_places], axis=0).tolist()
        if is_mixed and array in (head_name(config), HEAD_BIAS):
            sizes[0] += -sizes[0] % _ALIGNED_ROWS
        # Vectors are too small to be worth a transfer.
        splittable = range(-axes, 0) if sharding.shard and axes > 1 else ()
        axis = next((dim for dim in splittable if sizes[dim] % sharding.data == 0), None)
        specs[array] = ArraySpec(tuple(array_places), tuple(sizes), axis)
    return specs


def split_qkv(config: TransformerConfig, arrays: dict[str, Array]) -> dict[str, Array]:
    """Return whole arrays with the joined query, key and value weights separated again."""
    weights = {name: array for name, array in arrays.items() if _JOINED not in name}
    starts = config.query_width, config.query_width + config.key_width
    for name in sorted(arrays.keys() - weights):
        names = (name.replace(_JOINED, projection) for projection in _PROJECTIONS)
        weights |= zip(names, jnp.split(arrays[name], starts, axis=-1), strict=True)
    return weights


def head_name(config: TransformerConfig) -> str:
    return EMBEDDING if config.tied_head else HEAD


def make_mesh(run: int, data: int, devices: Sequence[Any]) -> Mesh:
    if devices[0].platform == "tpu" and run * data == len(devices):
        # Makes a run's devices neighbours on the TPU's torus.
        grid = mesh_utils.create_device_mesh((run, data), devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[: run * data]).reshape(run, data)
    return Mesh(grid, (RUN_AXIS, DATA_AXIS), axis_types=(AxisType.Auto, AxisType.Auto))
