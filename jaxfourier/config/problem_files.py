"""Finds the files of a task's problems, and the copies of them that a run folder keeps.

A study records the digest of each file. A copy is named by its digest and checked against it, so
any copy will do, whichever folder it is in.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from jaxfourier import storage
from jaxfourier.config.settings import Arm, FileDigests, FileSettings, TaskSettings
from jaxfourier.config.study import Study
from jaxfourier.errors import InputError

COPIES = "_problems"
"""The subfolder with the copies. No arm can have this name."""
MAX_FILE_BYTES = 512 * 10**6
_DIGEST_LENGTH = 24

_folders_with_copy: dict[str, list[Path]] = {}


def read_file(name: storage.PathLike) -> bytes:
    """Return the content of a file of problems, unless it is too large."""
    path = storage.locate(name)
    if not storage.exists(path):
        raise InputError(f"There is no file {name}.")
    if path.is_dir():
        raise InputError(f"{name} is a folder. Name a file of problems.")
    with storage.reaching(path), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
    return content


def content_of(name: str, digest: str | None) -> bytes:
    """Return a file's content as it was when it had this digest, or without one as it is now."""
    if digest is None:
        return read_file(name)
    copies = [folder / COPIES / digest for folder in _folders_with_copy.get(digest, ())]
    for path in filter(storage.exists, [*copies, storage.locate(name)]):
        if _digest_of(content := read_file(path)) == digest:
            return content
    raise InputError(
        f"The problems of {name} are missing or have changed, and so has the run folder's copy, "
        f"{COPIES}/{digest}. Restore one of the two."
    )


def look_for_copies_in(folder: Path, tasks: Iterable[TaskSettings]) -> None:
    """Note that this folder may have copies of these tasks' files."""
    for task in tasks:
        for digest in _files_by_digest(task):
            if folder not in (folders := _folders_with_copy.setdefault(digest, [])):
                folders.insert(0, folder)


def copies_of(tasks: Iterable[TaskSettings]) -> dict[str, bytes]:
    """Return the content of each file that can be found, by the relative path of its copy."""
    names = {digest: name for task in tasks for digest, name in _files_by_digest(task).items()}
    copies = {}
    for digest, name in names.items():
        try:
            copies[f"{COPIES}/{digest}"] = content_of(name, digest)
        except InputError:  # Whatever needs those problems says that they are missing.
            continue
    return copies


def with_file_digests(study: Study, study_folder: Path | None) -> Study:
    """Return the study with the digest of each file that exists.

    A relative path is tried in the working directory, and then in the study file's folder.

    Raises:
        InputError: If the study already has a file's digest, and the file has changed since.
    """
    known_digests: dict[str, str] = {}

    def resolved(task: TaskSettings) -> TaskSettings:
        assert task.files
        names = {split: _found(name, study_folder) for split, name in task.files.by_split.items()}
        digests = task.file_digests.by_split if task.file_digests else {}
        for split, name in names.items():
            if storage.exists(storage.locate(name)):
                if name not in known_digests:
                    known_digests[name] = _digest_of(read_file(name))
                if digests.setdefault(split, known_digests[name]) != known_digests[name]:
                    raise InputError(
                        f"{name} has changed since task.file_digests was recorded. To go on with "
                        "the run folder's copy, restore the file or move it away. To train on it "
                        "as it is now, remove task.file_digests, and choose another --out."
                    )
        return _with_files(task, names, digests)

    arms = {
        name: _with_task(arm, resolved(arm.task)) if arm.task.files else arm
        for name, arm in study.arms.items()
    }
    if study_folder:
        look_for_copies_in(study_folder, (arm.task for arm in arms.values()))
    return replace(study, arms=arms)


def with_digests_of(arm: Arm, begun_arms: Iterable[Arm]) -> Arm:
    """Give each of an arm's missing files the digest that it had when a run was begun."""
    if not arm.task.files:
        return arm
    names = arm.task.files.by_split
    digests = arm.task.file_digests.by_split if arm.task.file_digests else {}
    for begun in begun_arms:
        for digest, begun_name in _files_by_digest(begun.task).items():
            for split, name in names.items():
                # The begun arm may have found a relative path beside its study file.
                if f"/{begun_name}".endswith(f"/{name}") or begun_name == name:
                    digests.setdefault(split, digest)
    return _with_task(arm, _with_files(arm.task, names, digests))


def _files_by_digest(task: TaskSettings) -> dict[str, str]:
    if not (task.files and task.file_digests):
        return {}
    names = task.files.by_split
    return {digest: names[split] for split, digest in task.file_digests.by_split.items()}


def _found(name: str, study_folder: Path | None) -> str:
    if study_folder and "://" not in name and not storage.exists(storage.locate(name)):
        return str(study_folder / name) if storage.exists(study_folder / name) else name
    return name


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _with_files(
    task: TaskSettings, names: Mapping[str, str], digests: Mapping[str, str]
) -> TaskSettings:
    changes = {"files": FileSettings(**names), "file_digests": FileDigests(**digests)}
    return task.model_copy(update=changes)


def _with_task(arm: Arm, task: TaskSettings) -> Arm:
    return arm.model_copy(update={"task": task})
