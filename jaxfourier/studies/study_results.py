"""Collects the training results that a study's report shows."""

from dataclasses import dataclass
from typing import Any

from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.integrity import inspect, whole_dynamics
from jaxfourier.studies.arm_results import ArmResults, arm_results
from jaxfourier.studies.contrasts import Contrast, GridRow, compare_grid, contrast_arms
from jaxfourier.studies.dynamics import Dynamics, trace_dynamics


@dataclass(frozen=True)
class StudyResults:
    description: str
    arms: list[ArmResults]
    grid: list[GridRow]
    sweeps: list[dict[str, Any]]
    contrasts: list[Contrast]
    dynamics: list[Dynamics]


def study_results(folder: RunFolder) -> StudyResults:
    """Read the training results of every arm from a run folder, and compare the arms."""
    study = folder.study()
    manifest = folder.manifest()
    arms, dynamics = [], []
    for name, arm in study.arms.items():
        record = folder.arm_record(name, manifest)
        runs = {seed: folder.run(name, seed) for seed in arm.seeds}
        schedule = record.schedule(arm)
        inspections = {seed: inspect(run, schedule) for seed, run in runs.items()}
        arms.append(arm_results(folder, name, record, arm, inspections))
        for seed in (seed for seed in arm.seeds if inspections[seed].metrics):
            log = whole_dynamics(runs[seed], schedule, inspections[seed].passed)
            if len(log) > 1:
                dynamics.append(trace_dynamics(name, seed, log))
    grid = compare_grid(arms, study.grid_points)
    sweeps = manifest["sweeps"]
    return StudyResults(study.description, arms, grid, sweeps, contrast_arms(arms), dynamics)
