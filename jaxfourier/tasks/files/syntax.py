"""The rules of CSV and JSON that files of problems and files of answers have in common."""

import csv
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxfourier.errors import InputError

DELIMITERS = ",;\t|"
LINES_BEFORE_HEADER = 100
COMMENT_PREFIXES = ("# ", "```")
# Numbers stay as they are written, so that all formats read them by the same rules.
JSON = json.JSONDecoder(parse_int=str, parse_float=str)

_CSV_LIMIT_LOCK = threading.Lock()


@contextmanager
def large_csv_cells() -> Iterator[None]:
    """Lift the csv module's limit on a cell's size. The whole process shares that limit."""
    with _CSV_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def invalid_csv(name: str, line: int, error: csv.Error) -> InputError:
    return InputError(
        f"Line {line} of {name} is not valid CSV ({error}). Check its quotation marks: a cell "
        "that starts with one ends with one, and those inside it are doubled."
    )


def json_value_at(
    name: str, text: str, position: int, line: int, lines_before: int = 0
) -> tuple[object, int]:
    """Return the JSON value that starts at `position`, and the position after it.

    `line` is the value's line in the file, and `lines_before` counts the lines that `text` omits.
    """
    try:
        return JSON.raw_decode(text, position)
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {lines_before + error.lineno} of {name} is not valid JSON ({error.msg}, column "
            f"{error.colno}). Mend it there, or save the file again if it was cut short."
        ) from error
    except RecursionError as error:
        raise InputError(f"Line {line} of {name} is nested too deeply.") from error
