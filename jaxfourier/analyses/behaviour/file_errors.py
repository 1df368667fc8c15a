"""How far off are the answers in a file, and is that by tens more often than by chance?"""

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
_ROWS_TO_TELL_THE_OPERATION = 500
_UNREAD, _NO_FIT = ("unread", False), ("no fit", False)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Share:
    """Of the wrong answers. Without any, only `chance` is known."""

    value: float | None
    low: float | None
    high: float | None
    chance: float = 0.1
    """That of a wrong answer whose last digit is random."""


@dataclass(frozen=True)
class Unparsed:
    line: int
    a: int | None
    b: int | None
    answer: str
    reason: str


@dataclass(frozen=True)
class ModelErrors(ErrorCounts):
    truncated: int
    multiple_of_10_share: Share
    by_last_digit: list[int]
    """Wrong answers by (answer − truth) mod 10."""


@dataclass(frozen=True)
class FileErrors(ModelErrors):
    """The counts of all rows together."""

    task: str
    models: list[str]
    by_model: dict[str, ModelErrors]
    unparsed_answers: list[Unparsed]
    other_tasks: dict[str, int]
    """How many rows of each were left out."""


def score_rows(rows: Sequence[Row], task: str | None) -> FileErrors:
    is_assumed = task is None and not any(row.task for row in rows)
    task, rows, others = _of_one_task(rows, task)
    if task != _CUSTOM:
        _check_operation(rows, task, is_assumed)
    misses, unparsed = dict[Row, int](), []
    for row in rows:
        try:
            misses[row] = _answer(row, task) - _truth(task, row)
        except Unreadable as reason:
            unparsed.append(Unparsed(row.line, row.a, row.b, row.answer, str(reason)))
    by_model = {name: _counted(own, misses) for name, own in _rows_by_model(rows).items()}
    if len(by_model) > 1:
        logger.warning("The totals pool %d models. Each also has its own counts.", len(by_model))
    return FileErrors(
        **vars(_counted(rows, misses)),
        task=task,
        models=sorted({row.model for row in rows} - {""}),
        by_model=by_model,
        unparsed_answers=unparsed,
        other_tasks=others,
    )


def _answer(row: Row, task: str) -> int:
    if row.fault or row.a is None or row.b is None:
        raise Unreadable(row.fault)
    return answer_in(row.answer, row.a, row.b, row.truncated, TASKS[task].operation)


def _check_operation(rows: Sequence[Row], task: str, is_assumed: bool) -> None:
    """Refuse an assumed task if the answers fit another far better. Warn of any other doubt."""
    sample = rows[:: math.ceil(len(rows) / _ROWS_TO_TELL_THE_OPERATION)]
    fits = Counter(_closest_reading(row, task) for row in sample)
    unread, own = fits.pop(_UNREAD, 0), fits.pop((task, False), 0)
    fits.pop(_NO_FIT, None)
    if not fits:
        return
    [((other, is_swapped), count)] = fits.most_common(1)
    if count <= (len(sample) - unread) / 4:
        return
    finding = (
        f"Of {len(sample) - unread:,} answers that were checked, {count:,} fit {other}"
        f"{' with a and b swapped' * is_swapped}, and {own:,} fit {task}."
    )
    flags = f"--task {other}" + " --column a=b --column b=a" * is_swapped
    if is_assumed and count > 2 * own:
        raise InputError(
            f"The file names no operation. {finding} Give {flags}, or --task {task} if that is "
            "what the model was asked."
        )
    logger.warning("%s They are scored as %s. Is this %s?", finding, task, flags)


def _closest_reading(row: Row, task: str) -> tuple[str, bool]:
    """Return the task whose result the answer is near, and whether it takes b before a.

    An answer is near a result if it is ten times as far from every other.
    """
    if row.a is None or row.b is None:
        return _UNREAD
    distances: dict[int, tuple[int, tuple[str, bool]]] = {}
    for name in (task, *(name for name in worded_tasks() if not _are_alike(name, task))):
        for is_swapped, (a, b) in enumerate([(row.a, row.b), (row.b, row.a)]):
            with suppress(Unreadable):
                result = TASKS[name].operation(a, b)
                distance = abs(_answer(replace(row, a=a, b=b), name) - result)
                # Where two readings have one result, the first counts.
                distances.setdefault(result, (distance, (name, bool(is_swapped))))
    if not distances:
        return _UNREAD
    (least, reading), *rest = sorted(distances.values())
    is_near = all(10 * least < distance for distance, _ in rest) if rest else least == 0
    return reading if is_near else _NO_FIT


def _counted(rows: Sequence[Row], misses: Mapping[Row, int]) -> ModelErrors:
    """`misses` has answer − truth for each row that could be read."""
    read = [misses[row] for row in rows if row in misses]
    wrong = Counter(filter(None, read))
    counts = count_errors(len(rows), len(rows) - len(read), wrong)
    digits = Counter(miss % 10 for miss in wrong.elements())
    return ModelErrors(
        **vars(counts),
        truncated=sum(row.truncated for row in rows),
        multiple_of_10_share=wilson_share(counts.multiple_of_10, counts.wrong),
        by_last_digit=[digits[digit] for digit in range(10)],
    )


def _rows_by_model(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Files of `ask` that were joined may hold one name at two steps, or with other shots."""
    values = defaultdict[tuple[str, str], set[str]](set)
    for row in rows:
        for key, value in row.settings:
            values[row.model, key].add(value)
    groups = defaultdict[str, list[Row]](list)
    for row in rows:
        apart = [f"{key} {value}" for key, value in row.settings if len(values[row.model, key]) > 1]
        if row.model or not row.fault:  # A damaged line is no second model.
            groups[f"{row.model} ({', '.join(apart)})" if apart else row.model].append(row)
    return dict(sorted(groups.items())) if any(groups) else {}


def wilson_share(count: int, total: int) -> Share:
    """Wilson's interval holds up at 0% and 100%. SciPy's takes a second to import."""
    if not total:
        return Share(None, None, None)
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (count + z**2 / 2) / (total + z**2)
    radius = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    low, high = centre - radius if count else 0.0, centre + radius if count < total else 1.0
    return Share(count / total, low, high)


def _truth(task: str, row: Row) -> int:
    if task != _CUSTOM:
        return TASKS[task].operation(row.a, row.b)
    if row.expected is None:
        raise InputError(
            f"Line {row.line} is of a custom task, but has no right answer, `expected`."
        )
    return row.expected


def _of_one_task(rows: Sequence[Row], given: str | None) -> tuple[str, list[Row], dict[str, int]]:
    """The task, its rows, and the counts of the others. A row that names none is of that task."""
    known = worded_tasks()
    if given is not None:
        require_choice("task", given, known)
    labels = sorted({row.task for row in rows} - {""})
    named = {
        label: label.lower() if label.lower() in TASKS else operation_in(label) for label in labels
    }
    if not any(named.values()):
        if labels and given is None:
            raise InputError(
                f"The file's rows name the task {labels[0]!r:.80}. Say with --task how to score "
                f"them: {', '.join(known)}."
            )
        return given or "addition", list(rows), {}

    tasks = sorted({name or label for label, name in named.items()})
    task, listing = given or tasks[0], " and ".join(map(ascii, tasks)).replace("'", "")[:300]
    own = {label for label, name in named.items() if _are_alike(name, task)}
    if given is None and (len(own) < len(labels) or task not in TASKS):
        if len(tasks) == 1:
            raise InputError(f"The file's rows name the task {task!r}, which cannot be scored.")
        raise InputError(f"The file mixes the tasks {listing}. Choose one with --task.")
    if not own:
        advice = " Leave out --task." * (len(tasks) == 1 and tasks[0] in TASKS)
        raise InputError(f"The file's rows say that their task is {listing}, not {given}.{advice}")
    kept = [row for row in rows if not row.task or row.task in own]
    others = Counter(row.task for row in rows if row.task and row.task not in own)
    return task, kept, dict(sorted(others.items()))


def _are_alike(one: str | None, other: str) -> bool:
    return one in TASKS and other in TASKS and TASKS[one].operation is TASKS[other].operation
