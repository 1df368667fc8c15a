"""Reads tensors from a model's weights files, which are one file or an index with shards."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxfourier.errors import InputError
from jaxfourier.models.hf import torch_files
from jaxfourier.models.hf.repository import Repository, read_json

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
UNQUANTISED = "Use the model that it was made from, in 16 or 32 bits."
# These are in the order in which transformers looks for them.
_WEIGHTS_FILENAMES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_TRAINER_STATE_FILES = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")
# torch.compile, data parallelism and activation checkpointing put these prefixes into keys.
_WRAPPER_PREFIXES = re.compile(
    r"(?<![^.])(?:_orig_mod|module|_(?:fsdp|checkpoint)_wrapped_module)\."
)


class _TensorLocation(NamedTuple):
    path: Path
    key: str
    dtype: str
    torch_tensor: Any = None


class Tensors:
    """The tensors in a model's weights files.

    The constructor checks the header and the length of every file. Values are read on demand.
    """

    def __init__(self, name: str, paths: list[Path]) -> None:
        self._name = name
        self._locations: dict[str, _TensorLocation] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            if path.suffix.lower() in torch_files.SUFFIXES:
                for key, tensor in torch_files.read_state_dict(path).items():
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    self._add(_TensorLocation(path, key, dtype, tensor), tensor.shape)
                continue
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118  (not iterable)
                    stored = file.get_slice(key)
                    self._add(_TensorLocation(path, key, stored.get_dtype()), stored.get_shape())

    def read(self, key: str, dtype: str | None = "float32") -> np.ndarray:
        """Return one tensor in `dtype`. If `dtype` is None, the tensor keeps its stored dtype."""
        location = self._locations[key]
        if location.dtype not in (*FLOAT_TYPES, *FLOAT_TYPES.values()):
            raise InputError(
                f"{key} of {self._name} is stored as {location.dtype}. Weights must be one of "
                f"{', '.join(FLOAT_TYPES.values())}: use a model that is not quantised."
            )
        if location.torch_tensor is not None:
            tensor = torch_files.as_numpy(location.torch_tensor)
        else:
            # Reopen the file each time, or the pages that were read would count as memory in use.
            with _open(location.path) as file:
                tensor = file.get_tensor(location.key)
        return cast(tensor, dtype or tensor.dtype.name, f"{key} of {self._name}")

    def _add(self, location: _TensorLocation, shape: Any) -> None:
        key = _strip_wrappers(location.key)
        if key in self._locations and (other_key := self._locations[key].key) != location.key:
            raise InputError(
                f"{self._name} holds one weight twice, as {other_key} and {location.key}."
            )
        self._locations[key] = location
        self.shapes[key] = tuple(shape)


def cast(tensor: np.ndarray, dtype: str, label: str) -> np.ndarray:
    """Convert a tensor to `dtype`. Raise an InputError if any value is then not finite."""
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
    """Return the keys of the model's tensors. For a sharded model, only the index is downloaded."""
    main = _main_file(repository)
    if main.suffix != ".json":
        return list(Tensors(repository.name, [main]).shapes)
    return list(_weight_map(repository, main))


def weight_files(repository: Repository, only_key: str | None = None) -> list[Path]:
    """Return the local paths of the model's weights files, and download them if necessary.

    For a sharded model, `only_key` selects the one shard that holds that tensor.
    """
    main = _main_file(repository)
    if main.suffix != ".json":
        return [main]
    weight_map = _weight_map(repository, main).items()
    names = {str(file) for key, file in weight_map if only_key in (None, key)}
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
    configured_name = repository.config().get("transformers_weights")
    filenames = [str(configured_name)] if configured_name else _WEIGHTS_FILENAMES
    main = next(filter(repository.has, filenames), None)
    if main and main.endswith(".json") and (index := repository.find(main)):
        return sorted({str(file) for file in _weight_map(repository, index).values()})
    return [main] if main else []


def _main_file(repository: Repository) -> Path:
    """Return the path of the single weights file, or of the index of the shards."""
    configured_name = repository.config().get("transformers_weights")
    for filename in [str(configured_name)] if configured_name else _WEIGHTS_FILENAMES:
        if path := repository.find(filename):
            return path
    candidates = (
        sorted(repository.folder.iterdir()) if repository.folder and not configured_name else []
    )
    if any(path.suffix == ".gguf" for path in candidates):
        raise InputError(f"{repository.name} has GGUF weights, which are not read. {UNQUANTISED}")
    suffixes = (".safetensors", *torch_files.SUFFIXES)
    candidates = [
        path
        for path in candidates
        if path.suffix in suffixes and not _TRAINER_STATE_FILES.match(path.name)
    ]
    if len(candidates) == 1:
        return candidates[0]
    expected = (
        configured_name or ", ".join(_WEIGHTS_FILENAMES[:-1]) + " or " + _WEIGHTS_FILENAMES[-1]
    )
    message = f"{repository.name} has no {expected}."
    if candidates:
        candidate_names = ", ".join(path.name for path in candidates)
        message += f" It has several other weights files: {candidate_names}. Keep one."
    raise InputError(message)


def _weight_map(repository: Repository, index: Path) -> dict[str, Any]:
    if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
        raise InputError(f"The shard index of {repository.name} has no weight_map.")
    return {_strip_wrappers(key): file for key, file in weight_map.items()}


def _strip_wrappers(key: str) -> str:
    return _WRAPPER_PREFIXES.sub("", key)
