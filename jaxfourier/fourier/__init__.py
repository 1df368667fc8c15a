"""Fourier kernels. They work under `jit`, `grad` and `vmap`, and know nothing of models."""

from jaxfourier.fourier.kernels import dft, dft2, idft, keep, remove
from jaxfourier.fourier.projection import projection_filter, projector
from jaxfourier.fourier.transform import spectrum

__all__ = ["dft", "dft2", "idft", "keep", "projection_filter", "projector", "remove", "spectrum"]
