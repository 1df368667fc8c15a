"""Controls the workers of one TPU, by running worker.sh on them over ssh."""

import base64
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxfourier.cloud import backstop, gcloud
from jaxfourier.cloud.job import Job
from jaxfourier.cloud.resource import QueuedResource, ResourceLost
from jaxfourier.cloud.terminal import say
from jaxfourier.cloud.tpu import Tpu
from jaxfourier.errors import LaunchError

INSTALL_SECONDS = 1800.0
SAVE_SECONDS = 90.0
STARTUP_SECONDS = 60
ARCHIVE = "jaxfourier-launch.tar.gz"
RUNNING, VANISHED = "running", "vanished"
_FOLDER = "jaxfourier-launch"
# The host name of a TPU VM ends in its worker's number.
_STATUS_REPLY = re.compile(r"jaxfourier-status \S+-w-(\d+)\S* (\w+) (\d+) end")
_LOG_REPLY = re.compile(r"jaxfourier-log ([\w+/=]*) end")


def copy_commands(tpu: Tpu, archive: Path) -> list[list[str]]:
    return [
        tpu.scp(str(archive), ARCHIVE),
        tpu.ssh(f"mkdir -p -m 700 {_FOLDER} && tar -xzmf {ARCHIVE} -C {_FOLDER}"),
    ]


def backstop_command(tpu: Tpu, is_checked: bool) -> list[str]:
    action = "require_backstop" if is_checked else "link_backstop"
    return tpu.ssh(_script(action, backstop.FOLDER, str(STARTUP_SECONDS)), worker=0)


def install_command(tpu: Tpu) -> list[str]:
    return tpu.ssh(_script("install"))


def start_command(tpu: Tpu, job: Job, attempt: int) -> list[str]:
    return tpu.ssh(_script("start", str(attempt), *job.arguments))


def status_command(tpu: Tpu, attempt: int) -> list[str]:
    return tpu.ssh(_script("status", str(attempt)))


def log_command(tpu: Tpu, worker: int, offset: int) -> list[str]:
    # One worker at a time, since gcloud interleaves the long replies of several.
    return tpu.ssh(_script("log", str(offset)), worker)


def _script(*arguments: str) -> str:
    return shlex.join(["bash", f"{_FOLDER}/jaxfourier/cloud/worker.sh", *arguments])


@dataclass
class _LogPosition:
    offset: int = 0
    unfinished_line: bytes = b""


class Workers:
    """Installs, starts, monitors and stops a job on all workers of one TPU."""

    def __init__(
        self, resource: QueuedResource, job: Job, ssh_environment: Mapping[str, str]
    ) -> None:
        self._resource = resource
        self._tpu = resource.tpu
        self._job = job
        self._environment = ssh_environment
        self._attempt = 0
        self._may_be_running = False
        self._logs: dict[int, _LogPosition] = {}

    def install(self, archive: Path, checks_backstop: bool) -> None:
        say("Installing jaxfourier on every worker.")
        for command in copy_commands(self._tpu, archive):
            self._run_with_retries(command, INSTALL_SECONDS)
        try:
            self._run_with_retries(backstop_command(self._tpu, checks_backstop))
        except LaunchError as error:
            if not checks_backstop:
                raise
            raise LaunchError(
                f"{error}\nThe TPU has not shown that it could delete itself if this launcher "
                f"died. Its service account needs roles/tpu.admin. {backstop.SKIP_CHECK_HINT}"
            ) from error
        self._run_with_retries(install_command(self._tpu), INSTALL_SECONDS)

    def start(self) -> None:
        say("Starting the sweep.")
        self._attempt += 1
        self._may_be_running = True
        self._run_with_retries(start_command(self._tpu, self._job, self._attempt))

    def poll(self) -> dict[int, str]:
        """Show the new lines of the logs, and return each worker's status.

        A status is RUNNING, VANISHED or an exit status.
        """
        return gcloud.retried(self._poll_once, after_failure=self._require_alive)

    def stop(self) -> None:
        """Send SIGTERM, and wait for the sweep to save."""
        self._run_with_retries(self._stop_command())

    def stop_if_reachable(self) -> None:
        """Try once to stop the sweep, on a TPU that is about to be deleted."""
        if self._may_be_running:
            say(f"Stopping the sweep, which has {SAVE_SECONDS:g} seconds to save.")
            with suppress(LaunchError, ResourceLost):
                self._run_once(self._stop_command(), SAVE_SECONDS + 60)
                self._poll_once()

    def _stop_command(self) -> list[str]:
        return self._tpu.ssh(_script("stop", str(self._attempt), f"{SAVE_SECONDS:g}"))

    def _run_with_retries(self, command: list[str], seconds: float | None = None) -> None:
        gcloud.retried(lambda: self._run_once(command, seconds), after_failure=self._require_alive)

    def _run_once(self, command: list[str], seconds: float | None = None) -> str:
        try:
            return gcloud.call(command, seconds, self._environment)
        except LaunchError as error:
            # A repair can begin and end between two checks of the node's state.
            if "worker.sh: No such file" in str(error):
                raise ResourceLost(f"A worker of {self._tpu.name} has a new disk.") from error
            raise

    def _require_alive(self) -> None:
        self._resource.require_alive()

    def _poll_once(self) -> dict[int, str]:
        output = self._run_once(status_command(self._tpu, self._attempt))
        replies = _STATUS_REPLY.findall(output)
        if not replies or len(replies) < output.count("jaxfourier-status"):
            raise LaunchError(f"Cannot read the workers' status from {output!r:.200}.")
        statuses = {}
        for worker, status, log_size in sorted(replies, key=lambda reply: int(reply[0])):
            statuses[int(worker)] = status
            self._show_log(int(worker), int(log_size), has_ended=status != RUNNING)
        self._may_be_running = RUNNING in statuses.values()
        return statuses

    def _show_log(self, worker: int, size: int, has_ended: bool) -> None:
        log = self._logs.setdefault(worker, _LogPosition())
        new_bytes = b""
        if size > log.offset:
            reply = _LOG_REPLY.search(self._run_once(log_command(self._tpu, worker, log.offset)))
            if reply is None:
                raise LaunchError(f"The log of worker {worker} did not arrive whole.")
            new_bytes = base64.b64decode(reply[1])
        log.offset += len(new_bytes)
        *lines, log.unfinished_line = (log.unfinished_line + new_bytes).split(b"\n")
        if has_ended and log.unfinished_line:
            lines.append(log.unfinished_line)
            log.unfinished_line = b""
        prefix = f"[worker {worker}] " if worker else ""
        for line in lines:
            say(prefix + self._job.without_secrets(line.decode(errors="replace")))
