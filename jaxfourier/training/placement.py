"""Moves runs' states between host memory and their shards. No device sees more than its own."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfourier import cluster
from jaxfourier.models.weights import weight_shapes
from jaxfourier.training.layout import Layout
from jaxfourier.training.sharding import RUN_AXIS, Held, held_arrays
from jaxfourier.training.step import Recipe, State, fresh_state


class Placement:
    def __init__(self, recipe: Recipe, layout: Layout, mesh: Mesh) -> None:
        self._recipe, self._layout, self._mesh = recipe, layout, mesh
        self._held = held_arrays(recipe.config, layout.division)

    def put(self, loaders: Iterable[Callable[[], State]]) -> State:
        """The stacked state of a run in each slot, read one at a time and only where needed."""
        parts: dict[Any, list[State]] = {device: [] for device in self._mesh.local_devices}
        loaders = iter(loaders)
        for slot in range(self._layout.slots):
            load = next(loaders, self._blank)
            cluster.together(lambda: self._put_run(load, slot, parts))  # noqa: B023

        def assemble(field: int, name: str) -> jax.Array:
            held = self._held[name]
            shards = [_joined([run[field].pop(name) for run in runs]) for runs in parts.values()]
            shape, sharding = (
                (self._layout.slots, *held.shape),
                NamedSharding(self._mesh, held.spec),
            )
            return jax.make_array_from_single_device_arrays(shape, sharding, shards)

        names = [list(table) for table in next(iter(parts.values()))[0]]
        return State(*({at: assemble(field, at) for at in names[field]} for field in range(3)))

    def fetch(self, stacked: State, slot: int) -> State:
        """A run's state in the writer's host memory. Other processes help, and get empty tables."""
        read = self._read_here if jax.process_count() == 1 else self._read_from_afar
        return State(
            *(
                {
                    weight: value
                    for name, array in table.items()
                    for weight, value in read(array, self._held[name], slot).items()
                }
                for table in stacked
            )
        )

    def _put_run(self, load: Callable[[], State], slot: int, parts: dict[Any, list[State]]) -> None:
        row = self._mesh.devices[slot // self._layout.runs_per_device]
        if here := [(column, device) for column, device in enumerate(row) if device in parts]:
            state = load()
            for column, device in here:
                own = State(*(self._cut(table, column) for table in state))
                parts[device].append(jax.block_until_ready(jax.device_put(own, device)))

    def _cut(self, table: dict[str, np.ndarray], column: int) -> dict[str, np.ndarray]:
        def part(weight: np.ndarray, axis: int | None) -> np.ndarray:
            data = self._layout.division.data
            return weight if axis is None else np.split(weight, data, axis)[column]

        own = {}
        for name, held in self._held.items():
            if held.weights[0] in table:
                stack = np.stack([part(table[weight], held.axis) for weight in held.weights])
                own[name] = stack[None] if held.is_stack else stack
        return own

    def _blank(self) -> State:
        shapes = weight_shapes(self._recipe.config).items()
        zero = np.zeros((), np.float32)
        return fresh_state(self._recipe, {name: np.broadcast_to(zero, at) for name, at in shapes})

    def _read_here(self, array: jax.Array, held: Held, slot: int) -> dict[str, np.ndarray]:
        row, place = divmod(slot, self._layout.runs_per_device)
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        devices = self._mesh.devices[row, : 1 if held.axis is None else None]
        parts = [shards[at][place] if len(shards[at]) > 1 else shards[at] for at in devices]
        # A copy, since the next call takes over the device's buffer.
        whole = np.concatenate(jax.device_get(parts), held.axis or 0)
        return dict(zip(held.weights, whole.reshape(-1, *held.shape[held.is_stack :]), strict=True))

    def _read_from_afar(self, array: jax.Array, held: Held, slot: int) -> dict[str, np.ndarray]:
        send, values = _sender(self._mesh, held._replace(weights=())), {}
        for layer, weight in enumerate(held.weights):
            value = send(array, np.int32(slot), np.int32(layer)).block_until_ready()
            if cluster.is_writer():
                values[weight] = np.array(value)
        return values


def _joined(runs: list[jax.Array]) -> jax.Array:
    return runs[0] if len(runs) == 1 else jnp.concatenate(runs)


@cache
def _sender(mesh: Mesh, held: Held) -> Callable[..., jax.Array]:
    """Gives every device one weight of one run. That is small beside what it holds."""

    def send(own: jax.Array, slot: jax.Array, layer: jax.Array) -> jax.Array:
        row, place = jnp.divmod(slot, len(own))
        whole = held.gathered(own[place, layer] if held.is_stack else own[place])
        # As integers, since a sum of floats may flush the smallest of them to zero.
        bits = jnp.where(jax.lax.axis_index(RUN_AXIS) == row, whole.view(np.uint32), 0)
        return jax.lax.psum(bits, RUN_AXIS).view(whole.dtype)

    everywhere = PartitionSpec()
    specs = held.spec, everywhere, everywhere
    return jax.jit(
        jax.shard_map(send, mesh=mesh, in_specs=specs, out_specs=everywhere, check_vma=False)
    )
