"""Shows training on stderr: a live bar on a terminal, and plain lines in a log."""

import datetime
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxfourier import storage
from jaxfourier.runs.run import Metrics, RunSummary
from jaxfourier.training.loop.callbacks import Callback
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning.costs import step_flops
from jaxfourier.training.step.dynamics import Sample

LOG_EVERY_SECONDS = 15
_DISPATCHES_IN_ESTIMATE = 20


class ProgressDisplay(Callback):
    def __init__(self, runs: Sequence[TrainingRun]) -> None:
        flops = partial(step_flops, sharding=ShardingSpec())
        self._cost = {run: flops(run.arm.step_config, run.arm.loader) for run in runs}
        saved = storage.map_concurrently(lambda run: run.files.checkpoints.steps(), runs)
        self._resumed_at = {
            run: max(steps, default=0) for run, steps in zip(runs, saved, strict=True)
        }
        self._total = sum(cost * run.total_steps for run, cost in self._cost.items())
        self._history: deque[tuple[float, float]] = deque(maxlen=_DISPATCHES_IN_ESTIMATE)
        self._latest = ""
        self._may_stop = any(run.arm.settings.train.stop_at_accuracy for run in runs)
        self._logged_at = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=self._total)

    def __enter__(self) -> Self:
        resumed = sum(step > 0 for step in self._resumed_at.values())
        note = f", {resumed} of them from a checkpoint" if resumed else ""
        noun = "runs" if len(self._cost) > 1 else "run"
        self._print(f"Training {len(self._cost)} {noun}{note}.")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def after_steps(self, runs: Sequence[TrainingRun]) -> None:
        now, done = time.monotonic(), self._flops_done()
        self._history.append((now, done))
        earlier_time, earlier_done = self._history[0]
        line = f"{done / self._total:4.0%}"
        if done > earlier_done:
            seconds = (self._total - done) * (now - earlier_time) / (done - earlier_done)
            left = datetime.timedelta(seconds=round(seconds))
            line += f", up to {left} left" if self._may_stop else f", {left} left"
        line += self._latest
        self._bar.update(self._task, completed=done, description=line)
        if self._bar.disable and now - self._logged_at >= LOG_EVERY_SECONDS:
            self._logged_at = now
            self._print(line)

    def after_validation(self, run: TrainingRun, metrics: Metrics, samples: list[Sample]) -> None:
        epoch = format(metrics.epoch, ".3g" if metrics.epoch < 100 else ",.0f")
        self._latest = f"; {run.files.name}, epoch {epoch}: validation {metrics.val_accuracy:.1%}"

    def after_run(self, run: TrainingRun, summary: RunSummary) -> None:
        if summary.error:
            self._print(f"{run.files.name} failed: {summary.error}.")
        else:
            early = f" early, at step {summary.step:,}" if summary.step < run.total_steps else ""
            self._print(f"{run.files.name} finished{early}: validation {summary.val_accuracy:.2%}.")
            self._history.clear()  # The steps that it skipped are no measure of speed.

    def _flops_done(self) -> float:
        return sum(
            cost * (run.total_steps if run.has_ended else run.step or self._resumed_at[run])
            for run, cost in self._cost.items()
        )

    def _print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
