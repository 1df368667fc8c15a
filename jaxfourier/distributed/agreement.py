"""Several processes as one: how they agree.

Every process runs the same code, and calls `each` and `on_primary` in the same order. With one
process, both just call their action. A second thread needs a channel of its own.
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
from jax._src import distributed  # No public name gives a barrier with a timeout.

from jaxfourier.errors import InputError, Interrupted, PeerLost, StorageError

# For a process that lives but is stuck. It must outlast a download or a save of many gigabytes.
BARRIER_SECONDS = 3_600

Result = TypeVar("Result")

_SHARED_ERRORS = {kind.__name__: kind for kind in (InputError, StorageError, Interrupted)}
_NETWORK_FAULT = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|[Bb]arrier|Coordination")
_channel = ContextVar("channel", default="main")
_exchanges: dict[str, Iterator[int]] = defaultdict(itertools.count)
process_count, process_index = jax.process_count, jax.process_index


def devices_by_host() -> list[list[Any]]:
    return [jax.local_devices(process) for process in range(jax.process_count())]


def uses_gloo() -> bool:
    """Whether collectives run between CPU processes."""
    return jax.distributed.is_initialized() and jax.default_backend() == "cpu"


def is_primary() -> bool:
    """Whether this process writes the run folder. The others only read it."""
    return jax.process_index() == 0


def shows_output() -> bool:
    """Whether this process shows progress and results. On a TPU pod it may not be the writer."""
    return distributed.global_state.process_id == 0


def use_channel(name: str) -> None:
    """From now on, this thread agrees with the other processes' threads of this name."""
    _channel.set(name)


def each(action: Callable[[], Result]) -> list[Result]:
    """Every process's result, by way of JSON. An error in one process is raised in all."""
    if jax.process_count() == 1:
        return [action()]
    share = partial(exchange, own=jax.process_index(), count=jax.process_count())
    try:
        result = action()
    except (Exception, KeyboardInterrupt) as error:
        shared = (name for name, kind in _SHARED_ERRORS.items() if isinstance(error, kind))
        name = "Interrupted" if isinstance(error, KeyboardInterrupt) else next(shared, "")
        share({"error": name, "message": str(error) or "Stopped."})
        raise
    replies = share({"result": result})
    for index, reply in enumerate(replies):
        if "error" in reply:
            kind = _SHARED_ERRORS.get(reply["error"], RuntimeError)
            raise kind(f"Process {index}: {reply['message']}")
    return [reply["result"] for reply in replies]


def on_primary(action: Callable[[], Result]) -> Result:
    """The writer acts, and all get its result or its error."""
    results: list[Any] = each(lambda: action() if is_primary() else None)
    return results[0]


def together(action: Callable[[], Result]) -> Result:
    """All act and keep their own result, or all raise."""
    own: list[Result] = []
    each(lambda: own.append(action()))
    return own[0]


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except (InputError, Interrupted):
        raise
    except KeyboardInterrupt as error:
        if not jax.distributed.is_initialized():
            raise
        # The others may be inside a computation, and would never come to say goodbye.
        raise PeerLost("Stopped. Nothing that was saved is lost.") from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA's errors come as either.
        if jax.process_count() == 1 or not _NETWORK_FAULT.search(str(error)):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise PeerLost(
            f"Lost contact with another process ({reason}). Nothing that was saved is lost: "
            "run the same command on every host to resume."
        ) from error


def exchange(message: Any, own: int, count: int) -> list[Any]:
    """Every process's message, in the order of their numbers. This starts no device."""
    client: Any = distributed.global_state.client
    if client is None:
        raise InputError(
            "These devices span several hosts, and their processes have not joined. Leave out "
            "--processes 1. In a script, call jax.distributed.initialize() before JAX computes."
        )
    channel, number = f"jaxfourier-{_channel.get()}", next(_exchanges[_channel.get()])
    place = f"{channel}/{number}"
    client.key_value_set(f"{place}/{own}", json.dumps(message))
    client.wait_at_barrier(channel, BARRIER_SECONDS * 1_000)
    replies = dict(client.key_value_dir_get(f"{place}/"))
    if number:  # All have passed this barrier, so all have read the messages before it.
        client.key_value_delete(f"{channel}/{number - 1}/{own}")
    return [json.loads(replies[f"{place}/{index}"]) for index in range(count)]
