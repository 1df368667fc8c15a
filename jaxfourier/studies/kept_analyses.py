"""Caches a run's analyses in its folder, so that no report computes them twice.

The finished rows of an ablation table are kept in the same way, in the folder of its report.

Each file is a NumPy .npz file without pickles. It holds the arrays, and a JSON tree of everything
else. Reading it creates only this package's own dataclasses, and runs none of their code.
"""

import dataclasses
import hashlib
import io
import json
import sys
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfourier import storage
from jaxfourier.analyses.causal.ablation_rows import AblationRow
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.table import Inputs
from jaxfourier.provenance import code_digest
from jaxfourier.runs.integrity import EMBEDDING_FILE, TOKENIZER
from jaxfourier.runs.run import Run

_FILE_NAME_DIGITS = 24
_READ_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile)


def arm_digest(run: Run) -> int:
    """Return a checksum of the tokenizer and embedding files of the run's arm."""
    return storage.files_digest(run.path.parent / name for name in (TOKENIZER, EMBEDDING_FILE))


def run_digest(run: Run, steps: Collection[int], inputs: object) -> str:
    """Return a hash of the run's name, its checkpoints at `steps`, and any other `inputs`."""
    return _key_from(run.name, [(step, run.checkpoints.digest(step)) for step in steps], inputs)


def key_of(digest: str, names: Collection[str]) -> str:
    """Return the cache key of these analyses of the run that has this `run_digest`.

    The key also depends on this package's code.
    """
    return _key_from(digest, sorted(names))


def read(run: Run, key: str) -> RunAnalysis | None:
    """Return the cached analyses, or None if they are missing, outdated or damaged."""
    return _read_file(run.analyses_file, key)


def write(run: Run, key: str, found: RunAnalysis | None) -> None:
    """Cache the analyses under this key, unless they hold a value that cannot be stored."""
    _write_file(run.analyses_file, key, found)


class KeptRows:
    """The finished rows of one model's ablation table, in a folder that is named by their key.

    Each group of rows is a file of its own, so saving a group does not rewrite the earlier ones.
    """

    def __init__(self, root: Path, inputs: Inputs) -> None:
        self._key = _rows_key(inputs)
        self._folder = root / self._key[:_FILE_NAME_DIGITS]
        self.rows_added = 0

    def read(self) -> list[AblationRow]:
        """Return the kept rows, without those of any damaged file."""
        names = [name for name in storage.names_in(self._folder) if name.endswith(".npz")]
        groups = storage.map_concurrently(
            lambda name: _read_file(self._folder / name, self._key), names
        )
        return [row for group in groups for row in group or ()]

    def add(self, rows: Sequence[AblationRow]) -> None:
        name = _key_from(*(row.key for row in rows))[:_FILE_NAME_DIGITS]
        _write_file(self._folder / f"{name}.npz", self._key, list(rows))
        self.rows_added += len(rows)


def _rows_key(inputs: Inputs) -> str:
    """Return a hash of everything that a row depends on, apart from its own `key`.

    It covers the weights and the prompts themselves, since a name may stand for others later.
    """
    model, eval_set, filters = inputs.model, inputs.eval_set, inputs.request.filters
    # JAX keeps the host's copy of an array for as long as the array lives, so read a temporary one.
    weights = [
        (name, _array_digest(jax.device_put(weight, may_alias=False)))
        for name, weight in sorted(model.weights_on_one_device.items())
    ]
    ids, token_table = model.index_prompts(eval_set.examples.prompts)
    arrays = ids, *(token_table or ()), eval_set.examples.answers, model.number_classes
    return _key_from(
        model.config,
        weights,
        list(map(_array_digest, arrays)),
        eval_set.preamble,
        model.tokenizer.uses_whole_vocabulary(eval_set.head),
        eval_set.answer_format.scale,
        inputs.spectrum_options,
        filters.position,
        int(filters.controls),
    )


def _array_digest(array: Any) -> tuple[object, ...]:
    values = np.asarray(array)
    return values.dtype.name, values.shape, hashlib.sha256(values.tobytes()).hexdigest()


def _key_from(*dependencies: object) -> str:
    return hashlib.sha256(repr((*dependencies, code_digest())).encode()).hexdigest()


def _read_file(path: Path, key: str) -> Any:
    """Return the value in a file, or None if it is missing or damaged, or has another key."""
    if (content := storage.read_if_present(path)) is None:
        return None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            is_current = arrays["key"] == key
            return _decode(json.loads(arrays["tree"].tobytes()), arrays) if is_current else None
    except _READ_ERRORS:
        return None


def _write_file(path: Path, key: str, value: object) -> None:
    arrays: dict[str, Any] = {"key": np.array(key)}
    try:
        arrays["tree"] = np.frombuffer(json.dumps(_encode(value, arrays)).encode(), np.uint8)
    except TypeError:  # A custom analysis holds an unsupported type, so it is not cached.
        return
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_file(path, content.getvalue())


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Convert a value to a JSON tree. Its arrays go into `arrays`, and the tree names them."""
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := str(len(arrays))] = value
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if dataclasses.is_dataclass(value):
        class_path = [type(value).__module__, type(value).__name__]
        return {"class": class_path, "fields": _encode(vars(value), arrays)}
    if isinstance(value, Mapping):
        return {"items": [_encode(list(item), arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def _decode(tree: Any, arrays: Any) -> Any:
    match tree:
        case list():
            return [_decode(item, arrays) for item in tree]
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"items": items}:
            return dict(_decode(items, arrays))
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"class": [module, name], "fields": fields}:
            result_class = vars(sys.modules[module])[name]
            if not (module.startswith("jaxfourier.") and dataclasses.is_dataclass(result_class)):
                raise TypeError(name)
            instance: Any = object.__new__(result_class)  # type: ignore[arg-type]
            vars(instance).update(_decode(fields, arrays))
            return instance
    return tree
