"""A run's analyses, kept in its folder so that no report computes them twice.

The file is NumPy's .npz without pickles: the arrays, and a JSON tree of all else. Reading it makes
only this package's own dataclasses, and calls none of their code.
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

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile)


def arm_digest(run: Run) -> int:
    return storage.files_digest(run.path.parent / name for name in (TOKENIZER, EMBEDDING_FILE))


def key_of(run: Run, steps: Collection[int], names: Collection[str], inputs: object) -> str:
    """Of the checkpoints at `steps`, the analyses' `names`, other `inputs`, and the code."""
    weights = [(step, run.checkpoints.digest(step)) for step in steps]
    parts = run.name, weights, sorted(names), inputs, code_digest()
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(run: Run, key: str) -> RunAnalysis | None:
    """None if there are none, or they are outdated or damaged."""
    if not storage.exists(run.analyses_file):
        return None
    content = io.BytesIO(storage.read_bytes(run.analyses_file))
    try:
        with np.load(content, allow_pickle=False) as arrays:
            is_current = arrays["key"] == key
            return _decoded(json.loads(arrays["tree"].tobytes()), arrays) if is_current else None
    except _UNREADABLE:
        return None


def write(run: Run, key: str, found: RunAnalysis | None) -> None:
    arrays: dict[str, Any] = {"key": np.array(key)}
    try:
        arrays["tree"] = np.frombuffer(json.dumps(_encoded(found, arrays)).encode(), np.uint8)
    except TypeError:  # An added analysis holds something else, so it is computed each time.
        return
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_file(run.analyses_file, content.getvalue())


def _encoded(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := str(len(arrays))] = value
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if dataclasses.is_dataclass(value):
        kind = [type(value).__module__, type(value).__name__]
        return {"class": kind, "fields": _encoded(vars(value), arrays)}
    if isinstance(value, Mapping):
        return {"items": [_encoded(list(item), arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def _decoded(tree: Any, arrays: Any) -> Any:
    match tree:
        case list():
            return [_decoded(item, arrays) for item in tree]
        case {"tuple": items}:
            return tuple(_decoded(items, arrays))
        case {"items": items}:
            return dict(_decoded(items, arrays))
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"class": [module, name], "fields": fields}:
            kind = vars(sys.modules[module])[name]
            if not (module.startswith("jaxfourier.") and dataclasses.is_dataclass(kind)):
                raise TypeError(name)
            made: Any = object.__new__(kind)  # type: ignore[arg-type]
            vars(made).update(_decoded(fields, arrays))
            return made
    return tree
