"""Converts results to tables. Each table is stored under the name of its CSV file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.config.study import flatten
from jaxfourier.studies.pooling import ArmAnalysis

Row = dict[str, Any]
Tables = dict[str, pd.DataFrame]

_DYNAMICS_COLUMNS = ["arm", "seed", "period", "step", "strength", "accuracy"]
# Scripts may read a CSV file by position, so new columns go at its end.
_LAST_ABLATION_COLUMNS = {
    "rows": ("control", "control_spread", "component", "period", "accuracy_lost"),
    "arms": ("control", "control_spread", "tau", "component", "period", "accuracy_lost"),
}
_NEURON_COLUMNS = "frequency", "fit", "writes_to", "write_share"


def result_tables(arms: Sequence[ArmAnalysis], name: str, _: object = None) -> Tables:
    """Return the default tables of an analysis.

    The table NAME has the rows of each run. If any column is averaged over seeds, the table
    NAME-arms has the mean and the standard deviation for each arm.
    """
    tables = {
        name: pd.concat(
            pd.DataFrame(run.identity | run.method_of(name) | dict(run.results[name].to_frame()))
            for arm in arms
            for run in arm.runs
            if name in run.results
        )
    }
    first = arms[0].first.results[name]
    if first.columns().keys() & first.averaged():
        tables[f"{name}-arms"] = pd.concat(_table_over_seeds(arm, name) for arm in arms)
    return tables


def ablation_tables(_: object, name: str, document: Row) -> Tables:
    """Return the ablation's tables for runs and for arms, with the error counts as columns."""
    error_columns = [
        key for key in AnswerErrors.COLUMNS if key not in ("total", "loss", "accuracy")
    ]

    def with_errors(row: Row, last_columns: Sequence[str]) -> Row:
        errors = {key: (row["errors"] or {}).get(key) for key in error_columns}
        last = {key: row[key] for key in last_columns}
        return {key: row[key] for key in row if key not in ("errors", *last)} | errors | last

    rows, arms = (
        _table(with_errors(row, last) for row in document[key])
        for key, last in _LAST_ABLATION_COLUMNS.items()
    )
    return {name: rows, f"{name}-arms": arms}


def circuit_tables(arms: Sequence[ArmAnalysis], name: str, document: Row) -> Tables:
    """Return the circuit's main table, and a table for each of its parts, such as its neurons."""
    tables: dict[str, list[Row]] = {}
    results = (run.results[name] for arm in arms for run in arm.runs)
    for result, run in zip(results, document["runs"], strict=True):
        neurons = pd.DataFrame({key: run["neurons"][key] for key in _NEURON_COLUMNS})
        run_tables = {key: run[key] for key in ("frequencies", "heads", "progress")}
        run_tables["neurons"] = neurons.reset_index(names="neuron").to_dict("records")
        if mechanism := run["mechanism"]:
            run_tables |= {
                key: mechanism[key] for key in ("stages", "cancellations", "replacements")
            }
            run_tables["maps"] = mechanism["readout"]["maps"]
            scores = mechanism["ablations"]
            run_tables["ablations"] = [{"ablation": key} | scores[key] for key in scores]
        run_tables = {f"{name}-{key}": rows for key, rows in run_tables.items()}
        identity = {key: run[key] for key in ("name", "arm", "seed", "step")}
        for key, rows in (run_tables | {name: result.to_frame().to_dict("records")}).items():
            tables.setdefault(key, []).extend(identity | row for row in rows)
    return {key: _table(rows) for key, rows in tables.items() if rows}


def study_tables(documents: Mapping[str, Any]) -> Tables:
    """Return the table of claims, and the contrasts, grid and dynamics tables if they apply."""
    claims = contrasts_table(documents["claims"]["claims"])
    tables = {"claims": claims[[*claims.columns.drop("result"), "result"]]}  # It was added last.
    if "contrasts" in documents:
        tables["contrasts"] = contrasts_table(documents["contrasts"]["arms"])
    if "grid" in documents:
        rows = [dict(row) for row in documents["grid"]["rows"]]
        values = pd.DataFrame([row.pop("values") for row in rows], dtype=object)
        tables["grid"] = _table(rows).join(values)
    if "dynamics" in documents:
        frames = (
            pd.DataFrame(run | onset | {"step": run["steps"], "onsets": None})[_DYNAMICS_COLUMNS]
            for run in documents["dynamics"]["runs"]
            for onset in run["onsets"]
        )
        tables["dynamics"] = pd.concat(frames)
    return tables


def contrasts_table(rows: Iterable[Row]) -> pd.DataFrame:
    """Return the rows as a table, with a column that lists the keys of their `differences`."""
    return _table(
        row | {"differing_keys": " ".join(difference["key"] for difference in row["differences"])}
        for row in rows
    )


def as_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV text. Infinite values become empty cells."""
    cells = table.copy()
    for name in table.select_dtypes(include="floating"):
        cells[name] = table[name].replace([math.inf, -math.inf], math.nan)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        cells[name] = pd.Series(map(_csv_cell, table[name]), table.index, object)
    return cells.to_csv(index=False, header=list(map(_csv_cell, cells)), lineterminator="\r\n")


def _table_over_seeds(arm: ArmAnalysis, name: str) -> pd.DataFrame:
    first = arm.first.results[name]
    mean, deviation = arm.spreads[name].mean, arm.spreads[name].deviation
    columns = {"period": vars(first)["periods"]} if "periods" in first.columns() else {}
    for field, column in first.columns().items():
        if field in mean:
            columns[f"{column}_mean"] = mean[field]
            columns[f"{column}_deviation"] = deviation[field] if deviation else math.nan
    identity = {"name": arm.name, "step": arm.first.step, "seeds": len(arm.compared)}
    return pd.DataFrame(identity | arm.first.method_of(name) | dict(first.unfold(columns)))


def _table(rows: Iterable[Row]) -> pd.DataFrame:
    """Return the rows as a table. Nested keys are joined with "_".

    Lists do not fit in a cell, so they appear only in the JSON.
    """
    flat = (flatten(row).items() for row in rows)
    cells = [
        {key.replace(".", "_"): value for key, value in row if type(value) is not list}
        for row in flat
    ]
    return pd.DataFrame(cells, dtype=object)


def _csv_cell(value: object) -> object:
    """Prepare a value for a CSV cell. Escape text that a spreadsheet would run as a formula."""
    if isinstance(value, np.ndarray):  # NumPy abbreviates a long array when it prints one.
        return value.tolist()
    if isinstance(value, float | np.floating) and math.isinf(value):
        return math.nan
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
