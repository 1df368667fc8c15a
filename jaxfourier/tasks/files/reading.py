"""Reads problems from CSV, JSON Lines, JSON or lines of text. The content decides the format.

Nothing is stripped from a prompt or an answer, since a space there is part of a token.
"""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from jaxfourier.config.settings import DEFAULT_SEPARATOR, OPERAND_NAMES
from jaxfourier.errors import InputError
from jaxfourier.tasks.files import syntax
from jaxfourier.tasks.files.columns import Cells, ColumnNames, problems_of, require_size
from jaxfourier.tasks.problems import Origins, Problems, column_key

_TEXT_COLUMNS = ("prompt", "answer", "corrupt_prompt", "corrupt_answer")
_JSON_START = re.compile(r'[\s\ufeff]*(?:\[\s*)?\{\s*"|\s*\[\s*"')
_BETWEEN_JSON_VALUES = re.compile(r"(?:[\s,\[\]\ufeff]|(?:# |```).*)*+")
# After a number or a bracket, a minus is the operator.
_OPERAND = re.compile(r"(?:(?<![0-9)] )(?<![\w)])-)?[0-9]+(?:\.[0-9]+)?")

logger = logging.getLogger(__name__)

Record = tuple[int, Mapping[str, str]]
"""A row's line number, and its cells by the key of their column."""


def parse_file(name: str, content: bytes, names: ColumnNames, separator: str) -> Problems:
    """Return the problems in a file's content."""
    try:
        with syntax.large_csv_cells():
            cells, line_numbers = collect(name, _records(name, content, names, separator))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as CSV or text in UTF-8.") from error
    origins = Origins((name,), "Line", np.zeros(len(line_numbers), np.int8), line_numbers)
    return problems_of(cells, origins, names)


def collect(source: str, records: Iterable[Record]) -> tuple[Cells, np.ndarray]:
    """Return the records as columns, and their numbers. Empty records are left out."""
    cells: Cells = {}
    numbers: list[int] = []
    for number, record in records:
        if not any(map(str.strip, record.values())):
            continue
        if not record.keys() <= cells.keys():
            require_size(source, 0, len(record.keys() | cells.keys()))
            cells |= {key: [""] * len(numbers) for key in record if key not in cells}
        for key, column in cells.items():
            column.append(record.get(key, ""))
        numbers.append(number)
        require_size(source, len(numbers))
    return cells, np.array(numbers, int)


def cells_of(where: str, row: Any, names: ColumnNames) -> dict[str, str]:
    """Return the cells of a JSON object or a dictionary as text. A text alone is a prompt."""
    if isinstance(row, str):
        return {names["prompt"] or "prompt": row}
    if not isinstance(row, Mapping):
        raise InputError(f'{where} is not an object such as {{"prompt": "1+2=", "answer": "3"}}.')
    cells = {}
    for name, value in row.items():
        if (key := column_key(name)) in cells:
            raise InputError(f"{where} has more than one column {key}. Rename all but one.")
        if isinstance(value, list | tuple | dict) and key in map(names.__getitem__, _TEXT_COLUMNS):
            raise InputError(f"{where} has {value!r:.80} as its {key}, which must be one text.")
        cells[key] = _as_text(value)
    return cells


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):  # One missing value makes pandas' integers floats.
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content))


def _records(name: str, content: bytes, names: ColumnNames, separator: str) -> Iterator[Record]:
    """Find the header or the first JSON value, and return the records from there on."""
    first_lines = list(itertools.islice(_lines(content), syntax.LINES_BEFORE_HEADER))
    for index, line in enumerate(first_lines):
        if line.strip() and _JSON_START.match("".join(first_lines[index : index + 10])):
            _refuse_separator(name, separator, "is JSON")
            return _json_records(
                name, "".join(itertools.islice(_lines(content), index, None)), index, names
            )
        for delimiter in syntax.DELIMITERS:
            if not names.missing(list(map(column_key, _split(line, delimiter)))):
                _refuse_separator(name, separator, "is a table")
                return _csv_records(name, content, index, delimiter, names)
    lines = [line for line in first_lines if line.strip()]
    if not lines:
        raise InputError(f"{name} is empty.")
    has_separator = any(separator in line for line in lines)
    is_named_as_table = PurePath(name).suffix.lower() in (".csv", ".tsv") and not has_separator
    header = _likely_header(lines, separator)
    if header or names.chosen or is_named_as_table:
        names.require(name, list(map(column_key, header or _split(lines[0], ","))))
    if not has_separator:
        _refuse_separator(name, separator, f"has no {separator!r} in its first lines")
    has_answers = has_separator and not all(line.rstrip().endswith(separator) for line in lines)
    return _text_records(name, content, separator if has_answers else None)


def _refuse_separator(name: str, separator: str, reason: str) -> None:
    if separator != DEFAULT_SEPARATOR:
        raise InputError(
            f"{name} {reason}, so separator does not apply. Change it or leave it out."
        )


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _likely_header(lines: Sequence[str], separator: str) -> list[str] | None:
    """Return the first row of a table whose columns have other names, if these lines are one."""
    for index, line in enumerate(lines[:-1]):
        for delimiter in syntax.DELIMITERS:
            header, row = (_split(text, delimiter) for text in lines[index : index + 2])
            are_names = all(len(cell.split()) <= 3 and not cell[:1].isdigit() for cell in header)
            if len(header) == len(row) > 1 and are_names and separator not in line:
                return header
        if separator in line and not line.startswith("sep="):
            break
    return None


def _csv_records(
    name: str, content: bytes, start: int, delimiter: str, names: ColumnNames
) -> Iterator[Record]:
    lines = itertools.islice(_lines(content), start, None)
    header_line = next(lines)
    header = list(map(column_key, _split(header_line, delimiter)))
    if repeated := [key for key in header if key and header.count(key) > 1]:
        raise InputError(f"{name} has more than one column {repeated[0]}. Rename all but one.")
    width = max(index for index, key in enumerate(header) if key) + 1
    is_padded = f"{delimiter} " in header_line
    text_indices = [
        header.index(key) for key in map(names.__getitem__, _TEXT_COLUMNS) if key in header
    ]
    row_lines: list[str] = []
    # Strict, or else a quote that never closes would swallow the rows after it.
    reader = csv.reader(
        (row_lines.append(line) or line for line in lines),  # type: ignore[func-returns-value]
        delimiter=delimiter,
        skipinitialspace=is_padded,
        strict=True,
    )
    number = start + 2
    try:
        for cells in reader:
            is_comment = (
                width > 1 and len(cells) == 1 and cells[0].startswith(syntax.COMMENT_PREFIXES)
            )
            if not is_comment and "".join(row_lines).strip("\ufeff\n") != header_line.rstrip("\n"):
                if any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"Line {number} of {name} has more cells than the header. Put a text that "
                        f"holds {delimiter!r} in quotation marks."
                    )
                if is_padded:
                    _refuse_unclear_spaces(
                        f"Line {number} of {name}", row_lines, delimiter, len(cells), text_indices
                    )
                yield number, dict(zip(header, cells, strict=False))
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise syntax.invalid_csv(name, number, error) from error


def _refuse_unclear_spaces(
    where: str, lines: Sequence[str], delimiter: str, count: int, text_indices: Sequence[int]
) -> None:
    """Refuse a space before a prompt or an answer, in a file whose header has such spaces too."""
    cells = lines[0].split(delimiter)
    if len(cells) != count:  # A quoted cell holds the delimiter, so the writer knew of quoting.
        return
    for cell in (cells[index] for index in text_indices if index < count):
        if cell.startswith(" ") and cell.strip() and not cell.lstrip().startswith('"'):
            raise InputError(
                f"{where} has a space before {cell.strip()!r:.80}, and so has the header before "
                "its names. It is not clear whether that space belongs to the text. Remove the "
                "spaces that do not, also in the header, or put each text in quotation marks."
            )


def _json_records(name: str, text: str, start: int, names: ColumnNames) -> Iterator[Record]:
    """Yield the objects of JSON Lines or of one JSON array, which differ only between values."""
    position = counted_up_to = 0
    number = start + 1
    while (gap := _BETWEEN_JSON_VALUES.match(text, position)) and gap.end() < len(text):
        position = gap.end()
        number += text.count("\n", counted_up_to, position)
        if text[position] != "{" and gap[0].count("[") > (gap.start() == 0):
            raise InputError(
                f"Line {number} of {name} is a list. Write each problem as an object, such as "
                '{"prompt": "1+2=", "answer": "3"}.'
            )
        counted_up_to = position
        value, position = syntax.json_value_at(name, text, position, number, lines_before=start)
        if isinstance(value, dict):  # Python would spell these with a capital.
            value |= {key: json.dumps(cell) for key, cell in value.items() if type(cell) is bool}
        yield number, cells_of(f"Line {number} of {name}", value, names)
    if text.lstrip("\ufeff \n").startswith("[") and "]" not in text[text.rfind("}") + 1 :]:
        raise InputError(f"The JSON array in {name} does not end. Save the file again.")


def _text_records(name: str, content: bytes, separator: str | None) -> Iterator[Record]:
    """Yield lines such as 12+7=19, or without a `separator` lines that are prompts alone.

    A line has no columns, so the numbers in its prompt become the variables a, b, c and so on.
    """
    titles: list[int] = []
    count = 0
    for number, text in enumerate(_lines(content), 1):
        line = text.removesuffix("\n").lstrip("\ufeff")
        if not line.strip() or line.startswith(syntax.COMMENT_PREFIXES):
            continue
        if separator is None:
            yield number, {"prompt": line}
            continue
        question, found, answer = line.rpartition(separator)
        if not found and not count and not line.lstrip()[0].isdigit():
            titles.append(number)
            continue
        if not found:
            raise _line_without_answer(name, number, separator)
        if not question.strip():
            raise InputError(f"Line {number} of {name} has an empty prompt.")
        if answer[:1] in tuple(syntax.DELIMITERS):
            raise InputError(
                f"Line {number} of {name} looks like a row of a table, but the file has no header "
                f"with a column prompt. Start it with prompt{answer[0]}answer, or give --column."
            )
        count += 1
        operands = dict(zip(OPERAND_NAMES, _OPERAND.findall(question), strict=False))
        yield number, {"prompt": question + found, "answer": answer.rstrip(), **operands}
    if titles and len(titles) >= count:
        raise _line_without_answer(name, titles[0], separator)
    if titles:
        logger.warning(
            "%s is read from after line %d, which is taken for a title.", name, titles[-1]
        )


def _line_without_answer(name: str, number: int, separator: str | None) -> InputError:
    return InputError(
        f"Line {number} of {name} has no {separator!r} before its answer. If the lines are prompts "
        "alone, save them as a table with the header prompt."
    )
