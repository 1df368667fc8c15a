"""Runs a job to its end, restarts it after preemptions, and deletes the TPU afterwards."""

import logging
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from jaxfourier.cloud import backstop
from jaxfourier.cloud import workers as remote
from jaxfourier.cloud.job import Job
from jaxfourier.cloud.resource import QueuedResource, ResourceLost
from jaxfourier.cloud.ssh_key import ssh_environment
from jaxfourier.cloud.terminal import StopSignals, say, stop_signals
from jaxfourier.cloud.tpu import Tpu
from jaxfourier.cloud.workers import ARCHIVE, RUNNING, VANISHED, Workers
from jaxfourier.errors import InputError, Interrupted, LaunchError

FOLLOW_SECONDS = 10.0
# After a failed seed, one worker still writes the report while the others have ended.
STRAGGLER_SECONDS = 1800.0
# The exit statuses of a sweep.
_DONE = "0"
_BAD_INPUT = "2"
_PREEMPTED = "75"
_RESUME_HINT = "Run the same command to resume."


def planned_commands(tpu: Tpu, job: Job, checks_backstop: bool) -> list[list[str]]:
    """Return the commands of a launch in which nothing goes wrong. Each is listed only once."""
    return [
        *(backstop.role_commands(tpu) if checks_backstop else []),
        tpu.create(Path(backstop.SCRIPT)),
        tpu.describe(),
        tpu.describe_node(),
        *remote.copy_commands(tpu, Path(ARCHIVE)),
        remote.backstop_command(tpu, checks_backstop),
        remote.install_command(tpu),
        remote.start_command(tpu, job, attempt=1),
        remote.status_command(tpu, attempt=1),
        remote.log_command(tpu, worker=0, offset=0),
        tpu.delete(),
    ]


def supervise(tpu: Tpu, job: Job, max_restarts: int, checks_backstop: bool) -> int:
    """Run the job to its end, and return the number of restarts."""
    resource = QueuedResource(tpu)
    with stop_signals() as signals, tempfile.TemporaryDirectory() as folder:
        launch = _Launch(resource, job, Path(folder), max_restarts, checks_backstop, signals)
        try:
            try:
                launch.run()
            finally:
                signals.held = True
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped, and no TPU is left. {_RESUME_HINT}") from None
        finally:
            launch.clean_up()
    return launch.restarts


@dataclass
class _Launch:
    _resource: QueuedResource
    _job: Job
    _folder: Path
    _max_restarts: int
    _checks_backstop: bool
    _signals: StopSignals
    _workers: Workers | None = None
    restarts: int = 0

    def run(self) -> None:
        # Written once, so that a restart runs the same code even if the clone has changed.
        self._job.write_archive(self._folder / ARCHIVE)
        backstop.write_script(self._resource.tpu, self._folder / backstop.SCRIPT)
        environment = ssh_environment()
        self._resource.require_free_name()
        if self._checks_backstop:
            backstop.require_role(self._resource.tpu)
        while True:
            try:
                return self._run_on_new_tpu(environment)
            except ResourceLost as loss:
                had_started = self._workers is not None
                self._workers = None
                self._count_restart(self._describe_loss(loss, had_started))
            with self._signals.postponed():
                self._resource.delete()

    def clean_up(self) -> None:
        try:
            if self._workers:
                self._workers.stop_if_reachable()
        finally:
            self._resource.delete()

    def _run_on_new_tpu(self, environment: dict[str, str]) -> None:
        # An interrupted request could still arrive after the clean-up has found nothing to delete.
        with self._signals.postponed():
            self._resource.create(self._folder / backstop.SCRIPT)
        self._resource.wait_until_active()
        workers = self._workers = Workers(self._resource, self._job, environment)
        workers.install(self._folder / ARCHIVE, self._checks_backstop)
        while True:
            workers.start()
            statuses = self._wait_for_exit(workers)
            if set(statuses.values()) == {_DONE}:
                return
            # A preemption can end a sweep with any status, shortly before the TPU's state shows it.
            time.sleep(FOLLOW_SECONDS)
            self._resource.require_alive()
            _raise_if_failed(statuses)
            status_list = ", ".join(statuses.values())
            self._count_restart(f"The sweep was cut short (status by worker: {status_list}).")

    def _wait_for_exit(self, workers: Workers) -> dict[int, str]:
        deadline = math.inf
        while RUNNING in (statuses := workers.poll()).values():
            self._resource.require_alive()
            if any(map(_is_failure, statuses.values())):
                deadline = min(deadline, time.monotonic() + STRAGGLER_SECONDS)
            if any(map(_is_interrupted, statuses.values())) or time.monotonic() > deadline:
                workers.stop()
            else:
                time.sleep(FOLLOW_SECONDS)
        return statuses

    def _describe_loss(self, loss: ResourceLost, had_started: bool) -> str:
        hours = self._resource.tpu.capacity.max_run_hours
        if hours is None or not had_started:
            return str(loss)
        return f"{loss} Google deletes a flex-start TPU once it has run for {hours} h."

    def _count_restart(self, cause: str) -> None:
        if self.restarts == self._max_restarts:
            raise LaunchError(f"{cause} --max-restarts {self.restarts} is used up. {_RESUME_HINT}")
        self.restarts += 1
        say(f"{cause} Restart {self.restarts} of {self._max_restarts}.", logging.WARNING)


def _is_interrupted(status: str) -> bool:
    killed_by_signal = status.isdigit() and int(status) > 128
    return killed_by_signal or status in (_PREEMPTED, VANISHED)


def _is_failure(status: str) -> bool:
    return status not in (RUNNING, _DONE) and not _is_interrupted(status)


def _raise_if_failed(statuses: dict[int, str]) -> None:
    for worker, status in statuses.items():
        if _is_failure(status):
            error_type = InputError if status == _BAD_INPUT else LaunchError
            raise error_type(
                f"The sweep ended with status {status} on worker {worker}. "
                "Its log, above, has the cause."
            )
