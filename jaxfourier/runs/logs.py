"""Reads and writes a JSON Lines file that has a record for each validation of a run."""

import json
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from jaxfourier import storage
from jaxfourier.storage import damaged, write_file, writing

# A bucket cannot append to a file, and refuses to rewrite one more than once a second.
_UPLOAD_EVERY_SECONDS = 10

Record = TypeVar("Record", bound=Any)


class Log(Generic[Record]):
    def __init__(self, path: Path, record: type[Record]) -> None:
        self._path, self._record = path, record
        self._written = self._unwritten = ""
        self._written_at = time.monotonic()
        self._lock = threading.Lock()  # One thread appends while another uploads.

    def read(self) -> list[Record]:
        """Return the records up to the first damaged line. `integrity` checks for missing ones."""
        records = []
        content = storage.read_if_present(self._path) or b""
        with suppress(ValidationError):
            # A last line without its newline is still being written, or was cut by a kill.
            for line in content.split(b"\n")[:-1]:
                records.append(_adapter(self._record).validate_json(line))
        return records

    @property
    def is_upload_due(self) -> bool:
        has_waited = time.monotonic() - self._written_at >= _UPLOAD_EVERY_SECONDS
        return bool(self._unwritten) and has_waited

    def append(self, record: Record) -> None:
        """On a disk the line is written at once. In a bucket it waits for `flush`."""
        if storage.is_remote(self._path):
            with self._lock:
                self._unwritten += _line(record)
        else:
            with writing(self._path), self._path.open("ab") as file:
                file.write(_line(record).encode())

    def flush(self) -> None:
        """Make every appended line outlast a kill or a power cut."""
        if not storage.is_remote(self._path):
            with writing(self._path), suppress(FileNotFoundError):
                storage.flush(self._path)
        elif lines := self._unwritten:
            write_file(self._path, self._written + lines)
            with self._lock:
                self._written += lines
                self._unwritten = self._unwritten[len(lines) :]
            self._written_at = time.monotonic()

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again.

        Call it before `append`.
        """
        self._written = "".join(_line(record) for record in self.read() if record.step <= step)
        write_file(self._path, self._written)


def parse(kind: Any, content: bytes, path: Path) -> Any:
    try:
        return _adapter(kind).validate_json(content)
    except ValidationError as error:
        raise damaged(path, error.errors()[0]["msg"]) from error


_adapter: Any = cache(TypeAdapter)


def _line(record: Any) -> str:
    return json.dumps(vars(record), allow_nan=False) + "\n"
