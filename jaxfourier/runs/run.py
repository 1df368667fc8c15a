"""Reads and writes one ARM/seed-N folder: the run's metrics, checkpoints and outcome."""

import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from jaxfourier import storage
from jaxfourier.errors import InputError
from jaxfourier.runs.checkpoints import Checkpoints
from jaxfourier.runs.logs import Log, parse
from jaxfourier.storage import read_bytes, write_file, write_json

DIGIT_MODULI = (2, 5, 10)


@dataclass(frozen=True)
class Metrics:
    step: int
    epoch: float
    train_loss: float | None
    val_loss: float
    val_accuracy: float
    train_accuracy: float | None = None
    """The accuracy on a sample of the training split. Before format 3, it was not logged."""


@dataclass(frozen=True)
class DynamicsRecord:
    """The training dynamics at one step, measured on the validation split.

    Each spectrum is a mean over the layers. It has one row for attention, and then one for the
    MLPs.
    """

    step: int
    accuracy_modulo: list[float]
    """The accuracy of the answer modulo each of DIGIT_MODULI, in that order."""
    magnitude: list[list[float]]
    baseline: list[list[float]]
    following: list[list[float]]
    """The size of the part that the cosine and sine of ω · answer explain."""
    explained: list[list[float]] | None = None
    """That part's share of the variance. Before format 7, it was not logged."""


@dataclass(frozen=True)
class RunSummary:
    """A run's line in the summary."""

    status: Literal["pending", "unfinished", "finished", "failed", "damaged"]
    step: int
    val_accuracy: float | None = None
    test_accuracy: float | None = None
    test_loss: float | None = None
    error: str | None = None
    leaked_test_prompts: int = 0
    """The number of test prompts that are in the training file, or in an ancestor's training."""
    clean_test_accuracy: float | None = None
    """The accuracy on the test prompts that did not leak, if some leaked and some did not."""

    @property
    def unseen_test_accuracy(self) -> float | None:
        """The accuracy on the test prompts that did not leak. Headlines use this."""
        return self.clean_test_accuracy if self.leaked_test_prompts else self.test_accuracy


class Run:
    def __init__(self, root: Path, arm: str, seed: int) -> None:
        self.root = root
        self.arm = arm
        self.seed = seed
        self.name = f"{arm}/seed-{seed}"
        self.path = root / self.name
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.tensorboard = self.path / "tensorboard"
        self.metrics_file = self.path / "metrics.jsonl"
        self.dynamics_file = self.path / "dynamics.jsonl"
        self.outcome_file = self.path / "outcome.json"
        self.analyses_file = self.path / "analyses.npz"
        self.parent_file = self.path / "parent.json"
        self.start_file = self.path / "start.safetensors"
        self._metrics = Log(self.metrics_file, Metrics)
        self._dynamics = Log(self.dynamics_file, DynamicsRecord)

    @property
    def has_ended(self) -> bool:
        return storage.exists(self.outcome_file)

    def saved_step(self, step: int | None = None) -> int:
        """Return `step` if it has a checkpoint, or by default the last step that has one."""
        steps = self.checkpoints.steps()
        if not steps:
            raise InputError(f"{self.name} has no checkpoint yet. Run the sweep first.")
        if step is not None and step not in steps:
            raise InputError(f"{self.name} has no checkpoint at step {step}. Saved steps: {steps}.")
        return steps[-1 if step is None else steps.index(step)]

    def tracking_id(self) -> str:
        """Return the run's id for experiment trackers.

        It stays the same after a resume, and changes if the folder is deleted and trained again.
        """
        if not storage.exists(path := self.path / "tracking-id.txt"):
            write_file(path, uuid.uuid4().hex)
        return read_bytes(path).decode().strip()

    def outcome(self) -> RunSummary | None:
        content = storage.read_if_present(self.outcome_file)
        return None if content is None else parse(RunSummary, content, self.outcome_file)

    def end(self, summary: RunSummary) -> None:
        self.flush_metrics()
        write_json(self.outcome_file, asdict(summary))

    def metrics(self) -> list[Metrics]:
        return self._metrics.read()

    def dynamics(self) -> list[DynamicsRecord]:
        return self._dynamics.read()

    def append_metrics(self, metrics: Metrics, record: DynamicsRecord | None = None) -> None:
        self._metrics.append(metrics)
        if record:
            self._dynamics.append(record)

    @property
    def is_upload_due(self) -> bool:
        """Whether lines of the logs have waited long enough for `flush_metrics`."""
        return self._metrics.is_upload_due

    def flush_metrics(self) -> None:
        self._metrics.flush()
        self._dynamics.flush()

    def rewind_metrics(self, step: int) -> None:
        self._metrics.rewind(step)
        for name in storage.names_in(self.path):
            if name == self.dynamics_file.name:
                self._dynamics.rewind(step)
            elif name.endswith(storage.PARTIAL_SUFFIX):
                storage.remove(self.path / name)


def have_ended(runs: Iterable[Run]) -> list[bool]:
    return list(storage.map_concurrently(lambda run: run.has_ended, runs))
