"""Runs the chosen analyses on one model, with a single pass over the prompts."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_args

from jaxfourier.analyses.ablation import ablation_table
from jaxfourier.analyses.answer_errors import ErrorObserver
from jaxfourier.analyses.counterfactuals import Counterfactuals
from jaxfourier.analyses.embedding_spectra import model_spectra
from jaxfourier.analyses.filters import FilterSettings
from jaxfourier.analyses.helix import fit_helix
from jaxfourier.analyses.lens import LensObserver
from jaxfourier.analyses.module_logits import module_logits, reply_to
from jaxfourier.analyses.module_spectra import HeadObserver, ModuleObserver
from jaxfourier.analyses.number_clusters import cluster_numbers
from jaxfourier.analyses.observing import observe
from jaxfourier.analyses.patching_map import patching_map
from jaxfourier.analyses.probes import ProbeObserver
from jaxfourier.analyses.questions import FEW_PROMPTS, Asking, Questions
from jaxfourier.analyses.reconstruction import reconstruct
from jaxfourier.analyses.steering import steer
from jaxfourier.errors import Unanalysable, require_choice
from jaxfourier.fourier.basis import BasisName
from jaxfourier.models.model import Model, Unembedding

ABLATION = "ablation"
_PROMPTS = ("task", "split", "prompts", "shots")
_PAIRS = ("task", "split", "shots")
_READING = ("unembedding", "basis")
# A result names the settings that it depends on, and no others.
_DEPENDS_ON = {
    "embeddings": (),
    "clusters": (),
    "errors": (*_PROMPTS, "head"),
    "lens": _PROMPTS,
    "spectra": (*_PROMPTS, *_READING),
    "heads": (*_PROMPTS, *_READING),
    "probes": (*_PROMPTS, *_READING),
    "patching": _PAIRS,
    "helix": _PAIRS,
    "steering": _PAIRS,
    "prompt": ("shots", *_READING),
    "reconstruction": ("shots",),
    ABLATION: (*_PROMPTS, "head", *_READING, "position", "controls"),
}
ANALYSES = tuple(name for name in _DEPENDS_ON if name != ABLATION)
# The whole map of patches costs as much as all the others together.
USUAL_ANALYSES = tuple(name for name in ANALYSES if name != "patching")
_ON_PAIRS = {"patching": patching_map, "helix": fit_helix, "steering": steer}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    names: Collection[str]
    asking: Asking = field(default_factory=Asking)
    prompt: str | None = None
    unembedding: str = "raw"
    basis: str = "default"
    filters: FilterSettings = field(default_factory=FilterSettings)

    def __post_init__(self) -> None:
        require_choice("unembedding", self.unembedding, get_args(Unembedding))
        require_choice("basis", self.basis, get_args(BasisName))


@dataclass(frozen=True)
class RunFindings:
    """A Hugging Face model has no arm, seed, step or status."""

    name: str
    arm: str | None
    seed: int | None
    step: int | None
    status: str | None
    method: dict[str, Any]
    """The prompts, and how the logits were read."""
    results: dict[str, Any]
    """By the analysis's name."""
    stopped_early: bool = False
    start: str = "prompted"
    """As `Model.start`."""
    is_fair_test: bool = True
    """Of a claim: enough unseen prompts, and for a run its last step and its own task."""

    def method_of(self, analysis: str) -> dict[str, Any]:
        return {key: self.method[key] for key in _DEPENDS_ON[analysis]}


def examine(model: Model, request: Request) -> RunFindings:
    logger.info("Analysing %s.", model.require_number_line().name)
    names, reading = request.names, (request.unembedding, request.basis)
    questions = request.asking.questions_for(model)
    prompt = questions.example if request.prompt is None else request.prompt

    # The quick ones come first, so that bad input is refused before a long pass.
    reply = cache(lambda: reply_to(model, prompt, questions.preamble))
    quick = {
        "prompt": lambda: module_logits(model, prompt, reply(), *reading),
        "reconstruction": lambda: reconstruct(prompt, reply()),
        "embeddings": lambda: model_spectra(model),
        "clusters": lambda: cluster_numbers(model.number_embedding()),
    }
    results: dict[str, Any] = {name: run() for name, run in quick.items() if name in names}
    watching: dict[str, Any] = {
        "errors": ErrorObserver,
        "lens": lambda: LensObserver(model),
        "spectra": lambda: ModuleObserver(model, *reading),
        "heads": lambda: HeadObserver(model, *reading),
        "probes": lambda: ProbeObserver(model, len(questions.examples), *reading),
    }
    if observers := {name: make() for name, make in watching.items() if name in names}:
        observe(model, questions, observers.values())
        results |= {name: observer.result() for name, observer in observers.items()}
    results |= _on_pairs(model, questions, names, is_optional=bool(results))
    method = {
        "task": questions.task.name,
        "split": questions.split,
        "prompts": len(questions.examples),
        "shots": questions.shots,
        "head": questions.head,
        "unembedding": request.unembedding,
        "basis": request.basis,
        "position": request.filters.position,
        "controls": request.filters.controls,
        "default_filters": request.filters.has_default_places,
    }
    if ABLATION in names:
        results[ABLATION] = ablation_table(model, questions, request.filters, *reading)
    is_fair = questions.split != "train" and len(questions.examples) >= FEW_PROMPTS
    if (run := model.training) is None:
        return RunFindings(
            model.name, None, None, None, None, method, results, False, model.start, is_fair
        )
    is_fair &= run.is_final and questions.task == run.task and not questions.shots
    model.warn_unless_finished()
    identity = model.name, run.arm, run.seed, run.step, run.status
    return RunFindings(*identity, method, results, run.stopped_early, model.start, is_fair)


def _on_pairs(
    model: Model, questions: Questions, names: Collection[str], is_optional: bool
) -> dict[str, Any]:
    """Not every task has such pairs, and that must not cost a model its other analyses."""
    pairs, results, refusals = cache(lambda: Counterfactuals(model, questions)), {}, []
    for name in (name for name in _ON_PAIRS if name in names):
        try:
            results[name] = _ON_PAIRS[name](pairs())
        except Unanalysable as error:
            refusals.append(f"No {name} for {model.name}: {error}")
    if refusals and not (results or is_optional):
        raise Unanalysable(refusals[0])
    for refusal in refusals:
        logger.info("%s", refusal)
    return results
