"""What a study's report shows of its training, gathered from the run folder's logs."""

from dataclasses import dataclass
from typing import Any

from jaxfourier.analyses.arm_results import ArmResults, arm_results
from jaxfourier.analyses.contrasts import Contrast, contrast_arms
from jaxfourier.analyses.dynamics import Dynamics, trace_dynamics
from jaxfourier.analyses.grid_comparison import GridRow, compare_grid
from jaxfourier.runs.folder import RunFolder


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
