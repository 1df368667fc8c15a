"""How one run is divided over the mesh, and the traffic that this causes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.weights import weight_shapes

RUN_AXIS = "run"
DATA_AXIS = "data"
STACKED = "blocks.*."


@dataclass(frozen=True)
class Division:
    data: int = 1
    """The devices that share a run. Each takes its part of every batch."""
    shard: bool = False
    """Whether each holds only its part of the weights and their moments."""
    recompute: bool = False
    accumulate: int = 1

    @property
    def pieces(self) -> int:
        return self.data * self.accumulate

    @property
    def loops_over_layers(self) -> bool:
        """In a loop, the compiler cannot gather or recompute many layers ahead of their turn."""
        return self.shard or self.recompute

    def summed(self, tree: Any) -> Any:
        return jax.lax.psum(tree, DATA_AXIS) if self.data > 1 else tree


class Held(NamedTuple):
    """One array of a run as the devices hold it."""

    weights: tuple[str, ...]
    is_stack: bool
    """Whether a first axis runs over `weights`, which are the same weight of several layers."""
    shape: tuple[int, ...]
    axis: int | None
    """The axis that is split over the devices. It counts from the end."""

    @property
    def spec(self) -> PartitionSpec:
        axes = range(-len(self.shape), 0)
        return PartitionSpec(RUN_AXIS, *(DATA_AXIS if at == self.axis else None for at in axes))

    def gathered(self, part: Array) -> Array:
        """All devices' parts as one. Its gradient is summed and split again."""
        if self.axis is None:
            return part
        uses_gloo = jax.distributed.is_initialized() and jax.default_backend() == "cpu"
        return (_gather_for_gloo if uses_gloo else _gather)(part, part.ndim + self.axis)


def _gather(part: Array, axis: int) -> Array:
    return jax.lax.all_gather(part, DATA_AXIS, axis=axis, tiled=True)


def _sum_and_cut(axis: int, _: None, gradient: Array) -> tuple[Array]:
    size = gradient.shape[axis] // jax.lax.axis_size(DATA_AXIS)
    total, start = jax.lax.psum(gradient, DATA_AXIS), size * jax.lax.axis_index(DATA_AXIS)
    return (jax.lax.dynamic_slice_in_dim(total, start, size, axis),)


# A gather's own gradient is a reduce-scatter. Between CPU processes, one of a few megabytes can
# give wrong values: https://github.com/jax-ml/jax/issues/40830
_gather_for_gloo = jax.custom_vjp(_gather, nondiff_argnums=(1,))
_gather_for_gloo.defvjp(lambda part, axis: (_gather(part, axis), None), _sum_and_cut)


@cache
def held_arrays(config: DecoderConfig, division: Division) -> dict[str, Held]:
    """For a loop over layers, all but the last are stacked: that one runs on the answers alone."""
    stacked = range(config.layers - 1 if division.loops_over_layers else 0)
    held = {}
    for name, shape in weight_shapes(config).items():
        # Vectors are too small to be worth a transfer.
        axes = range(-len(shape), 0) if division.shard and len(shape) > 1 else ()
        axis = next((at for at in axes if shape[at] % division.data == 0), None)
        section, layer, inner = [*name.split(".", 2), "", ""][:3]
        if section != "blocks" or int(layer) not in stacked:
            held[name] = Held((name,), False, shape, axis)
        elif layer == "0":
            names = tuple(f"blocks.{at}.{inner}" for at in stacked)
            held[STACKED + inner] = Held(names, True, (len(names), *shape), axis)
    return held


def make_mesh(run: int, data: int, devices: Sequence[Any]) -> Mesh:
    if devices[0].platform == "tpu" and run * data == len(devices):
        # Makes a run's devices neighbours on the TPU's torus.
        grid = mesh_utils.create_device_mesh((run, data), devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[: run * data]).reshape(run, data)
    return Mesh(grid, (RUN_AXIS, DATA_AXIS), axis_types=(AxisType.Auto, AxisType.Auto))
