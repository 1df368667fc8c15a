"""Reads and appends to the file of `ask`, which has one JSON object for each answer.

Each line also records the settings that its question was asked with.
"""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock

from jaxfourier import storage
from jaxfourier.answers.migrations import current_setup
from jaxfourier.errors import InputError

FORMAT = 1
FORMAT_WITH_ROWS = 2
"""The format for problems that a and b do not identify. Each line has its problem's `row`."""

_RECORD_START = b'{"a": '
_KEYS_WITH_ROWS = {
    "a",
    "b",
    "answer",
    "truncated",
    "prompt",
    "expected",
    "model",
    "task",
    "questions",
}
_DIGEST_MISMATCHES = {
    "questions": "other questions or examples",
    "fingerprint": "other weights, or another config or tokenizer",
    "decoding": "other settings in generation_config.json",
}


class Journal:
    """An answers file that is open for appending.

    Nothing is written until the first answer arrives, so a refused command changes nothing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records, self._intact_bytes, self._lacks_newline = _read(path)
        self._lock = threading.Lock()
        self._is_closed = False

    def require_same(self, setup: Mapping[str, Any]) -> None:
        """Raise InputError if any answer in the file was asked with settings other than `setup`."""
        for record in self.records:
            asked_with = current_setup(record, setup)
            for key, wanted in setup.items():
                if (stored := asked_with.get(key)) != wanted:
                    difference = _DIGEST_MISMATCHES.get(key, f"{key} {stored}, not {wanted}")
                    remedy = (
                        "Choose another --out for this model."
                        if key in ("fingerprint", "decoding")
                        else "Repeat the first command to resume it, or choose another --out."
                    )
                    raise InputError(
                        f"{self.path} holds answers that were asked with {difference}. {remedy}"
                    )

    def append(
        self, a: int | None, b: int | None, answer: str, truncated: bool, details: Mapping[str, Any]
    ) -> None:
        """Append one answer to the file. It is safe to call this from any thread."""
        record = {"a": a, "b": b, "answer": answer, "truncated": truncated, **details}
        version = FORMAT_WITH_ROWS if "row" in record else FORMAT
        line = json.dumps(record | {"format": version}).encode() + b"\n"
        with self._lock, storage.writing(self.path):
            if self._is_closed:  # The reply came too late, and the file's lock has been released.
                return
            if self._lacks_newline:
                line = b"\n" + line
            with self.path.open("ab") as file:
                file.truncate(self._intact_bytes)  # Removes an incomplete last line.
                file.write(line)
            self._intact_bytes += len(line)
            self._lacks_newline = False
            self.records.append(record)

    def drop_torn_line(self) -> None:
        """Remove an incomplete last line, which a killed process or a full disk may have left."""
        with self._lock, storage.writing(self.path):
            if self.path.exists() and self.path.stat().st_size > self._intact_bytes:
                with self.path.open("ab") as file:
                    file.truncate(self._intact_bytes)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True


def journal_path(out: storage.PathLike) -> Path:
    """Check that answers can be appended to `out`, and return its resolved path."""
    path = storage.locate(out)
    if storage.is_remote(path):
        raise InputError(f"Answers are appended, which {out} cannot do. Give a file on a disk.")
    if path.exists() and not path.is_file():
        raise InputError(f"{out} is not a file. Give --out a name such as answers.jsonl.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InputError(f"`ask` writes JSON Lines. Give --out {path.stem}.jsonl instead.")
    storage.require_writable(path.parent)
    return path.resolve()  # Two names for the same file must use the same lock.


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Lock an answers file against other commands, and yield it."""
    with storage.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"Another command is writing to {path}. Wait for it, or choose another --out."
            ) from error
    # The operating system frees the lock when its process dies.
    with lock, closing(Journal(path)) as journal:
        yield journal


def records_in(path: Path) -> list[dict[str, Any]]:
    """Return the whole lines of a file that `ask` has written."""
    return _read(path)[0]


def _read(path: Path) -> tuple[list[dict[str, Any]], int, bool]:
    """Return the records, the bytes that they take, and whether a final newline is missing."""
    content = storage.read_bytes(path) if path.exists() else b""
    *lines, tail = content.split(b"\n")
    begins_like_record = _RECORD_START.startswith(tail[: len(_RECORD_START)])
    if begins_like_record and _decoded(tail) is None:
        content = content.removesuffix(tail)
    else:
        lines.append(tail)
    records = []
    for number, line in enumerate(lines, 1):
        if _is_record(record := _decoded(line)):
            records.append(record)
        elif line.strip() and records:
            raise InputError(
                f"Line {number} of {path} is damaged, or not from `jaxfourier ask`. "
                "Delete that line to resume, or choose another --out."
            )
        elif line.strip():
            raise InputError(
                f"{path} exists, and `jaxfourier ask` did not write it. Choose another --out."
            )
    return records, len(content), bool(content) and not content.endswith(b"\n")


def _decoded(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_record(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    if record.get("format") == FORMAT_WITH_ROWS:
        return isinstance(record.get("row"), int) and record.keys() >= _KEYS_WITH_ROWS
    return record.get("format") == FORMAT and all(isinstance(record.get(key), int) for key in "ab")
