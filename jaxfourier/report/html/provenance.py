"""The file beside a page that says what made it, and for a run folder, which files are its own."""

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
    models = {
        arm.name: {
            "hub_commit": arm.first.hub_commit,
            "templates": arm.first.method.get("templates"),
        }
        for arm in arms
    }
    return provenance() | {"arms": models}


def current_key(page: Path, files: list[str]) -> str | None:
    """Return the key of what the page's `files` show, if none of them has changed since."""
    with suppress(InputError, KeyError, TypeError):
        record = storage.read_json(file_of(page))
        return record["key"] if record["crc32"] == _digest(page, files) else None
    return None


def left_runs_out(page: Path) -> bool:
    """They may have been mended since, which the summary does not always show."""
    with suppress(InputError, KeyError, TypeError):
        return bool(storage.read_json(file_of(page))["left_out"])
    return False


def record_files(page: Path, files: list[str], earlier: list[str], key: str | None) -> None:
    """Deletes the `earlier` files that the page no longer has."""
    for name in set(earlier) - set(files):
        storage.remove(page.parent / name)
    listing = {"key": key, "crc32": _digest(page, files), "files": files}
    storage.write_json(file_of(page), storage.read_json(file_of(page)) | listing)


def _digest(page: Path, files: list[str]) -> int:
    return storage.files_digest(page.parent / name for name in files)
