"""Results as JSON documents. The docs of each analysis list its keys."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.analyses.circuit.circuits import Circuit, leading
from jaxfourier.analyses.claims.verdicts import Claim
from jaxfourier.analyses.findings import ABLATION, RunFindings
from jaxfourier.analyses.study_results import StudyResults


def study_documents(study: StudyResults) -> dict[str, dict[str, Any]]:
    documents = {
        "accuracy": {"arms": list(map(_scores, _plain(study.arms)))},
        "contrasts": {"arms": _plain(study.contrasts)},
    }
    if study.dynamics:
        # The whole spectra are too large for it, and stand in each run's dynamics.jsonl.
        keys = "arm", "seed", "steps", "onsets"
        runs = [{key: _plain(getattr(run, key)) for key in keys} for run in study.dynamics]
        documents["dynamics"] = {"runs": runs}
    if study.grid:
        documents["grid"] = {"rows": _plain(study.grid)}
    return documents


def claims_document(claims: Sequence[Claim]) -> dict[str, Any]:
    return {"claims": _plain(list(claims))}


def circuit_document(circuits: Sequence[Circuit]) -> dict[str, Any]:
    """One run's headline stands at the top, since most sources hold one model."""
    runs = [
        _plain({at: value for at, value in vars(each).items() if at != "arrays"})
        for each in circuits
    ]
    first = vars(leading(circuits))
    headline = {key: first[key] for key in ("name", "accuracy", "loss", "key_frequencies")}
    return headline | {"runs": runs}


def findings_documents(arms: Sequence[ArmFindings]) -> dict[str, dict[str, Any]]:
    """One document for each analysis that was run."""
    return {
        name: _ablation(arms)
        if name == ABLATION
        else {"arms": [_arm(at, name) for at in having(arms, name)]}
        for name in dict.fromkeys(name for arm in arms for name in arm.first.results)
    }


def having(arms: Sequence[ArmFindings], analysis: str) -> list[ArmFindings]:
    return [arm for arm in arms if analysis in arm.first.results]


def identity(run: RunFindings) -> dict[str, Any]:
    return {
        "name": run.name,
        "arm": run.arm,
        "seed": run.seed,
        "step": run.step,
        "status": run.status,
    }


def _scores(arm: dict[str, Any]) -> dict[str, Any]:
    keys = "name", "finished", "val_accuracy", "test_accuracy", "test_loss", "curve"
    seeds = [{"seed": seed["seed"], "metrics": seed["metrics"]} for seed in arm["seeds"]]
    return {key: arm[key] for key in keys} | {"seeds": seeds}


def _arm(arm: ArmFindings, name: str) -> dict[str, Any]:
    runs = [run for run in arm.runs if name in run.results]
    return {
        "name": arm.name,
        "step": arm.first.step,
        **arm.first.method_of(name),
        "compared": [run.name for run in arm.compared if name in run.results],
        **_plain(arm.spreads.get(name, {})),
        **({"pooled": _plain(arm.pooled[name])} if name in arm.pooled else {}),
        "seeds": [_plain(run.results[name]) | identity(run) for run in runs],
    }


def _ablation(arms: Sequence[ArmFindings]) -> dict[str, Any]:
    return {
        "rows": [
            identity(run) | _plain(row) | run.method_of(ABLATION)
            for arm in arms
            for run in arm.runs
            for row in run.results[ABLATION]
        ],
        "arms": [
            {"name": arm.name, "step": arm.first.step} | _plain(row) | arm.first.method_of(ABLATION)
            for arm in arms
            for row in arm.pooled[ABLATION]
        ],
    }


def _plain(value: Any) -> Any:
    """What `json.loads` would give back. NaN and infinity, the constant's period, become null."""
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if np.isfinite(value).all() else _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
