"""Our side of a training case. As in a sweep, the next call is prepared while a call runs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxfourier.config.settings import Arm
from jaxfourier.devices import use_every_core
from jaxfourier.runs.run import Run
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel.ensemble import Ensemble, Pending
from jaxfourier.training.planning.hardware import present_hardware
from jaxfourier.training.planning.layout import choose_layout
from jaxfourier.training.setup.arm_spec import ArmSpec, arm_specs
from jaxfourier.training.step.optimizers import ADAMW, OPTIMIZERS
from scripts.benchmarks.race import Turn


def trainer(arms: dict[str, Arm], runs_at_once: int, steps: int) -> Callable[[], Turn]:
    """Each turn takes `steps` more steps of every run."""
    use_every_core()
    groups = [_Group(arm, runs_at_once, steps) for arm in arm_specs(arms)]

    def turn() -> Turn:
        losses = [each for group in groups for each in group.advance()]
        return Turn(steps * len(losses), losses[0])

    return turn


def trainer_with_optax(*arguments: Any) -> Callable[[], Turn]:
    """In this process alone, "adamw" is Optax's own. All else stays the same."""
    OPTIMIZERS[ADAMW] = lambda hyper: optax.conditionally_mask(
        optax.adamw(hyper.learning_rate, *hyper.betas, hyper.eps, weight_decay=hyper.weight_decay),
        lambda _: hyper.is_active,
    )
    return trainer(*arguments)


class _Group:
    def __init__(self, arm: ArmSpec, runs: int, steps: int) -> None:
        layout = choose_layout(arm, present_hardware(), [steps] * runs)
        self._ensemble = Ensemble(arm, layout, submit=ThreadPoolExecutor(1).submit)
        self._steps, self._sent = steps, 0
        self._runs = [TrainingRun(arm, Run(Path(), arm.name, seed)) for seed in range(layout.slots)]
        self._ensemble.assign_slots(self._runs, lambda run: run.initial_state)

    def advance(self) -> list[list[float]]:
        """As in a sweep, the next steps are sent before the running ones are read."""
        losses: dict[TrainingRun, list[float]] = {run: [] for run in self._runs}
        end, running = self._sent + self._steps, self._send()
        while running:
            following = self._send() if self._sent < end else None
            for run, new in running.result().items():
                losses[run] += new.tolist()
            running = following
        return list(losses.values())

    def _send(self) -> Pending[np.ndarray]:
        chunks = {run: run.next_chunk(self._ensemble.layout, self._sent) for run in self._runs}
        length = np.minimum(chunks[self._runs[0]].length, self._steps - self._sent % self._steps)
        self._sent += int(length)
        return self._ensemble.train({run: at._replace(length=length) for run, at in chunks.items()})
