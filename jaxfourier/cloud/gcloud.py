"""Runs gcloud commands with a time limit, and retries those that fail."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from jaxfourier.cloud.terminal import say
from jaxfourier.errors import InputError, LaunchError

CALL_SECONDS = 300.0
RETRY_PAUSES = (2.0, 5.0, 15.0, 30.0, 60.0, 60.0, 120.0)

Result = TypeVar("Result")


def call(
    command: Sequence[str],
    seconds: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run a command once, and return its stdout."""
    seconds = seconds or CALL_SECONDS
    title = " ".join(command[: 6 if "alpha" in command[:2] else 5])
    try:
        # In its own process group, Ctrl-C does not cut it short, and its ssh children end with it.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise LaunchError(
            f"Cannot run gcloud: {error.strerror}. Install the Google Cloud CLI, "
            "then run `gcloud auth login`."
        ) from error
    with process:
        try:
            output, error_output = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise LaunchError(f"`{title}` gave no answer in {seconds:g} seconds.") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        last_lines = error_output.strip().splitlines()[-20:]
        heading = f"`{title}` ended with status {process.returncode}:"
        raise LaunchError("\n  ".join([heading, *last_lines]))
    return output


def retried(
    action: Callable[[], Result],
    *,
    retries: int | None = None,
    after_failure: Callable[[], None] = lambda: None,
) -> Result:
    """Run an action, and retry it for some minutes while it raises LaunchError.

    `after_failure` is called before each retry, and may raise an error to give up.
    """
    for pause in RETRY_PAUSES[:retries]:
        try:
            return action()
        except LaunchError as error:
            after_failure()
            say(f"{error}\nTrying again in {pause:g} seconds.")
            time.sleep(pause)
    return action()


def default_project() -> str:
    """Return the project that gcloud is configured to use."""
    if project := call(["gcloud", "config", "get-value", "project"]).strip():
        return project
    raise InputError("gcloud has no default project. Give --project.")
