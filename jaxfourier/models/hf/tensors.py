"""Tensors from safetensors files: one file, or an index with shards."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxfourier.errors import InputError
from jaxfourier.models.hf.repository import Repository

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Tensors:
    """Opening checks every file's header and length. Values are read on demand."""

    def __init__(self, name: str, paths: list[Path]) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118  (not iterable)
                    self._files[key] = path
                    self.shapes[key] = tuple(file.get_slice(key).get_shape())

    def read(self, key: str) -> np.ndarray:
        """The tensor in float32."""
        with _open(self._files[key]) as file:
            if (dtype := file.get_slice(key).get_dtype()) not in FLOAT_TYPES:
                raise InputError(
                    f"{key} of {self._name} is stored as {dtype}. Weights must be one of "
                    f"{', '.join(FLOAT_TYPES)}: use a model that is not quantised."
                )
            tensor = file.get_tensor(key).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"{key} of {self._name} holds NaN or infinity: the file is damaged.")
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"The weights file {path} is truncated or damaged, or is not safetensors ({error}). "
            "Download or copy it again."
        ) from error


def weight_files(repository: Repository) -> list[Path]:
    if single := repository.find("model.safetensors"):
        return [single]
    index = repository.read_json("model.safetensors.index.json")
    if index is None:
        raise InputError(
            f"{repository.name} has no model.safetensors, and no index of shards. Pickled weights "
            "such as pytorch_model.bin are never read, because they can run code. Pick a revision "
            "with safetensors, or save the model again with transformers' save_pretrained."
        )
    if not isinstance(weight_map := index.get("weight_map"), dict):
        raise InputError(f"The shard index of {repository.name} has no weight_map.")
    shards = {name: repository.find(name) for name in sorted(set(map(str, weight_map.values())))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise InputError(
            f"{repository.name} lacks shards that its index names: {', '.join(missing)}. "
            "Download or copy them again."
        )
    return [path for path in shards.values() if path]
