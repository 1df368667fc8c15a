"""The training loop. It groups runs by program, gives them turns, and tells its observers.

Every process runs it, and holds every trainee. Only the writer touches the folder, and whatever
depends on a clock or a signal is agreed first, so that all take the same steps.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from jaxfourier import cluster
from jaxfourier.errors import Interrupted
from jaxfourier.runs.run import Metrics, Standing
from jaxfourier.training.ensemble import Ensemble
from jaxfourier.training.hardware import Hardware
from jaxfourier.training.layout import Work, choose_layout
from jaxfourier.training.trainee import Diverged, Trainee
from jaxfourier.training.watch import Watch

logger = logging.getLogger(__name__)


class Observer(Protocol):
    def advanced(self, trainees: Sequence[Trainee]) -> None: ...
    def evaluated(self, trainee: Trainee, metrics: Metrics) -> None: ...
    def ended(self, trainee: Trainee, standing: Standing) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    hardware: Hardware
    observers: Sequence[Observer]
    should_stop: Callable[[], bool]
    require_lock: Callable[[], None]


def train(trainees: list[Trainee], surroundings: Surroundings) -> None:
    groups: dict[Work, list[Trainee]] = {}
    for trainee in trainees:
        groups.setdefault(trainee.arm.work, []).append(trainee)
    for work, group in groups.items():
        layout = choose_layout(work, surroundings.hardware, [each.total_steps for each in group])
        if layout.in_lockstep or surroundings.hardware.processes > 1:
            shown = layout.run, layout.division.data, ", sharded" * layout.division.shard
            logger.info("Layout: %d run x %d data%s.", *shown)
        for first in range(0, len(group), layout.wave):
            ensemble = Ensemble(work.recipe, layout)
            _Wave(group[first : first + layout.wave], ensemble, surroundings).train()


class _Wave:
    """Runs that are in memory together."""

    def __init__(self, trainees: list[Trainee], ensemble: Ensemble, around: Surroundings) -> None:
        self._trainees = trainees
        self._ensemble = ensemble
        self._around = around
        self._batches = trainees[0].arm.feed.evaluation_batches(ensemble.layout.division.data)
        recipe = trainees[0].arm.recipe
        self._watch = Watch(recipe, self._batches["validation"]) if recipe.watched_numbers else None

    def train(self) -> None:
        layout = self._ensemble.layout
        for first in range(0, len(self._trainees), layout.slots):
            self._stop_if_asked(self._trainees[:first])
            seated = self._trainees[first : first + layout.slots]
            self._ensemble.seat(seated, Trainee.open)
            self._settle(seated)

        while active := _active(self._trainees):
            self._stop_if_asked(active)
            # Those with most left to do go first, so that all end together and no slot idles.
            active.sort(key=lambda trainee: trainee.step - trainee.total_steps)
            seated = active[: layout.slots]
            self._ensemble.seat(seated, Trainee.open)
            stretches = {each: each.next_stretch(layout) for each in seated}
            advanced = self._ensemble.train(stretches)
            cluster.by_writer(self._around.require_lock)
            for trainee, losses in advanced.items():
                with self._failing_alone(trainee):
                    trainee.record_losses(losses)
            self._settle(seated)
            for observer in self._around.observers:
                observer.advanced(seated)

    def _settle(self, seated: list[Trainee]) -> None:
        """Evaluate, save and finish, in that order: a checkpoint implies its line of metrics."""
        unsaved = [trainee for trainee in _active(seated) if not trainee.is_saved]
        if due := [trainee for trainee in unsaved if trainee.evaluation_is_due]:
            scores = self._ensemble.evaluate(self._batches["validation"])
            for trainee in due:
                with self._failing_alone(trainee):
                    metrics = trainee.record_validation(scores[trainee], self._watch)
                    for observer in self._around.observers:
                        observer.evaluated(trainee, metrics)
        is_due = cluster.by_writer(lambda: [trainee.save_is_due for trainee in unsaved])
        self._save([trainee for trainee, save in zip(unsaved, is_due, strict=True) if save])
        if done := [trainee for trainee in _active(seated) if trainee.is_done]:
            scores = self._ensemble.evaluate(self._batches["test"])
            for trainee in done:
                with self._failing_alone(trainee):
                    self._release(trainee, trainee.finish(scores[trainee]))

    def _save(self, trainees: list[Trainee]) -> None:
        for trainee in _active(trainees):
            cluster.by_writer(self._around.require_lock)
            with self._failing_alone(trainee):
                trainee.save(self._ensemble.state_of(trainee))

    def _stop_if_asked(self, started: list[Trainee]) -> None:
        if any(cluster.each(self._around.should_stop)):
            self._save([trainee for trainee in started if not trainee.is_saved])
            raise Interrupted("Stopped, with every run saved. Run the same command to resume.")

    @contextmanager
    def _failing_alone(self, trainee: Trainee) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            self._release(trainee, trainee.fail(str(error)))

    def _release(self, trainee: Trainee, standing: Standing) -> None:
        self._ensemble.remove(trainee)
        for observer in self._around.observers:
            observer.ended(trainee, standing)


def _active(trainees: list[Trainee]) -> list[Trainee]:
    return [trainee for trainee in trainees if not trainee.has_ended]
