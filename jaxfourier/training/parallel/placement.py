"""Moves the states of runs between host memory and their shards on the devices."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfourier import distributed
from jaxfourier.devices import shard_map
from jaxfourier.models.weights import weight_shapes
from jaxfourier.training.parallel.programs import REPLICATED
from jaxfourier.training.parallel.sharding import DATA_AXIS, RUN_AXIS, ArraySpec
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step.optimizers import Tables
from jaxfourier.training.step.state import TrainState, fresh_state, state_arrays
from jaxfourier.training.step.step_config import StepConfig


class Placement:
    def __init__(self, step_config: StepConfig, layout: Layout, mesh: Mesh) -> None:
        self._step_config, self._layout, self._mesh = step_config, layout, mesh
        self._arrays = state_arrays(step_config, layout.sharding)

    def put(self, loaders: Iterable[Callable[[], TrainState]]) -> TrainState:
        """Put one run in each slot, and return their states stacked along a leading axis.

        The states are loaded one at a time, and only in the processes that hold a part of them.
        """
        shards_by_device: dict[Any, list[Tables]] = {
            device: [] for device in self._mesh.local_devices
        }
        loaders = iter(loaders)
        for slot in range(self._layout.slots):
            distributed.together(
                partial(self._put_run, next(loaders, self._zero_state), slot, shards_by_device)
            )

        def assemble(table: str, name: str, array: ArraySpec) -> jax.Array:
            shards = [
                _concatenate_runs([run[table].pop(name) for run in runs])
                for runs in shards_by_device.values()
            ]
            shape = self._layout.slots, *array.shape
            sharding = NamedSharding(self._mesh, array.spec)
            return jax.make_array_from_single_device_arrays(shape, sharding, shards)

        return TrainState.from_tables(self._map_arrays(assemble))

    def fetch(self, stacked: TrainState, slot: int) -> TrainState:
        """Return one run's whole state in the primary process, and empty tables in the others."""
        return self._state_from(
            lambda table, name, spec: self._read(stacked.tables[table][name], spec, slot)
        )

    def snapshot(self, stacked: TrainState, slot: int) -> Callable[[], TrainState]:
        """Copy one run's state within its devices, which must all belong to this process.

        Returns:
            A function that brings the copy to the host. The run may train on meanwhile.
        """

        def copy(table: str, name: str, spec: ArraySpec) -> list[jax.Array]:
            shards = self._shards_of(stacked.tables[table][name], spec, slot)
            return [_take_run(shard, slot % self._layout.runs_per_device) for shard in shards]

        copies = self._map_arrays(copy)
        return partial(
            self._state_from, lambda table, name, spec: self._joined(copies[table].pop(name), spec)
        )

    def _state_from(self, read: Callable[[str, str, ArraySpec], np.ndarray | None]) -> TrainState:
        tables: Tables = {table: {} for table in self._arrays}
        for table, specs in self._arrays.items():
            for name, spec in specs.items():
                if (whole := read(table, name, spec)) is not None:
                    tables[table] |= split_into_weights(whole, spec)
        return TrainState.from_tables(tables)

    def _map_arrays(self, make: Callable[[str, str, ArraySpec], Any]) -> Tables:
        return {
            table: {name: make(table, name, array) for name, array in arrays.items()}
            for table, arrays in self._arrays.items()
        }

    def _put_run(
        self, load: Callable[[], TrainState], slot: int, shards_by_device: dict[Any, list[Tables]]
    ) -> None:
        row = self._mesh.devices[slot // self._layout.runs_per_device]
        if local_devices := [
            (column, device) for column, device in enumerate(row) if device in shards_by_device
        ]:
            tables = load().tables
            for column, device in local_devices:
                shards = self._map_arrays(partial(self._cut, tables, column))
                shards_by_device[device].append(
                    jax.block_until_ready(jax.device_put(shards, device))
                )

    def _cut(self, tables: Tables, column: int, table: str, _: str, spec: ArraySpec) -> np.ndarray:
        whole = tables[table]
        shard = np.zeros(self._shard_shape(spec), whole[spec.places[0].name].dtype)
        for weight, start, block in self._overlaps(spec, column, shard):
            block[...] = whole[weight][tuple(map(slice, start, np.add(start, block.shape)))]
        return shard[None]

    def _zero_state(self) -> TrainState:
        shapes = weight_shapes(self._step_config.config).items()
        zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes}
        return fresh_state(self._step_config, zeros)

    def _read(self, array: jax.Array, spec: ArraySpec, slot: int) -> np.ndarray | None:
        row, local_slot = divmod(slot, self._layout.runs_per_device)
        if any(device.process_index for device in self._devices_of(spec, slot)):
            return self._read_from_other_processes(array, spec, row, local_slot)
        if not distributed.is_primary():
            return None
        shards = self._shards_of(array, spec, slot)
        if self._layout.runs_per_device > 1:
            shards = [_take_run(shard, local_slot) for shard in shards]
        return self._joined(shards, spec)

    def _devices_of(self, spec: ArraySpec, slot: int) -> np.ndarray:
        """Return devices that together hold the array of the run in this slot once."""
        return self._mesh.devices[slot // self._layout.runs_per_device, : None if spec.axis else 1]

    def _shards_of(self, array: jax.Array, spec: ArraySpec, slot: int) -> list[jax.Array]:
        """Return the shards that hold this slot. They also hold the devices' other runs."""
        data_by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return [data_by_device[device] for device in self._devices_of(spec, slot)]

    def _joined(self, device_shards: list[jax.Array], spec: ArraySpec) -> np.ndarray:
        """Bring one run's shards to the host, as one array."""
        shards = [np.asarray(part).reshape(self._shard_shape(spec)) for part in device_shards]
        if spec.axis:
            return np.concatenate(shards, spec.axis)
        # On a CPU this would be a view of the buffer, which the next dispatch overwrites.
        return shards[0].copy() if self._mesh.devices.flat[0].platform == "cpu" else shards[0]

    def _read_from_other_processes(
        self, array: jax.Array, spec: ArraySpec, row: int, local_slot: int
    ) -> np.ndarray | None:
        """Fetch one run's array. A stack is sent layer by layer, as it may not fit on a device."""
        is_stack = len(spec.shape) > len(spec.places[0].shape)
        whole = np.empty(spec.shape, array.dtype) if distributed.is_primary() else None
        broadcast = _broadcast_program(self._mesh, spec.spec, spec.axis)
        for layer in np.ndindex(spec.shape[:is_stack]) if array.size else ():
            index = tuple(map(np.int32, (local_slot, *layer)))
            piece = jax.block_until_ready(broadcast(array, np.int32(row), index))
            if whole is not None:
                whole[layer] = np.asarray(piece)
        return whole

    def _shard_shape(self, spec: ArraySpec) -> list[int]:
        shape = list(spec.shape)
        if spec.axis:
            shape[spec.axis] //= self._layout.sharding.data
        return shape

    def _overlaps(
        self, spec: ArraySpec, column: int, shard: np.ndarray
    ) -> Iterator[tuple[str, tuple[int, ...], np.ndarray]]:
        """Yield each weight that overlaps the shard.

        An item holds the weight's name, the start of the overlap within the weight, and a view of
        the overlap in the shard.
        """
        corner = column * np.where(np.less(shard.shape, spec.shape), shard.shape, 0)
        for place in spec.places:
            low = np.maximum(place.start, corner)
            high = np.minimum(place.end, corner + shard.shape)
            if (low < high).all():
                block = shard[tuple(map(slice, low - corner, high - corner))]
                start, axes = (low - place.start).tolist(), len(place.shape)
                yield place.name, tuple(start[-axes:]), block[(0,) * (block.ndim - axes)]


def split_into_weights(array: np.ndarray, spec: ArraySpec) -> dict[str, np.ndarray]:
    """Return the weights that a whole array holds, without its padding."""
    return {
        place.name: np.asarray(array[place.slices[: array.ndim]], order="C").reshape(place.shape)
        for place in spec.places
    }


@cache
def _broadcast_program(mesh: Mesh, spec: PartitionSpec, split_axis: int | None) -> Any:
    """Return a program that gives every device `array[index]` of one row of the mesh, whole."""

    def broadcast(shard: jax.Array, row: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
        # Summed as integers, since adding floats would change a -0.0, and flush tiny values.
        bits = shard[index].view(f"uint{8 * shard.dtype.itemsize}")
        bits = jax.lax.psum(jnp.where(jax.lax.axis_index(RUN_AXIS) == row, bits, 0), RUN_AXIS)
        if split_axis:
            bits = jax.lax.all_gather(bits, DATA_AXIS, axis=bits.ndim + split_axis, tiled=True)
        return bits.view(shard.dtype)

    return jax.jit(shard_map(broadcast, mesh, (spec, REPLICATED, REPLICATED), REPLICATED))


@jax.jit
def _take_run(shard: jax.Array, local_slot: int) -> jax.Array:
    """Return one run's part of a shard, in a new buffer."""
    return jax.lax.dynamic_index_in_dim(shard, local_slot, keepdims=False)


def _concatenate_runs(runs: list[jax.Array]) -> jax.Array:
    return runs[0] if len(runs) == 1 else jnp.concatenate(runs)
