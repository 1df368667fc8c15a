"""The file that `ask` appends to: one JSON object a line, each with how it was asked."""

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

_RECORD_START = b'{"a": '
_DIGESTS = {
    "questions": "other questions or examples",
    "fingerprint": "other weights, or another config or tokenizer",
    "decoding": "other settings in generation_config.json",
}


class Journal:
    """Nothing is written until the first answer comes, so a refused command changes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records, self._intact_bytes, self._lacks_newline = _read(path)
        self._writing = threading.Lock()
        self._is_closed = False

    def require_same(self, setup: Mapping[str, Any]) -> None:
        for record in self.records:
            asked_with = current_setup(record, setup)
            for key, wanted in setup.items():
                if (found := asked_with.get(key)) != wanted:
                    other = _DIGESTS.get(key, f"{key} {found}, not {wanted}")
                    way_out = (
                        "Choose another --out for this model."
                        if key in ("fingerprint", "decoding")
                        else "Repeat the first command to resume it, or choose another --out."
                    )
                    raise InputError(
                        f"{self.path} holds answers that were asked with {other}. {way_out}"
                    )

    def append(
        self, a: int, b: int, answer: str, truncated: bool, details: Mapping[str, Any]
    ) -> None:
        """Any thread may call it."""
        record = {"a": a, "b": b, "answer": answer, "truncated": truncated, **details}
        line = json.dumps(record | {"format": FORMAT}).encode() + b"\n"
        with self._writing, storage.writing(self.path):
            if self._is_closed:  # A reply that was given up on, and the file is no longer ours.
                return
            line = b"\n" * self._lacks_newline + line
            with self.path.open("ab") as file:
                file.truncate(self._intact_bytes)  # Whatever a kill or a full disk tore.
                file.write(line)
            self._intact_bytes += len(line)
            self._lacks_newline = False
            self.records.append(record)

    def drop_torn_line(self) -> None:
        with self._writing, storage.writing(self.path):
            if self.path.exists() and self.path.stat().st_size > self._intact_bytes:
                with self.path.open("ab") as file:
                    file.truncate(self._intact_bytes)

    def close(self) -> None:
        with self._writing:
            self._is_closed = True


def journal_path(out: storage.PathLike) -> Path:
    path = storage.locate(out)
    if storage.is_remote(path):
        raise InputError(f"Answers are appended, which {out} cannot do. Give a file on a disk.")
    if path.exists() and not path.is_file():
        raise InputError(f"{out} is not a file. Give --out a name such as answers.jsonl.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InputError(f"`ask` writes JSON Lines. Give --out {path.stem}.jsonl instead.")
    storage.require_writable(path.parent)
    return path.resolve()  # Two names for one file must meet at one lock.


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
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


def _read(path: Path) -> tuple[list[dict[str, Any]], int, bool]:
    """The records, the size of the part that holds them, and whether it ends inside a line."""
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
    return (
        isinstance(record, dict)
        and record.get("format") == FORMAT
        and all(isinstance(record.get(operand), int) for operand in "ab")
    )
