"""Saves, finishes and fails the runs of the training loop, while the others train on."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from jaxfourier import distributed
from jaxfourier.runs.run import RunSummary
from jaxfourier.training.loop.background import RunWriter
from jaxfourier.training.loop.callbacks import Callback
from jaxfourier.training.loop.run import Diverged, TrainingRun
from jaxfourier.training.parallel.ensemble import Ensemble, Scores


class RunKeeper:
    """Tracks which runs are still training, and gives the `RunWriter` their tasks in order."""

    def __init__(
        self,
        runs: list[TrainingRun],
        ensemble: Ensemble,
        writer: RunWriter,
        callbacks: Sequence[Callback],
    ) -> None:
        self._runs, self._ensemble = runs, ensemble
        self._writer, self._callbacks = writer, callbacks
        # The runs that will end once their last checkpoint is written, with their test scores.
        self._finishing: dict[TrainingRun, Scores] = {}

    def active(self, runs: Iterable[TrainingRun]) -> list[TrainingRun]:
        """Return the runs among `runs` that are still training."""
        return [run for run in runs if not run.has_ended and run not in self._finishing]

    def save(self, runs: list[TrainingRun]) -> None:
        """Copy the runs' states from the devices, which must be idle, and start to write them."""
        unsaved = [run for run in runs if not run.is_saved]
        self.collect(awaited=unsaved)
        for run in self.active(unsaved):
            self._writer.wait_for_room()
            snapshot = self._ensemble.snapshot_of(run)
            self._writer.submit(run, partial(run.write_checkpoint, run.begin_save(), snapshot))

    def finish(self, run: TrainingRun, test: Scores) -> None:
        self._finishing[run] = test
        self._ensemble.remove(run)

    def upload_logs(self) -> None:
        idle = [run for run in self.active(self._runs) if run not in self._writer]
        is_due = distributed.on_primary(lambda: [run.files.is_upload_due for run in idle])
        for run in itertools.compress(idle, is_due):
            self._writer.submit(run, run.files.flush_metrics)

    def collect(self, awaited: Sequence[TrainingRun] = ()) -> None:
        """Raise any error from a write, and finish the runs that waited for their checkpoints."""
        for run, summary in self._writer.collect(awaited).items():
            self._end(run, summary)
        for run, scores in self._finishing.items():
            if run not in self._writer:
                self._writer.submit(run, partial(run.finish, scores))

    def wait(self) -> None:
        """Wait until everything is written."""
        while self._writer or self._finishing:
            self.collect(awaited=self._runs)

    @contextmanager
    def failing_alone(self, run: TrainingRun) -> Iterator[None]:
        """Mark the run as failed if it diverges in this context, and let the others go on."""
        try:
            yield
        except Diverged as error:
            # A pending write may be its last good checkpoint, or show an earlier fault.
            self.collect(awaited=[run])
            if not run.has_ended:
                self._writer.submit(run, partial(run.fail, str(error)))
                self.collect(awaited=[run])

    def _end(self, run: TrainingRun, summary: RunSummary) -> None:
        run.has_ended = True
        self._finishing.pop(run, None)
        self._ensemble.remove(run)
        for callback in self._callbacks:
            callback.after_run(run, summary)
