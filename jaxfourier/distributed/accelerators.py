"""Detects which accelerator this machine has, whether or not JAX can use it."""

from jax._src import hardware_utils


def installed_accelerator() -> str | None:
    """Return "GPU", "TPU" or None, from the machine's device files. It starts no device."""
    if hardware_utils.has_visible_nvidia_gpu():
        return "GPU"
    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return "TPU" if chips else None
