"""The progress of a run folder. This module does not import JAX."""

from typing import Any

from jaxfourier.runs.folder import RunFolder
from jaxfourier.storage import PathLike


def status(folder: PathLike) -> dict[str, Any]:
    """Return the current summary of a run folder. It is safe to call while a sweep runs.

    Args:
        folder: The run folder.

    Returns:
        A dictionary whose "runs" have an entry for each run, with its "arm", "seed", "status",
        "step", "total_steps" and scores. The status is "pending", "unfinished", "finished",
        "failed" or "damaged".

    Raises:
        InputError: If `folder` is not a run folder.

    >>> status("runs/smoke")["runs"][0]["status"]
    'finished'
    """
    return RunFolder(folder).summary()
