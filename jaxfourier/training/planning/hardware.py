"""Describes the devices that a study is planned for: those present, or those given by a name."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxfourier import distributed
from jaxfourier.config.settings import MAX_DEVICES, PrecisionName
from jaxfourier.errors import InputError
from jaxfourier.memory import GB, device_memory_bytes

# The share of memory that training may use. The rest allows for the runtime and estimation errors.
_USABLE_MEMORY_SHARE = 0.9


class Speed(NamedTuple):
    """One device's peak rates of dense matrix multiplication and memory, from its data sheet."""

    float32_teraflops: float
    tensorfloat32_teraflops: float
    bfloat16_teraflops: float
    gigabytes_per_second: float

    def flops(self, precision: PrecisionName) -> float:
        rates = {"float32": self.float32_teraflops, "tensorfloat32": self.tensorfloat32_teraflops}
        return 1e12 * rates.get(precision, self.bfloat16_teraflops)


def _tpu_speed(teraflops: float, gigabytes_per_second: float) -> Speed:
    """Return a TPU's rates.

    It needs six bfloat16 passes for float32, and three in place of TF32.
    """
    return Speed(teraflops / 6, teraflops / 3, teraflops, gigabytes_per_second)


# For each kind: its memory in GB, a pattern for its name in JAX, and its speed. The speed of a GPU
# is that of its fastest variant.
_KINDS = {
    "v2": (8, "TPU v2", _tpu_speed(23, 350)),
    "v3": (16, "TPU v3", _tpu_speed(61.5, 450)),
    "v4": (32, "TPU v4$", _tpu_speed(275, 1_200)),
    "v5e": (16, "TPU v5( lite|e)", _tpu_speed(197, 819)),
    "v5p": (95, "TPU v5p?$", _tpu_speed(459, 2_765)),
    "v6e": (32, "TPU v6( lite|e)", _tpu_speed(918, 1_640)),
    "t4": (16, r"\bT4\b", Speed(8.1, 8.1, 8.1, 320)),
    "v100": (16, r"\bV100\b", Speed(15.7, 15.7, 15.7, 900)),
    "l4": (24, r"\bL4\b", Speed(30.3, 60, 121, 300)),
    "a100": (40, r"\bA100\b.*40GB", Speed(19.5, 156, 312, 1_555)),
    "a100-80gb": (80, r"\bA100\b.*80GB", Speed(19.5, 156, 312, 2_039)),
    "h100": (80, r"\bH100\b(?! NVL)", Speed(67, 495, 989, 3_350)),
    "h200": (141, r"\bH200\b", Speed(67, 495, 989, 4_800)),
}
# For each TPU: how many of the cores in its name make one device, and the devices of a pod's host.
_TPUS = {"v2": (1, 8), "v3": (1, 8), "v4": (2, 4), "v5e": (1, 4), "v5p": (2, 4), "v6e": (1, 4)}
_GPUS = [kind for kind in _KINDS if kind not in _TPUS]
# The share of a GPU's memory that JAX takes, unless XLA_PYTHON_CLIENT_MEM_FRACTION changes it.
_GPU_SHARE = 0.75

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    count: int
    processes: int
    memory_bytes: int
    """The memory that training may use on one device. CPU devices share that of their host."""
    speed: Speed | None = None

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


def present_hardware() -> Hardware:
    device = jax.local_devices()[0]
    count = jax.device_count()
    limit = device_memory_bytes(device)
    memory = int(_USABLE_MEMORY_SHARE * min(distributed.each(lambda: limit)))
    name = f"{count} x {device.device_kind}"
    speeds = (speed for _, kind, speed in _KINDS.values() if re.search(kind, device.device_kind))
    speed = next(speeds, None)
    return Hardware(name, device.platform, count, distributed.process_count(), memory, speed)


def announce(hardware: Hardware, precisions: Sequence[PrecisionName]) -> None:
    """Log the devices and precisions of a sweep, and warn if an accelerator would stand idle."""
    processes = f" in {hardware.processes} processes" if hardware.processes > 1 else ""
    names = ", ".join(dict.fromkeys(precisions))
    logger.info("Devices: %s%s. Precision: %s.", hardware.name, processes, names)
    if not hardware.is_cpu:
        return
    if "tensorfloat32" in precisions:
        logger.warning(
            'A CPU has no "tensorfloat32" matrix multiplications, so they are float32 here.'
        )
    if kind := distributed.installed_accelerator():
        logger.warning(
            "Warning: this machine has a %s, but the sweep runs on its CPU. %s",
            kind,
            _how_to_use(kind),
        )


def _how_to_use(accelerator: str) -> str:
    if (jax.config.values["jax_platforms"] or "").startswith("cpu"):
        return "JAX_PLATFORMS chooses the CPU: unset it."
    if accelerator == "TPU":
        return "Install jaxfourier with the extra `tpu`."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides the GPU: unset it."
    return "Install jaxfourier with the extra `cuda` or `cuda13`, and check `nvidia-smi`."


def named_hardware(name: str) -> Hardware:
    """Return the hardware that a name such as v5e-8, 8xh100 or 4x24GB describes."""
    text = re.sub(r"\s", "", str(name).lower()).replace("v5litepod", "v5e").replace("×", "x")
    if match := re.fullmatch(r"(?:(\d{1,6})x)?(.+)", text):
        count, kind = int(match[1] or 1), match[2].removesuffix("-40gb")
        if not match[1] and (tpu_match := re.fullmatch(r"(v\d\w?)-(\d{1,6})", kind)):
            kind, count = tpu_match[1], int(tpu_match[2])
        size = re.fullmatch(r"([1-9]\d{0,3})gb", kind)
        if not 0 < count <= MAX_DEVICES:
            raise InputError(f"The device count must be in 1..{MAX_DEVICES:,}; got {name!r}.")
        memory, _, speed = _KINDS.get(kind, (int(size[1]) if size else 0, "", None))
        if kind in _TPUS:
            cores, per_host = _TPUS[kind]
            count, spare = (count, 0) if match[1] else divmod(count, cores)
            if spare or (count != 1 and count % 4):
                raise InputError(f"A TPU's device count is 1 or a multiple of 4, unlike {name!r}.")
            hosts = 1 if cores == 1 and count <= 8 else max(1, count // per_host)
            return Hardware(
                name, "tpu", count, hosts, int(_USABLE_MEMORY_SHARE * memory * GB), speed
            )
        if memory:
            return Hardware(
                name, "gpu", count, 1, int(_USABLE_MEMORY_SHARE * _GPU_SHARE * memory * GB), speed
            )
    raise InputError(
        f"Unknown devices {name!r:.80}. Name a TPU as in v5e-8 ({', '.join(_TPUS)}), GPUs as in "
        f"8xh100 ({', '.join(_GPUS)}), or any GPUs by their memory, as in 4x24GB."
    )
