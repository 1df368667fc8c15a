"""Runs work beside the training loop: dispatches to the devices, and writes of the runs' files."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any, Self, TypeVar

from jaxfourier import distributed, storage
from jaxfourier.errors import InputError, Interrupted, StorageError
from jaxfourier.memory import host_memory_bytes
from jaxfourier.runs.run import RunSummary
from jaxfourier.training.loop.run import Diverged, TrainingRun

Result = TypeVar("Result")
FileTask = Callable[[], RunSummary | None]
"""A task that writes a run's files. It returns a summary if it has ended the run."""
# The share of the host's memory for the states that are being written or read.
_SHARE_OF_MEMORY = 0.25


class Background:
    """Runs tasks in order on one background thread.

    Every process submits the same tasks, so a task may communicate with the other processes. This
    is not a ThreadPoolExecutor, because at exit that would wait for a task that itself waits for a
    lost process.
    """

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._is_abandoned = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Finish the tasks, except after a second Ctrl-C or if another process may be lost."""
        is_single_process = distributed.process_count() == 1
        all_processes_exit = error in (None, InputError, StorageError, Interrupted)
        self._is_abandoned = error is KeyboardInterrupt
        self._tasks.put(None)
        if is_single_process or all_processes_exit:
            self._thread.join()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((task, future))
        return future

    def _serve(self) -> None:
        distributed.use_channel(self._thread.name)
        while (entry := self._tasks.get()) and not self._is_abandoned:
            task, future = entry
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            del entry, task, future  # They may hold gigabytes.


class RunWriter:
    """Writes the files of many runs at the same time, with at most one task for each run.

    Every process calls each method at the same point. Only the primary process runs the tasks, and
    it tells the others how they ended.
    """

    def __init__(self, checkpoint_bytes: int) -> None:
        # The primary process decides, since hosts may differ and all must wait at the same points.
        budget = _SHARE_OF_MEMORY * distributed.on_primary(host_memory_bytes)
        self._max_states = max(
            1, int(budget / (2 * checkpoint_bytes))
        )  # Orbax holds an encoded copy.
        self.threads = min(self._max_states, storage.CONCURRENT_TASKS)
        """How many checkpoints may be written or read at the same time."""
        self._pool = ThreadPoolExecutor(self.threads, "run-writer")
        self._pending: dict[TrainingRun, Future[RunSummary | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Finish the tasks. After a second Ctrl-C, finish only those that have started."""
        self._pool.shutdown(cancel_futures=error is KeyboardInterrupt)

    def __contains__(self, run: TrainingRun) -> bool:
        return run in self._pending

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, run: TrainingRun, task: FileTask) -> None:
        """Queue a task for a run that has none. If the task raises Diverged, the run fails."""

        def attempt() -> RunSummary | None:
            try:
                return task()
            except Diverged as error:
                return run.fail(str(error))

        assert run not in self._pending
        self._pending[run] = self._pool.submit(
            attempt if distributed.is_primary() else lambda: None
        )

    def wait_for_room(self) -> None:
        """Wait until the host's memory can hold one more state."""

        def wait_here() -> None:
            unfinished = {future for future in self._pending.values() if not future.done()}
            while len(unfinished) >= self._max_states:
                unfinished = wait(unfinished, return_when=FIRST_COMPLETED).not_done

        if len(self._pending) >= self._max_states:
            distributed.on_primary(wait_here)

    def collect(self, awaited: Iterable[TrainingRun]) -> dict[TrainingRun, RunSummary]:
        """Remove the completed tasks, after waiting for those of the `awaited` runs.

        Returns:
            The summaries of the runs that these tasks have ended.

        Raises:
            StorageError: In every process, if a task could not write.
        """
        runs, futures = list(self._pending), list(self._pending.values())

        def completed() -> list[tuple[int, dict[str, Any] | None]]:
            wait([self._pending[run] for run in awaited if run in self._pending])
            results = {index: task.result() for index, task in enumerate(futures) if task.done()}
            return [(index, asdict(end) if end else None) for index, end in results.items()]

        summaries = {}
        for index, summary in distributed.on_primary(completed) if runs else ():
            del self._pending[runs[index]]
            if summary:
                summaries[runs[index]] = RunSummary(**summary)
        return summaries
