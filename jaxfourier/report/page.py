"""A report: one self-contained page, with its figures and its numbers beside it."""

import base64
import io
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.image import imsave

from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.analyses.claims.addition import addition_claims
from jaxfourier.analyses.claims.grokking import grokking_claims
from jaxfourier.analyses.study_results import StudyResults
from jaxfourier.analyses.study_runs import RunAnalyses
from jaxfourier.files import write_file
from jaxfourier.report.documents import (
    circuit_document,
    claims_document,
    findings_documents,
    study_documents,
)
from jaxfourier.report.figures import ARMS_IN_DETAIL, circuits_in_detail, draw_all, file_name
from jaxfourier.report.markup import page_template
from jaxfourier.report.results import write_results
from jaxfourier.report.style import save_figure

_LOSSLESS = {"lossless": True, "method": 1, "quality": 20}
_TALLEST_WEBP = 16_383

logger = logging.getLogger(__name__)


def write_report(
    page: Path, title: str, analyses: RunAnalyses, study: StudyResults | None = None
) -> dict[str, Any]:
    """Write the page, with figures/ and results/ beside it, and return the findings."""
    logger.info("Writing the report.")
    findings, circuits = analyses.findings, analyses.circuits
    found = findings_documents(findings)
    claims = addition_claims(findings, study.arms if study else []) + grokking_claims(circuits)
    documents = found | {"claims": claims_document(claims)}
    if study:
        documents |= study_documents(study)
    if circuits:
        documents["circuit"] = circuit_document(circuits)
    write_results(page.parent / "results", documents, findings, circuits)

    pictures: dict[str, dict[int, str]] = {}
    for name, part, figure in draw_all(findings, study, circuits):
        picture = _saved(figure, page.parent / "figures", file_name(name, part))
        pictures.setdefault(name, {})[part] = picture

    shared, differing = _settings(study.arms) if study else ({}, [])
    html = page_template().render(
        title=title,
        study=study,
        findings=findings,
        analyses=documents.keys(),
        circuits=circuits,
        detailed=circuits_in_detail(circuits),
        left_out=analyses.left_out,
        pictures=pictures,
        shared_settings=shared,
        differing_settings=differing,
        claims=[
            claim
            for _, arms in itertools.groupby(claims, lambda claim: claim.key)
            for claim in itertools.islice(arms, ARMS_IN_DETAIL)
        ],
    )
    write_file(page, html)
    return found


def _saved(figure: Figure, folder: Path, name: str) -> str:
    """Saves the figure's files, and returns the picture as the page holds it."""
    pixels, content = save_figure(figure, folder, name), io.BytesIO()
    # Lossless WebP is half the size of PNG.
    kind, options = ("webp", _LOSSLESS) if len(pixels) <= _TALLEST_WEBP else ("png", {})
    imsave(content, pixels, format=kind, pil_kwargs=options)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _settings(arms: list[ArmResults]) -> tuple[Mapping[str, Any], list[str]]:
    """The settings that all arms share, and the keys of the others."""
    first = arms[0].settings
    differing = [key for key in first if any(arm.settings[key] != first[key] for arm in arms)]
    shared = {key: value for key, value in first.items() if value is not None}
    return {key: value for key, value in shared.items() if key not in differing}, differing
