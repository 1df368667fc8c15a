"""Defines how each type of result is shown. An analysis that is not in VIEWS gets the defaults.

An analysis's section of the page comes from templates/sections/NAME.html.jinja. If there is no such
template, the section shows its figures and its table.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jaxfourier.analyses.behaviour.accuracy_plane import AccuracyPlane
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.group_accuracy import GroupAccuracy
from jaxfourier.analyses.behaviour.whole_answers import PlaceAccuracy
from jaxfourier.analyses.causal.helix import AnswerHelix, Helix
from jaxfourier.analyses.causal.patching_map import PatchingMap
from jaxfourier.analyses.causal.steering import Steering
from jaxfourier.analyses.modular.circuits import Circuit, leading
from jaxfourier.analyses.neurons.survey import Neurons
from jaxfourier.analyses.probing.digit_probes import DigitProbes
from jaxfourier.analyses.probing.lens import Lens
from jaxfourier.analyses.probing.probes import Probes
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra
from jaxfourier.analyses.spectral.module_logits import ModuleLogits
from jaxfourier.analyses.spectral.module_spectra import HeadSpectra, ModuleSpectra
from jaxfourier.analyses.spectral.number_clusters import NumberClusters
from jaxfourier.analyses.spectral.reconstruction import Reconstruction
from jaxfourier.report.data import documents, tables
from jaxfourier.report.data.document import Document
from jaxfourier.report.data.tables import Tables
from jaxfourier.report.figures import (
    ablation_figures,
    circuit_figures,
    digit_figures,
    embeddings_figure,
    layer_figures,
    module_figures,
    neuron_figures,
    progress_figures,
    prompt_figures,
    style,
)
from jaxfourier.report.figures.errors_figure import draw_errors
from jaxfourier.report.figures.groups_figure import draw_groups
from jaxfourier.studies.pooling import ArmAnalysis, arms_with, circuits_of

# Colours and dashes cannot distinguish more arms. Further arms go into figures NAME-2, NAME-3...
ARMS_PER_FIGURE = 21
# Figures with a block of panels for each arm show this many. Tables and files have every arm.
ARMS_IN_DETAIL = 6

Arms = Sequence[ArmAnalysis]
Draw = Callable[[Arms, style.Palette], Figure | None]
"""A function that draws a figure of the arms, or returns None if there is nothing to show."""


@dataclass(frozen=True)
class View:
    """The figures, the JSON document and the tables of one analysis."""

    figures: Mapping[str, Draw] = field(default_factory=dict)
    result: type | None = None
    """The type of result, by which `plot` finds this view."""
    most_arms: int | None = ARMS_IN_DETAIL
    arms_per_figure: int = ARMS_PER_FIGURE
    document: Callable[[Arms, str], dict[str, Any]] = documents.arms_document
    """The function that builds the document, from the arms and the name of the analysis."""
    tables: Callable[[Arms, str, Any], Tables] = tables.result_tables
    """The function that builds the tables, from the same arguments and the document."""


def _for_leading_seed(draw: Callable[[Circuit], Figure | None]) -> Draw:
    return lambda arms, _: draw(leading(circuits_of(arms)))


# The page shows the analyses in this order.
VIEWS: dict[str, View] = {
    "embeddings": View(
        {"embeddings": embeddings_figure.draw_embeddings}, EmbeddingSpectra, most_arms=None
    ),
    "clusters": View({"clusters": embeddings_figure.draw_clusters}, NumberClusters),
    "errors": View({"errors": draw_errors}, AnswerErrors, most_arms=None),
    "plane": View({"plane": neuron_figures.draw_plane}, AccuracyPlane),
    "groups": View({"groups": draw_groups}, GroupAccuracy),
    "places": View({"places": digit_figures.draw_places}, PlaceAccuracy, most_arms=None),
    "lens": View({"lens": layer_figures.draw_lens}, Lens, most_arms=None),
    "spectra": View(
        {
            "spectra": module_figures.draw_module_spectra,
            "spectra-layers": module_figures.draw_layer_spectra,
        },
        ModuleSpectra,
    ),
    "heads": View({"heads": module_figures.draw_head_spectra}, HeadSpectra),
    "probes": View({"probes": layer_figures.draw_probes}, Probes),
    "digits": View({"digits": digit_figures.draw_digit_probes}, DigitProbes),
    "patching": View({"patching": layer_figures.draw_patching}, PatchingMap),
    "helix": View({"helix": layer_figures.draw_helix}, Helix),
    "answer-helix": View(
        {"answer-helix": partial(layer_figures.draw_helix, name="answer-helix")}, AnswerHelix
    ),
    "neurons": View(
        {"neurons": neuron_figures.draw_neurons, "neuron-maps": neuron_figures.draw_neuron_maps},
        Neurons,
    ),
    "steering": View({"steering": layer_figures.draw_steering}, Steering),
    "prompt": View({"prompt": prompt_figures.draw_prompt}, ModuleLogits),
    "reconstruction": View({"reconstruction": prompt_figures.draw_reconstruction}, Reconstruction),
    "ablation": View(
        {
            "ablation": ablation_figures.draw_ablation,
            "ablation-errors": ablation_figures.draw_ablation_errors,
        },
        document=documents.ablation_document,
        tables=tables.ablation_tables,
    ),
    "circuit": View(
        {
            "circuit-loss": lambda arms, _: progress_figures.draw_losses(circuits_of(arms)),
            "circuit-spectra": _for_leading_seed(circuit_figures.draw_spectra),
            "circuit-maps": _for_leading_seed(circuit_figures.draw_maps),
            "circuit-neurons": _for_leading_seed(circuit_figures.draw_neurons),
            "circuit-attention": _for_leading_seed(circuit_figures.draw_attention),
            "circuit-logits": _for_leading_seed(circuit_figures.draw_logits),
            "circuit-terms": _for_leading_seed(circuit_figures.draw_terms),
            "circuit-cancellation": _for_leading_seed(circuit_figures.draw_cancellation),
            "circuit-progress": _for_leading_seed(progress_figures.draw_progress),
        },
        arms_per_figure=1,
        document=documents.circuit_document,
        tables=tables.circuit_tables,
    ),
}


def view_of(analysis: str) -> View:
    return VIEWS.get(analysis, View())


def documents_of(arms: Arms) -> dict[str, Document]:
    """Return a document for each analysis that was run, by its name."""
    names = dict.fromkeys(name for arm in arms for name in arm.first.results)
    return {name: _document(arms_with(arms, name), name) for name in names}


def main_figure(arms: Arms, name: str) -> Figure | None:
    """Return the first figure of this analysis that has something to show."""
    view = view_of(name)
    palette = {arm.name: style.colour(index) for index, arm in enumerate(arms)}
    shown = arms[: view.most_arms][: view.arms_per_figure]
    return next(filter(None, (draw(shown, palette) for draw in view.figures.values())), None)


def _document(arms: Arms, name: str) -> Document:
    content = view_of(name).document(arms, name)
    return Document(content, partial(_table, arms, name, content), partial(main_figure, arms, name))


def _table(arms: Arms, name: str, content: dict[str, Any]) -> pd.DataFrame:
    return view_of(name).tables(arms, name, content)[name].infer_objects().reset_index(drop=True)
