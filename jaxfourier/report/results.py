"""The folder results/: a report's numbers as JSON, CSV and arrays."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.analyses.circuit.circuits import Circuit
from jaxfourier.files import write_file, write_json
from jaxfourier.report.figures import circuits_in_detail, file_name
from jaxfourier.report.sheets import sheets


def write_results(
    folder: Path,
    documents: Mapping[str, Any],
    findings: Sequence[ArmFindings],
    circuits: Sequence[Circuit],
) -> None:
    for part, circuit in enumerate(circuits_in_detail(circuits)):
        write_file(folder / f"{file_name('circuit-arrays', part)}.npz", _npz(circuit))
    for name, text in sheets(findings, documents).items():
        write_file(folder / f"{name}.csv", text)
    for name, document in documents.items():
        write_json(folder / f"{name}.json", document)


def _npz(circuit: Circuit) -> bytes:
    content = io.BytesIO()
    arrays: dict[str, Any] = circuit.arrays | {"name": np.array(circuit.name)}
    np.savez(content, **arrays)
    return content.getvalue()
