"""Makes `Problems` of whatever the user gives: a file, a DataFrame or a list of dictionaries."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxfourier.config.problem_files import read_file
from jaxfourier.config.settings import DEFAULT_SEPARATOR
from jaxfourier.errors import InputError
from jaxfourier.tasks.files.columns import ColumnNames, problems_of, require_size, with_classes
from jaxfourier.tasks.files.reading import cells_of, collect, parse_file
from jaxfourier.tasks.problems import Origins, Problems, column_key

ProblemSource = Any
"""`Problems`, a path, a DataFrame, or a list of dictionaries."""

_TABLE = "the table"


def read_problems(
    source: ProblemSource,
    columns: Mapping[str, str] | None = None,
    classes: Any = None,
    separator: str = DEFAULT_SEPARATOR,
) -> Problems:
    """Return the problems of a source. `jaxfourier.problems` describes the arguments."""
    if not isinstance(separator, str) or not separator or "\n" in separator:
        raise InputError(f'separator must be a text such as "="; got {separator!r:.80}.')
    names = ColumnNames(columns)
    if isinstance(source, str | os.PathLike):
        problems = parse_file(os.fspath(source), read_file(source), names, separator)
    elif separator != DEFAULT_SEPARATOR:
        raise InputError("separator is for a file of text lines. Leave it out.")
    elif isinstance(source, Problems):
        problems = _of_table(source.to_frame(), names) if columns else source
    else:
        problems = _of_table(source, names)
    return with_classes(problems, classes)


def _of_table(table: Any, names: ColumnNames) -> Problems:
    if hasattr(table, "itertuples"):  # A DataFrame, without importing pandas.
        require_size(_TABLE, *table.shape)
        keys = list(map(column_key, table.columns))
        if len(set(keys)) < len(keys):
            raise InputError("The table has two columns of one name. Rename one.")
        values = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        table = (dict(zip(keys, row, strict=True)) for row in values)
    if isinstance(table, Mapping | bytes) or not isinstance(table, Iterable):
        raise InputError(
            "problems must be a file's path, a DataFrame, or a list such as "
            f'[{{"prompt": "1+2=", "answer": "3"}}]; got {table!r:.80}.'
        )
    rows = (
        (index, cells_of(f"Row {index} of {_TABLE}", row, names)) for index, row in enumerate(table)
    )
    cells, numbers = collect(_TABLE, rows)
    origins = Origins((_TABLE,), "Row", np.zeros(len(numbers), np.int8), numbers)
    return problems_of(cells, origins, names)
