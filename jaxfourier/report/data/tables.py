"""Results as tables, by the name of their CSV file."""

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

_DYNAMICS = ["arm", "seed", "period", "step", "strength", "accuracy"]
# Scripts may read a CSV file by position, so new columns go at its end.
_LAST_ABLATION_COLUMNS = "control", "control_spread"
_PER_NEURON = "frequency", "fit", "writes_to", "write_share"


def result_tables(arms: Sequence[ArmAnalysis], name: str, _: object = None) -> Tables:
    """NAME has each run's rows, and NAME-arms their mean and deviation."""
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
        tables[f"{name}-arms"] = pd.concat(_over_seeds(arm, name) for arm in arms)
    return tables


def ablation_tables(_: object, name: str, document: Row) -> Tables:
    counts = [key for key in AnswerErrors.COLUMNS if key not in ("total", "loss", "accuracy")]

    def with_errors(row: Row) -> Row:
        errors = {key: (row["errors"] or {}).get(key) for key in counts}
        last = {key: row[key] for key in _LAST_ABLATION_COLUMNS}
        return {key: row[key] for key in row if key not in ("errors", *last)} | errors | last

    rows, arms = (_table(map(with_errors, document[key])) for key in ("rows", "arms"))
    return {name: rows, f"{name}-arms": arms}


def circuit_tables(arms: Sequence[ArmAnalysis], name: str, document: Row) -> Tables:
    tables: dict[str, list[Row]] = {}
    results = (run.results[name] for arm in arms for run in arm.runs)
    for result, run in zip(results, document["runs"], strict=True):
        neurons = pd.DataFrame({key: run["neurons"][key] for key in _PER_NEURON})
        parts = {key: run[key] for key in ("frequencies", "heads", "progress")}
        parts["neurons"] = neurons.reset_index(names="neuron").to_dict("records")
        if mechanism := run["mechanism"]:
            parts |= {key: mechanism[key] for key in ("stages", "cancellations", "replacements")}
            parts["maps"], scores = mechanism["readout"]["maps"], mechanism["ablations"]
            parts["ablations"] = [{"ablation": key} | scores[key] for key in scores]
        parts = {f"{name}-{key}": rows for key, rows in parts.items()}
        lead = {key: run[key] for key in ("name", "arm", "seed", "step")}
        for key, rows in (parts | {name: result.to_frame().to_dict("records")}).items():
            tables.setdefault(key, []).extend(lead | row for row in rows)
    return {key: _table(rows) for key, rows in tables.items() if rows}


def study_tables(documents: Mapping[str, Any]) -> Tables:
    tables = {"claims": contrasts_table(documents["claims"]["claims"])}
    if "contrasts" in documents:
        tables["contrasts"] = contrasts_table(documents["contrasts"]["arms"])
    if "grid" in documents:
        rows = [dict(row) for row in documents["grid"]["rows"]]
        values = pd.DataFrame([row.pop("values") for row in rows], dtype=object)
        tables["grid"] = _table(rows).join(values)
    if "dynamics" in documents:
        frames = (
            pd.DataFrame(run | onset | {"step": run["steps"], "onsets": None})[_DYNAMICS]
            for run in documents["dynamics"]["runs"]
            for onset in run["onsets"]
        )
        tables["dynamics"] = pd.concat(frames)
    return tables


def contrasts_table(rows: Iterable[Row]) -> pd.DataFrame:
    return _table(
        row | {"differing_keys": " ".join(each["key"] for each in row["differences"])}
        for row in rows
    )


def as_csv(table: pd.DataFrame) -> str:
    cells = table.copy()
    for name in table.select_dtypes(include="floating"):
        cells[name] = table[name].replace([math.inf, -math.inf], math.nan)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        cells[name] = pd.Series(map(_as_text, table[name]), table.index, object)
    return cells.to_csv(index=False, header=list(map(_as_text, cells)), lineterminator="\r\n")


def _over_seeds(arm: ArmAnalysis, name: str) -> pd.DataFrame:
    first, mean, deviation = arm.first.results[name], *vars(arm.spreads[name]).values()
    columns = {"period": vars(first)["periods"]} if "periods" in first.columns() else {}
    for field, column in first.columns().items():
        if field in mean:
            columns[f"{column}_mean"] = mean[field]
            columns[f"{column}_deviation"] = deviation[field] if deviation else math.nan
    lead = {"name": arm.name, "step": arm.first.step, "seeds": len(arm.compared)}
    return pd.DataFrame(lead | arm.first.method_of(name) | dict(first.unfold(columns)))


def _table(rows: Iterable[Row]) -> pd.DataFrame:
    """Nested keys are joined by "_". Lists fit no cell, and are left to the JSON."""
    flat = (flatten(row).items() for row in rows)
    cells = [{key.replace(".", "_"): it for key, it in row if type(it) is not list} for row in flat]
    return pd.DataFrame(cells, dtype=object)


def _as_text(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, np.ndarray):  # Its own text leaves the middle out.
        return value.tolist()
    if isinstance(value, float | np.floating) and math.isinf(value):
        return math.nan
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
