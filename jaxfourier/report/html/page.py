"""Writes a report: one self-contained HTML page, with its figures and data files beside it."""

import base64
import io
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave

from jaxfourier.analyses.core.eval_set import FEW_PROMPTS
from jaxfourier.analyses.core.seed_statistics import Spread, Spreads
from jaxfourier.analyses.core.table import CIRCUIT
from jaxfourier.analyses.core.thresholds import ABOVE_GUESSING
from jaxfourier.analyses.modular.circuits import Circuit, leading
from jaxfourier.analyses.modular.neurons import WELL_FITTED
from jaxfourier.analyses.neurons.survey import KEPT_ACCURACY_SHARE, PATCHED
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.config.settings import FILES, GENERATING_KEYS
from jaxfourier.fourier.significance import LEVEL
from jaxfourier.report import views
from jaxfourier.report.data.ablation_summary import LAST_DIGIT_BAND, main_filter, page_tables
from jaxfourier.report.data.documents import claims_document, study_documents
from jaxfourier.report.data.tables import as_csv, study_tables
from jaxfourier.report.extras import extras_of
from jaxfourier.report.figures import ablation_figures, circuit_figures, grid_figure
from jaxfourier.report.figures.ablation_sweeps import is_sweep
from jaxfourier.report.figures.selection import draw_all, file_name
from jaxfourier.report.figures.style import save_figure
from jaxfourier.report.html import provenance, sentences
from jaxfourier.report.html.questions import by_question
from jaxfourier.report.result_files import save_analysis
from jaxfourier.report.revisions import CAPTION, REVISIONS, revisions_document
from jaxfourier.report.views import ARMS_IN_DETAIL, VIEWS, Arms, documents_of, view_of
from jaxfourier.runs.migrations import PARTIAL_EDITS
from jaxfourier.storage import write_file, write_json
from jaxfourier.studies.analysing import Analyses
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.claims.addition import addition_claims
from jaxfourier.studies.claims.grokking import grokking_claims
from jaxfourier.studies.contrasts import Interval
from jaxfourier.studies.pooling import arms_with, circuits_of, notes_of
from jaxfourier.studies.study_results import StudyResults

_LOSSLESS_WEBP = {"lossless": True, "method": 1, "quality": 20}
_MAX_WEBP_HEIGHT = 16_383
_MAX_SETTING_LENGTH = 300

logger = logging.getLogger(__name__)


def write_report(
    page: Path, title: str, analyses: Analyses, study: StudyResults | None = None, pdf: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Write the page, with the folders figures/ and results/ beside it.

    Args:
        page: The path of the HTML file.
        title: The title of the page.
        analyses: The analyses to show.
        study: The training results, if the report is about a study.
        pdf: Whether to save the figures as PDF too.

    Returns:
        The documents of the analyses by name, and the files that were written. A study's documents
        are only in its files, since together they would take memory for each run.
    """
    logger.info("Writing the report.")
    arms = analyses.arms
    extras = extras_of(arms)
    files = [page.name]
    findings = [arm for arm in arms if arm.first.method]
    circuits = circuits_of(arms)
    names = dict.fromkeys(name for arm in arms for name in arm.first.results)
    claims = addition_claims(findings, study.arms if study else [])
    claims += grokking_claims(circuits_of(arms, distinct=True))
    documents = {"claims": claims_document(claims, page)}
    documents |= study_documents(study, arms) if study else {}
    tables = study_tables(documents)
    extra_documents = {name: extra.document() for name, extra in extras.items()}
    if analyses.revisions:
        extra_documents[REVISIONS] = revisions_document(analyses.revisions)
        tables[REVISIONS] = extra_documents[REVISIONS].to_frame()
    tables |= {name: extra.table for name, extra in extras.items() if len(extra.table.columns)}
    detailed = [leading(circuits_of([arm])) for arm in arms_with(arms, CIRCUIT)[:ARMS_IN_DETAIL]]

    def save(name: str, content: Any, write: Callable[[Path, Any], None] = write_file) -> None:
        files.append(f"results/{name}")
        write(page.parent / "results" / name, content)

    def draw(figure: Figure, name: str) -> str:
        suffixes = ["png", "svg", "pdf"] if pdf else ["png", "svg"]
        files.extend(f"figures/{name}.{suffix}" for suffix in suffixes)
        return _saved(figure, page.parent / "figures", name, pdf)

    for name, arrays in _arrays(arms, detailed):
        save(f"{name}.npz", _npz_bytes(arrays))
    for name, table in tables.items():
        save(f"{name}.csv", as_csv(table))
    for name, content in documents.items():
        save(f"{name}.json", content, write_json)
    for name in names:
        tables |= save_analysis(arms, name, save)
    pictures: dict[str, dict[Any, str]] = {}
    for name, part, figure in draw_all(arms, study):
        pictures.setdefault(name, {})[part] = draw(figure, file_name(name, part))
    if analyses.revisions and (revisions_figure := extra_documents[REVISIONS].draw()):
        pictures[REVISIONS] = {0: draw(revisions_figure, REVISIONS)}
    for name, extra in extras.items():
        for part, (run, figure) in enumerate(list(extra.figures.items())):
            try:
                pictures.setdefault(name, {})[run] = draw(figure, file_name(name, part))
            except Exception as error:  # Drawing runs the user's formatters, and parses their TeX.
                extra.failures[run] = f"{type(error).__name__}: {error}"
    for name, content in extra_documents.items():  # Only now do they list every failure.
        save(f"{name}.json", content, write_json)

    shared, differing = _split_settings(study.arms) if study else ({}, [])
    section_names = [name for name in VIEWS | names if name in names]
    record = provenance.of_analyses(arms) | {"left_out": list(analyses.left_out)}
    html = page_template().render(
        title=title,
        study=study,
        findings=findings,
        sections=[(name, arms_with(arms, name), view_of(name).figures) for name in section_names],
        extras=extras,
        revisions=analyses.revisions,
        tables=tables,
        circuits=circuits,
        detailed=detailed,
        left_out=analyses.left_out,
        notes=notes_of(arms[:ARMS_IN_DETAIL]),
        pictures=pictures,
        shared_settings=shared,
        differing_settings=differing,
        provenance=record,
        verdicts=[claim.verdict for claim in claims if claim.arm],
        claims=[
            claim
            for _, rows in itertools.groupby(claims, lambda claim: claim.key)
            for claim in itertools.islice(rows, ARMS_IN_DETAIL)
        ],
    )
    write_file(page, html)
    write_json(provenance.file_of(page), record)
    return ({} if study else documents_of(arms)) | extra_documents, files


def _arrays(arms: Arms, detailed: list[Circuit]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the arrays that the figures draw and no other file holds, with their file names."""
    for part, circuit in enumerate(detailed):
        yield file_name("circuit-arrays", part), circuit.arrays | {"name": circuit.name}
    for part, arm in enumerate(arms[:ARMS_IN_DETAIL]):
        for name, result in arm.first.results.items():
            if fields := [key for key in result.NOT_IN_JSON if key not in result.columns()]:
                arrays = {key: getattr(result, key) for key in fields}
                yield file_name(f"{name}-arrays", part), arrays | {"name": arm.first.name}


def _npz_bytes(arrays: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def _saved(figure: Figure, folder: Path, name: str, pdf: bool = False) -> str:
    """Save the figure's files, and return the image as a data URL for the page."""
    pixels = save_figure(figure, folder, name, pdf)
    content = io.BytesIO()
    # Lossless WebP is half the size of PNG.
    image_format, options = (
        ("webp", _LOSSLESS_WEBP) if len(pixels) <= _MAX_WEBP_HEIGHT else ("png", {})
    )
    imsave(content, pixels, format=image_format, pil_kwargs=options)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"


def _split_settings(arms: list[ArmResults]) -> tuple[Mapping[str, Any], list[str]]:
    """Return the settings that all arms share, and the keys of the settings that differ."""
    first = arms[0].settings
    differing = [key for key in first if any(arm.settings[key] != first[key] for arm in arms)]
    left_out = set(differing)
    if all(arm.settings["task.name"] == FILES for arm in arms):
        left_out |= {f"task.{key}" for key in GENERATING_KEYS}
    shared = {key: value for key, value in first.items() if value is not None}
    return {key: value for key, value in shared.items() if key not in left_out}, differing


def page_template() -> jinja2.Template:
    """Return the page's Jinja template, with the filters, tests and constants that it uses."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxfourier.report.html", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _format_number,
        "field": _field_spread,
        "interval": _format_interval,
        "setting": _format_setting,
        "ablation_tables": page_tables,
        "main_filter": main_filter,
        "by_question": by_question,
    }
    environment.tests["sweep"] = is_sweep
    constants = {
        "sentences": sentences,
        "last_digit_band": LAST_DIGIT_BAND,
        "level": LEVEL,
        "revisions_caption": CAPTION,
        "explained": EXPLAINED,
        "above_guessing": ABOVE_GUESSING,
        "enough": KEPT_ACCURACY_SHARE,
        "patched": PATCHED,
        "few_prompts": FEW_PROMPTS,
        "partial_edits": PARTIAL_EDITS,
        "well_fitted": WELL_FITTED,
        "arms_in_detail": views.ARMS_IN_DETAIL,
        "grid_panels": grid_figure.MAX_PANELS,
        "grid_lines": grid_figure.MAX_LINES,
        "max_histograms": ablation_figures.MAX_HISTOGRAMS,
        "max_frequencies": circuit_figures.MAX_FREQUENCIES,
        "max_heads": circuit_figures.MAX_HEADS,
    }
    return environment.get_template("page.html.jinja", globals=constants)


def _field_spread(spreads: Spreads, name: str) -> Spread:
    deviation = float(spreads.deviation[name]) if spreads.deviation else None
    return Spread(float(spreads.mean[name]), deviation)


def _format_number(value: Spread | float | None, format_spec: str) -> str:
    if isinstance(value, Spread):
        deviation = (
            "" if value.deviation is None else f" ± {_format_number(value.deviation, format_spec)}"
        )
        return _format_number(value.mean, format_spec) + deviation
    if value is not None and format_spec == ".4f" and 0 < value < 1e-3:
        format_spec = ".1e"  # A grokked model's loss would read as zero.
    return "–" if value is None else format(value, format_spec)


def _format_interval(interval: Interval, format_spec: str) -> str:
    mean, low, high = (_format_number(value, format_spec) for value in vars(interval).values())
    return mean if low == high else f"{mean} ({low} to {high})"


def _format_setting(value: object) -> str:
    text = "–" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_LENGTH else f"{text[:_MAX_SETTING_LENGTH]}…"
