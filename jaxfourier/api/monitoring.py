"""Read a run folder's progress, without importing JAX."""

from typing import Any

from jaxfourier.files import PathLike
from jaxfourier.runs.folder import RunFolder


def status(folder: PathLike) -> dict[str, Any]:
    """A run folder's summary as it stands now. It is safe to call while a sweep runs."""
    return RunFolder(folder).summary()
