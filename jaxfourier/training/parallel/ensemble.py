"""Trains several runs in one compiled program, whose arrays have an axis with a slot per run."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxfourier import distributed
from jaxfourier.devices import addressable, compile_collectives, in_turn, placed
from jaxfourier.training.parallel.placement import Placement
from jaxfourier.training.parallel.programs import (
    BATCH_SPEC,
    BY_RUN,
    REPLICATED,
    compiled_programs,
    packing_program,
)
from jaxfourier.training.parallel.sharding import make_mesh
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.setup.arm_spec import ArmSpec
from jaxfourier.training.step.batches import Batch
from jaxfourier.training.step.dynamics import Sample
from jaxfourier.training.step.state import TrainState
from jaxfourier.training.step.train_step import Chunk

Opener = Callable[[Any], Callable[[], TrainState]]
"""A function that opens a new run, and returns a function that loads its state.

Every process calls the first. Only the processes that hold a part of the run call the second.
"""

Result = TypeVar("Result")


@dataclass(frozen=True)
class Pending(Generic[Result]):
    """Work that was sent to the devices. Until it ends, no run may be moved or fetched."""

    arrays: Future[Any]
    read: Callable[[Any], dict[Any, Result]]

    def result(self) -> dict[Any, Result]:
        """Wait for the devices, and return each run's result."""
        return self.read(self.arrays.result())


def _run_at_once(task: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(task())
    return future


class Scores(NamedTuple):
    loss: float
    accuracy: float
    samples: list[Sample]
    train_accuracy: float | None = None
    clean_accuracy: float | None = None


class Ensemble:
    def __init__(
        self, arm: ArmSpec, layout: Layout, submit: Callable[[Any], Future[Any]] = _run_at_once
    ) -> None:
        """Prepare to train the runs of every arm in the group of `arm`.

        `submit` runs the tasks that start the devices, in order. A task may take as long as the
        devices do.
        """
        self._submit = submit
        self.layout = layout
        step_config = arm.step_config
        self._mesh = make_mesh(layout.run, layout.sharding.data, jax.devices())
        self._programs = compiled_programs(step_config, layout, self._mesh)
        shape = arm.loader.batch_shape(layout.sharding.microbatches, step_config.dropout > 0)
        self._pack = packing_program(shape, layout.sharding.accumulate, self._mesh)
        self._training_set = placed(arm.loader.sequences, self._mesh, REPLICATED)
        self._placement = Placement(step_config, layout, self._mesh)
        self._waiting: dict[Hashable, TrainState] = {}
        self._slot_runs: list[Hashable | None] = []
        self._state: Any = None
        self._executables: dict[Any, Any] = {}

    def remove(self, run: Hashable) -> None:
        self._waiting.pop(run, None)
        self._slot_runs = [None if other == run else other for other in self._slot_runs]

    def has_slots_for(self, runs: Sequence[Hashable]) -> bool:
        return all(run in self._slot_runs for run in runs)

    def assign_slots(self, runs: Sequence[Hashable], open_run: Opener | None = None) -> None:
        """Put these runs in the slots. New runs are opened, and the displaced ones wait.

        Runs wait in host memory. Only a sweep with a single process ever makes runs wait.
        """
        if self.has_slots_for(runs):
            return
        self._waiting |= {run: self.state_of(run) for run in self._slot_runs if run}
        self._slot_runs = list(runs)
        self._state = None

        def loaders() -> Iterator[Callable[[], TrainState]]:
            for run in runs:
                if run in self._waiting:
                    yield partial(self._waiting.pop, run)
                else:
                    assert open_run
                    yield open_run(run)

        self._state = self._placement.put(loaders())

    def state_of(self, run: Hashable) -> TrainState:
        """Copy the run's state to the primary process.

        All processes must call this, but the others get no arrays.
        """
        if run in self._waiting:
            return self._waiting[run]
        return self._placement.fetch(self._state, self._slot_runs.index(run))

    def snapshot_of(self, run: Hashable) -> Callable[[], TrainState]:
        """Return a function that gives the run's present state, even after it has trained on.

        All processes must call this. If the devices have room, the state is copied within them,
        and the much slower transfer to the host is left to the function.
        """
        if self.layout.has_room_for_snapshots and run not in self._waiting:
            return self._placement.snapshot(self._state, self._slot_runs.index(run))
        state = self.state_of(run)
        return lambda: state

    def train(self, chunks: dict[Any, Chunk]) -> Pending[np.ndarray]:
        """Advance these runs, which have slots, by their chunks. The results are their losses."""
        idle = next(iter(chunks.values()))._replace(length=np.zeros((), np.int32))
        slots = {run: self._slot_runs.index(run) for run in chunks}
        by_slot = [chunks.get(run, idle) for run in self._slot_runs]
        by_slot += [idle] * (self.layout.slots - len(by_slot))
        stacked = jax.tree.map(lambda *fields: np.stack(fields), *by_slot)
        inputs = placed(stacked, self._mesh, BY_RUN)
        lengths = stacked.length

        def start() -> Any:
            batches = self._call(self._pack, self._training_set, inputs.order)
            self._state, losses = self._call(
                self._programs.train, self._state, inputs, batches, lengths.max()
            )
            return addressable(losses)

        def read(losses: Any) -> dict[Any, np.ndarray]:
            return {run: np.asarray(losses)[slot, : lengths[slot]] for run, slot in slots.items()}

        return Pending(self._submit(start), read)

    def evaluate(self, batches: Sequence[Batch]) -> Pending[Scores]:
        """Score each run that has a slot now."""
        slot_runs = self._slot_runs
        inputs = [placed(batch, self._mesh, BATCH_SPEC) for batch in batches]
        # The loss is a mean over the answers' tokens, and the accuracy over the prompts.
        counts = [[batch.counted.sum(), batch.counted[..., 0].sum()] for batch in batches]
        total_counts = np.sum(counts, axis=0, dtype=float)

        def read(results: list[Any]) -> dict[Any, Scores]:
            sums, samples = zip(*jax.device_get(results), strict=True)
            means = np.stack(sums).sum(axis=0, dtype=np.float64) / total_counts

            def samples_of(slot: int) -> list[Sample]:
                getters = [
                    itemgetter((slot, device)) for device in range(self.layout.sharding.data)
                ]
                return [
                    jax.tree.map(getter, sample)
                    for sample in samples
                    if sample
                    for getter in getters
                ]

            slots = enumerate(zip(slot_runs, means.tolist(), strict=False))
            return {
                run: Scores(loss=mean[0], accuracy=mean[1], samples=samples_of(slot))
                for slot, (run, mean) in slots
            }

        def start() -> list[Any]:
            results = []
            for batch in inputs:
                outputs = self._call(self._programs.evaluate, self._state.weights, batch)
                results.append(jax.tree.map(addressable, outputs))
            return results

        return Pending(self._submit(start), read)

    def _call(self, program: Any, *arguments: Any) -> Any:
        if distributed.process_count() == 1 and self.layout.sharding.data == 1:
            return program(*arguments)
        # All finish compiling first: a collective gives a slower peer only 30 seconds.
        if program not in self._executables:
            compiled = distributed.together(partial(compile_collectives, program, *arguments))
            self._executables[program] = compiled
        return in_turn(self._executables[program](*arguments))
