"""Lets several processes work together. No other package uses JAX's private modules."""

from jaxfourier.distributed.accelerators import installed_accelerator as installed_accelerator
from jaxfourier.distributed.agreement import *  # noqa: F403
from jaxfourier.distributed.joining import join as join
