"""Converts results to JSON documents. The documentation of each analysis lists its keys."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from jaxfourier import storage
from jaxfourier.analyses.causal.ablation_rows import Ablation
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.analyses.modular.circuits import leading
from jaxfourier.errors import InputError
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.claims.verdicts import Claim
from jaxfourier.studies.pooling import ArmAnalysis, circuits_of
from jaxfourier.studies.study_results import StudyResults


def study_documents(study: StudyResults, arms: Sequence[ArmAnalysis]) -> dict[str, dict[str, Any]]:
    """Return the documents about a study's training, by name."""
    analysed = {arm.name: arm for arm in arms}
    documents = {
        "accuracy": {"arms": [_accuracy_entry(arm, analysed.get(arm.name)) for arm in study.arms]},
        "contrasts": {"arms": plain(study.contrasts)},
    }
    if study.dynamics:
        # The full spectra are too large for the document. Each run's dynamics.jsonl has them.
        keys = "arm", "seed", "steps", "onsets"
        runs = [{key: plain(getattr(run, key)) for key in keys} for run in study.dynamics]
        documents["dynamics"] = {"runs": runs}
    if study.grid:
        documents["grid"] = {"rows": plain(study.grid)}
    return documents


def claims_document(claims: Sequence[Claim], page: Path) -> dict[str, Any]:
    """Return the verdicts of this page, merged with those of the other pages in its folder.

    All pages of a folder share one claims file, so it must keep what the others have tested.
    """
    page_rows = [plain(claim) | {"page": page.name} for claim in claims]
    other_rows = []
    with suppress(InputError, KeyError, TypeError):  # The file is missing, or has another format.
        rows = storage.read_json(page.parent / "results" / "claims.json")["claims"]
        other_pages = set(storage.names_in(page.parent)) - {page.name}
        # An earlier version's rows lack these keys.
        defaults: dict[str, Any] = {"compared_with": None, "differences": [], "page": "report.html"}
        defaults |= {"result": None, "failed_parts": []}
        rows = [row | defaults | row for row in rows]
        other_rows = [row for row in rows if row["arm"] and row["page"] in other_pages]
    merged = []
    for key, group in itertools.groupby(page_rows, itemgetter("key")):
        rows = [*group, *(row for row in other_rows if row["key"] == key)]
        merged += [row for row in rows if row["arm"]] or rows
    return {"claims": merged}


def circuit_document(arms: Sequence[ArmAnalysis], _: str) -> dict[str, Any]:
    """Return the document of the circuit analysis, with an entry for each run.

    The main results of one run are repeated at the top level, since most sources hold one model.
    """
    circuits = circuits_of(arms)
    runs = [
        plain({key: value for key, value in vars(circuit).items() if key != "arrays"})
        for circuit in circuits
    ]
    first = vars(leading(circuits))
    headline = {key: first[key] for key in ("name", "accuracy", "loss", "key_frequencies")}
    return headline | {"runs": runs}


def arms_document(arms: Sequence[ArmAnalysis], name: str) -> dict[str, Any]:
    """Return the default document of an analysis, with an entry for each arm."""
    return {"arms": [_arm_entry(arm, name) for arm in arms]}


def _accuracy_entry(arm: ArmResults, analysed: ArmAnalysis | None) -> dict[str, Any]:
    keys = (
        "name",
        "finished",
        "distinct_runs",
        "val_accuracy",
        "test_accuracy",
        "test_loss",
        "curve",
    )
    runs = analysed.runs if analysed else []
    swapped = {run.seed: run.scores.swapped_accuracy for run in runs if run.scores}
    seeds = [
        {"seed": seed.seed, "metrics": seed.metrics, "swapped_accuracy": swapped.get(seed.seed)}
        for seed in arm.seeds
    ]
    added = {"seeds": seeds, "swapped_accuracy": spread(list(swapped.values()))}
    return plain({key: getattr(arm, key) for key in keys} | added)


def _arm_entry(arm: ArmAnalysis, name: str) -> dict[str, Any]:
    runs = [run for run in arm.runs if name in run.results]
    return {
        "name": arm.name,
        "step": arm.first.step,
        **arm.first.method_of(name),
        "compared": [run.name for run in arm.compared if name in run.results],
        "scores": plain(arm.scores),
        **plain(arm.spreads.get(name, {})),
        **({"pooled": plain(arm.pooled[name])} if name in arm.pooled else {}),
        "seeds": [_json_fields(run.results[name]) | run.identity for run in runs],
    }


def _json_fields(result: Result) -> dict[str, Any]:
    return plain(
        {key: value for key, value in vars(result).items() if key not in result.NOT_IN_JSON}
    )


def ablation_document(arms: Sequence[ArmAnalysis], name: str) -> dict[str, Any]:
    """Return the document of an ablation, with rows for each run and for each arm."""
    arms_at_steps = [at_step for arm in arms for at_step in arm.at_each_step]
    return {
        "rows": [
            run.identity | plain(row) | run.method_of(name)
            for arm in arms_at_steps
            for run in arm.runs
            for row in run[Ablation].rows
        ],
        "arms": [
            {"name": arm.name, "step": arm.first.step} | plain(row) | arm.first.method_of(name)
            for arm in arms_at_steps
            for row in arm[Ablation]
        ],
        "scores": [{"name": arm.name} | plain(arm.scores) for arm in arms],
    }


def plain(value: Any) -> Any:
    """Convert a value to plain JSON types, as `json.loads` would return them.

    NaN and infinity become None. For example, the period of the constant component is infinite.
    """
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if np.isfinite(value).all() else plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
