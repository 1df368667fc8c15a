"""Moves a checkpoint's files between a local staging folder and their place in the run folder."""

from collections.abc import Iterable
from pathlib import Path

from jaxfourier import storage

_FILES_AT_ONCE = 8


def remote_file_sizes(folder: Path) -> dict[str, int]:
    """Return the bytes of every file below a folder in a bucket, by its relative path."""
    prefix = f"{str(folder).removeprefix('gs://')}/"
    with storage.reaching(folder):
        listing = storage.bucket_client().find(str(folder), detail=True)
    names = (name for name in listing if name.startswith(prefix) and not name.endswith("/"))
    return {name.removeprefix(prefix): int(listing[name]["size"]) for name in names}


def download(folder: Path, names: Iterable[str], destination: Path) -> None:
    """Copy these files from a folder in a bucket to a local folder."""

    def copy(name: str) -> None:
        content = storage.read_if_present(folder / name)
        if content is not None:  # It may have been pruned.
            with storage.reaching(folder / name):
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (destination / name).write_bytes(content)

    # An object's name may hold anything, and must not lead out of the destination.
    safe_names = (
        name
        for name in names
        if (destination / name).resolve().is_relative_to(destination.resolve())
    )
    list(storage.map_concurrently(copy, safe_names, _FILES_AT_ONCE))


def move_files(source: Path, destination: Path) -> None:
    """Move all files below a local folder to a bucket, or to another folder on the same disk.

    They are moved one by one, since a mounted bucket cannot rename a folder.
    """
    files = [file for file in source.rglob("*") if file.is_file()]
    targets = {file: destination / file.relative_to(source).as_posix() for file in files}

    def upload(file: Path) -> None:
        storage.write_file(targets[file], file.read_bytes())

    if storage.is_remote(destination):
        list(storage.map_concurrently(upload, files, _FILES_AT_ONCE))
        return
    for file, target in targets.items():
        with storage.writing(destination):
            storage.flush(file)
            storage.make_folder(target.parent)
            file.replace(target)
    with storage.writing(destination):
        for folder in {target.parent for target in targets.values()}:
            storage.flush(folder)
