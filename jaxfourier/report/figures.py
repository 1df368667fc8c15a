"""Which figures a report has, and which arms each one shows."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from matplotlib.figure import Figure

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.analyses.circuit.circuits import Circuit, leading
from jaxfourier.analyses.study_results import StudyResults
from jaxfourier.report import (
    ablation_figures,
    causal_figures,
    circuit_figures,
    embeddings_figure,
    identity_figures,
    module_figures,
    progress_figures,
    prompt_figures,
    style,
)
from jaxfourier.report.accuracy_figure import draw_accuracy
from jaxfourier.report.contrasts_figure import draw_contrasts
from jaxfourier.report.documents import having
from jaxfourier.report.dynamics_figure import SEEDS_PER_FIGURE, draw_dynamics
from jaxfourier.report.errors_figure import draw_errors
from jaxfourier.report.grid_figure import draw_grid
from jaxfourier.report.lens_figure import draw_lens

# Colours and dashes tell no more arms apart. Further arms go on to figures NAME-2, NAME-3...
ARMS_PER_FIGURE = 21
# Figures with a block of panels for each arm stop here. Tables and files have every arm.
ARMS_IN_DETAIL = 6
SEEDS_IN_DETAIL = 20

_Item = TypeVar("_Item")
# A figure's name and its parts, which are drawn as they are asked for. None has nothing to show.
_Series = tuple[str, Iterable[Figure | None]]


class _Drawing(NamedTuple):
    analysis: str
    draw: Callable[[Sequence[ArmFindings], style.Palette], Figure | None]
    detailed: bool = True


_OF_FINDINGS = {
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
_OF_A_CIRCUIT: dict[str, Callable[[Circuit], Figure | None]] = {
    "circuit-spectra": circuit_figures.draw_spectra,
    "circuit-maps": circuit_figures.draw_maps,
    "circuit-neurons": circuit_figures.draw_neurons,
    "circuit-attention": circuit_figures.draw_attention,
    "circuit-logits": circuit_figures.draw_logits,
    "circuit-terms": identity_figures.draw_terms,
    "circuit-cancellation": identity_figures.draw_cancellation,
    "circuit-progress": progress_figures.draw_progress,
}


def draw_all(
    findings: Sequence[ArmFindings], study: StudyResults | None, circuits: Sequence[Circuit]
) -> Iterator[tuple[str, int, Figure]]:
    """Each figure with its name and its part, from 0. A circuit's part is its place in detail."""
    names = [arm.name for arm in study.arms] if study else [arm.name for arm in findings]
    palette = {name: style.colour(index) for index, name in enumerate(names)}
    for name, parts in itertools.chain(
        _of_study(study) if study else (), _of_findings(findings, palette), _of_circuits(circuits)
    ):
        for part, figure in enumerate(parts):
            if figure is not None:
                yield name, part, figure


def circuits_in_detail(circuits: Sequence[Circuit]) -> list[Circuit]:
    return [leading(seeds) for seeds in _by_arm(circuits, lambda circuit: circuit.arm)]


def file_name(name: str, part: int) -> str:
    return f"{name}-{part + 1}" if part else name


def _of_study(study: StudyResults) -> Iterator[_Series]:
    yield "accuracy", map(draw_accuracy, _parts(study.arms, ARMS_PER_FIGURE))
    if study.grid:
        yield "grid", [draw_grid(study.grid)]
    elif len(study.arms) > 1:
        yield "contrasts", map(draw_contrasts, _parts(study.contrasts, ARMS_PER_FIGURE))
    arms = _by_arm(study.dynamics, lambda run: run.arm)
    parts = (part for runs in arms for part in _parts(runs[:SEEDS_IN_DETAIL], SEEDS_PER_FIGURE))
    yield "dynamics", map(draw_dynamics, parts)


def _of_findings(findings: Sequence[ArmFindings], palette: style.Palette) -> Iterator[_Series]:
    for name, drawing in _OF_FINDINGS.items():
        arms = having(findings, drawing.analysis)
        parts = _parts(arms[:ARMS_IN_DETAIL] if drawing.detailed else arms, ARMS_PER_FIGURE)
        yield name, map(drawing.draw, parts, itertools.repeat(palette))


def _of_circuits(circuits: Sequence[Circuit]) -> Iterator[_Series]:
    arms = _by_arm(circuits, lambda circuit: circuit.arm)
    yield "circuit-loss", map(progress_figures.draw_losses, arms)
    for name, draw in _OF_A_CIRCUIT.items():
        yield name, map(draw, circuits_in_detail(circuits))


def _by_arm(runs: Sequence[_Item], arm: Callable[[_Item], str | None]) -> list[list[_Item]]:
    """The runs of each arm that is shown in detail."""
    return [list(group) for _, group in itertools.groupby(runs, arm)][:ARMS_IN_DETAIL]


def _parts(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
