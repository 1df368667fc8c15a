"""The training loop. It groups runs by program, gives them turns, and calls the callbacks.

Every process runs it, and holds every run. Only the writer touches the folder, and whatever
depends on a clock or a signal is agreed first, so that all take the same steps.

The loop works a call ahead of the devices: it sends the order of the next call's examples, queues
that call, and only then reads the results of the one that is running. It lets the devices run dry
only to copy a state from them.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxfourier import distributed, storage
from jaxfourier.errors import Interrupted
from jaxfourier.runs.run import RunSummary
from jaxfourier.training.loop.background import Background, RunWriter
from jaxfourier.training.loop.callbacks import Callback
from jaxfourier.training.loop.run import Diverged, TrainingRun
from jaxfourier.training.parallel.ensemble import Call, Ensemble, Scores
from jaxfourier.training.planning.costs import state_bytes
from jaxfourier.training.planning.hardware import Hardware
from jaxfourier.training.planning.layout import Layout, choose_layout
from jaxfourier.training.setup.arm_spec import groups_of
from jaxfourier.training.step.train_step import Chunk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainContext:
    hardware: Hardware
    callbacks: Sequence[Callback]
    should_stop: Callable[[], bool]
    deterministic: bool


def train(
    runs: list[TrainingRun], group_sizes: Mapping[str, int], surroundings: TrainContext
) -> None:
    """Train the runs to their ends. `group_sizes` says how many runs each one was begun with."""
    for chosen, group in _by_layout(runs, group_sizes, surroundings.hardware):
        layout, arm = replace(chosen, deterministic=surroundings.deterministic), group[0].arm
        if layout.in_lockstep or surroundings.hardware.processes > 1:
            shown = layout.run, layout.sharding.data, ", sharded" * layout.sharding.shard
            logger.info("Layout: %d run x %d data%s.", *shown)
        for first in range(0, len(group), layout.wave):
            # On a GPU, starting a loop of steps blocks until the last of them is queued.
            with RunWriter(state_bytes(arm.step_config)) as writer, Background("calls") as caller:
                wave = group[first : first + layout.wave]
                _Wave(wave, Ensemble(arm, layout), surroundings, caller, writer).train()


def _by_layout(
    runs: list[TrainingRun], group_sizes: Mapping[str, int], hardware: Hardware
) -> Iterator[tuple[Layout, list[TrainingRun]]]:
    """A run keeps the layout that it was begun in, since another one rounds differently."""
    for arms in groups_of(dict.fromkeys(run.arm for run in runs)):
        group = [run for run in runs if run.arm in arms]
        longest = max(run.total_steps for run in group)
        sizes = {group_sizes[run.files.name] for run in group}
        layouts = {size: choose_layout(arms[0], hardware, [longest] * size) for size in sizes}
        by_layout: dict[Layout, list[TrainingRun]] = {}
        for run in group:
            by_layout.setdefault(layouts[group_sizes[run.files.name]], []).append(run)
        yield from by_layout.items()


class _Running(NamedTuple):
    """A call whose results have not been read."""

    steps: dict[TrainingRun, int]
    losses: Future[Callable[[], dict[TrainingRun, np.ndarray]]]
    scores: Future[Callable[[], dict[TrainingRun, Scores]]] | None


@dataclass
class _Wave:
    """Runs that are in memory together."""

    _runs: list[TrainingRun]
    _ensemble: Ensemble
    _around: TrainContext
    _caller: Background
    _writer: RunWriter
    _tested: dict[TrainingRun, Scores] = field(default_factory=dict)
    """The runs that end once their last checkpoint is written."""

    def _open(self) -> None:
        """Resumes each run, or validates and saves its step 0."""
        layout = self._ensemble.layout
        recoveries = storage.map_concurrently(TrainingRun.recover, self._runs, self._writer.threads)
        with closing(recoveries):
            for first in range(0, len(self._runs), layout.slots):
                if self._is_asked_to_stop():
                    self._stop(self._runs[:first])
                seated = self._runs[first : first + layout.slots]
                self._ensemble.assign_slots(seated, lambda run: run.open(partial(next, recoveries)))
                if new := [run for run in seated if not run.is_saved]:
                    self._record_validation(new, self._validation()()())
                self._save_and_test(seated)

    def train(self) -> None:
        """Load the batches, take the steps, and read the results, which calls the callbacks."""
        self._open()
        layout = self._ensemble.layout
        running: _Running | None = None
        while running or self._next_runs({}):
            ahead = running.steps if running else {}
            runs = self._next_runs(ahead)
            chunks = {run: run.next_chunk(layout, ahead.get(run, 0)) for run in runs}
            must_stop = self._is_asked_to_stop()
            if running and (must_stop or not self._may_run_ahead(running, runs)):
                self._read(running, devices_are_idle=True)
                running = None
                must_stop = self._is_asked_to_stop()
            if must_stop:
                self._stop(self._runs)
            if running or (runs and runs == self._next_runs({})):  # A run may have just ended.
                earlier, running = running, self._start(chunks)
                if earlier:
                    self._read(earlier, devices_are_idle=False)
        self._await_writer()

    def _next_runs(self, ahead: dict[TrainingRun, int]) -> list[TrainingRun]:
        """Those with most left to do go first, so that all end together and no slot idles."""
        left = {
            run: run.total_steps - run.step - ahead.get(run, 0) for run in self._active(self._runs)
        }
        runs = sorted((run for run in left if left[run]), key=lambda run: -left[run])
        return runs[: self._ensemble.layout.slots]

    def _may_run_ahead(self, running: _Running, runs: list[TrainingRun]) -> bool:
        """Not if a state must be copied first, since the next call overwrites it."""
        ends = {run: run.step + running.steps[run] for run in self._active(running.steps)}
        saves = distributed.on_primary(lambda: any(run.may_save_at(ends[run]) for run in ends))
        return bool(runs) and self._ensemble.has_slots_for(runs) and not saves

    def _start(self, chunks: dict[TrainingRun, Chunk]) -> _Running:
        self._ensemble.assign_slots(list(chunks))
        losses = self._caller.submit(self._ensemble.training(chunks))
        ends = {run: int(chunk.first_step + chunk.length) for run, chunk in chunks.items()}
        validates = any(run.validates_at(step) for run, step in ends.items())
        scores = self._caller.submit(self._validation()) if validates else None
        return _Running({run: int(chunk.length) for run, chunk in chunks.items()}, losses, scores)

    def _read(self, call: _Running, devices_are_idle: bool) -> None:
        """Evaluate, save and finish, in that order: a checkpoint implies its line of metrics."""
        losses, scores = call.losses.result()(), call.scores.result()() if call.scores else {}
        self._collect_writes([])
        for run in self._active(losses):
            with self._failing_alone(run):
                run.record_losses(losses[run])
        self._record_validation([run for run in losses if run.validates_at(run.step)], scores)
        if devices_are_idle:
            self._save_and_test(list(losses))
        self._upload_logs()
        for callback in self._around.callbacks:
            callback.after_steps(list(losses))

    def _evaluation(self, split: str) -> Call[Scores]:
        batches = self._runs[0].arm.loader.evaluation_batches(self._ensemble.layout.sharding.data)
        return self._ensemble.evaluation(batches[split])

    def _validation(self) -> Call[Scores]:
        calls = self._evaluation("validation"), self._evaluation("train")

        def start() -> Callable[[], dict[Any, Scores]]:
            held_out, trained = (call() for call in calls)
            return lambda: {
                run: scores._replace(train_accuracy=on_train.accuracy)
                for (run, scores), on_train in zip(
                    held_out().items(), trained().values(), strict=True
                )
            }

        return start

    def _record_validation(self, runs: list[TrainingRun], scores: Mapping[Any, Scores]) -> None:
        for run in self._active(runs):
            with self._failing_alone(run):
                report = run, run.record_validation(scores[run]), scores[run].samples
                distributed.each(partial(self._after_validation, *report))

    def _after_validation(self, *report: Any) -> None:
        for callback in self._around.callbacks:
            callback.after_validation(*report)

    def _save_and_test(self, seated: list[TrainingRun]) -> None:
        is_due = distributed.on_primary(lambda: [run.save_is_due for run in seated])
        self._save([run for run, save in zip(seated, is_due, strict=True) if save])
        if done := [run for run in self._active(seated) if run.is_done]:
            scores = self._evaluation("test")()()
            clean = self._evaluation("clean")()() if done[0].arm.loader.has_clean_part else {}
            for run in done:
                on_clean = clean[run].accuracy if clean else None
                self._tested[run] = scores[run]._replace(clean_accuracy=on_clean)
                self._ensemble.remove(run)

    def _save(self, runs: list[TrainingRun]) -> None:
        unsaved = [run for run in runs if not run.is_saved]
        self._collect_writes(unsaved)
        for run in self._active(unsaved):
            self._writer.wait_for_room()
            state = self._ensemble.state_of(run)
            self._writer.submit(run, partial(run.write_checkpoint, run.begin_save(), state))

    def _upload_logs(self) -> None:
        idle = [run for run in self._active(self._runs) if run not in self._writer]
        is_due = distributed.on_primary(lambda: [run.files.is_upload_due for run in idle])
        for run in itertools.compress(idle, is_due):
            self._writer.submit(run, run.files.flush_metrics)

    def _collect_writes(self, awaited: list[TrainingRun]) -> None:
        """Raise what a write has raised, and finish the runs that waited for their checkpoints."""
        for run, summary in self._writer.collect(awaited).items():
            self._release(run, summary)
        for run, scores in self._tested.items():
            if run not in self._writer:
                self._writer.submit(run, partial(run.finish, scores))

    def _await_writer(self) -> None:
        while self._writer or self._tested:
            self._collect_writes(self._runs)

    def _is_asked_to_stop(self) -> bool:
        return any(distributed.each(self._around.should_stop))

    def _stop(self, started: list[TrainingRun]) -> NoReturn:
        self._save(started)
        self._await_writer()
        raise Interrupted("Stopped, with every run saved. Run the same command to resume.")

    @contextmanager
    def _failing_alone(self, run: TrainingRun) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            self._collect_writes([run])  # That may be its last good checkpoint, or the first fault.
            if not run.has_ended:
                self._writer.submit(run, partial(run.fail, str(error)))
                self._collect_writes([run])

    def _release(self, run: TrainingRun, summary: RunSummary) -> None:
        run.has_ended = True
        self._tested.pop(run, None)
        self._ensemble.remove(run)
        for callback in self._around.callbacks:
            callback.after_run(run, summary)

    def _active(self, runs: Iterable[TrainingRun]) -> list[TrainingRun]:
        return [run for run in runs if not run.has_ended and run not in self._tested]
