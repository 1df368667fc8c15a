"""Caches a run's analyses in its folder, so that no report computes them twice.

The file is a NumPy .npz file without pickles. It holds the arrays, and a JSON tree of everything
else. Reading it creates only this package's own dataclasses, and runs none of their code.
"""

import dataclasses
import hashlib
import io
import json
import sys
import zipfile
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxfourier import storage
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.provenance import code_digest
from jaxfourier.runs.integrity import EMBEDDING_FILE, TOKENIZER
from jaxfourier.runs.run import Run

_READ_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile)


def arm_digest(run: Run) -> int:
    """Return a checksum of the tokenizer and embedding files of the run's arm."""
    return storage.files_digest(run.path.parent / name for name in (TOKENIZER, EMBEDDING_FILE))


def key_of(run: Run, steps: Collection[int], names: Collection[str], inputs: object) -> str:
    """Return the cache key of a run's analyses.

    The key is a hash of the run's name, its checkpoints at `steps`, the `names` of the analyses,
    any other `inputs`, and this package's code.
    """
    weight_digests = [(step, run.checkpoints.digest(step)) for step in steps]
    dependencies = run.name, weight_digests, sorted(names), inputs, code_digest()
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()


def read(run: Run, key: str) -> RunAnalysis | None:
    """Return the cached analyses, or None if they are missing, outdated or damaged."""
    if not storage.exists(run.analyses_file):
        return None
    content = io.BytesIO(storage.read_bytes(run.analyses_file))
    try:
        with np.load(content, allow_pickle=False) as arrays:
            is_current = arrays["key"] == key
            return _decode(json.loads(arrays["tree"].tobytes()), arrays) if is_current else None
    except _READ_ERRORS:
        return None


def write(run: Run, key: str, found: RunAnalysis | None) -> None:
    """Cache the analyses under this key, unless they hold a value that cannot be stored."""
    arrays: dict[str, Any] = {"key": np.array(key)}
    try:
        arrays["tree"] = np.frombuffer(json.dumps(_encode(found, arrays)).encode(), np.uint8)
    except TypeError:  # A custom analysis holds an unsupported type, so it is not cached.
        return
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_file(run.analyses_file, content.getvalue())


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
