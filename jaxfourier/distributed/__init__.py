"""Several processes as one. No other code touches JAX's private modules."""

from jaxfourier.distributed.accelerators import installed_accelerator as installed_accelerator
from jaxfourier.distributed.agreement import *  # noqa: F403
from jaxfourier.distributed.joining import join as join
