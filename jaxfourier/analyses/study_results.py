"""Everything that a study's report shows, gathered from its run folder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxfourier.analyses.arm_findings import ArmFindings, by_arm
from jaxfourier.analyses.arm_results import ArmResults, arm_results
from jaxfourier.analyses.circuit.circuits import Circuit, find_circuit
from jaxfourier.analyses.contrasts import Contrast, contrast_arms
from jaxfourier.analyses.dynamics import Dynamics, trace_dynamics
from jaxfourier.analyses.findings import ABLATION, USUAL_ANALYSES, Request, RunFindings, examine
from jaxfourier.analyses.grid_comparison import GridRow, compare_grid
from jaxfourier.analyses.questions import Asking
from jaxfourier.errors import Unanalysable
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyResults:
    description: str
    arms: list[ArmResults]
    grid: list[GridRow]
    sweeps: list[dict[str, Any]]
    contrasts: list[Contrast]
    dynamics: list[Dynamics]


def study_results(folder: RunFolder) -> StudyResults:
    study = folder.study()
    arms = [arm_results(folder, name, arm) for name, arm in study.arms.items()]
    grid = compare_grid(arms, study.grid_points)
    logs = ((run, run.dynamics()) for run in folder.runs())
    dynamics = [trace_dynamics(run.arm, run.seed, log) for run, log in logs if len(log) > 1]
    sweeps = folder.manifest()["sweeps"]
    return StudyResults(study.description, arms, grid, sweeps, contrast_arms(arms), dynamics)


def study_findings(
    folder: RunFolder, results: StudyResults, devices: Sequence[Any]
) -> list[ArmFindings]:
    """The usual analyses and the ablation table of each finished run, at default settings."""
    arms = (arm for arm in results.arms if not arm.settings["task.modulus"])
    return by_arm(run for arm in arms for run in _examine_arm(folder, arm, devices))


def study_circuits(folder: RunFolder, results: StudyResults) -> tuple[list[Circuit], list[str]]:
    """The circuit of each finished modular run, and why any was left out."""
    circuits, refusals = [], []
    for arm in (arm for arm in results.arms if arm.settings["task.modulus"]):
        for seed in (seed for seed in arm.seeds if seed.standing.status == "finished"):
            model = load_model(folder, folder.run(arm.name, seed.seed), seed.standing.step)
            try:
                circuits.append(find_circuit(model, folder))
            except Unanalysable as error:
                logger.warning("Left out: %s", error)
                refusals.append(str(error))
    return circuits, refusals


def _examine_arm(
    folder: RunFolder, arm: ArmResults, devices: Sequence[Any]
) -> Iterator[RunFindings]:
    asking, names = Asking(), {*USUAL_ANALYSES, ABLATION}
    for seed in arm.seeds:
        if seed.standing.status == "finished":
            run = folder.run(arm.name, seed.seed)
            yield examine(
                load_model(folder, run, seed.standing.step, devices), Request(names, asking)
            )
            names = names - {"clusters"}  # t-SNE is slow, and only the first seed's is drawn.
