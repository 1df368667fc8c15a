"""Runs as an array axis: one compiled program that trains whichever runs sit in its slots."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxfourier.cluster import placed, to_host, together
from jaxfourier.training.dynamics import Sample
from jaxfourier.training.layout import Layout
from jaxfourier.training.placement import Placement
from jaxfourier.training.programs import BATCH_SPEC, STRETCH_SPECS, compiled_programs
from jaxfourier.training.sharding import make_mesh
from jaxfourier.training.step import Batch, Recipe, State, Stretch

Opener = Callable[[Any], Callable[[], State]]
"""Every process calls it for a new run. Those that hold a part of the run call its result."""


class Scores(NamedTuple):
    loss: float
    accuracy: float
    samples: list[Sample]


class Ensemble:
    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self.layout = layout
        self._mesh = make_mesh(layout.run, layout.division.data, jax.devices())
        self._programs = compiled_programs(recipe, layout, self._mesh)
        self._placement = Placement(recipe, layout, self._mesh)
        self._waiting: dict[Hashable, State] = {}
        self._seated: list[Hashable | None] = []
        self._state: Any = None
        self._executables: dict[Any, Any] = {}

    def remove(self, run: Hashable) -> None:
        self._waiting.pop(run, None)
        self._seated = [None if other == run else other for other in self._seated]
        if not any(self._seated):
            self._seated, self._state = [], None

    def seat(self, runs: Sequence[Hashable], open_run: Opener) -> None:
        """Put these runs in the slots. Those that sat there wait in host memory."""
        if all(run in self._seated for run in runs):
            return
        self._waiting |= {run: self.state_of(run) for run in self._seated if run}
        self._seated, self._state = list(runs), None

        def loaders() -> Iterator[Callable[[], State]]:
            for run in runs:
                yield partial(self._waiting.pop, run) if run in self._waiting else open_run(run)

        self._state = self._placement.put(loaders())

    def state_of(self, run: Hashable) -> State:
        if run in self._waiting:
            return self._waiting[run]
        return self._placement.fetch(self._state, self._seated.index(run))

    def train(self, stretches: dict[Any, Stretch]) -> dict[Any, Float[np.ndarray, " _steps"]]:
        """Advance seated runs, and return each one's losses. The other slots stand still."""
        idle = next(iter(stretches.values()))._replace(length=np.zeros((), np.int32))
        by_slot = [stretches.get(run, idle) for run in self._seated]
        by_slot += [idle] * (self.layout.slots - len(by_slot))
        stacked = jax.tree.map(lambda *fields: np.stack(fields), *by_slot)
        inputs = Stretch(
            *(placed(at, self._mesh, spec) for at, spec in zip(stacked, STRETCH_SPECS, strict=True))
        )
        self._state, losses = self._call(
            self._programs.train, self._state, inputs, stacked.length.max()
        )
        by_run = dict(zip(self._seated, to_host(losses), strict=False))
        return {run: by_run[run][: stretch.length] for run, stretch in stretches.items()}

    def evaluate(self, batches: Sequence[Batch]) -> dict[Any, Scores]:
        """Of each seated run."""
        evaluate = partial(self._call, self._programs.evaluate, self._state.weights)
        results = (
            jax.tree.map(to_host, evaluate(placed(at, self._mesh, BATCH_SPEC))) for at in batches
        )
        sums, samples = zip(*results, strict=True)
        count = sum(int(batch.counted.sum()) for batch in batches)
        means = np.stack(sums).sum(axis=0, dtype=np.float64) / count

        def samples_of(slot: int) -> list[Sample]:
            pieces = [itemgetter((slot, piece)) for piece in range(self.layout.division.data)]
            return [jax.tree.map(piece, at) for at in samples if at is not None for piece in pieces]

        return {
            run: Scores(float(means[slot, 0]), float(means[slot, 1]), samples_of(slot))
            for slot, run in enumerate(self._seated)
        }

    def _call(self, program: Any, *arguments: Any) -> Any:
        if jax.process_count() == 1:
            return program(*arguments)
        # All finish compiling first: a collective gives a slower peer only 30 seconds.
        if program not in self._executables:
            self._executables[program] = together(lambda: program.lower(*arguments).compile())
        return self._executables[program](*arguments)
