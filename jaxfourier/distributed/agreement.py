"""Shares results and errors between processes, so that all of them make the same decisions.

Every process runs the same code, and calls `each` and `on_primary` in the same order. With a single
process, both functions just call their action. A second thread needs its own channel.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import jax
from jax._src import distributed  # The public API has no barrier with a timeout.

from jaxfourier.errors import InputError, Interrupted, PeerLost, StorageError

# The timeout for a process that is alive but stuck. It must allow a download or save of many GB.
BARRIER_SECONDS = 3_600

Result = TypeVar("Result")

_SHARED_ERRORS = {kind.__name__: kind for kind in (InputError, StorageError, Interrupted)}
_NETWORK_FAULT = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|[Bb]arrier|Coordination")
_channel = ContextVar("channel", default="main")
_exchange_counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
process_count, process_index = jax.process_count, jax.process_index


def devices_by_host() -> list[list[Any]]:
    return [jax.local_devices(process) for process in range(jax.process_count())]


def uses_gloo() -> bool:
    """Return whether collectives run between CPU processes."""
    return jax.distributed.is_initialized() and jax.default_backend() == "cpu"


def is_primary() -> bool:
    """Return whether this process writes the run folder. The other processes only read it."""
    return jax.process_index() == 0


def shows_output() -> bool:
    """Return whether this process shows progress and results.

    On a TPU pod, this may not be the primary process.
    """
    return distributed.global_state.process_id == 0


def use_channel(name: str) -> None:
    """Make this thread exchange messages with the other processes' threads that use this name."""
    _channel.set(name)


def each(action: Callable[[], Result]) -> list[Result]:
    """Call `action` in every process, and return the results of all processes in order.

    The results are sent as JSON. If the action raises an error in one process, all processes raise.
    """
    if jax.process_count() == 1:
        return [action()]
    share = partial(exchange, own=jax.process_index(), count=jax.process_count())
    try:
        result = action()
    except (Exception, KeyboardInterrupt) as error:
        matching_names = (name for name, kind in _SHARED_ERRORS.items() if isinstance(error, kind))
        name = "Interrupted" if isinstance(error, KeyboardInterrupt) else next(matching_names, "")
        share({"error": name, "message": str(error) or "Stopped."})
        raise
    replies = share({"result": result})
    for index, reply in enumerate(replies):
        if "error" in reply:
            kind = _SHARED_ERRORS.get(reply["error"], RuntimeError)
            raise kind(f"Process {index}: {reply['message']}")
    return [reply["result"] for reply in replies]


def on_primary(action: Callable[[], Result]) -> Result:
    """Call `action` in the primary process only. Every process gets its result or its error."""
    results: list[Any] = each(lambda: action() if is_primary() else None)
    return results[0]


def together(action: Callable[[], Result]) -> Result:
    """Call `action` in every process, and return this process's own result.

    If the action raises an error in one process, all processes raise.
    """
    local_results: list[Result] = []
    each(lambda: local_results.append(action()))
    return local_results[0]


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    """Raise PeerLost for a network fault or a Ctrl-C while several processes work together."""
    try:
        yield
    except (InputError, Interrupted):
        raise
    except KeyboardInterrupt as error:
        if not jax.distributed.is_initialized():
            raise
        # The other processes may be inside a computation, and would never reach the shutdown.
        raise PeerLost("Stopped. Nothing that was saved is lost.") from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA raises either of these.
        if jax.process_count() == 1 or not _NETWORK_FAULT.search(str(error)):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise PeerLost(
            f"Lost contact with another process ({reason}). Nothing that was saved is lost: "
            "run the same command on every host to resume."
        ) from error


def exchange(message: Any, own: int, count: int) -> list[Any]:
    """Send a message to all processes, and return the messages of all processes in order.

    This does not start any device.

    Args:
        message: A value that can be written as JSON.
        own: The index of this process.
        count: The number of processes.
    """
    client: Any = distributed.global_state.client
    if client is None:
        raise InputError(
            "These devices span several hosts, and their processes have not joined. Leave out "
            "--processes 1. In a script, call jax.distributed.initialize() before JAX computes."
        )
    channel = f"jaxfourier-{_channel.get()}"
    number = next(_exchange_counters[_channel.get()])
    key_prefix = f"{channel}/{number}"
    client.key_value_set(f"{key_prefix}/{own}", json.dumps(message))
    client.wait_at_barrier(channel, BARRIER_SECONDS * 1_000)
    replies = dict(client.key_value_dir_get(f"{key_prefix}/"))
    if number:  # Every process has reached this barrier, so all have read the previous messages.
        client.key_value_delete(f"{channel}/{number - 1}/{own}")
    return [json.loads(replies[f"{key_prefix}/{index}"]) for index in range(count)]
