"""The devices that a study is laid out for: those present, or those that a name describes."""

import re
from dataclasses import dataclass

import jax
import psutil

from jaxfourier import cluster
from jaxfourier.errors import InputError
from jaxfourier.settings import MAX_DEVICES

GB = 10**9
# The rest is left to the runtime and to the estimate's error.
_USABLE = 0.9

# A TPU's memory in GB, how many of the cores in its name make a device, and a pod host's devices.
_TPUS = {
    "v2": (8, 1, 8),
    "v3": (16, 1, 8),
    "v4": (32, 2, 4),
    "v5e": (16, 1, 4),
    "v5p": (95, 2, 4),
    "v6e": (32, 1, 4),
}
_GPUS = {"t4": 16, "v100": 16, "l4": 24, "a100": 40, "a100-80gb": 80, "h100": 80, "h200": 141}
# What JAX takes of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_GPU_SHARE = 0.75


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    count: int
    processes: int
    memory_bytes: int
    """What training may use of one device. CPU devices share their host's."""

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


def present_hardware() -> Hardware:
    device, count = jax.local_devices()[0], jax.device_count()
    limit = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    memory = int(_USABLE * min(cluster.each(lambda: limit)))
    name = f"{count} x {device.device_kind}"
    return Hardware(name, device.platform, count, jax.process_count(), memory)


def named_hardware(name: str) -> Hardware:
    """From a name such as v5e-8, 8xh100 or 4x24GB."""
    text = re.sub(r"\s", "", str(name).lower()).replace("v5litepod", "v5e").replace("×", "x")
    if found := re.fullmatch(r"(?:(\d{1,6})x)?(.+)", text):
        count, kind = int(found[1] or 1), found[2].removesuffix("-40gb")
        if not found[1] and (counted := re.fullmatch(r"(v\d\w?)-(\d{1,6})", kind)):
            kind, count = counted[1], int(counted[2])
        size = re.fullmatch(r"([1-9]\d{0,3})gb", kind)
        if not 0 < count <= MAX_DEVICES:
            raise InputError(f"The device count must be in 1..{MAX_DEVICES:,}; got {name!r}.")
        if kind in _TPUS:
            memory, cores, per_host = _TPUS[kind]
            count, spare = (count, 0) if found[1] else divmod(count, cores)
            if spare or (count != 1 and count % 4):
                raise InputError(f"A TPU's device count is 1 or a multiple of 4, unlike {name!r}.")
            hosts = 1 if cores == 1 and count <= 8 else max(1, count // per_host)
            return Hardware(name, "tpu", count, hosts, int(_USABLE * memory * GB))
        if kind in _GPUS or size:
            memory = int(size[1]) if size else _GPUS[kind]
            return Hardware(name, "gpu", count, 1, int(_USABLE * _GPU_SHARE * memory * GB))
    raise InputError(
        f"Unknown devices {name!r:.80}. Name a TPU as in v5e-8 ({', '.join(_TPUS)}), GPUs as in "
        f"8xh100 ({', '.join(_GPUS)}), or any GPUs by their memory, as in 4x24GB."
    )
