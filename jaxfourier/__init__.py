"""Study how transformers do arithmetic with Fourier features.

The names in `__all__` are the public API, and every other module is private. In the examples,
`subject` is `load("runs/smoke/scratch/seed-0")`, after `sweep("smoke", "runs/smoke")`.
"""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING, Any

from jaxfourier.errors import InputError, Interrupted, LaunchError, StorageError
from jaxfourier.version import __version__

if TYPE_CHECKING:
    from jaxfourier import fourier
    from jaxfourier.api.analysing import ablate, analyze, circuit
    from jaxfourier.api.answer_files import file_errors
    from jaxfourier.api.arrays import *  # noqa: F403
    from jaxfourier.api.asking import ask
    from jaxfourier.api.circuits import *  # noqa: F403
    from jaxfourier.api.comparing import compare
    from jaxfourier.api.datasets import dataset
    from jaxfourier.api.exploring import explore
    from jaxfourier.api.exporting import export
    from jaxfourier.api.launching import launch
    from jaxfourier.api.loading import load
    from jaxfourier.api.monitoring import status
    from jaxfourier.api.planning import plan
    from jaxfourier.api.plotting import plot
    from jaxfourier.api.problem_sets import examples, problems
    from jaxfourier.api.spectra import embeddings
    from jaxfourier.api.sweeping import rebuild_report, sweep
    from jaxfourier.api.tables import metrics, results
    from jaxfourier.inference.subject import Subject
    from jaxfourier.models.config import TransformerConfig
    from jaxfourier.models.transformer import Transformer
    from jaxfourier.report.explorer.page import Explorer
    from jaxfourier.tasks.custom import custom_task
    from jaxfourier.tasks.problems import Problems

__all__ = [  # noqa: RUF022
    "InputError", "Interrupted", "LaunchError", "StorageError", "Subject", "__version__", "fourier",
    "Transformer", "TransformerConfig", "dataset", "problems", "Problems",
    "sweep", "plan", "launch", "status", "rebuild_report", "custom_task", "load", "export",
    "analyze", "ablate", "circuit", "embeddings", "ask", "file_errors", "examples",
    "logit_lens", "module_spectra", "head_spectra", "answer_errors", "probes", "patching", "helix",
    "steering", "module_logits", "reconstruct_logits", "number_clusters", "filtered_logits",
    "neurons", "answer_helix", "accuracy_plane", "operand_grid", "digit_probes", "place_accuracy",
    "group_accuracy",
    "attention_patterns", "logit_attribution", "head_patching", "head_ablation", "path_patching",
    "edge_attribution", "das",
    "metrics", "results", "compare", "plot", "explore", "Explorer",
]  # fmt: skip

# JAX takes seconds to import, which `jaxfourier --help` should not wait for.
_HOMES = {
    "api.analysing": "ablate analyze circuit",
    "api.answer_files": "file_errors",
    "api.arrays": "answer_errors filtered_logits head_spectra helix logit_lens patching "
    "module_logits module_spectra number_clusters probes reconstruct_logits steering neurons "
    "answer_helix accuracy_plane operand_grid digit_probes place_accuracy group_accuracy",
    "api.asking": "ask",
    "api.circuits": "attention_patterns logit_attribution head_patching head_ablation "
    "path_patching edge_attribution das",
    "api.comparing": "compare",
    "api.datasets": "dataset",
    "api.exploring": "explore",
    "api.exporting": "export",
    "api.launching": "launch",
    "api.loading": "load",
    "api.monitoring": "status",
    "api.planning": "plan",
    "api.plotting": "plot",
    "api.problem_sets": "examples problems",
    "api.tables": "metrics results",
    "api.spectra": "embeddings",
    "api.sweeping": "rebuild_report sweep",
    "inference.subject": "Subject",
    "models.config": "TransformerConfig",
    "models.transformer": "Transformer",
    "report.explorer.page": "Explorer",
    "tasks.custom": "custom_task",
    "tasks.problems": "Problems",
}


def __getattr__(name: str) -> Any:
    if name == "fourier":
        return importlib.import_module("jaxfourier.fourier")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"jaxfourier.{home}"), name)
    raise AttributeError(f"module 'jaxfourier' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
