"""Results as CSV: NAME has a line for each run and place, and NAME-arms the mean and deviation."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.analyses.error_counts import ErrorCounts
from jaxfourier.analyses.findings import ABLATION
from jaxfourier.analyses.module_spectra import MEASURES
from jaxfourier.analyses.probes import PROBED_SITES
from jaxfourier.analyses.steering import PLACES, TURNS
from jaxfourier.report.circuit_sheets import circuit_tables
from jaxfourier.report.documents import having, identity
from jaxfourier.report.lines import Line, as_csv, flat_line
from jaxfourier.runs.run import DIGIT_MODULI

_COUNTS = tuple(field.name for field in dataclasses.fields(ErrorCounts) if field.type is int)
_ACCURACIES = tuple(field.name for field in dataclasses.fields(ErrorCounts) if field.type is float)
# For each analysis: what the axes of its arrays stand for, and the fields of that shape.
_LAYOUTS = {
    "errors": ((), (*_COUNTS, "loss", *_ACCURACIES)),
    "lens": (("after_layer",), ("exact", "within_2", "within_10")),
    "spectra": (("site", "layer", "component"), ("periods", *MEASURES)),
    "heads": (("layer", "head", "component"), ("periods", *MEASURES)),
    "probes": (("site", "layer", "modulus"), ("kappa",)),
    "patching": (("site", "layer", "position"), ("rise", "whole_rise")),
    "helix": (("after_layer",), ("explained", "full", "helix", "pca")),
    "steering": (("place", "periods", "after_layer"), ("predicted", "other")),
    "prompt": (("site", "layer", "number"), ("logits",)),
    "reconstruction": (("order",), ("periods", "magnitude", "is_high")),
    "clusters": (("number",), ("clusters",)),
}
_LABELS: dict[str, Iterable[Any]] = {
    "site": PROBED_SITES,
    "modulus": DIGIT_MODULI,
    "place": PLACES,
    "periods": TURNS,
}
_SINGULAR = {"periods": "period", "logits": "logit", "clusters": "cluster"}


def sheets(arms: Sequence[ArmFindings], documents: Mapping[str, Any]) -> dict[str, str]:
    tables: dict[str, Iterable[Line]] = {}
    for name in documents.keys() & _LAYOUTS.keys():
        tables[name] = _run_lines(arms, name)
        own = having(arms, name)
        if name in own[0].spreads and set(_LAYOUTS[name][1]) & set(own[0].spreads[name].mean):
            tables[f"{name}-arms"] = _arm_lines(own, name)
    if ABLATION in documents:
        tables[ABLATION] = map(_ablation_line, documents[ABLATION]["rows"])
        tables[f"{ABLATION}-arms"] = map(_ablation_line, documents[ABLATION]["arms"])
    if "grid" in documents:
        tables["grid"] = _grid_lines(documents["grid"]["rows"])
    if "contrasts" in documents:
        tables["contrasts"] = map(flat_line, documents["contrasts"]["arms"])
    if "claims" in documents:
        tables["claims"] = map(flat_line, documents["claims"]["claims"])
    if "dynamics" in documents:
        tables["dynamics"] = _dynamics_lines(documents["dynamics"]["runs"])
    if "circuit" in documents:
        tables |= circuit_tables(documents["circuit"]["runs"])
    return {name: as_csv(lines) for name, lines in tables.items()}


def _run_lines(arms: Sequence[ArmFindings], name: str) -> Iterator[Line]:
    axes, fields = _LAYOUTS[name]
    for run in (run for arm in arms for run in arm.runs if name in run.results):
        columns = {_SINGULAR.get(at, at): getattr(run.results[name], at) for at in fields}
        if name == "clusters":
            columns["x"], columns["y"] = run.results[name].points.T
        yield from _unfold(identity(run) | run.method_of(name), axes, columns)


def _arm_lines(arms: Sequence[ArmFindings], name: str) -> Iterator[Line]:
    axes, fields = _LAYOUTS[name]
    for arm in arms:
        mean, deviation = arm.spreads[name].mean, arm.spreads[name].deviation
        columns: Line = {"period": arm.first.results[name].periods} if "periods" in fields else {}
        for field in (field for field in fields if field in mean):
            column = _SINGULAR.get(field, field)
            columns[f"{column}_mean"] = mean[field]
            columns[f"{column}_deviation"] = deviation[field] if deviation else None
        lead = {"name": arm.name, "step": arm.first.step, "seeds": len(arm.compared)}
        yield from _unfold(lead | arm.first.method_of(name), axes, columns)


def _unfold(lead: Line, axes: Sequence[str], columns: Line) -> Iterator[Line]:
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    places: Line = dict(zip(axes, np.indices(arrays[0].shape), strict=True))
    for axis in places.keys() & _LABELS.keys():
        places[axis] = np.array(list(_LABELS[axis]))[places[axis]]
    if "after_layer" in places:
        places["after_layer"] -= 1  # The embedding stands before layer 0.
    names = [*places, *columns]
    for cells in zip(*(at.ravel().tolist() for at in (*places.values(), *arrays)), strict=True):
        yield lead | dict(zip(names, cells, strict=True))


def _ablation_line(row: Line) -> Line:
    errors = {key: (row["errors"] or {}).get(key) for key in (*_COUNTS[1:], *_ACCURACIES[1:])}
    return flat_line({key: value for key, value in row.items() if key != "errors"}) | errors


def _dynamics_lines(runs: Sequence[Line]) -> Iterator[Line]:
    for run in runs:
        for onset in run["onsets"]:
            lead = {"arm": run["arm"], "seed": run["seed"], "period": onset["period"]}
            for cells in zip(run["steps"], onset["strength"], onset["accuracy"], strict=True):
                yield lead | dict(zip(("step", "strength", "accuracy"), cells, strict=True))


def _grid_lines(rows: Sequence[Line]) -> Iterator[Line]:
    unset = dict.fromkeys(key for row in rows for key in row["values"])
    for row in rows:
        scores = flat_line({key: value for key, value in row.items() if key != "values"})
        yield scores | unset | row["values"]
