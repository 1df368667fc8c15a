"""Copies of the metrics for TensorBoard and Weights & Biases. The run folder stays the record."""

import importlib.util
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, Self

from jaxfourier import files
from jaxfourier.errors import InputError, require_choice
from jaxfourier.runs.run import Metrics, Standing
from jaxfourier.settings import TRACKERS
from jaxfourier.study import flatten
from jaxfourier.training.trainee import Trainee

CLOSING_SECONDS = 30
_FLUSH_SECONDS = 10

logger = logging.getLogger(__name__)


class _Log(Protocol):
    """Of one run."""

    def add(self, step: int, values: dict[str, float]) -> None: ...
    def close(self, has_failed: bool) -> None: ...


class _TensorBoard:
    """Not through SummaryWriter: after a failed write, its thread blocks the program's exit."""

    def __init__(self, trainee: Trainee, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder = trainee.run.tensorboard
        if not files.is_remote(folder):
            folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"))
        self._flushed_at = time.monotonic()
        # TensorBoard then hides what an earlier attempt logged past the checkpoint.
        self._write(first_step, session_log={"status": "START"})

    def add(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary={"value": scalars})
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._writer.flush()
            self._flushed_at = time.monotonic()

    def close(self, has_failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))


class _WeightsAndBiases:
    def __init__(self, trainee: Trainee, first_step: int) -> None:
        import wandb

        run = trainee.run
        config = flatten(trainee.arm.settings.model_dump(exclude={"seeds"}))
        self._run = wandb.init(
            project=wandb.env.get_project() or "jaxfourier",
            id=run.tracking_id(),
            resume="allow",
            reinit="create_new",
            name=run.name,
            group=f"{run.root.name}/{run.arm}"[-128:],
            config=config | {"arm": run.arm, "seed": run.seed},
            dir=Path.cwd() if files.is_remote(run.path) else run.path,
            settings=wandb.Settings(silent=True, console="off"),
        )

    def add(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


_LOGS: dict[str, Callable[[Trainee, int], _Log]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        require_choice("tracker", name, TRACKERS)
        if not importlib.util.find_spec(TRACKERS[name]):
            raise InputError(
                f"The tracker {name} is not installed. Run: pip install {TRACKERS[name]}"
            )


class Tracker:
    """Works on a thread of its own, so that neither a fault nor a hang reaches training."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            logger.warning("The tracker %s does not answer, and may lack lines.", self._name)

    def advanced(self, trainees: Sequence[Trainee]) -> None:
        pass

    def evaluated(self, trainee: Trainee, metrics: Metrics) -> None:
        values = asdict(metrics)
        self._events.put((trainee, values.pop("step"), values, None))

    def ended(self, trainee: Trainee, standing: Standing) -> None:
        values = {"test_loss": standing.test_loss, "test_accuracy": standing.test_accuracy}
        self._events.put((trainee, trainee.step, values, standing.status))

    def _serve(self) -> None:
        logs: dict[Trainee, _Log] = {}
        try:
            for trainee, step, values, status in iter(self._events.get, None):
                if trainee not in logs:
                    logs[trainee] = _LOGS[self._name](trainee, step)
                logs[trainee].add(step, {name: at for name, at in values.items() if at is not None})
                if status:
                    logs.pop(trainee).close(status == "failed")
            for log in logs.values():
                log.close(False)
        except BaseException as error:  # Some clients call sys.exit.
            logger.warning(
                "The tracker %s failed (%s). Training goes on without.", self._name, error
            )
