"""A report: the figures, their numbers as JSON and CSV, and one self-contained page."""

import base64
import io
import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jinja2
import numpy as np
from matplotlib.figure import Figure

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.analyses.circuit.circuits import Circuit, leading
from jaxfourier.analyses.claims.addition import addition_claims
from jaxfourier.analyses.claims.grokking import grokking_claims
from jaxfourier.analyses.contrasts import Interval
from jaxfourier.analyses.peaks import ABOVE_BASELINE, EXPLAINED
from jaxfourier.analyses.seed_statistics import Spread, Spreads
from jaxfourier.analyses.study_results import StudyResults
from jaxfourier.fourier.significance import LEVEL
from jaxfourier.report import (
    ablation_figures,
    causal_figures,
    circuit_figures,
    embeddings_figure,
    grid_figure,
    identity_figures,
    module_figures,
    progress_figures,
    prompt_figures,
    style,
)
from jaxfourier.report.accuracy_figure import draw_accuracy
from jaxfourier.report.contrasts_figure import draw_contrasts
from jaxfourier.report.documents import (
    accuracy_document,
    circuit_document,
    claims_document,
    contrasts_document,
    dynamics_document,
    findings_documents,
    grid_document,
    having,
)
from jaxfourier.report.dynamics_figure import SEEDS_PER_FIGURE, draw_dynamics
from jaxfourier.report.errors_figure import draw_errors
from jaxfourier.report.lens_figure import draw_lens
from jaxfourier.report.sheets import sheets
from jaxfourier.runs.files import write_file, write_json

# Colours and dashes tell no more arms apart. Further arms go on to figures NAME-2, NAME-3...
ARMS_PER_FIGURE = 21
# Figures with a block of panels for each arm stop here. Tables and files have every arm.
ARMS_IN_DETAIL = 6
SEEDS_IN_DETAIL = 20
_LONGEST_SETTING = 300

logger = logging.getLogger(__name__)
_Arm = TypeVar("_Arm")


class _Drawing(NamedTuple):
    analysis: str
    draw: Callable[[Sequence[ArmFindings], style.Palette], Figure | None]
    detailed: bool = True


_FIGURES = {
    "embeddings": _Drawing("embeddings", embeddings_figure.draw_embeddings, detailed=False),
    "clusters": _Drawing("clusters", embeddings_figure.draw_clusters),
    "errors": _Drawing("errors", draw_errors, detailed=False),
    "lens": _Drawing("lens", draw_lens, detailed=False),
    "spectra": _Drawing("spectra", module_figures.draw_module_spectra),
    "spectra-layers": _Drawing("spectra", module_figures.draw_layer_spectra),
    "heads": _Drawing("heads", module_figures.draw_head_spectra),
    "probes": _Drawing("probes", causal_figures.draw_probes),
    "patching": _Drawing("patching", causal_figures.draw_patching),
    "helix": _Drawing("helix", causal_figures.draw_helix),
    "steering": _Drawing("steering", causal_figures.draw_steering),
    "prompt": _Drawing("prompt", prompt_figures.draw_prompt),
    "reconstruction": _Drawing("reconstruction", prompt_figures.draw_reconstruction),
    "ablation": _Drawing("ablation", ablation_figures.draw_ablation),
    "ablation-errors": _Drawing("ablation", ablation_figures.draw_ablation_errors),
}
_CIRCUIT_FIGURES: dict[str, Callable[[Circuit], Figure | None]] = {
    "circuit-spectra": circuit_figures.draw_spectra,
    "circuit-maps": circuit_figures.draw_maps,
    "circuit-neurons": circuit_figures.draw_neurons,
    "circuit-attention": circuit_figures.draw_attention,
    "circuit-logits": circuit_figures.draw_logits,
    "circuit-terms": identity_figures.draw_terms,
    "circuit-cancellation": identity_figures.draw_cancellation,
    "circuit-progress": progress_figures.draw_progress,
}


def write_report(
    page: Path,
    title: str,
    findings: Sequence[ArmFindings],
    study: StudyResults | None = None,
    circuits: Sequence[Circuit] = (),
    left_out: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the page, with figures/ and results/ beside it, and return the findings."""
    logger.info("Writing the report.")
    results = page.parent / "results"
    found = findings_documents(findings)
    claims = addition_claims(findings, study.arms if study else []) + grokking_claims(circuits)
    documents = found | {"claims": claims_document(claims)}
    if study:
        documents |= {"accuracy": accuracy_document(study), "contrasts": contrasts_document(study)}
    if study and study.dynamics:
        documents["dynamics"] = dynamics_document(study)
    if study and study.grid:
        documents["grid"] = grid_document(study)
    if circuits:
        documents["circuit"] = circuit_document(circuits)
    detailed = _first_of_each_arm(circuits)[:ARMS_IN_DETAIL]
    for index, circuit in enumerate(detailed):
        write_file(results / f"{_numbered('circuit-arrays', index)}.npz", _npz(circuit))
    for name, text in sheets(findings, documents).items():
        write_file(results / f"{name}.csv", text)
    for name, document in documents.items():
        write_json(results / f"{name}.json", document)

    shared, differing = _settings(study.arms) if study else ({}, [])
    html = _template().render(
        title=title,
        study=study,
        findings=findings,
        analyses=documents.keys(),
        circuits=circuits,
        detailed=detailed,
        left_out=left_out,
        pictures=_draw(page.parent / "figures", findings, study),
        circuit_pictures=_draw_circuits(page.parent / "figures", circuits, detailed),
        circuit_rules=circuit_figures.RULES,
        shared_settings=shared,
        differing_settings=differing,
        claims=[
            claim
            for _, arms in itertools.groupby(claims, lambda claim: claim.key)
            for claim in itertools.islice(arms, ARMS_IN_DETAIL)
        ],
        level=LEVEL,
        above_baseline=ABOVE_BASELINE,
        explained=EXPLAINED,
        arms_in_detail=ARMS_IN_DETAIL,
        grid_panels=grid_figure.MAX_PANELS,
        grid_lines=grid_figure.MAX_LINES,
        max_histograms=ablation_figures.MAX_HISTOGRAMS,
    )
    write_file(page, html)
    return found


def _draw(
    folder: Path, findings: Sequence[ArmFindings], study: StudyResults | None
) -> dict[str, list[str]]:
    """Saves every figure, and returns its parts as base64 PNG."""
    pictures: dict[str, list[str]] = {}

    def add(name: str, figure: Figure | None) -> None:
        if figure is not None:
            parts = pictures.setdefault(name, [])
            parts.append(_saved(figure, folder, _numbered(name, len(parts))))

    for trained in _parts(study.arms if study else []):
        add("accuracy", draw_accuracy(trained))
    if study and study.grid:
        add("grid", grid_figure.draw_grid(study.grid))
    elif study and len(study.arms) > 1:
        for compared in _parts(study.contrasts):
            add("contrasts", draw_contrasts(compared))
    by_arm = itertools.groupby(study.dynamics if study else [], lambda run: run.arm)
    for _, runs in itertools.islice(by_arm, ARMS_IN_DETAIL):
        for seeds in _parts(list(runs)[:SEEDS_IN_DETAIL], SEEDS_PER_FIGURE):
            add("dynamics", draw_dynamics(seeds))
    names = [arm.name for arm in study.arms] if study else [arm.name for arm in findings]
    palette = {name: style.colour(index) for index, name in enumerate(names)}
    for name, drawing in _FIGURES.items():
        arms = having(findings, drawing.analysis)
        for part in _parts(arms[:ARMS_IN_DETAIL] if drawing.detailed else arms):
            add(name, drawing.draw(part, palette))
    return pictures


def _draw_circuits(
    folder: Path, circuits: Sequence[Circuit], detailed: Sequence[Circuit]
) -> list[dict[str, list[str]]]:
    """As `_draw`, for each detailed circuit. All its figures have its number in their names."""
    by_circuit = []
    for index, circuit in enumerate(detailed):
        seeds = [other for other in circuits if other.arm == circuit.arm]
        drawings = {"circuit-loss": lambda _, seeds=seeds: progress_figures.draw_losses(seeds)}
        by_circuit.append(
            {
                name: [_saved(figure, folder, _numbered(name, index))]
                for name, draw in (drawings | _CIRCUIT_FIGURES).items()
                if (figure := draw(circuit)) is not None
            }
        )
    return by_circuit


def _first_of_each_arm(circuits: Sequence[Circuit]) -> list[Circuit]:
    return [leading(group) for _, group in itertools.groupby(circuits, lambda circuit: circuit.arm)]


def _saved(figure: Figure, folder: Path, name: str) -> str:
    return base64.b64encode(style.save_figure(figure, folder, name)).decode()


def _numbered(name: str, index: int) -> str:
    return f"{name}-{index + 1}" if index else name


def _npz(circuit: Circuit) -> bytes:
    content = io.BytesIO()
    arrays: dict[str, Any] = circuit.arrays | {"name": np.array(circuit.name)}
    np.savez(content, **arrays)
    return content.getvalue()


def _parts(arms: Sequence[_Arm], size: int | None = None) -> list[Sequence[_Arm]]:
    size = size or ARMS_PER_FIGURE
    return [arms[first : first + size] for first in range(0, len(arms), size)]


def _settings(arms: list[ArmResults]) -> tuple[Mapping[str, Any], list[str]]:
    """The settings that all arms share, and the keys of the others."""
    first = arms[0].settings
    differing = [key for key in first if any(arm.settings[key] != first[key] for arm in arms)]
    shared = {key: value for key, value in first.items() if value is not None}
    return {key: value for key, value in shared.items() if key not in differing}, differing


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxfourier.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _figure,
        "field": _field,
        "interval": _interval,
        "setting": _setting,
    }
    return environment.get_template("page.html.jinja")


def _field(spreads: Spreads, name: str) -> Spread:
    deviation = float(spreads.deviation[name]) if spreads.deviation else None
    return Spread(float(spreads.mean[name]), deviation)


def _figure(value: Spread | float | None, form: str) -> str:
    if isinstance(value, Spread):
        deviation = "" if value.deviation is None else f" ± {_figure(value.deviation, form)}"
        return _figure(value.mean, form) + deviation
    if value is not None and form == ".4f" and 0 < value < 1e-3:
        form = ".1e"  # A grokked model's loss would read as zero.
    return "–" if value is None else format(value, form)


def _interval(interval: Interval, form: str) -> str:
    mean, low, high = (_figure(value, form) for value in vars(interval).values())
    return mean if interval.low is None else f"{mean} ({low} to {high})"


def _setting(value: object) -> str:
    text = "–" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…"
