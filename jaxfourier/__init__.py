"""Study how transformers do arithmetic with Fourier features.

The names in `__all__` are the public API, and every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxfourier.errors import InputError, Interrupted, LaunchError, StorageError
from jaxfourier.version import __version__

if TYPE_CHECKING:
    from jaxfourier import fourier
    from jaxfourier.api.analysing import ablate, analyze, circuit
    from jaxfourier.api.answer_files import file_errors
    from jaxfourier.api.arrays import (
        answer_errors,
        examples,
        filtered_logits,
        head_spectra,
        helix,
        logit_lens,
        module_logits,
        module_spectra,
        number_clusters,
        patching,
        probes,
        reconstruct_logits,
        steering,
    )
    from jaxfourier.api.asking import ask
    from jaxfourier.api.exporting import export
    from jaxfourier.api.launching import launch
    from jaxfourier.api.loading import load
    from jaxfourier.api.monitoring import status
    from jaxfourier.api.planning import plan
    from jaxfourier.api.spectra import embeddings
    from jaxfourier.api.sweeping import rebuild_report, sweep
    from jaxfourier.models.subject import Subject
    from jaxfourier.tasks.custom import custom_task

__all__ = [
    "InputError",
    "Interrupted",
    "LaunchError",
    "StorageError",
    "Subject",
    "__version__",
    "ablate",
    "analyze",
    "answer_errors",
    "ask",
    "circuit",
    "custom_task",
    "embeddings",
    "examples",
    "export",
    "file_errors",
    "filtered_logits",
    "fourier",
    "head_spectra",
    "helix",
    "launch",
    "load",
    "logit_lens",
    "module_logits",
    "module_spectra",
    "number_clusters",
    "patching",
    "plan",
    "probes",
    "rebuild_report",
    "reconstruct_logits",
    "status",
    "steering",
    "sweep",
]

# JAX takes seconds to import, which `jaxfourier --help` should not wait for.
_LAZY_HOMES = {
    "Subject": "models.subject",
    "ablate": "api.analysing",
    "analyze": "api.analysing",
    "answer_errors": "api.arrays",
    "ask": "api.asking",
    "circuit": "api.analysing",
    "custom_task": "tasks.custom",
    "embeddings": "api.spectra",
    "examples": "api.arrays",
    "export": "api.exporting",
    "file_errors": "api.answer_files",
    "filtered_logits": "api.arrays",
    "head_spectra": "api.arrays",
    "helix": "api.arrays",
    "launch": "api.launching",
    "load": "api.loading",
    "logit_lens": "api.arrays",
    "module_logits": "api.arrays",
    "module_spectra": "api.arrays",
    "number_clusters": "api.arrays",
    "patching": "api.arrays",
    "plan": "api.planning",
    "probes": "api.arrays",
    "rebuild_report": "api.sweeping",
    "reconstruct_logits": "api.arrays",
    "status": "api.monitoring",
    "steering": "api.arrays",
    "sweep": "api.sweeping",
}


def __getattr__(name: str) -> Any:
    if name == "fourier":
        return importlib.import_module("jaxfourier.fourier")
    if name in _LAZY_HOMES:
        return getattr(importlib.import_module(f"jaxfourier.{_LAZY_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxfourier' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
