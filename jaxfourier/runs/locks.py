"""Locks a run folder, so that only one sweep writes to it. A dead sweep never blocks the next."""

import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from jaxfourier import storage
from jaxfourier.errors import InputError, StorageError

LOCK = ".lock"
LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 6

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder. If the lock is lost, every write to the folder raises StorageError."""
    with _Lease(folder) if storage.is_remote(folder) else _file_lock(folder) as require_held:

        def check(path: Path) -> None:
            if path.parent != folder / LOCK:  # A lease is renewed by writing there.
                require_held()

        with storage.guarding(folder, check):
            yield
        require_held()  # Otherwise the last read may have come from another study.


@contextmanager
def _file_lock(folder: Path) -> Iterator[Callable[[], None]]:
    with storage.writing(folder):
        storage.make_folder(folder)
        try:
            lock = filelock.FileLock(folder / LOCK).acquire(timeout=0)
        except filelock.Timeout as error:
            raise _already_locked_error(folder) from error

    def require_held() -> None:
        # The lock moves with its file, so the path may by now name another sweep's folder.
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(locked_file, os.stat(folder / LOCK)):
                return
        raise StorageError(
            f"{folder} was moved, replaced or deleted while this sweep ran, so the sweep stops "
            "without writing more. If the folder was moved, give its new path as --out to resume."
        )

    with lock:  # The operating system frees it when its process dies.
        locked_file = os.stat(folder / LOCK)
        yield require_held


def _already_locked_error(folder: Path) -> InputError:
    return InputError(
        f"Another process is writing to {folder}. Wait for it, or stop it; "
        "`jaxfourier status` shows how far it is."
    )


class _Lease:
    """A lock for a folder in a bucket, which its holder must keep renewing.

    The file with the highest number in .lock/ holds the folder, for as long as its content keeps
    changing. Only one process can create the next number. Each process compares times only on its
    own clock.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        # Numbers start again once the folder is free, so a number alone does not name its holder.
        self._token = uuid.uuid4().hex.encode()
        self._heartbeats = itertools.count()
        self._renewed_at = time.monotonic()
        self._renewing = threading.RLock()
        self._is_lost = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Callable[[], None]:
        self._number = self._wait_for_expiry() + 1
        with storage.writing(self._folder):
            try:
                storage.bucket_client().pipe_file(
                    str(self._file(self._number)), self._heartbeat(), mode="create"
                )
            except FileExistsError as error:
                raise _already_locked_error(self._folder) from error
        self._renewed_at = time.monotonic()
        self._thread.start()
        return self.require_held

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        with suppress(StorageError, InputError):  # A lease that is left behind runs out.
            if not self._is_lost and self._is_ours():
                storage.remove(self._folder / LOCK)

    def require_held(self) -> None:
        if self._is_stale():  # As after a paused VM.
            with self._renewing:
                # Many threads may have waited here, and one renewal is enough.
                if self._is_stale():
                    self._renew()
        if self._is_lost:
            raise StorageError(
                f"Another process took over {self._folder} while this one was silent, so this one "
                "stops. `jaxfourier status` shows how far that one is."
            )

    def _is_stale(self) -> bool:
        return time.monotonic() - self._renewed_at > LEASE_SECONDS / 2

    def _wait_for_expiry(self) -> int:
        """Wait until any holder has proved dead. Return its number, or 0 if there is none."""
        first_seen = self._read_lease()
        if first_seen[0]:
            logger.info(
                "The folder is locked. Waiting up to %d s for a sign of life.", LEASE_SECONDS
            )
        deadline = time.monotonic() + LEASE_SECONDS
        while first_seen[0] and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 30)
            if not (seen := self._read_lease())[0]:
                return 0
            if seen != first_seen:
                raise _already_locked_error(self._folder)
        return first_seen[0]

    def _read_lease(self) -> tuple[int, bytes]:
        if not (number := self._highest_number()):
            return 0, b""
        try:
            return number, storage.read_bytes(self._file(number))
        except InputError:  # It was renewed or freed in the middle of the read.
            return (number, b"") if storage.exists(self._file(number)) else (0, b"")

    def _is_ours(self) -> bool:
        number, content = self._read_lease()
        return number == self._number and content.startswith(self._token)

    def _heartbeat(self) -> bytes:
        return b"%s %d" % (self._token, next(self._heartbeats))

    def _keep_renewing(self) -> None:
        while not self._is_lost and not self._ended.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(StorageError, InputError):  # require_held reports a lasting fault.
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            started = time.monotonic()
            self._is_lost = self._is_lost or not self._is_ours()
            if not self._is_lost:
                storage.write_file(self._file(self._number), self._heartbeat())
                self._renewed_at = started

    def _highest_number(self) -> int:
        names = storage.names_in(self._folder / LOCK)
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def _file(self, number: int) -> Path:
        return self._folder / LOCK / str(number)
