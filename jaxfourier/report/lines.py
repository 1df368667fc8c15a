"""Lines of a table, and their text as CSV."""

import csv
import io
import math
from collections.abc import Iterable
from typing import Any

from jaxfourier.study import flatten

Line = dict[str, Any]


def flat_line(row: Line) -> Line:
    """Nested keys are joined by "_". Lists fit no cell, and are left to the JSON."""
    flat = flatten(row).items()
    return {key.replace(".", "_"): value for key, value in flat if not isinstance(value, list)}


def as_csv(lines: Iterable[Line]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    for number, line in enumerate(lines):
        if not number:
            writer.writerow(line)
        writer.writerow(map(_cell, line.values()))
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return None if isinstance(value, float) and not math.isfinite(value) else value
