"""Tracks one run while it trains: its progress, its next steps, and its checkpoints.

Every process holds every run. Only the primary process calls the methods that touch the run's
files: `recover`, `write_checkpoint`, `finish` and `fail`.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace

import jax
import numpy as np
from jaxtyping import Float

from jaxfourier import distributed
from jaxfourier.models.weights import Weights
from jaxfourier.runs import recovery
from jaxfourier.runs.checkpoints import Checkpoint, RunState
from jaxfourier.runs.integrity import Validations
from jaxfourier.runs.run import Metrics, Run, RunSummary
from jaxfourier.training.parallel.ensemble import Scores
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.setup.arm_spec import ArmSpec
from jaxfourier.training.step.schedule import decay_factor, learning_rates
from jaxfourier.training.step.state import TrainState, fresh_state
from jaxfourier.training.step.train_step import Chunk

# Each draw holds a whole embedding for a moment, even if the run keeps few of its rows.
_DRAWING = threading.Semaphore(8)


class Diverged(Exception):
    """Raised when a value of a run turns non-finite. The message says which one, and when."""


class TrainingRun:
    def __init__(self, arm: ArmSpec, files: Run) -> None:
        self.arm = arm
        self.files = files
        self.state = RunState()
        self.total_steps = arm.total_steps
        self.has_ended = False
        self._validations = Validations.of(arm.settings, arm.loader.steps_per_epoch)
        self._evaluate_every = self._validations.every
        self._keep_every = arm.settings.checkpoints.keep_every_steps or self.total_steps
        self._drawn_weights: Weights | None = None
        self._saved_step: int | None = None
        self._written_step = 0  # Saves are written in the background, so this lags behind.
        self._saved_at = time.monotonic()

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def is_saved(self) -> bool:
        return self._saved_step == self.step

    @property
    def is_done(self) -> bool:
        """Whether the run is at its last step, or has been accurate long enough to stop early."""
        since = self.state.accurate_since
        wait = self.arm.settings.train.stop_after_steps
        is_validated = not self.state.loss_steps
        return self.step == self.total_steps or (is_validated and 0 <= since <= self.step - wait)

    @property
    def save_is_due(self) -> bool:
        return self.is_done or self._saves_at(self.step)

    def validates_at(self, step: int) -> bool:
        return step % self._evaluate_every == 0 or step == self.total_steps

    def may_save_at(self, step: int) -> bool:
        """Return whether a save may be due at that step, before its validation result is known."""
        train = self.arm.settings.train
        since = self.state.accurate_since
        has_waited = (step if since < 0 else since) <= step - train.stop_after_steps
        may_stop = bool(train.stop_at_accuracy) and self.validates_at(step) and has_waited
        return may_stop or step == self.total_steps or self._saves_at(step)

    def recover(self) -> Checkpoint | None:
        """Take the run's files back to its last good checkpoint, and return that if it has one.

        Many runs do this at the same time. So a new run also draws its random weights here, which
        for a small model takes longer than all its steps on an accelerator.
        """
        checkpoint = recovery.recover(self.files, self._validations)
        is_random = self.arm.settings.model.weights == "random" and not self.arm.lineage.keys
        if checkpoint is None and is_random and distributed.process_count() == 1:
            with _DRAWING:
                self._drawn_weights = self.arm.initial.of_seed(self.files.seed)
        return checkpoint

    def open(self, recover: Callable[[], Checkpoint | None]) -> Callable[[], TrainState]:
        """Agree among the processes on the step at which the run starts.

        Args:
            recover: Returns the result of `self.recover`. Only the primary process calls it.

        Returns:
            A function that loads the run's state. Only the processes that need the state call it.
        """
        recovered: list[Checkpoint | None] = []

        def saved_position() -> dict | None:
            recovered.append(checkpoint := recover())
            return asdict(checkpoint.run_state) if checkpoint else None

        def restore() -> TrainState:
            checkpoint = (recovered and recovered.pop()) or self.files.checkpoints.restore(
                self.step
            )
            return TrainState(checkpoint.weights, checkpoint.optimizer)

        if not (state := distributed.on_primary(saved_position)):
            return self.initial_state
        self.state = RunState(**state)
        self._saved_step = self._written_step = self.step
        return restore

    def initial_state(self) -> TrainState:
        weights, self._drawn_weights = self._drawn_weights, None
        return fresh_state(
            self.arm.step_config, weights or self.arm.initial.of_seed(self.files.seed)
        )

    def next_chunk(self, layout: Layout, ahead: int = 0) -> Chunk:
        """Return the next steps towards an evaluation or a kept checkpoint.

        The chunk is padded to the size of a whole dispatch. It starts after the `ahead` steps that
        have been sent to the devices but not yet recorded.
        """
        capacity = layout.steps_per_call
        step = self.step + ahead
        steps_left = min(
            self._evaluate_every - step % self._evaluate_every,
            self._keep_every - step % self._keep_every,
            self.total_steps - step,
        )
        # Equal chunks give all runs of one dispatch the same number of steps.
        count = math.ceil(steps_left / math.ceil(steps_left / capacity))
        settings, loader = self.arm.settings.train, self.arm.loader
        if loader.is_full_batch:
            order = np.arange(loader.batch_size, dtype=np.int32)[None]
        else:
            # An inactive step multiplies its gradient by 0, so it too needs a real batch.
            repeating_last = np.minimum(np.arange(capacity), count - 1)
            order = loader.order(self.files.seed, step, count)[repeating_last]
        return Chunk(
            order=order,
            learning_rates=learning_rates(settings, self.total_steps, step, capacity),
            weight_decay=np.array(settings.weight_decay or 0.0),
            seed=np.array(self.files.seed, np.int32),
            first_step=np.array(step, np.int32),
            length=np.array(count, np.int32),
        )

    def record_losses(self, losses: Float[np.ndarray, " steps"]) -> None:
        if not (is_finite := np.isfinite(losses)).all():
            step = self.step + int(is_finite.argmin()) + 1
            raise Diverged(f"the loss turned non-finite at step {step}")
        # Summed one by one, so that the total does not depend on where dispatches or resumes begin.
        total = np.cumsum([self.state.loss_sum, *losses.tolist()])[-1]
        step, steps = self.step + len(losses), self.state.loss_steps + len(losses)
        self.state = replace(self.state, step=step, loss_sum=float(total), loss_steps=steps)

    def record_validation(self, scores: Scores) -> Metrics:
        loss, accuracy = scores.loss, scores.accuracy
        _require_finite(math.isfinite(loss), "the validation loss", self.step)
        state = self.state
        epoch = self.step / self.arm.loader.steps_per_epoch
        train_loss = state.loss_sum / state.loss_steps if state.loss_steps else None
        # An extra validation at the last step leaves the state alone, so the run can be extended.
        if self.step % self._evaluate_every == 0:
            is_accurate = accuracy >= (self.arm.settings.train.stop_at_accuracy or math.inf)
            since = self.step if state.accurate_since < 0 else state.accurate_since
            self.state = RunState(self.step, accurate_since=since if is_accurate else -1)
        return Metrics(
            step=self.step,
            epoch=epoch,
            train_loss=train_loss,
            val_loss=loss,
            val_accuracy=accuracy,
            train_accuracy=scores.train_accuracy,
        )

    def begin_save(self) -> RunState:
        """Count the present step as saved, and return the position for `write_checkpoint`."""
        self._saved_step, self._saved_at = self.step, time.monotonic()
        return self.state

    def write_checkpoint(self, position: RunState, snapshot: Callable[[], TrainState]) -> None:
        """Write a checkpoint, and then delete old ones. The run may train on meanwhile."""
        state = snapshot()
        is_finite = all(np.isfinite(array).all() for array in jax.tree.leaves(state))
        _require_finite(is_finite, "the weights or their moments", position.step)
        scale = decay_factor(self.arm.settings.train, self.total_steps, position.step)
        self.files.flush_metrics()  # A checkpoint implies the lines of metrics before it.
        self.files.checkpoints.save(replace(position, untrained_row_scale=scale), *state)
        self._written_step = position.step
        if position.step:
            recovery.prune(self.files, self._keep_every)

    def finish(self, test: Scores) -> RunSummary:
        """Mark the run as finished, if its last checkpoint can be read back."""
        _require_finite(math.isfinite(test.loss), "the test loss", self.step)
        recovery.read_back(self.files, self.step)
        recovery.prune(self.files, self._keep_every, newest=1)
        summary = RunSummary(
            status="finished",
            step=self.step,
            val_accuracy=self.files.metrics()[-1].val_accuracy,
            test_accuracy=test.accuracy,
            test_loss=test.loss,
            leaked_test_prompts=int(self.arm.loader.leaked.sum()),
            clean_test_accuracy=test.clean_accuracy,
        )
        return self._end(summary)

    def fail(self, reason: str) -> RunSummary:
        return self._end(RunSummary("failed", self._written_step, error=reason))

    def _end(self, summary: RunSummary) -> RunSummary:
        self.files.end(summary)
        return summary

    def _saves_at(self, step: int) -> bool:
        minutes = (time.monotonic() - self._saved_at) / 60
        is_late = minutes >= self.arm.settings.checkpoints.every_minutes
        return step % self._keep_every == 0 or is_late


def _require_finite(is_finite: bool, what: str, step: int) -> None:
    if not is_finite:
        raise Diverged(f"{what} turned non-finite by step {step}")
