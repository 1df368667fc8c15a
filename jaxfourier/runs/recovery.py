"""Decides which checkpoints a run keeps, and which one it resumes from."""

import logging

from jaxfourier import storage
from jaxfourier.errors import InputError, StorageError
from jaxfourier.runs.checkpoints import Checkpoint
from jaxfourier.runs.integrity import Validations
from jaxfourier.runs.run import Run

# If the newest checkpoint is damaged, the run falls back to the one before it.
ROLLING_CHECKPOINTS = 2

logger = logging.getLogger(__name__)


def recover(run: Run, validations: Validations) -> Checkpoint | None:
    """Take the run back to its last good checkpoint, and return that.

    None means that the run starts from its initial weights.
    """
    missing = validations.first_missing([line.step for line in run.metrics()])
    if later_steps := [step for step in run.checkpoints.steps() if step >= missing]:
        logger.warning(
            "%s lacks step %d, so %s goes back to before that. Its later checkpoints are renamed, "
            "and can be deleted.",
            run.metrics_file,
            missing,
            run.name,
        )
        for step in later_steps:
            run.checkpoints.set_aside(step)
    checkpoint = _last_good_checkpoint(run)
    # A run that has been made longer loses the line that it logged only for its end.
    run.rewind_metrics(validations.last_by(checkpoint.run_state.step) if checkpoint else -1)
    return checkpoint


def prune(run: Run, keep_every: int, newest: int = ROLLING_CHECKPOINTS) -> None:
    steps = run.checkpoints.steps()
    kept = [step for step in steps if step % keep_every == 0]
    run.checkpoints.keep_only({*kept, *steps[-newest:]})


def read_back(run: Run, step: int) -> None:
    """Raise StorageError unless the checkpoint of that step can be read, with its checksums."""
    try:
        run.checkpoints.restore(step)
    except InputError as error:
        storage.require_ownership(run.path)  # The folder may be another sweep's by now.
        raise StorageError(
            f"The last checkpoint of {run.name} cannot be read back, so the run is not finished: "
            f"{error} Or check the disk, and run the same command again."
        ) from error


def _last_good_checkpoint(run: Run) -> Checkpoint | None:
    checkpoints = run.checkpoints
    steps = checkpoints.steps()
    # Two failures in a row point to the disk, and going further back would waste good work.
    for step in steps[::-1][:ROLLING_CHECKPOINTS]:
        try:
            checkpoint = checkpoints.restore(step)
        except InputError as error:
            logger.warning("%s", error)
            continue
        if step != steps[-1]:
            logger.warning("%s resumes from step %d instead.", run.name, step)
            checkpoints.set_aside(steps[-1])
        checkpoints.keep_only(set(steps))  # Deletes what an interrupted save left behind.
        return checkpoint
    if steps == [0]:
        logger.warning("%s starts from its initial weights instead.", run.name)
        checkpoints.set_aside(0)
    elif steps:
        raise InputError(
            f"No recent checkpoint of {run.name} can be read. Check the disk. If they are "
            f"damaged, delete them from {checkpoints.path} to resume from further back."
        )
    return None
