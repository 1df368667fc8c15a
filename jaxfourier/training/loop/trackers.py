"""Copies the metrics to TensorBoard and Weights & Biases. The run folder remains the record."""

import importlib.util
import logging
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from jaxfourier import storage
from jaxfourier.config.settings import TRACKERS
from jaxfourier.config.study import flatten
from jaxfourier.errors import InputError, require_choice
from jaxfourier.runs.run import Metrics, RunSummary
from jaxfourier.training.loop.callbacks import Callback
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.step.dynamics import Sample

CLOSING_SECONDS = 30
_FLUSH_SECONDS = 10

logger = logging.getLogger(__name__)


class _TensorBoard:
    """Writes the event file of one run.

    It avoids SummaryWriter, whose thread blocks the program's exit after a failed write.
    """

    def __init__(self, run: TrainingRun, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder = run.files.tensorboard
        storage.require_ownership(folder)
        if not storage.is_remote(folder):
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
    def __init__(self, run: TrainingRun, first_step: int) -> None:
        import wandb

        files = run.files
        config = flatten(run.arm.settings.model_dump(exclude={"seeds"}))
        self._run = wandb.init(
            project=wandb.env.get_project() or "jaxfourier",
            id=files.tracking_id(),
            resume="allow",
            reinit="create_new",
            name=files.name,
            group=f"{files.root.name}/{files.arm}"[-128:],
            config=config | {"arm": files.arm, "seed": files.seed},
            dir=Path.cwd() if storage.is_remote(files.path) else files.path,
            settings=wandb.Settings(silent=True, console="off"),
        )

    def add(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


_LOGS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        require_choice("tracker", name, TRACKERS)
        if not importlib.util.find_spec(TRACKERS[name]):
            raise InputError(
                f"The tracker {name} is not installed. Run: pip install {TRACKERS[name]}"
            )


class Tracker(Callback):
    """Feeds one tracker from its own thread, so that an error or a hang cannot affect training."""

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

    def after_validation(self, run: TrainingRun, metrics: Metrics, samples: list[Sample]) -> None:
        values = asdict(metrics)
        self._events.put((run, values.pop("step"), values, None))

    def after_run(self, run: TrainingRun, summary: RunSummary) -> None:
        loss = None if summary.leaked_test_prompts else summary.test_loss
        values = {"test_loss": loss, "test_accuracy": summary.unseen_test_accuracy}
        self._events.put((run, run.step, values, summary.status))

    def _serve(self) -> None:
        logs: dict[TrainingRun, _TensorBoard | _WeightsAndBiases] = {}
        try:
            for run, step, values, status in iter(self._events.get, None):
                if run not in logs:
                    logs[run] = _LOGS[self._name](run, step)
                logs[run].add(
                    step, {name: value for name, value in values.items() if value is not None}
                )
                if status:
                    logs.pop(run).close(status == "failed")
            for log in logs.values():
                log.close(False)
        except BaseException as error:  # Some clients call sys.exit.
            message = "The tracker %s failed (%s). Training goes on without."
            logger.warning(message, self._name, error)
