"""Writes and reads the items of one checkpoint with Orbax. Importing this module takes seconds.

A process reads or writes whole arrays on its own, and waits for no other process. Several threads
may do so at once.
"""

import asyncio
import errno
import logging
import os
import re
import tempfile
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxfourier import storage

# TensorStore raises a ValueError that starts with a status. These say nothing about the files.
_ACCESS_STATUSES = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED"
)
# Or it ends with the system's error number. Only these say that a file is not where it belongs.
_SYSTEM_ERROR = re.compile(r"os_error_code='(\d+)'")
_MISPLACED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_MISREAD_BY_ORBAX = re.compile(r"[][*?\\]")
_MISSING_OR_MALFORMED = (
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
    LookupError,
    TypeError,
    AttributeError,
)


class _Arrays(ocp.type_handlers.NumpyHandler):
    """Orbax's handler of NumPy arrays, with the same files but two changes.

    It writes all arrays in one transaction, which makes fewer files. And it lets every transfer
    end before it reports a fault, since one that is left running prints a traceback.
    """

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        transaction = tensorstore.Transaction(atomic=True)

        async def write(array: np.ndarray, info: Any) -> None:
            spec = ocp.type_handlers.get_json_tspec_write(
                info, True, array.shape, array.shape, array.dtype, process_index=0
            )
            store = await tensorstore.open(
                spec, create=True, open=True, context=info.ts_context, transaction=transaction
            )
            await store.write(array, can_reference_source_data_indefinitely=True)

        async def write_all() -> None:
            await _await_all(map(write, values, infos))
            await transaction.commit_async()

        return [ocp.future.CommitFutureAwaitingContractedSignals(write_all())]

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        read = super().deserialize
        reads = (read([info], args and [args[index]]) for index, info in enumerate(infos))
        return [array for [array] in await _await_all(reads)]


async def _await_all(tasks: Iterable[Awaitable[Any]]) -> list[Any]:
    """Wait for every task, and only then raise the first error."""
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class _Items(ocp.CompositeCheckpointHandler):
    """A composite handler that lets every item finish before it reports an error.

    Orbax's own handler leaves the other items writing, into a folder that is about to be removed.
    """

    async def async_save(self, *arguments: Any, **options: Any) -> Any:
        commits = await super().async_save(*arguments, **options)
        for commit in commits:
            with suppress(Exception):  # The caller asks again, and then gets the first error.
                commit.result()
        return commits


@ocp.args.register_with_handler(_Items, for_save=True, for_restore=True)
class _ItemArguments(ocp.args.Composite):
    pass


def write_items(path: Path, items: dict[str, Any]) -> None:
    """Write the items directly to `path`, as a mounted bucket cannot rename a folder atomically.

    Raises:
        OSError: With the cause of any failure.
    """
    arguments = _ItemArguments(
        weights=ocp.args.PyTreeSave(items["weights"]),
        optimizer=ocp.args.PyTreeSave(items["optimizer"]),
        position=ocp.args.JsonSave(items["position"]),
    )
    logging.getLogger("absl").addFilter(_is_no_traceback)
    try:
        with _plain_path(path) as plain:
            _checkpointer(ocp.path.atomicity.CommitFileTemporaryPath).save(plain, arguments)
    except Exception as error:  # Each layer of Orbax and TensorStore raises its own kind.
        raise OSError(_cause(error)) from error
    # Orbax only logs a warning if it cannot find what it has just written.
    if not storage.is_remote(path) and not (path / "weights" / "manifest.ocdbt").exists():
        raise OSError("Orbax did not complete it. Choose a path without any of [ ] * ?")


def read_items(path: Path, names: list[str], original: Path) -> Any:
    """Return these items and the position. Errors name `original`, of which `path` may be a copy.

    Raises:
        InputError: If the checkpoint's files are missing or damaged.
        StorageError: If they cannot be read for another reason.
    """
    wanted = {"position": ocp.args.JsonRestore()} | {
        name: ocp.args.PyTreeRestore() for name in names
    }
    checkpointer = _checkpointer()
    with storage.reaching(original), _plain_path(path) as plain:
        try:
            return checkpointer.restore(plain, _ItemArguments(**wanted))
        except MemoryError:
            raise
        except Exception as error:
            fault = error
    if not _is_damage(fault):
        raise storage.unreachable(original, _cause(fault)) from fault
    if not storage.is_remote(path):
        # Orbax calls a folder that it may not read missing. This raises StorageError for one.
        storage.files_digest([path])
    raise storage.damaged(original, _cause(fault)) from fault


@contextmanager
def _plain_path(path: Path) -> Iterator[Path]:
    """Yield a name for the path that leads through a link to its parent folder.

    Orbax puts paths into glob patterns, and TensorStore takes a backslash for a slash, so neither
    may see the user's own path. And once the parent is gone, nothing can be written through the
    link, whereas Orbax would make the folders of a real path again.
    """
    if storage.is_remote(path) or os.name == "nt":  # Windows needs special rights for a link.
        yield path
        return
    # A scheduler's TMPDIR may hold the id of an array job, such as 123[4].
    base = "/tmp" if _MISREAD_BY_ORBAX.search(tempfile.gettempdir()) else None
    with tempfile.TemporaryDirectory(prefix="jaxfourier-", dir=base) as folder:
        (link := Path(folder, "link")).symlink_to(path.parent)
        yield link / path.name


def _checkpointer(atomicity: type | None = None) -> Any:
    process = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}
    )
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _Arrays()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    tree_options: Any = {"multiprocessing_options": single_process, "type_handler_registry": types}
    handlers = ocp.handlers.create_default_handler_registry(
        weights=ocp.PyTreeCheckpointHandler(**tree_options),
        optimizer=ocp.PyTreeCheckpointHandler(**tree_options),
        position=ocp.JsonCheckpointHandler(multiprocessing_options=single_process),
    )
    options: Any = {"multiprocessing_options": single_process, "temporary_path_class": atomicity}
    # Otherwise a save waits for a signal under a global counter, which concurrent saves share.
    synchronous = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    composite = ocp.CompositeOptions(**options, async_options=synchronous)
    handler = _Items(composite_options=composite, handler_registry=handlers)
    return ocp.Checkpointer(handler, **options)


def _is_damage(error: BaseException) -> bool:
    """Return whether the error lies in the checkpoint's files. Only then may it be set aside."""
    if isinstance(error, ValueError):  # TensorStore's, or a parser's.
        if match := _SYSTEM_ERROR.search(str(error)):
            return int(match[1]) in _MISPLACED
        return not _ACCESS_STATUSES.match(str(error))
    if error.__cause__:
        return _is_damage(error.__cause__)
    return isinstance(error, _MISSING_OR_MALFORMED)


def _is_no_traceback(record: logging.LogRecord) -> bool:
    """Filter out the tracebacks of Orbax's threads, since the save raises the same error."""
    return not (record.exc_info and "_SignalingThread" in str(record.msg))


def _cause(error: Exception) -> str:
    """Return the cause of an error, without the paths and [details] that TensorStore adds."""
    if isinstance(error, OSError):
        return error.strerror or re.sub(r"\S*jaxfourier-\w+/link/", "", str(error))
    return str(error).partition(" [")[0].rpartition(": ")[2] or type(error).__name__
