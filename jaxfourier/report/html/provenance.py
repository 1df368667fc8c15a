"""Reads and writes the provenance file, which lies beside a page and records what made it.

For the report of a run folder, the file also lists the files that belong to the page.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxfourier import storage
from jaxfourier.errors import InputError
from jaxfourier.provenance import provenance
from jaxfourier.studies.pooling import ArmAnalysis


def file_of(page: Path) -> Path:
    return page.parent / f"{page.stem}.provenance.json"


def of_analyses(arms: Sequence[ArmAnalysis]) -> dict[str, Any]:
    """Return the provenance record, with the Hub commit and the prompt templates of each arm."""
    models = {
        arm.name: {
            "hub_commit": arm.first.hub_commit,
            "templates": arm.first.method.get("templates"),
        }
        for arm in arms
    }
    return provenance() | {"arms": models}


def current_key(page: Path, files: list[str]) -> str | None:
    """Return the key that was recorded with the page, or None if its `files` have changed since."""
    with suppress(InputError, KeyError, TypeError):
        record = storage.read_json(file_of(page))
        return record["key"] if record["crc32"] == _digest(page, files) else None
    return None


def left_runs_out(page: Path) -> bool:
    """Return whether the page left out any runs.

    Such runs may have been repaired since, and the summary does not always show that.
    """
    with suppress(InputError, KeyError, TypeError):
        return bool(storage.read_json(file_of(page))["left_out"])
    return False


def record_files(page: Path, files: list[str], earlier: list[str], key: str | None) -> None:
    """Record the page's files and key, and delete the `earlier` files that it no longer has."""
    for name in set(earlier) - set(files):
        storage.remove(page.parent / name)
    listing = {"key": key, "crc32": _digest(page, files), "files": files}
    storage.write_json(file_of(page), storage.read_json(file_of(page)) | listing)


def _digest(page: Path, files: list[str]) -> int:
    return storage.files_digest(page.parent / name for name in files)
