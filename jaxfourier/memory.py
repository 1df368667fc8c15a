"""Finds how much memory the host and the devices have, and explains out-of-memory errors."""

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
# While XLA tunes or loads a GPU's kernels, it reports CUDA's own error under other status codes.
_OUT_OF_MEMORY_SIGNS = "RESOURCE_EXHAUSTED", "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"


class ModelTooLarge(MemoryError):
    """The weights of a model do not fit the device.

    This becomes an InputError only when it leaves the API, because a report treats an InputError as
    the fault of a single run.
    """


def is_out_of_memory(error: BaseException) -> bool:
    may_be_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    has_sign = any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    return may_be_from_xla and not isinstance(error, InputError) and has_sign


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
            hardware = "This machine"
            limit = host_memory_bytes()
            remedy = "a larger machine"
        else:
            hardware = f"The {device.device_kind}"
            limit = device_memory_bytes(device)
            remedy = "JAX_PLATFORMS=cpu"
        request = str(error).removeprefix("RESOURCE_EXHAUSTED: ").partition("\n")[0][:200]
        raise InputError(
            f"{hardware} ran out of memory, of which it has {limit / GB:,.1f} GB "
            f"({request.rstrip('.') or type(error).__name__}). Nothing that was saved is lost. It "
            "may fit with fewer prompts (--limit) or captured sites, with a Hugging Face model in "
            f"16 bits (--dtype bfloat16), or with {remedy}."
        ) from error


def require_room_for_model(name: str, parameters: int, dtype: str, device: Any) -> None:
    """Raise ModelTooLarge, with what would fit, unless the weights fit the device."""
    needed = parameters * jnp.dtype(dtype).itemsize
    limit = device_memory_bytes(device)
    if needed <= limit:
        return
    remedies = []
    if 2 * parameters <= limit:
        remedies.append("--dtype bfloat16 (a run must be exported first)")
    if device.platform != "cpu" and needed <= host_memory_bytes():
        remedies.append("JAX_PLATFORMS=cpu")
    hardware = "this machine" if device.platform == "cpu" else f"the {device.device_kind}"
    raise ModelTooLarge(
        f"The weights of {name} take {needed / GB:,.1f} GB in {dtype}, and {hardware} has "
        f"{limit / GB:,.1f} GB. A loaded model must fit one device. It would fit with "
        f"{', or with '.join([*remedies, 'a device that has more memory'])}."
    )


def device_memory_bytes(device: Any) -> int:
    """Return how many bytes JAX may use on the device. CPU devices share their host's memory."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory_bytes()


def host_memory_bytes() -> int:
    """Return the machine's memory in bytes, or the limit of this process's cgroup if it is lower.

    A container or a Slurm job may set such a limit.
    """
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or v2.
        group_path = Path(group.lstrip("/"))
        # Any level may have the lowest limit, and a container sees its own cgroup as the root.
        for level in (group_path, *group_path.parents):
            with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
                limits.append(int((_CGROUPS / controllers / level / name).read_text()))
    return min(limits)
