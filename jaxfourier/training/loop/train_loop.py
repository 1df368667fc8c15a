"""The training loop. It groups runs by program, gives them turns, and calls the callbacks.

Every process runs it, and holds every run. Only the primary process touches the folder. Whatever
depends on a clock or a signal is agreed first, so that all processes take the same steps.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfourier import distributed, storage
from jaxfourier.errors import Interrupted
from jaxfourier.runs.run import Metrics
from jaxfourier.training.loop.background import Background, RunWriter
from jaxfourier.training.loop.callbacks import Callback
from jaxfourier.training.loop.evaluation import Evaluator, Validation
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.loop.saving import RunKeeper
from jaxfourier.training.parallel.ensemble import Ensemble, Pending, Scores
from jaxfourier.training.planning.costs import state_bytes
from jaxfourier.training.planning.hardware import Hardware
from jaxfourier.training.planning.layout import Layout, choose_layout
from jaxfourier.training.setup.arm_spec import groups_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainContext:
    hardware: Hardware
    callbacks: Sequence[Callback]
    should_stop: Callable[[], bool]
    deterministic: bool


def train(runs: list[TrainingRun], group_sizes: Mapping[str, int], context: TrainContext) -> None:
    """Train the runs to their ends. `group_sizes` says how many runs each one was begun with."""
    for chosen, group in _by_layout(runs, group_sizes, context.hardware):
        layout, arm = replace(chosen, deterministic=context.deterministic), group[0].arm
        if layout.in_lockstep or context.hardware.processes > 1:
            sharded = ", sharded" if layout.sharding.shard else ""
            logger.info("Layout: %d run x %d data%s.", layout.run, layout.sharding.data, sharded)
        for first in range(0, len(group), layout.wave):
            # On a GPU, starting a loop of steps blocks until the last of them is queued. So a
            # thread of its own starts them.
            with RunWriter(state_bytes(arm.step_config)) as writer, Background("calls") as thread:
                ensemble = Ensemble(arm, layout, submit=thread.submit)
                _Trainer(group[first : first + layout.wave], ensemble, writer, context).train()


def _by_layout(
    runs: list[TrainingRun], group_sizes: Mapping[str, int], hardware: Hardware
) -> Iterator[tuple[Layout, list[TrainingRun]]]:
    """Group the runs by layout. A run keeps its first layout, since another rounds differently."""
    for arms in groups_of(dict.fromkeys(run.arm for run in runs)):
        group = [run for run in runs if run.arm in arms]
        longest = max(run.total_steps for run in group)
        sizes = {group_sizes[run.files.name] for run in group}
        layouts = {size: choose_layout(arms[0], hardware, [longest] * size) for size in sizes}
        by_layout: dict[Layout, list[TrainingRun]] = {}
        for run in group:
            by_layout.setdefault(layouts[group_sizes[run.files.name]], []).append(run)
        yield from by_layout.items()


class _Dispatch(NamedTuple):
    """Steps that were sent to the devices, and whose results have not been read."""

    steps: dict[TrainingRun, int]
    losses: Pending[np.ndarray]
    validation: Validation | None


class _Trainer:
    """Trains a batch of runs that are in memory together."""

    def __init__(
        self, runs: list[TrainingRun], ensemble: Ensemble, writer: RunWriter, context: TrainContext
    ) -> None:
        self._runs, self._ensemble, self._context = runs, ensemble, context
        self._recovery_threads = writer.threads
        self._evaluator = Evaluator(ensemble, runs[0].arm.loader)
        self._keeper = RunKeeper(runs, ensemble, writer, context.callbacks)

    def train(self) -> None:
        """Send steps to the devices and read their results, until every run has ended.

        The next steps are sent before the results of the running ones are read, so the devices do
        not wait for the host. They stand idle only while a state is copied from them.
        """
        self._open_runs()
        self._stop_if_asked(self._runs)
        while runs := self._next_runs():
            running = self._dispatch(runs)
            while runs := self._runs_to_send_early(running):
                following = self._dispatch(runs, after=running)
                self._read(running)
                running = following
            self._read(running, devices_are_idle=True)
            self._stop_if_asked(self._runs)
        self._keeper.wait()

    def _open_runs(self) -> None:
        """Resume each run, or validate and save its step 0."""
        slots = self._ensemble.layout.slots
        recoveries = storage.map_concurrently(
            TrainingRun.recover, self._runs, self._recovery_threads
        )
        with closing(recoveries):
            for first in range(0, len(self._runs), slots):
                self._stop_if_asked(self._runs[:first])
                runs = self._runs[first : first + slots]
                self._ensemble.assign_slots(runs, lambda run: run.open(partial(next, recoveries)))
                if new := [run for run in runs if not run.is_saved]:
                    self._record_validation(new, self._evaluator.validate().result())
                self._save_and_test(runs)

    def _next_runs(self, running: _Dispatch | None = None) -> list[TrainingRun]:
        """Return the runs to train next.

        Runs with the most steps left come first, so that all finish at about the same time.
        """
        under_way = running.steps if running else {}
        left = {
            run: run.total_steps - run.step - under_way.get(run, 0)
            for run in self._keeper.active(self._runs)
        }
        runs = sorted((run for run in left if left[run]), key=lambda run: -left[run])
        return runs[: self._ensemble.layout.slots]

    def _runs_to_send_early(self, running: _Dispatch) -> list[TrainingRun]:
        """Return the next runs, or none if a state must first be copied from the devices."""
        if self._is_asked_to_stop():
            return []
        runs = self._next_runs(running)
        ends = {run: run.step + running.steps[run] for run in self._keeper.active(running.steps)}
        saves = distributed.on_primary(lambda: any(run.may_save_at(ends[run]) for run in ends))
        return runs if self._ensemble.has_slots_for(runs) and not saves else []

    def _dispatch(self, runs: list[TrainingRun], after: _Dispatch | None = None) -> _Dispatch:
        """Send each run's next steps, and a validation if one is due after them."""
        under_way, layout = after.steps if after else {}, self._ensemble.layout
        chunks = {run: run.next_chunk(layout, under_way.get(run, 0)) for run in runs}
        self._ensemble.assign_slots(runs)
        losses = self._ensemble.train(chunks)
        ends = {run: int(chunk.first_step + chunk.length) for run, chunk in chunks.items()}
        validates = any(run.validates_at(step) for run, step in ends.items())
        return _Dispatch(
            steps={run: int(chunk.length) for run, chunk in chunks.items()},
            losses=losses,
            validation=self._evaluator.validate() if validates else None,
        )

    def _read(self, dispatch: _Dispatch, devices_are_idle: bool = False) -> None:
        """Log, save and finish, in that order, because a checkpoint implies its line of metrics."""
        losses = dispatch.losses.result()
        scores = dispatch.validation.result() if dispatch.validation else {}
        runs = list(losses)
        self._keeper.collect()
        for run in self._keeper.active(runs):
            with self._keeper.failing_alone(run):
                run.record_losses(losses[run])
        self._record_validation([run for run in runs if run.validates_at(run.step)], scores)
        if devices_are_idle:
            self._save_and_test(runs)
        self._keeper.upload_logs()
        for callback in self._context.callbacks:
            callback.after_steps(runs)

    def _record_validation(
        self, runs: list[TrainingRun], scores: Mapping[TrainingRun, Scores]
    ) -> None:
        def report(run: TrainingRun, metrics: Metrics) -> None:
            for callback in self._context.callbacks:
                callback.after_validation(run, metrics, scores[run].samples)

        for run in self._keeper.active(runs):
            with self._keeper.failing_alone(run):
                distributed.each(partial(report, run, run.record_validation(scores[run])))

    def _save_and_test(self, runs: list[TrainingRun]) -> None:
        is_due = distributed.on_primary(lambda: [run.save_is_due for run in runs])
        self._keeper.save([run for run, due in zip(runs, is_due, strict=True) if due])
        if done := [run for run in self._keeper.active(runs) if run.is_done]:
            scores = self._evaluator.test()
            for run in done:
                self._keeper.finish(run, scores[run])

    def _is_asked_to_stop(self) -> bool:
        return any(distributed.each(self._context.should_stop))

    def _stop_if_asked(self, started: list[TrainingRun]) -> None:
        if self._is_asked_to_stop():
            self._keeper.save(started)
            self._keeper.wait()
            raise Interrupted("Stopped, with every run saved. Run the same command to resume.")
