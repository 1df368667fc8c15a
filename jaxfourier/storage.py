"""Reads and writes files on a disk or in Cloud Storage.

A write is atomic: the file is either complete or absent. A finished write survives a power cut.
"""

import errno
import json
import os
import re
import tempfile
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from jaxfourier.errors import InputError, StorageError

PathLike = str | os.PathLike[str]
Item = TypeVar("Item")
Result = TypeVar("Result")

PARTIAL_SUFFIX = ".partial"
# A request to a bucket mostly waits, so many can be under way on a few cores.
CONCURRENT_TASKS = 32
# A file system, or Windows, reports one of these errors if it cannot flush a folder.
_CANNOT_FLUSH_FOLDER = (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EBADF)
_BUCKET_PATH = re.compile(r"gs://[a-z0-9][\w.-]+(/[^*?#\[\]\n]*)?")

_guards: dict[Path, Callable[[Path], None]] = {}


def locate(path: PathLike) -> Path:
    """Return the path as an absolute path, which Orbax requires.

    For a path on gs://, the result has only the methods of `etils.epath`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected one path or name; got {path!r:.80}.")
    text = os.fspath(path)
    if not text:  # Likely an unset shell variable.
        raise InputError('A path is empty. For the working directory, give ".".')
    if text.startswith("gs:/") and not text.startswith("gs://"):
        raise InputError(f"{text} lacks a slash, as after pathlib.Path. Give gs:// as a string.")
    if "://" not in text:
        return Path(os.path.abspath(os.path.expanduser(text)))
    if not _BUCKET_PATH.fullmatch(text) or ".." in text.split("/"):
        raise InputError(
            f"{text} is a remote path that cannot be used. Give a folder on a disk, or "
            "gs://BUCKET/FOLDER without any of * ? # [ ] and '..'."
        )
    import fsspec.config
    from etils import epath

    # Where TensorFlow is installed, epath would use its client, here and in Orbax. That has other
    # errors and its own cache. epath remembers its choice from the first use of any path.
    os.environ["EPATH_USE_TF"] = "false"
    epath.gpath._is_tf_installed.cache_clear()
    # Other processes and Orbax's own client also write, so a cached listing would be out of date.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(text))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def bucket_client() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def exists(path: Path) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with reaching(path):
        return path.exists()


def names_in(folder: Path) -> list[str]:
    """Return the sorted names in a folder, or an empty list if there is no such folder."""
    with reaching(folder):
        try:
            names = {entry.name for entry in folder.iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return []
        # The Cloud Console makes a folder as the empty object `dir/`, which epath lists as dir/dir.
        if folder.name in names and folder.is_dir() and not (folder / folder.name).exists():
            names.remove(folder.name)
        return sorted(names)


def read_bytes(path: Path) -> bytes:
    if (content := read_if_present(path)) is None:
        raise damaged(path, os.strerror(errno.ENOENT))
    return content


def read_if_present(path: Path) -> bytes | None:
    """Return None if there is no such file. In a bucket this takes a single request.

    Raises:
        InputError: If the path is a folder.
        StorageError: If the file cannot be read, which says nothing about its content.
    """
    with reaching(path):
        try:
            return bucket_client().cat_file(str(path)) if is_remote(path) else path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except IsADirectoryError as error:
            raise damaged(path, error) from error


def files_digest(paths: Iterable[Path], running: int = 0) -> int:
    """Return a CRC-32 of these files. For a folder, all the files inside it are included."""
    for path in paths:
        if path.is_dir():
            running = files_digest((path / name for name in names_in(path)), running)
        elif (content := read_if_present(path)) is not None:
            running = zlib.crc32(content, running)
    return running


def map_concurrently(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = CONCURRENT_TASKS
) -> Generator[Result, None, None]:
    """Yield results like `map`, but work on up to `threads` items at once to overlap requests."""
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[Result]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) == threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def decoded(content: bytes, errors: str = "strict") -> str:
    """Decode the content of a user's text file, and detect its encoding.

    PowerShell redirects output as UTF-16, and Notepad may add a byte-order mark.
    """
    return content.decode(json.detect_encoding(content), errors)


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except ValueError as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is missing or damaged ({_short_reason(cause)}). Restore it from a copy."
    )


def unreachable(path: Path, cause: object) -> StorageError:
    return StorageError(
        f"Cannot read {path}: {_short_reason(cause)}. Check the access to it, and run the command "
        "again."
    )


def require_writable(path: Path, way_out: str = "Choose another with --out.") -> None:
    """Raise an InputError unless the folder can be written.

    The check leaves nothing behind, in case the command is then refused.
    """
    try:
        if is_remote(path):
            trial = path / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
            trial.write_bytes(b"")
            trial.unlink()
        else:
            existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
            tempfile.TemporaryFile(dir=existing).close()
    except _error_type(path) as error:
        if is_remote(path):
            way_out = "Check that the bucket exists, and that your credentials may write to it."
        raise InputError(
            f"Cannot write to the folder {path}: {_short_reason(error)}. {way_out}"
        ) from error


@contextmanager
def guarding(folder: Path, check: Callable[[Path], None]) -> Iterator[None]:
    """In this block, call `check` with each path in `folder` before it is written or removed."""
    _guards[folder] = check
    try:
        yield
    finally:
        del _guards[folder]


def require_ownership(path: Path) -> None:
    """Raise StorageError if the path is in a guarded folder that this process no longer owns."""
    for folder, check in list(_guards.items()):
        if folder in path.parents:
            check(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Check that the path may be written, and raise a failure in the block as a StorageError.

    Every change to a run folder is made inside this block.
    """
    require_ownership(path)
    try:
        yield
    except (StorageError, InputError):
        raise
    except _error_type(path) as error:
        require_ownership(path)  # The folder may have been moved in the middle of the write.
        raise StorageError(
            f"Cannot write {path}: {_short_reason(error)}. What was saved before is intact: "
            "fix the cause, and run the same command again."
        ) from error


def write_file(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):  # An object appears only when its upload is complete.
            bucket_client().pipe_file(str(path), data)  # One request, where epath makes two.
            return
        partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
        make_folder(path.parent)
        try:
            partial.write_bytes(data)
            flush(partial)
            require_ownership(path)  # Check again, since flushing can take a long time.
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        flush(path.parent)


def make_folder(folder: Path) -> None:
    """Make a folder on a disk, with any missing parents, and flush each new entry."""
    if not folder.is_dir():
        make_folder(folder.parent)
        require_ownership(folder)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk itself."""
    if is_remote(path):
        return
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in _CANNOT_FLUSH_FOLDER):
            raise


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it exists."""
    from etils import epath

    with writing(path):
        if path.is_dir():
            epath.Path(path).rmtree(missing_ok=True)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Raise a failure to read the path inside this block as a StorageError."""
    try:
        yield
    except InputError:
        raise
    except _error_type(path) as error:
        raise unreachable(path, error) from error


def _error_type(path: Path) -> type[Exception]:
    # Cloud Storage's clients raise many kinds of error, for HTTP, the network and credentials.
    return Exception if is_remote(path) else OSError


def _short_reason(cause: object) -> str:
    if isinstance(cause, FileNotFoundError) and not cause.strerror:
        return "Not found"  # A bucket's client gives only the address that it tried.
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    return reason.partition("\n")[0][:200].rstrip(".")
