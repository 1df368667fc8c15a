"""Our side of a training case. Packing and transfers are inside the timed call."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxfourier.devices import use_every_core
from jaxfourier.runs.run import Run
from jaxfourier.settings import Arm
from jaxfourier.training.arms import PreparedArm, prepare_arms
from jaxfourier.training.ensemble import Ensemble
from jaxfourier.training.hardware import present_hardware
from jaxfourier.training.layout import choose_layout
from jaxfourier.training.outlines import outline_arms
from jaxfourier.training.trainee import Trainee
from scripts.benchmarks.race import Turn


def trainer(arms: dict[str, Arm], runs_at_once: int, steps: int) -> Callable[[], Turn]:
    """Each turn takes `steps` more steps of every run."""
    use_every_core()
    groups = [_seated(arm, runs_at_once, steps) for arm in prepare_arms(outline_arms(arms))]

    def turn() -> Turn:
        losses = [each for group in groups for each in _advance(*group, steps)]
        return Turn(steps * len(losses), losses[0])

    return turn


def _seated(arm: PreparedArm, runs: int, steps: int) -> tuple[Ensemble, list[Trainee]]:
    layout = choose_layout(arm.work, present_hardware(), [steps] * runs)
    ensemble = Ensemble(arm.recipe, layout)
    trainees = [Trainee(arm, Run(Path(), arm.name, seed)) for seed in range(layout.slots)]
    ensemble.seat(trainees, lambda trainee: trainee.initial_state)
    return ensemble, trainees


def _advance(ensemble: Ensemble, trainees: list[Trainee], steps: int) -> list[list[float]]:
    losses: dict[Trainee, list[float]] = {trainee: [] for trainee in trainees}
    while (left := steps - len(losses[trainees[0]])) > 0:
        stretches = {each: each.next_stretch(ensemble.layout) for each in trainees}
        for trainee, stretch in stretches.items():
            stretches[trainee] = stretch._replace(length=np.minimum(stretch.length, left))
        for trainee, new in ensemble.train(stretches).items():
            trainee.record_losses(new)
            losses[trainee] += new.tolist()
    return list(losses.values())
