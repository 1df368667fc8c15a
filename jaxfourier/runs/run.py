"""One ARM/seed-N folder: its metrics, its checkpoints and how it ended."""

import json
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from jaxfourier.errors import InputError
from jaxfourier.runs import files
from jaxfourier.runs.checkpoints import Checkpoints
from jaxfourier.runs.files import damaged, read_json, write_file, write_json, writing

# A bucket cannot append to a file, and refuses to rewrite one more than once a second.
_UPLOAD_EVERY_SECONDS = 10


@dataclass(frozen=True)
class Metrics:
    step: int
    epoch: float
    train_loss: float | None
    val_loss: float
    val_accuracy: float


@dataclass(frozen=True)
class Standing:
    """A run's line in the summary."""

    status: Literal["pending", "unfinished", "finished", "failed"]
    step: int
    val_accuracy: float | None = None
    test_accuracy: float | None = None
    test_loss: float | None = None
    error: str | None = None


class Run:
    def __init__(self, root: Path, arm: str, seed: int) -> None:
        self.arm = arm
        self.seed = seed
        self.name = f"{arm}/seed-{seed}"
        self.path = root / self.name
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._metrics = self.path / "metrics.jsonl"
        self._outcome = self.path / "outcome.json"
        self._written = self._unwritten = ""
        self._written_at = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return files.exists(self._outcome)

    def saved_step(self, step: int | None = None) -> int:
        """`step` if it has a checkpoint, and by default the last that has."""
        steps = self.checkpoints.steps()
        if not steps:
            raise InputError(f"{self.name} has no checkpoint yet. Run the sweep first.")
        if step is not None and step not in steps:
            raise InputError(f"{self.name} has no checkpoint at step {step}. Saved steps: {steps}.")
        return steps[-1 if step is None else steps.index(step)]

    def tracking_id(self) -> str:
        """The same after a resume, and another if the folder is deleted and trained again."""
        if not files.exists(path := self.path / "tracking-id.txt"):
            write_file(path, uuid.uuid4().hex)
        return files.read_bytes(path).decode().strip()

    def standing(self) -> Standing:
        if self.has_ended:
            return _parse(Standing, read_json(self._outcome), self._outcome)
        if metrics := self.metrics():
            return Standing("unfinished", metrics[-1].step, metrics[-1].val_accuracy)
        return Standing("pending", 0)

    def end(self, standing: Standing) -> None:
        self.flush_metrics()
        write_json(self._outcome, asdict(standing))

    def metrics(self) -> list[Metrics]:
        if not files.exists(self._metrics):
            return []
        content = files.read_bytes(self._metrics)
        try:
            # A last line without its newline is still being written, or was cut by a kill.
            lines = [json.loads(line) for line in content.split(b"\n")[:-1]]
        except ValueError as error:
            raise damaged(self._metrics, error) from error
        return [_parse(Metrics, line, self._metrics) for line in lines]

    def append_metrics(self, metrics: Metrics) -> None:
        self._unwritten += _line(metrics)
        is_due = time.monotonic() - self._written_at >= _UPLOAD_EVERY_SECONDS
        if is_due or not files.is_remote(self.path):
            self.flush_metrics()

    def flush_metrics(self) -> None:
        if not self._unwritten:
            return
        if files.is_remote(self.path):
            write_file(self._metrics, self._written + self._unwritten)
            self._written += self._unwritten
        else:
            with writing(self._metrics), self._metrics.open("ab") as file:
                file.write(self._unwritten.encode())
        self._unwritten, self._written_at = "", time.monotonic()

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again. Appending comes after."""
        kept = (metrics for metrics in self.metrics() if metrics.step <= step)
        self._written = "".join(map(_line, kept))
        write_file(self._metrics, self._written)
        for name in files.names_in(self.path):
            if name.endswith(files.PARTIAL_SUFFIX):
                files.remove(self.path / name)


def _line(metrics: Metrics) -> str:
    return json.dumps(asdict(metrics), allow_nan=False) + "\n"


def _parse(record: type, content: Any, path: Path) -> Any:
    try:
        return record(**content)
    except TypeError as error:
        raise damaged(path, error) from error
