"""Saves the JSON and CSV files of an analysis, with little memory.

Results take many times more memory as lists, tables and text than as arrays. So a report holds
those forms for only one analysis at a time, and encodes them in pieces.
"""

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from importlib import resources

import pandas as pd

from jaxfourier.report.data.tables import Tables, as_csv
from jaxfourier.report.views import Arms, view_of
from jaxfourier.studies.pooling import arms_with

ROWS_AT_A_TIME = 10_000
_SECTIONS = resources.files("jaxfourier.report.html") / "templates" / "sections"


def save_analysis(arms: Arms, name: str, save: Callable[[str, bytes], None]) -> Tables:
    """Pass the name and the content of each file of one analysis to `save`.

    Returns:
        The tables that the page shows. There are none if the analysis has a template of its own.
    """
    view, analysed = view_of(name), arms_with(arms, name)
    document = view.document(analysed, name)
    encoder = json.JSONEncoder(indent=2, allow_nan=False)
    save(f"{name}.json", _joined(itertools.chain(encoder.iterencode(document), "\n")))
    tables = view.tables(analysed, name, document)
    del document
    for table_name, table in tables.items():
        save(f"{table_name}.csv", _joined(_csv_pieces(table)))
    return {} if (_SECTIONS / f"{name}.html.jinja").is_file() else tables


def _csv_pieces(table: pd.DataFrame) -> Iterator[str]:
    yield (header := as_csv(table.iloc[:0]))
    for first in range(0, len(table), ROWS_AT_A_TIME):
        yield as_csv(table.iloc[first : first + ROWS_AT_A_TIME]).removeprefix(header)


def _joined(pieces: Iterable[str]) -> bytes:
    """Join the pieces. `str.join` would first collect them all in a list."""
    content = io.BytesIO()
    content.writelines(map(str.encode, pieces))
    return content.getvalue()
