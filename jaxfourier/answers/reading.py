"""Reads the rows of a CSV, JSON Lines or JSON file of answers, however it was saved."""

import ast
import csv
import io
import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxfourier import storage
from jaxfourier.answers.columns import Columns, Fields, column_name, is_cut_off
from jaxfourier.answers.numerals import whole_number
from jaxfourier.errors import InputError
from jaxfourier.tasks.files import syntax

MAX_FILE_BYTES = 256 * 10**6

_SETTINGS = ("via", "shots", "chat", "step", "revision", "dtype", "route", "weights", "fingerprint")
# For these, a line without a value differs from a line with one.
_OPTIONAL_SETTINGS = ("reasoning_effort", "enable_thinking")

_JSON_START = re.compile(r"\s*(?:\[\s*\{|\{[ \t]*\n)")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?:# |```).*)*+")
# A comma without a space comes last, since it may stand inside a number.
_OPERAND_SEPARATORS = tuple(map(re.compile, (r"\s*[;|]\s*|,\s+", r"\s+", ",")))
_LIST_START = re.compile(r"""\s*\[+\s*['"\d-]""")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Row:
    """One row of an answers file."""

    line: int
    answer: str
    a: int | None = None
    b: int | None = None
    truncated: bool = False
    task: str = ""
    model: str = ""
    fault: str | None = None
    """The reason why the row cannot be scored whatever its answer is, or None if it can be."""
    expected: int | None = None
    """The correct answer, which `ask` writes for a custom task."""
    settings: tuple[tuple[str, str], ...] = ()
    """The settings that distinguish two models of the same name, if `ask` wrote the line."""


class _Record(NamedTuple):
    line: int
    text: str
    fields: Fields
    fault: str | None = None


def read_rows(path: Path, given: Mapping[str, str] | None = None) -> list[Row]:
    """Return every row that is not blank. The format is detected from the content, not the name.

    `given` maps the standard column names to the names that the file uses.
    """
    columns = Columns(given)
    # A stray byte of another encoding is never a digit, so replacing it changes no number.
    text = storage.decoded(_content(path), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    with syntax.large_csv_cells():
        records = list(_records(path, lines, columns))
    file_columns = list(dict.fromkeys(key for record in records for key in record.fields))
    if reply_column := columns.rival_answer_column(file_columns):
        raise InputError(
            f"{path} has both the column 'answer' and the column {reply_column!r:.80}, so it is "
            "not clear which holds the model's reply and which the right answer. "
            "Name the model's reply: "
            f"--column {shlex.quote(f'answer={reply_column}')!s:.90} or --column answer=answer."
        )
    task_column = columns.task_column([record.fields for record in records if not record.fault])
    if task_column and task_column != columns["task"]:
        logger.info(
            "The column %r tells the operation. If it does not, give --column task=.", task_column
        )
    rows = [_row(record, columns, task_column) for record in records]
    if not rows:
        raise InputError(f"{path} has a header but no answers. Add a row for each answer.")
    if all(row.a is None or row.b is None for row in rows):
        raise InputError(
            f"No row of {path} can be read. Line {rows[0].line}: {rows[0].fault}. "
            "Each row needs whole numbers under a and b, or two under operands."
        )
    return rows


def _content(path: Path) -> bytes:
    if not storage.exists(path):
        raise InputError(f"There is no file {path}. `jaxfourier ask` writes one.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Name a CSV or JSON file."
        ) from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
    return content


def _records(path: Path, lines: Sequence[str], columns: Columns) -> Iterator[_Record]:
    """Find the header or the first JSON object with the needed columns, and return the records."""
    headers: list[list[str]] = []

    def fits(names: Iterable[str] | None) -> bool:
        headers.append(list(filter(None, names or ())))
        return not columns.missing(headers[-1])

    for index, line in enumerate(lines[: syntax.LINES_BEFORE_HEADER]):
        if line.strip() and _JSON_START.match("".join(lines[index : index + 10])):
            values = list(_json_values(path, "\n" * index + "".join(lines[index:])))
            if any(fits(_fields(value)) for _, _, value in values):
                return (
                    _json_record(line_number, text, _fields(value))
                    for line_number, text, value in values
                )
            break
        if (fields := _json_object(line)) is not None:
            if fits(fields):
                return _json_records(lines, index)
            continue
        for delimiter in syntax.DELIMITERS:
            if fits(header := _header(line, delimiter)):
                return _csv_records(path, lines, index, header, delimiter, columns)
    # The likely header lacks the fewest needed columns. Ties go to the first of the widest lines.
    candidates = [names for names in headers if len(names) > 1]
    best_header = max(
        candidates, key=lambda names: (-len(columns.missing(names)), len(names)), default=None
    )
    if best_header:
        raise InputError(f"{path} {columns.advice(best_header)}")
    start = " ".join("".join(lines).lstrip()[:200].split())
    description = f"It begins {start[:60]!r}." if start else "It is empty."
    raise InputError(
        f"{path} has no columns a, b and answer. {description} Give a CSV file with those three "
        'in its header, or objects such as {"a": 15, "b": 93, "answer": "108"}, one on each line '
        "or in one JSON array."
    )


def _header(line: str, delimiter: str) -> list[str]:
    try:
        return [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
    except csv.Error:
        return []


def _csv_records(
    path: Path,
    lines: Sequence[str],
    start: int,
    header: list[str],
    delimiter: str,
    columns: Columns,
) -> Iterator[_Record]:
    needed = (columns[name] for name in columns.needed(header))
    if duplicates := [name for name in needed if header.count(name) > 1]:
        raise InputError(f"{path} has more than one column {duplicates[0]}. Rename all but one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    # Strict, or else a quote that never closes would swallow the rows after it.
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 2
    try:
        for cells in reader:
            is_comment = len(cells) == 1 and cells[0].startswith(syntax.COMMENT_PREFIXES)
            if (
                any(map(str.strip, cells))
                and not is_comment
                and list(map(column_name, cells)) != header
            ):
                if any(map(str.strip, cells[width:])):  # For example, 1,080 without quotes.
                    yield _Record(line, delimiter.join(cells), {}, "more cells than the header has")
                else:
                    yield _Record(
                        line, delimiter.join(cells), dict(zip(header, cells, strict=False))
                    )
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise syntax.invalid_csv(str(path), line, error) from error


def _json_records(lines: Sequence[str], start: int) -> Iterator[_Record]:
    for index, line in enumerate(map(str.strip, lines)):
        if (
            not line
            or line.startswith(syntax.COMMENT_PREFIXES)
            or (index < start and not line.startswith("{"))
        ):
            continue
        yield _json_record(index + 1, line, _json_object(line))


def _json_values(path: Path, text: str) -> Iterator[tuple[int, str, Any]]:
    """Yield the line number, the text and the value of each array item or top-level object."""
    position = 0
    line = 1
    counted_up_to = 0  # `line` counts the newlines before this position.
    array_end = 0
    while (position := _next_value(text, position)) < len(text):
        if position == array_end - 1:
            position += 1
            continue
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        value, end = syntax.json_value_at(str(path), text, position, line)
        if isinstance(value, list) and position >= array_end:
            # The array is read again item by item, to get each item's line number.
            array_end = end
            position += 1
        else:
            yield line, text[position:end], value
            position = end


def _next_value(text: str, position: int) -> int:
    return match.end() if (match := _BETWEEN_VALUES.match(text, position)) else position


def _json_record(line: int, text: str, fields: Fields | None) -> _Record:
    return _Record(line, text, fields or {}, "not a JSON object" if fields is None else None)


def _json_object(line: str) -> dict[str, str] | None:
    try:
        return _fields(syntax.JSON.decode(line.lstrip("\ufeff")))
    except (ValueError, RecursionError):
        return None


def _fields(record: object) -> dict[str, str] | None:
    if not isinstance(record, dict):
        return None
    return {column_name(key): _as_text(value) for key, value in record.items()}


def _as_text(value: object) -> str:
    """Return a value as text. Evaluation tools wrap one reply in a list, so that is unwrapped."""
    while isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    return "" if value is None else str(value)


def _list_in(cell: str) -> list[object] | None:
    """Return the list in a cell, as pandas writes one into a CSV file, or None if there is none."""
    if not _LIST_START.match(cell):
        return None
    try:
        value = ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def _row(record: _Record, columns: Columns, task_column: str) -> Row:
    line, row_text, fields, fault = record
    if fault:
        return Row(line, row_text, fault=fault)

    def cell(name: str) -> str:
        return fields.get(name, "") if name else ""

    if columns.are_joined(fields):
        a, b = _two_numbers(cell(columns["operands"]))
        fault = "operands is not two whole numbers"
    else:
        a = whole_number(cell(columns["a"]))
        b = whole_number(cell(columns["b"]))
        fault = "a or b is not a whole number"
    settings = []
    if {"via", "questions", "format"} <= fields.keys():
        settings += [(key, fields[key]) for key in _SETTINGS if fields.get(key)]
        settings += [(key, fields.get(key) or "default") for key in _OPTIONAL_SETTINGS]
    row = Row(
        line=line,
        answer=row_text,
        a=a,
        b=b,
        task=cell(task_column).strip(),
        model=cell(columns.model_column(fields)).strip(),
        settings=tuple(settings),
    )
    if a is None or b is None:
        return replace(row, fault=fault)
    answer = cell(columns["answer"])
    if replies := _list_in(answer):
        answer = _as_text(replies)
        if _list_in(answer):
            return replace(row, answer=answer, fault="a list of several replies")
    expected = whole_number(cell("expected"))
    return replace(row, answer=answer, truncated=is_cut_off(fields), expected=expected)


def _two_numbers(cell: str) -> tuple[int | None, int | None]:
    """Parse two operands from a JSON array, or a cell such as "[37, 76]", "(37, 76)" or "37 76"."""
    inner = re.sub("['\"]", "", cell.strip().strip("[]()")).strip()
    splits = (separator.split(inner) for separator in _OPERAND_SEPARATORS)
    numerals = next((split for split in splits if len(split) > 1), [])
    if len(numerals) != 2:
        return None, None
    return whole_number(numerals[0]), whole_number(numerals[1])
