"""Analyse or ablate every model at a source, and write a report."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxfourier.analyses.arm_findings import by_arm
from jaxfourier.analyses.filters import CONTROLS, FILTER_SITES, FilterSettings, Layers
from jaxfourier.analyses.findings import ABLATION, ANALYSES, Request, examine
from jaxfourier.analyses.observing import NotFinite
from jaxfourier.analyses.questions import Asking, TaskChoice
from jaxfourier.api.loading import each_model
from jaxfourier.errors import InputError, require_choice
from jaxfourier.fourier.bands import NAMED_BANDS
from jaxfourier.models.model import Model
from jaxfourier.models.subject import Subject
from jaxfourier.report.documents import findings_documents
from jaxfourier.report.page import write_report
from jaxfourier.runs.files import PathLike, locate, require_writable
from jaxfourier.runs.folder import RunFolder

logger = logging.getLogger(__name__)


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
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
) -> dict[str, Any]:
    """Run the analyses on every model at `source`, and return each one's document by its name.

    With `out`, that folder also gets report.html, figures/ and results/.
    """
    names = _words(only) if only else ANALYSES
    for name in names:
        require_choice("analysis", name, ANALYSES)
    request = Request(names, Asking(task, split, limit, head), prompt, unembedding, basis)
    models = each_model(source, arm, seed, step, revision, dtype)
    return _run(source, models, request, _page(out, "report.html"))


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
        _listed(bands), _words(sites), layers, by_layer, position, tau, controls
    )
    request = Request(
        [ABLATION], Asking(task, split, limit, head), None, unembedding, basis, filters
    )
    models = each_model(source, arm, seed, step, revision, dtype)
    return _run(source, models, request, _page(out, "ablation.html"))[ABLATION]


def _listed(given: Sequence[str]) -> list[str]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _words(given: Sequence[str]) -> list[str]:
    return [word.strip() for each in _listed(given) for word in str(each).split(",")]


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
    source: PathLike | Subject, models: Iterable[Model], request: Request, page: Path | None
) -> dict[str, Any]:
    runs, refusals = [], []
    for model in models:
        try:
            runs.append(examine(model, request))
        except NotFinite as error:  # One diverged seed must not cost the others their analysis.
            refusals.append(str(error))
        del model  # Before the next one is loaded.
    if not runs:
        raise InputError(refusals[0])
    for refusal in refusals:
        logger.warning("Left out: %s", refusal)
    findings = by_arm(runs)
    if page:
        title = source.name if isinstance(source, Subject) else os.fspath(source)
        return write_report(page, title, findings)
    return findings_documents(findings)
