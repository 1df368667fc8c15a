"""Joins the files of `task.files` into one set of problems with three splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxfourier.config.problem_files import content_of
from jaxfourier.config.settings import DEFAULT_SEPARATOR, SplitSettings, TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.files.columns import ColumnNames, answer_column, require_size, with_classes
from jaxfourier.tasks.files.overlap import Overlap, find_overlap, groups_of
from jaxfourier.tasks.files.reading import parse_file
from jaxfourier.tasks.problems import SPLITS, Origins, Problems, is_whole
from jaxfourier.tasks.splits import share_of


class TaskFiles(NamedTuple):
    """The problems of a task's files, and what they have in common."""

    problems: Problems
    overlap: Overlap
    is_leaked: np.ndarray
    """Whether each problem is outside the training file, but is there too or has its mirror."""


def task_files(task: TaskSettings) -> TaskFiles:
    """Read, check and split the task's files."""
    assert task.files
    keys = {"files", "file_digests", "columns", "separator", "classes", "data_seed", "split"}
    settings = task.model_dump_json(include=keys)
    digests = task.file_digests.by_split if task.file_digests else {}
    # Without its digest, a file may have changed since it was last read.
    is_fixed = digests.keys() == task.files.by_split.keys()
    return (_read if is_fixed else _read.__wrapped__)(settings)


@lru_cache(maxsize=2)
def _read(settings: str) -> TaskFiles:
    task = TaskSettings.model_validate_json(settings)
    assert task.files
    names = ColumnNames(task.columns.model_dump(exclude_none=True) if task.columns else None)
    digests = task.file_digests.by_split if task.file_digests else {}
    parts, labels = [], []
    for split, name in task.files.by_split.items():
        content = content_of(name, digests.get(split))
        part = parse_file(name, content, names, task.separator or DEFAULT_SEPARATOR)
        parts.append(with_classes(part, task.classes))
        labels.append(_split_labels(part, split, has_one_file=len(task.files.by_split) == 1))
    problems, given = _joined(parts), np.concatenate(labels)
    groups = groups_of(problems)
    problems = replace(problems, splits=_splits(task, given, groups))
    return TaskFiles(problems, *find_overlap(problems, given == SPLITS.index("train"), groups))


def _split_labels(part: Problems, split: str, has_one_file: bool) -> np.ndarray:
    """Return the index in SPLITS of each of a file's problems."""
    labels = np.full(len(part.right_answers), SPLITS.index(split))
    for name, rows in part.splits.items():
        if name != split and not has_one_file:
            raise InputError(
                f"{part.where(int(rows[0]))} has the split {name!r}, but the file is "
                f"task.files.{split}. Give one file with a column split, or a file for each split."
            )
        labels[rows] = SPLITS.index(name)
    return labels


def _joined(parts: Sequence[Problems]) -> Problems:
    """Join the files' problems. Only the columns that all of them have are kept."""
    first = parts[0]
    if len(parts) == 1:
        return first
    require_size("task.files", sum(map(len, parts)))

    def column(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
        present = [array for array in arrays if array is not None]
        return np.concatenate(present) if len(present) == len(parts) else None

    variables = {}
    for name in first.variables:
        arrays = [part.variables[name] for part in parts if name in part.variables]
        is_text = {array.dtype == object and not is_whole(array) for array in arrays}
        if len(arrays) == len(parts):
            alike = arrays if len(is_text) == 1 else [a.astype(str).astype(object) for a in arrays]
            variables[name] = np.concatenate(alike)
    origins = Origins(
        names=tuple(part.name for part in parts),
        unit="Line",
        sources=np.repeat(range(len(parts)), list(map(len, parts))),
        numbers=np.concatenate([part.origins.numbers for part in parts if part.origins]),
    )
    return Problems(
        name=first.name,
        prompt_column=column([part.prompt_column for part in parts]),
        answer_column=answer_column([answer for part in parts for answer in part.answers or []]),
        variables=variables,
        classes=first.classes,
        corrupt_prompt_column=column([part.corrupt_prompt_column for part in parts]),
        corrupt_answer_column=column([part.corrupt_answer_column for part in parts]),
        origins=origins,
    )


def _splits(task: TaskSettings, given: np.ndarray, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return the shuffled rows of each split. One that is not given is drawn from the training.

    A problem is drawn together with its duplicates and mirror images, so no draw makes a leak.
    """
    random = np.random.RandomState([task.data_seed, 5])  # NumPy never changes its stream.
    shuffled = random.permutation(len(given))
    splits = {name: shuffled[given[shuffled] == index] for index, name in enumerate(SPLITS)}
    undrawn = random.permutation(np.unique(groups[splits["train"]]))
    group_count = len(undrawn)
    for name in ("test", "validation"):
        share = getattr(task.split, name)
        if len(splits[name]) and share != getattr(SplitSettings(), name):
            raise InputError(
                f"The files give the {name} split, so task.split.{name} does not apply. Leave it "
                "out."
            )
        if not len(splits[name]):
            drawn, undrawn = np.split(undrawn, [max(1, share_of(group_count, share))])
            is_drawn = np.isin(groups[splits["train"]], drawn)
            splits[name], splits["train"] = splits["train"][is_drawn], splits["train"][~is_drawn]
    splits["train"] = splits["train"][: share_of(len(splits["train"]), task.split.train_fraction)]
    if empty := [name for name in SPLITS if not len(splits[name])]:
        raise InputError(
            f"task.files leaves none of its {len(given):,} problems for the {empty[0]} split. Add "
            "problems, or change task.split."
        )
    return splits
