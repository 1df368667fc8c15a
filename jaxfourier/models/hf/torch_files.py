"""Reads state dicts from PyTorch files. Only tensors and plain values are ever unpickled."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxfourier.errors import InputError

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# Before this release, a file could run code even under weights_only (CVE-2025-32434).
_MIN_SAFE_VERSION = "2.6"
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict", "module")


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return the PyTorch tensors in a file, by their keys.

    The tensors are memory-mapped if the file's format allows it.
    """
    torch = _import_torch(path)
    try:
        options = {"map_location": "cpu", "mmap": zipfile.is_zipfile(path)}
        content = torch.load(path, weights_only=True, **options)
    except Exception as error:  # A damaged file can raise any kind of exception.
        if isinstance(error, pickle.UnpicklingError) and (
            unsafe_global := re.search(r"GLOBAL (\S+)", str(error))
        ):
            raise InputError(
                f"{path} holds more than tensors ({unsafe_global[1]:.100}). That is never "
                "unpickled, because it could run code. Where you trust the file, save the weights "
                "alone: torch.save(model.state_dict(), FILE)"
            ) from error
        raise InputError(
            f"The weights file {path} is truncated or damaged, or is not from torch.save. "
            "Download or copy it again."
        ) from error

    def is_state_dict(candidate: object) -> bool:
        values = candidate.values() if isinstance(candidate, Mapping) else ()
        return sum(map(torch.is_tensor, values)) > len(values) / 2

    top_level = content if isinstance(content, Mapping) else {}
    nested_keys = [key for key, value in top_level.items() if is_state_dict(value)]
    chosen_keys = [key for key in nested_keys if key in _STATE_DICT_KEYS] or nested_keys
    if len(chosen_keys) > 1 or not (chosen_keys or is_state_dict(top_level)):
        description = (
            f"several state dicts ({', '.join(map(str, chosen_keys))})"
            if chosen_keys
            else "no state dict"
        )
        raise InputError(
            f"{path} holds {description}. Save one: torch.save(model.state_dict(), FILE)"
        )
    tensors = top_level[chosen_keys[0]] if chosen_keys else top_level
    return {str(key): tensor for key, tensor in tensors.items() if torch.is_tensor(tensor)}


def as_numpy(tensor: Any) -> np.ndarray:
    import torch

    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
    return tensor.numpy().copy()


def _import_torch(path: Path) -> Any:
    advice = 'Install the extra, in jaxfourier\'s folder: pip install ".[torch]"'
    try:
        import torch
    except ImportError as error:
        raise InputError(f"{path} is a PyTorch file, which needs PyTorch. {advice}") from error
    # torch.__version__ is a string subclass that compares as a version.
    if torch.__version__ < _MIN_SAFE_VERSION:
        raise InputError(
            f"{path} is read safely only by PyTorch {_MIN_SAFE_VERSION} or later. {advice}"
        )
    return torch
