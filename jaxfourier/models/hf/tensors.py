"""Tensors from a model's weights files: one file, or an index with shards."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxfourier.errors import InputError
from jaxfourier.models.hf import torch_files
from jaxfourier.models.hf.repository import Repository, read_json

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
UNQUANTISED = "Use the model that it was made from, in 16 or 32 bits."
# In the order in which transformers looks for them.
_FILES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_NO_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")
# What torch.compile, data parallelism and activation checkpointing put into keys.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|module|_(?:fsdp|checkpoint)_wrapped_module)\.")


class _Place(NamedTuple):
    path: Path
    key: str
    dtype: str
    torch_tensor: Any = None


class Tensors:
    """Opening checks every file's header and length. Values are read on demand."""

    def __init__(self, name: str, paths: list[Path]) -> None:
        self._name = name
        self._places: dict[str, _Place] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            if path.suffix.lower() in torch_files.SUFFIXES:
                for key, tensor in torch_files.read_state_dict(path).items():
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    self._add(_Place(path, key, dtype, tensor), tensor.shape)
                continue
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118  (not iterable)
                    stored = file.get_slice(key)
                    self._add(_Place(path, key, stored.get_dtype()), stored.get_shape())

    def read(self, key: str, dtype: str | None = "float32") -> np.ndarray:
        """With no `dtype`, as it is stored."""
        place = self._places[key]
        if place.dtype not in (*FLOAT_TYPES, *FLOAT_TYPES.values()):
            raise InputError(
                f"{key} of {self._name} is stored as {place.dtype}. Weights must be one of "
                f"{', '.join(FLOAT_TYPES.values())}: use a model that is not quantised."
            )
        if place.torch_tensor is not None:
            tensor = torch_files.as_numpy(place.torch_tensor)
        else:  # Opened anew each time, or the pages that were read would count as memory in use.
            with _open(place.path) as file:
                tensor = file.get_tensor(place.key)
        return cast(tensor, dtype or tensor.dtype.name, f"{key} of {self._name}")

    def _add(self, place: _Place, shape: Any) -> None:
        key = _unwrapped(place.key)
        if key in self._places and (other := self._places[key].key) != place.key:
            raise InputError(f"{self._name} holds one weight twice, as {other} and {place.key}.")
        self._places[key], self.shapes[key] = place, tuple(shape)


def cast(tensor: np.ndarray, dtype: str, label: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = tensor.astype(dtype, copy=False)
        if np.isfinite(converted).all():
            return converted
        if np.isfinite(tensor).all():
            raise InputError(
                f"{label} holds values beyond the range of {dtype}. Use another dtype."
            )
    raise InputError(f"{label} holds NaN or infinity: the file is damaged.")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"The weights file {path} is truncated or damaged, or is not safetensors ({error}). "
            "Download or copy it again."
        ) from error


def stored_keys(repository: Repository) -> list[str]:
    """Without downloading any shard."""
    main = _main_file(repository)
    if main.suffix != ".json":
        return list(Tensors(repository.name, [main]).shapes)
    return list(_weight_map(repository, main))


def weight_files(repository: Repository, only_key: str | None = None) -> list[Path]:
    main = _main_file(repository)
    if main.suffix != ".json":
        return [main]
    files = _weight_map(repository, main).items()
    names = {str(file) for key, file in files if only_key in (None, key)}
    shards = {name: repository.find(name) for name in sorted(names)}
    if missing := [name for name, path in shards.items() if path is None]:
        raise InputError(
            f"{repository.name} lacks shards that its index names: {', '.join(missing)}. "
            "Download or copy them again."
        )
    return [path for path in shards.values() if path]


def hub_weight_filenames(repository: Repository) -> list[str]:
    """Return the names of the files that `weight_files` would download, without downloading them.

    Args:
        repository: A model on the hub.

    Returns:
        The names, or an empty list if the model has no weights files that can be read.

    Raises:
        InputError: If the hub cannot be reached, or refuses access to the model.
    """
    named = repository.config().get("transformers_weights")
    main = next(filter(repository.has, [str(named)] if named else _FILES), None)
    if main and main.endswith(".json") and (index := repository.find(main)):
        return sorted({str(file) for file in _weight_map(repository, index).values()})
    return [main] if main else []


def _main_file(repository: Repository) -> Path:
    """The weights, or the index of their shards."""
    named = repository.config().get("transformers_weights")
    for filename in [str(named)] if named else _FILES:
        if path := repository.find(filename):
            return path
    others = sorted(repository.folder.iterdir()) if repository.folder and not named else []
    if any(path.suffix == ".gguf" for path in others):
        raise InputError(f"{repository.name} has GGUF weights, which are not read. {UNQUANTISED}")
    suffixes = (".safetensors", *torch_files.SUFFIXES)
    others = [it for it in others if it.suffix in suffixes and not _NO_WEIGHTS.match(it.name)]
    if len(others) == 1:
        return others[0]
    found = ", ".join(path.name for path in others)
    raise InputError(
        f"{repository.name} has no {named or ', '.join(_FILES[:-1]) + ' or ' + _FILES[-1]}."
        + f" It has several other weights files: {found}. Keep one." * bool(others)
    )


def _weight_map(repository: Repository, index: Path) -> dict[str, Any]:
    if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
        raise InputError(f"The shard index of {repository.name} has no weight_map.")
    return {_unwrapped(key): file for key, file in weight_map.items()}


def _unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)
