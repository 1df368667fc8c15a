"""Several processes as one: how they join, and how they agree.

Every process runs the same code, and calls `each` and `by_writer` in the same order. With one
process, both just call their action.
"""

import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import cloud_tpu_init, distributed  # No public name gives a barrier with a timeout.
from jax.experimental import multihost_utils

from jaxfourier.errors import InputError, Interrupted, PeerLost, StorageError, require_count

JOIN_SECONDS = 300
# JAX ends every process once one has been silent for this long.
HEARTBEAT_SECONDS = 30
# For a process that lives but is stuck. It must outlast a download or a save of many gigabytes.
BARRIER_SECONDS = 3_600
MAX_PROCESSES = 4_096

Result = TypeVar("Result")

_SHARED_ERRORS = {kind.__name__: kind for kind in (InputError, StorageError, Interrupted)}
_NETWORK_FAULT = re.compile(
    "gloo|nccl|barrier|coordinat|UNAVAILABLE|DEADLINE_EXCEEDED", re.IGNORECASE
)
_exchanges = itertools.count()

logger = logging.getLogger(__name__)


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join the processes that are named, or else those of a TPU pod or a Slurm step."""
    named = _named_cluster(coordinator, processes, process_id)
    if processes == 1 or jax.distributed.is_initialized():
        return
    options = _detected_cluster() if named is None else named
    if options is None:
        return
    # It would take SIGTERM for itself. The training loop shares stop requests on its own.
    jax.config.update("jax_enable_preemption_service", False)
    logger.info("Joining the other processes.")
    try:
        jax.distributed.initialize(
            **options,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        is_lone_tpu = not options and jax.process_count() == 1  # As in a notebook.
        if not is_lone_tpu:
            raise InputError(
                f"Cannot join the other processes: {error} To train alone, give --processes 1."
            ) from error
    if not speaks():
        logging.getLogger("jaxfourier").setLevel(logging.WARNING)


def is_writer() -> bool:
    """Orbax saves host arrays from JAX's first process alone."""
    return jax.process_index() == 0


def speaks() -> bool:
    """Whether this process shows progress and results. On a TPU pod it may not be the writer."""
    return distributed.global_state.process_id == 0


def each(action: Callable[[], Result]) -> list[Result]:
    """Every process's result, by way of JSON. An error in one process is raised in all."""
    if jax.process_count() == 1:
        return [action()]
    try:
        result = action()
    except (Exception, KeyboardInterrupt) as error:
        shared = (name for name, kind in _SHARED_ERRORS.items() if isinstance(error, kind))
        name = "Interrupted" if isinstance(error, KeyboardInterrupt) else next(shared, "")
        _exchange({"error": name, "message": str(error) or "Stopped."})
        raise
    replies = _exchange({"result": result})
    for index, reply in enumerate(replies):
        if "error" in reply:
            kind = _SHARED_ERRORS.get(reply["error"], RuntimeError)
            raise kind(f"Process {index}: {reply['message']}")
    return [reply["result"] for reply in replies]


def by_writer(action: Callable[[], Result]) -> Result:
    """The writer acts, and all get its result or its error."""
    results: list[Any] = each(lambda: action() if is_writer() else None)
    return results[0]


def together(action: Callable[[], Result]) -> Result:
    """All act and keep their own result, or all raise."""
    own: list[Result] = []
    each(lambda: own.append(action()))
    return own[0]


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """The whole array in every process. All must call this, since it may need the others' parts."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA's errors come as either.
        if jax.process_count() == 1 or not _NETWORK_FAULT.search(str(error)):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise PeerLost(
            f"Lost contact with another process ({reason}). Nothing that was saved is lost: "
            "run the same command on every host to resume."
        ) from error


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    client: Any = distributed.global_state.client
    number, own = next(_exchanges), jax.process_index()
    place = f"jaxfourier/{number}"
    client.key_value_set(f"{place}/{own}", json.dumps(message))
    client.wait_at_barrier("jaxfourier", BARRIER_SECONDS * 1_000)
    replies = dict(client.key_value_dir_get(f"{place}/"))
    if number:  # All have passed this barrier, so all have read the messages before it.
        client.key_value_delete(f"jaxfourier/{number - 1}/{own}")
    return [json.loads(replies[f"{place}/{index}"]) for index in range(jax.process_count())]


def _named_cluster(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any] | None:
    if processes is not None:
        require_count("processes", processes, 1, MAX_PROCESSES)
    if (coordinator, process_id) == (None, None) and processes in (None, 1):
        return None
    if coordinator is None or processes is None or process_id is None:
        raise InputError("Give --coordinator, --processes and --process-id together.")
    require_count("process_id", process_id, 0, processes - 1)
    address = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", str(coordinator))
    if not address or not 0 < int(address[2]) < 2**16:
        raise InputError(f"The coordinator is process 0's HOST:PORT; got {coordinator!r:.80}.")
    is_loopback = re.fullmatch(r"localhost|127\.[\d.]+|\[::1\]", address[1])
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        # Left to itself, JAX listens on every interface, and asks a metadata server who it is.
        "coordinator_bind_address": coordinator if is_loopback else None,
        "cluster_detection_method": "deactivate",
    }


def _detected_cluster() -> dict[str, Any] | None:
    if cloud_tpu_init.running_in_cloud_tpu_vm:
        return {}
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1":
        return None
    # JAX gives each task one GPU. A task that has its node to itself should have them all.
    has_node = tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    return {"cluster_detection_method": "slurm", "local_device_ids": () if has_node else None}
