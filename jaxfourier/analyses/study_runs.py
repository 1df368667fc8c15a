"""The analyses of a study's report: those of each finished run, at their default settings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxfourier import cluster
from jaxfourier.analyses.arm_findings import ArmFindings, by_arm
from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.analyses.circuit.circuits import Circuit, find_circuit
from jaxfourier.analyses.findings import ABLATION, USUAL_ANALYSES, Request, RunFindings, examine
from jaxfourier.analyses.questions import Asking
from jaxfourier.errors import InputError
from jaxfourier.models.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunAnalyses:
    findings: Sequence[ArmFindings] = ()
    circuits: Sequence[Circuit] = ()
    left_out: Sequence[str] = ()
    """A reason for each run that could not be loaded or analysed."""


def analyse_runs(folder: RunFolder, arms: Sequence[ArmResults], together: bool) -> RunAnalyses:
    """With `together`, every process makes this call, and the writer's result is whole."""
    devices = jax.devices() if together else jax.local_devices()
    findings: list[RunFindings] = []
    circuits: list[Circuit] = []
    asking, left_out = Asking(), []

    def agreed(action: Callable[[], Any]) -> Any:
        """A run that one process cannot read must be left out by all."""
        return cluster.together(action) if together else action()

    def loaded(run: Run, step: int) -> Model:
        model = load_model(folder, run, step, devices)
        asking.questions_for(model)  # Reads the tokenizer, and is kept for the arm's other seeds.
        return model

    def findings_of(run: Run, step: int) -> RunFindings:
        names = {*USUAL_ANALYSES, ABLATION}
        if findings and findings[-1].arm == run.arm:
            names.remove("clusters")  # t-SNE is slow, and only the first seed's is drawn.
        return examine(agreed(partial(loaded, run, step)), Request(names, asking))

    def add_circuit(run: Run, step: int) -> None:
        if cluster.is_writer() or not together:  # It runs on one device.
            circuits.append(find_circuit(load_model(folder, run, step), folder))

    for arm in arms:
        for seed in (seed for seed in arm.seeds if seed.standing.status == "finished"):
            run, step = folder.run(arm.name, seed.seed), seed.standing.step
            try:
                if arm.settings["task.modulus"]:
                    agreed(partial(add_circuit, run, step))
                else:
                    findings.append(findings_of(run, step))
            except InputError as error:
                left_out.append(str(error) if run.name in str(error) else f"{run.name}: {error}")
                logger.warning("Left out: %s", left_out[-1])
    return RunAnalyses(by_arm(findings), circuits, left_out)
