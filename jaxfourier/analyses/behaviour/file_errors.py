"""Scores the answers in a file, and tests whether errors are multiples of 10 beyond chance."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import NormalDist

from jaxfourier.analyses.behaviour.error_counts import ErrorCounts, count_errors
from jaxfourier.analyses.core.thresholds import CONFIDENCE
from jaxfourier.answers.columns import operation_in
from jaxfourier.answers.parsing import Unreadable, answer_in
from jaxfourier.answers.reading import Row
from jaxfourier.errors import InputError, require_choice
from jaxfourier.tasks.table import TASKS, worded_tasks

_CUSTOM = "custom"
_OPERATION_CHECK_ROWS = 500
_UNPARSED, _NO_FIT = ("unread", False), ("no fit", False)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Share:
    """A share of the wrong answers, with its 95% Wilson interval.

    If there are no wrong answers, all fields but `chance` are None.
    """

    value: float | None
    """The observed share."""
    low: float | None
    """The lower end of the interval."""
    high: float | None
    """The upper end of the interval."""
    chance: float = 0.1
    """The share to expect if the last digit of a wrong answer were random."""


@dataclass(frozen=True)
class Unparsed:
    """A row of the file whose answer could not be scored."""

    line: int
    """The row's line number in the file."""
    a: int | None
    b: int | None
    answer: str
    """The text of the answer."""
    reason: str
    """Why it could not be scored."""


@dataclass(frozen=True)
class ModelErrors(ErrorCounts):
    """The error counts for one model's answers in a file."""

    truncated: int
    """The number of answers that the file marks as cut off."""
    multiple_of_10_share: Share
    """The share of the wrong answers that are off by a multiple of 10."""
    by_last_digit: list[int]
    """The number of wrong answers for each value of (answer − correct answer) mod 10."""


@dataclass(frozen=True)
class FileErrors(ModelErrors):
    """The error counts for all scored rows of a file together, and for each model in it."""

    task: str
    """The task that the rows were scored as."""
    models: list[str]
    """The names of the models in those rows."""
    by_model: dict[str, ModelErrors]
    """The counts for each model. It is empty if the rows name no model."""
    unparsed_answers: list[Unparsed]
    """The rows whose answers could not be scored."""
    other_tasks: dict[str, int]
    """The number of rows of each other task. These rows were left out."""


def score_rows(rows: Sequence[Row], task: str | None) -> FileErrors:
    """Score the rows that belong to one task. If `task` is None, the rows determine it."""
    is_assumed = task is None and not any(row.task for row in rows)
    task, rows, others = _select_task(rows, task)
    if task != _CUSTOM:
        _check_operation(rows, task, is_assumed)
    misses: dict[Row, int] = {}
    unparsed = []
    for row in rows:
        try:
            misses[row] = _parsed_answer(row, task) - _correct_answer(task, row)
        except Unreadable as reason:
            unparsed.append(Unparsed(row.line, row.a, row.b, row.answer, str(reason)))
    by_model = {name: model_errors(group, misses) for name, group in _rows_by_model(rows).items()}
    if len(by_model) > 1:
        logger.warning("The totals pool %d models. Each also has its own counts.", len(by_model))
    return FileErrors(
        **vars(model_errors(rows, misses)),
        task=task,
        models=sorted({row.model for row in rows} - {""}),
        by_model=by_model,
        unparsed_answers=unparsed,
        other_tasks=others,
    )


def _parsed_answer(row: Row, task: str) -> int:
    if row.fault or row.a is None or row.b is None:
        raise Unreadable(row.fault)
    return answer_in(row.answer, row.a, row.b, row.truncated, TASKS[task].operation)


def _check_operation(rows: Sequence[Row], task: str, is_assumed: bool) -> None:
    """Warn if many answers fit another operation better than the task's.

    If the task was only assumed and the other operation fits far better, raise an error instead.
    """
    sample = rows[:: math.ceil(len(rows) / _OPERATION_CHECK_ROWS)]
    fits = Counter(_closest_operation(row, task) for row in sample)
    unread = fits.pop(_UNPARSED, 0)
    task_count = fits.pop((task, False), 0)
    fits.pop(_NO_FIT, None)
    if not fits:
        return
    [((other, is_swapped), count)] = fits.most_common(1)
    if count <= (len(sample) - unread) / 4:
        return
    finding = (
        f"Of {len(sample) - unread:,} answers that were checked, {count:,} fit {other}"
        f"{' with a and b swapped' if is_swapped else ''}, and {task_count:,} fit {task}."
    )
    flags = f"--task {other}" + (" --column a=b --column b=a" if is_swapped else "")
    if is_assumed and count > 2 * task_count:
        raise InputError(
            f"The file names no operation. {finding} Give {flags}, or --task {task} if that is "
            "what the model was asked."
        )
    logger.warning("%s They are scored as %s. Is this %s?", finding, task, flags)


def _closest_operation(row: Row, task: str) -> tuple[str, bool]:
    """Return the task whose result is near the answer, and whether a and b are swapped in it.

    An answer is near a result if it is more than ten times as far from every other result.
    """
    if row.a is None or row.b is None:
        return _UNPARSED
    distances: dict[int, tuple[int, tuple[str, bool]]] = {}
    for name in (task, *(name for name in worded_tasks() if not _have_same_operation(name, task))):
        for is_swapped, (a, b) in enumerate([(row.a, row.b), (row.b, row.a)]):
            with suppress(Unreadable):
                result = TASKS[name].operation(a, b)
                distance = abs(_parsed_answer(replace(row, a=a, b=b), name) - result)
                # If two operations give the same result, the first one counts.
                distances.setdefault(result, (distance, (name, bool(is_swapped))))
    if not distances:
        return _UNPARSED
    (smallest, operation), *rest = sorted(distances.values())
    is_near = all(10 * smallest < distance for distance, _ in rest) if rest else smallest == 0
    return operation if is_near else _NO_FIT


def model_errors(rows: Sequence[Row], misses: Mapping[Row, int]) -> ModelErrors:
    """Count the errors. `misses` holds answer − correct answer for each row that was parsed."""
    parsed = [misses[row] for row in rows if row in misses]
    wrong = Counter(filter(None, parsed))
    counts = count_errors(len(rows), len(rows) - len(parsed), wrong)
    digits = Counter(error % 10 for error in wrong.elements())
    return ModelErrors(
        **vars(counts),
        truncated=sum(row.truncated for row in rows),
        multiple_of_10_share=wilson_share(counts.multiple_of_10 or 0, counts.wrong),
        by_last_digit=[digits[digit] for digit in range(10)],
    )


def _rows_by_model(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Group the rows by model, and by any settings that differ within one model name.

    Joined output files of `ask` may hold one name at two steps, or with different numbers of
    few-shot examples.
    """
    values = defaultdict[tuple[str, str], set[str]](set)
    for row in rows:
        for key, value in row.settings:
            values[row.model, key].add(value)
    groups = defaultdict[str, list[Row]](list)
    for row in rows:
        differing = [
            f"{key} {value}" for key, value in row.settings if len(values[row.model, key]) > 1
        ]
        if row.model or not row.fault:  # A damaged line is not a second model.
            groups[f"{row.model} ({', '.join(differing)})" if differing else row.model].append(row)
    return dict(sorted(groups.items())) if any(groups) else {}


def wilson_share(count: int, total: int) -> Share:
    """Return count / total with its Wilson interval, which stays valid at 0% and 100%.

    It is computed here because SciPy's version takes a second to import.
    """
    if not total:
        return Share(None, None, None)
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (count + z**2 / 2) / (total + z**2)
    radius = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    low = centre - radius if count else 0.0
    high = centre + radius if count < total else 1.0
    return Share(count / total, low, high)


def _correct_answer(task: str, row: Row) -> int:
    if task != _CUSTOM:
        return TASKS[task].operation(row.a, row.b)
    if row.expected is None:
        raise InputError(
            f"Line {row.line} is of a custom task, but has no right answer, `expected`."
        )
    return row.expected


def _select_task(
    rows: Sequence[Row], requested: str | None
) -> tuple[str, list[Row], dict[str, int]]:
    """Return the task to score, its rows, and the number of rows of each other task.

    A row that names no task counts as a row of the chosen task.
    """
    known = worded_tasks()
    if requested is not None:
        require_choice("task", requested, known)
    labels = sorted({row.task for row in rows} - {""})
    task_by_label = {
        label: label.lower() if label.lower() in TASKS else operation_in(label) for label in labels
    }
    if not any(task_by_label.values()):
        if labels and requested is None:
            raise InputError(
                f"The file's rows name the task {labels[0]!r:.80}. Say with --task how to score "
                f"them: {', '.join(known)}."
            )
        return requested or "addition", list(rows), {}

    tasks = sorted({name or label for label, name in task_by_label.items()})
    task = requested or tasks[0]
    listing = " and ".join(map(ascii, tasks)).replace("'", "")[:300]
    matching_labels = {
        label for label, name in task_by_label.items() if _have_same_operation(name, task)
    }
    if requested is None and (len(matching_labels) < len(labels) or task not in TASKS):
        if len(tasks) == 1:
            raise InputError(f"The file's rows name the task {task!r}, which cannot be scored.")
        raise InputError(f"The file mixes the tasks {listing}. Choose one with --task.")
    if not matching_labels:
        advice = " Leave out --task." if len(tasks) == 1 and tasks[0] in TASKS else ""
        raise InputError(
            f"The file's rows say that their task is {listing}, not {requested}.{advice}"
        )
    kept = [row for row in rows if not row.task or row.task in matching_labels]
    others = Counter(row.task for row in rows if row.task and row.task not in matching_labels)
    return task, kept, dict(sorted(others.items()))


def _have_same_operation(one: str | None, other: str) -> bool:
    return one in TASKS and other in TASKS and TASKS[one].operation is TASKS[other].operation
