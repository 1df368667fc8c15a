"""Checks a run's files against each other, and says how to repair what does not agree."""

import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxfourier import storage
from jaxfourier.config.settings import Arm, TrainSettings
from jaxfourier.errors import InputError
from jaxfourier.runs.run import DynamicsRecord, Metrics, Run, RunSummary

TOKENIZER = "tokenizer.json"
EMBEDDING_FILE = "embedding.safetensors"
EDITS = "edits.json"
_CHECKSUMS = "checksums.json"
_LONGEST_HEADER = 2**16

logger = logging.getLogger(__name__)


class Validations(NamedTuple):
    """The steps at which a run logs metrics: 0, the multiples of `every`, and its last step."""

    every: int
    total_steps: int
    train: TrainSettings = TrainSettings()

    @classmethod
    def of(cls, arm: Arm, steps_per_epoch: int) -> "Validations":
        train = arm.train
        return cls(
            every=train.eval_every_steps or steps_per_epoch,
            total_steps=train.epochs * steps_per_epoch,
            train=train,
        )

    def may_stop_at(self, step: int, metrics: Sequence[Metrics]) -> bool:
        """Return whether these validations end a run early, at that step."""
        since = self.last_by(step - self.train.stop_after_steps)
        if not self.train.stop_at_accuracy or step % self.every or since < 0:
            return False
        accuracies = [line.val_accuracy for line in metrics if since <= line.step <= step]
        return min(accuracies, default=1.0) >= self.train.stop_at_accuracy

    def last_by(self, step: int) -> int:
        """Return the last validation step at or before `step`."""
        return step if step == self.total_steps else step - step % self.every

    def first_missing(self, steps: Sequence[int]) -> int:
        """Return the first validation step that `steps` lacks, or one past the run's end."""
        expected = 0
        for step in steps:
            if step != expected:
                break
            expected = min(step + self.every, max(self.total_steps, step + 1))
        return expected


@dataclass(frozen=True)
class Inspection:
    """What a run's files say about it, and whether they are damaged."""

    summary: RunSummary
    """The run's summary. Its status is "damaged" if the outcome or the metrics are damaged."""
    metrics: list[Metrics]
    """The logged metrics. They are empty for a damaged run, as a partial curve would mislead."""
    lost_checkpoint: str | None = None
    """An error message if the run's final checkpoint is missing. Its scores are still valid."""
    passed: int = -1
    """The last step that the run is known to have reached."""

    def marked(self, arm_damage: str | None) -> RunSummary:
        """Return the summary, marked as damaged if something keeps the model from loading."""
        if self.summary.status != "damaged" and (damage := arm_damage or self.lost_checkpoint):
            return replace(self.summary, status="damaged", error=damage)
        return self.summary


def whole_dynamics(run: Run, validations: Validations, passed: int) -> list[DynamicsRecord]:
    """Return the run's dynamics records, or none if any up to step `passed` is missing.

    They are used only for a figure, so a gap does not make the run damaged.
    """
    records = run.dynamics()
    if records and validations.first_missing([record.step for record in records]) <= passed:
        logger.warning("%s lacks some steps, so the report leaves it out.", run.dynamics_file)
        return []
    return records


def inspect(run: Run, validations: Validations) -> Inspection:
    """Read a run's files, and check them against each other.

    This is safe while a sweep runs, because it reads the files in the reverse order of writing.
    """
    try:
        outcome = current_outcome(run, validations)
    except InputError as error:
        return Inspection(RunSummary("damaged", 0, error=str(error)), [])
    saved = run.checkpoints.steps()
    metrics = run.metrics()
    summary = outcome or RunSummary("pending", 0)
    if not outcome and metrics:
        summary = RunSummary("unfinished", metrics[-1].step, metrics[-1].val_accuracy)
    is_finished = summary.status == "finished"
    # A line is written before the checkpoint of its step.
    passed = max([-1, *saved, summary.step if is_finished else -1])
    if (missing := validations.first_missing([line.step for line in metrics])) <= passed:
        cause = f"it lacks step {missing:,}, which the run has passed"
        damage = str(with_repair(run, storage.damaged(run.metrics_file, cause)))
        return Inspection(replace(summary, status="damaged", error=damage), [])
    lost = is_finished and summary.step not in saved
    return Inspection(
        summary, metrics, str(_lost_checkpoint_error(run, summary)) if lost else None, passed
    )


def outcome_of(run: Run) -> RunSummary | None:
    try:
        return run.outcome()
    except InputError as error:
        raise with_repair(run, error) from error


def current_outcome(run: Run, validations: Validations) -> RunSummary | None:
    """Return the run's outcome, unless it finished when its arm was shorter and must train on.

    Raises:
        InputError: If the outcome is damaged, or the run comes from another study.
    """
    outcome = outcome_of(run)
    if not outcome or outcome.status != "finished" or outcome.step == validations.total_steps:
        return outcome
    is_short = outcome.step < validations.total_steps
    if is_short and validations.may_stop_at(outcome.step, run.metrics()):
        return outcome
    if is_short and validations.train.schedule == "constant":
        return None
    raise InputError(
        f"{run.path} finished at step {outcome.step:,}, but its arm has "
        f"{validations.total_steps:,} steps, so it comes from another study. Move it out of the "
        "folder, and run the sweep again."
    )


def has_steps_left(run: Run, validations: Validations) -> bool:
    """Return whether the run must train further.

    This is False for a run whose outcome is damaged. `inspect` says how to repair that.
    """
    try:
        return current_outcome(run, validations) is None
    except InputError:
        return False


def last_step(run: Run) -> int:
    """Return the step of the run's last checkpoint.

    For a finished run, this must be the step at which it ended. If that checkpoint is missing, this
    raises an error instead of returning an earlier step.
    """
    outcome = outcome_of(run)
    if outcome is None or outcome.status != "finished":
        return run.saved_step()
    if outcome.step not in run.checkpoints.steps():
        raise _lost_checkpoint_error(run, outcome)
    return outcome.step


def with_repair(run: Run, error: InputError) -> InputError:
    """Return the error about one of the run's own files, with advice on how to repair it."""
    first_action = f"delete {run.outcome_file} and " if run.has_ended else ""
    return InputError(
        f"{error} Or {first_action}run the sweep again, which goes on from the last step at "
        "which the files are whole."
    )


def _lost_checkpoint_error(run: Run, outcome: RunSummary) -> InputError:
    path = run.checkpoints.path / str(outcome.step)
    return with_repair(run, storage.damaged(path, "the run finished at that step"))


def write_arm_checksums(arm: Path, files: Mapping[str, bytes]) -> None:
    storage.write_json(
        arm / _CHECKSUMS, {name: _size_and_checksum(content) for name, content in files.items()}
    )


def read_arm_file(path: Path) -> bytes:
    """Return the content of one of an arm's files, checked against its checksum if it has one."""
    if not storage.exists(path):
        raise damaged_arm_file(path, "there is no such file")
    content = storage.read_bytes(path)
    if _recorded_checksums(path.parent).get(path.name, sums := _size_and_checksum(content)) != sums:
        raise damaged_arm_file(path, "its checksum differs")
    return content


def arm_damage(arm: Path, has_edits: bool) -> str | None:
    """Return a message if one of the arm's files is missing or damaged, and otherwise None.

    Only the sizes are checked, because the files may hold gigabytes.
    """
    try:
        recorded = _recorded_checksums(arm)
    except InputError as error:
        return str(error)
    names = [TOKENIZER, EMBEDDING_FILE, EDITS] if has_edits else [TOKENIZER, EMBEDDING_FILE]
    for name in names:
        if not storage.exists(arm / name):
            return str(damaged_arm_file(arm / name, "there is no such file"))
        if name in recorded and (size := _size(arm / name)) != recorded[name]["bytes"]:
            cause = f"it has {size:,} bytes of {recorded[name]['bytes']:,}"
            return str(damaged_arm_file(arm / name, cause))
    if not recorded and not _is_as_long_as_its_header_says(arm / EMBEDDING_FILE):
        return str(damaged_arm_file(arm / EMBEDDING_FILE, "it is not as long as its header says"))
    return None


def _is_as_long_as_its_header_says(path: Path) -> bool:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _LONGEST_HEADER))
    try:
        data = max(tensor["data_offsets"][1] for tensor in json.loads(header).values())
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return _size(path) == 8 + length + data


def damaged_arm_file(path: Path, cause: object) -> InputError:
    return InputError(
        f"{storage.damaged(path, cause)} Or delete it and run the sweep again, which writes it "
        "anew."
    )


def _recorded_checksums(arm: Path) -> dict[str, Any]:
    if not storage.exists(path := arm / _CHECKSUMS):
        return {}
    try:
        recorded = storage.read_json(path).items()
        return {
            name: {key: int(sums[key]) for key in _size_and_checksum(b"")}
            for name, sums in recorded
        }
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged. Delete it: the arm is then read unchecked."
        ) from error


def _size_and_checksum(content: bytes) -> dict[str, int]:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def _size(path: Path) -> int:
    stat: Any = path.stat()
    return stat.length if storage.is_remote(path) else stat.st_size
