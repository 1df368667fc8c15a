"""Analyse, ablate or explain every model at a source, and write a report."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxfourier.analyses.arm_findings import by_arm
from jaxfourier.analyses.circuit.circuits import find_circuit
from jaxfourier.analyses.filters import CONTROLS, FILTER_SITES, FilterSettings, Layers
from jaxfourier.analyses.findings import ABLATION, ANALYSES, USUAL_ANALYSES, Request, examine
from jaxfourier.analyses.questions import Asking, TaskChoice
from jaxfourier.analyses.study_runs import RunAnalyses
from jaxfourier.api.loading import Loader, analyse_each, loaders_of
from jaxfourier.errors import InputError, listed, require_choice
from jaxfourier.files import PathLike, locate, require_writable
from jaxfourier.fourier.bands import NAMED_BANDS
from jaxfourier.models.grokking import is_weights_file
from jaxfourier.models.subject import Subject
from jaxfourier.report.documents import circuit_document, findings_documents
from jaxfourier.report.page import write_report
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.sources import find_runs


def analyze(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    only: Sequence[str] | None = None,
    prompt: str | None = None,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
) -> dict[str, Any]:
    """Run the analyses on every model at `source`, and return each one's document by its name.

    With `out`, that folder also gets report.html, figures/ and results/.
    """
    names = _words(only) if only else USUAL_ANALYSES
    for name in names:
        require_choice("analysis", name, ANALYSES)
    request = Request(names, Asking(task, split, limit, head, shots), prompt, unembedding, basis)
    loaders = loaders_of(source, arm, seed, step, revision, dtype)
    return _run(source, loaders, request, _page(out, "report.html"))


def ablate(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    bands: Sequence[str] = NAMED_BANDS,
    sites: Sequence[str] = FILTER_SITES,
    layers: Layers = None,
    by_layer: bool = False,
    position: str = "answer",
    tau: int | None = None,
    controls: int = CONTROLS,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
) -> dict[str, Any]:
    """Filter each band out of each site of every model at `source`, and return the table.

    With `out`, that folder also gets ablation.html, figures/ and results/.
    """
    filters = FilterSettings(
        listed(bands), _words(sites), layers, by_layer, position, tau, controls
    )
    request = Request(
        [ABLATION], Asking(task, split, limit, head, shots), None, unembedding, basis, filters
    )
    loaders = loaders_of(source, arm, seed, step, revision, dtype)
    return _run(source, loaders, request, _page(out, "ablation.html"))[ABLATION]


def circuit(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    progress: bool = True,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
) -> dict[str, Any]:
    """Explain how each model at `source` computes modulo P, and return the document.

    `progress` adds the progress measures of a run folder's earlier checkpoints. With `out`, that
    folder also gets circuit.html, figures/ and results/.
    """
    page, folder = _page(out, "circuit.html"), None
    if not isinstance(source, Subject):
        if found := find_runs(source, arm, seed, step):
            folder = found[0]
        elif not is_weights_file(locate(source)):  # Refused before a language model is downloaded.
            raise InputError(
                f"{source} is neither a run folder nor a weights file. `circuit` reads what "
                "`jaxfourier sweep grokking` writes, or a .safetensors file of a one-layer model."
            )
    loaders = loaders_of(source, arm, seed, step, None, "float32")
    circuits, left_out = analyse_each(loaders, lambda model: find_circuit(model, folder, progress))
    if page:
        write_report(page, _title(source), RunAnalyses((), circuits, left_out))
    return circuit_document(circuits)


def _words(given: Sequence[str]) -> list[str]:
    return [word.strip() for each in listed(given) for word in str(each).split(",")]


def _page(out: PathLike | None, name: str) -> Path | None:
    if out is None:
        return None
    if RunFolder(out).exists:
        raise InputError(
            f"{out} is a run folder, and its own report would be overwritten. "
            f"Choose another with --out, such as {locate(out) / 'analysis'}."
        )
    require_writable(locate(out))
    return locate(out) / name


def _run(
    source: PathLike | Subject, loaders: Iterable[Loader], request: Request, page: Path | None
) -> dict[str, Any]:
    runs, left_out = analyse_each(loaders, lambda model: examine(model, request))
    findings = by_arm(runs)
    if page:
        return write_report(page, _title(source), RunAnalyses(findings, (), left_out))
    return findings_documents(findings)


def _title(source: PathLike | Subject) -> str:
    return source.name if isinstance(source, Subject) else os.fspath(source)
