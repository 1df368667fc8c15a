"""How much memory the host and the devices have, and what to tell a user when it is too little."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from jaxfourier.errors import InputError

GB = 10**9
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class ModelTooLarge(MemoryError):
    """Not an InputError until it leaves the API: a report takes those for the fault of one run."""


def is_out_of_memory(error: BaseException) -> bool:
    is_of_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_of_xla and not isinstance(error, InputError) and "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn a lack of memory into an InputError that says what did not fit, and what would."""
    try:
        yield
    except ModelTooLarge as error:
        raise InputError(str(error)) from None
    except Exception as error:
        if not isinstance(error, MemoryError) and not is_out_of_memory(error):
            raise
        device = jax.local_devices()[0]
        if isinstance(error, MemoryError) or device.platform == "cpu":
            place, limit, larger = "This machine", host_memory_bytes(), "a larger machine"
        else:
            place, limit = f"The {device.device_kind}", device_memory_bytes(device)
            larger = "JAX_PLATFORMS=cpu"
        request = str(error).removeprefix("RESOURCE_EXHAUSTED: ").partition("\n")[0][:200]
        raise InputError(
            f"{place} ran out of memory, of which it has {limit / GB:,.1f} GB "
            f"({request.rstrip('.') or type(error).__name__}). Nothing that was saved is lost. It "
            "may fit with fewer prompts (--limit) or captured sites, with a Hugging Face model in "
            f"16 bits (--dtype bfloat16), or with {larger}."
        ) from error


def require_room_for_model(name: str, parameters: int, dtype: str, device: Any) -> None:
    """Raise ModelTooLarge, with what would fit, unless the weights fit the device."""
    needed, limit = parameters * jnp.dtype(dtype).itemsize, device_memory_bytes(device)
    if needed <= limit:
        return
    ways = []
    if 2 * parameters <= limit:
        ways.append("--dtype bfloat16 (a run must be exported first)")
    if device.platform != "cpu" and needed <= host_memory_bytes():
        ways.append("JAX_PLATFORMS=cpu")
    place = "this machine" if device.platform == "cpu" else f"the {device.device_kind}"
    raise ModelTooLarge(
        f"The weights of {name} take {needed / GB:,.1f} GB in {dtype}, and {place} has "
        f"{limit / GB:,.1f} GB. A loaded model must fit one device. It would fit with "
        f"{', or with '.join([*ways, 'a device that has more memory'])}."
    )


def device_memory_bytes(device: Any) -> int:
    """Return what JAX may use of the device. CPU devices share their host's memory."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory_bytes()


def host_memory_bytes() -> int:
    """The machine's, or less where a container or a Slurm job limits this process's cgroup."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
        # Any level may have the lowest limit, and a container sees its own as the root.
        for level in (own := Path(group.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # It has none, or "max".
                limits.append(int((_CGROUPS / controllers / level / name).read_text()))
    return min(limits)
