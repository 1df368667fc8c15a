"""The analyses. To add one, write its file and give it a line in ANALYSES."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

from jaxfourier.analyses.behaviour.accuracy_plane import PlaneObserver, accuracy_plane
from jaxfourier.analyses.behaviour.answer_errors import ErrorObserver
from jaxfourier.analyses.behaviour.whole_answers import (
    Answered,
    answer,
    place_accuracy,
    whole_errors,
)
from jaxfourier.analyses.causal.ablation import ablation_table
from jaxfourier.analyses.causal.counterfactuals import Counterfactuals
from jaxfourier.analyses.causal.filters import FilterSettings
from jaxfourier.analyses.causal.helix import fit_answer_helix, fit_helix
from jaxfourier.analyses.causal.patching_map import patching_map
from jaxfourier.analyses.causal.steering import steer
from jaxfourier.analyses.core.eval_set import EvalSet, PromptRequest
from jaxfourier.analyses.core.observers import Observer
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.modular.circuits import find_circuit
from jaxfourier.analyses.modular.history import History
from jaxfourier.analyses.neurons.survey import find_neurons
from jaxfourier.analyses.probing.digit_probes import DigitObserver
from jaxfourier.analyses.probing.lens import LensObserver
from jaxfourier.analyses.probing.probes import ProbeObserver
from jaxfourier.analyses.spectral.embedding_spectra import model_spectra
from jaxfourier.analyses.spectral.module_logits import complete_tokens, module_logits
from jaxfourier.analyses.spectral.module_spectra import HeadObserver, ModuleObserver
from jaxfourier.analyses.spectral.number_clusters import cluster_numbers
from jaxfourier.analyses.spectral.reconstruction import reconstruct
from jaxfourier.errors import require_choice
from jaxfourier.fourier.basis import BasisName
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model, Unembedding
from jaxfourier.inference.subject import encode_prompts
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import PADDING

ABLATION, CIRCUIT, ERRORS = "ablation", "circuit", "errors"
_PAIRS = "task", "split", "shots"
_WHOLE = "task", "split", "prompts", "shots", "head"
_PROMPTS = "task", "split", "prompts", "shots", "place"
_READING = "unembedding", "basis"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    names: Collection[str]
    prompts: PromptRequest = field(default_factory=PromptRequest)
    prompt: str | None = None
    unembedding: str = "raw"
    basis: str = "default"
    filters: FilterSettings = field(default_factory=FilterSettings)
    history: Callable[[Model], History | None] = lambda _: None

    def __post_init__(self) -> None:
        require_choice("unembedding", self.unembedding, get_args(Unembedding))
        require_choice("basis", self.basis, get_args(BasisName))


class Inputs:
    """What the analyses of one model share. Each part is made when it is first asked for."""

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.request = model.at_place(request.prompts.place), request
        self.reading = request.unembedding, request.basis

    @cached_property
    def eval_set(self) -> EvalSet:
        return self.request.prompts.eval_set_for(self.model.require_number_line())

    @cached_property
    def one_prompt(self) -> tuple[str, Completion]:
        model, prompt, eval_set = self.model, self.request.prompt, self.eval_set
        if prompt is None and eval_set.place is not None:  # With the answer's earlier tokens.
            ids = (first := eval_set.examples.prompts[0])[first != PADDING]
            prompt, tokens = model.tokenizer.decode(ids.tolist()), ids[None]
        else:
            if eval_set.place and prompt is not None and model.tokenizer.is_autoregressive:
                logger.warning(
                    "--place does not apply to --prompt, whose next token is analysed. To reach a "
                    "later one, end the prompt with the answer's tokens before that."
                )
            prompt = eval_set.example if prompt is None else prompt
            tokens = encode_prompts(model, [prompt], len(eval_set.preamble))
        return prompt, complete_tokens(model, tokens, eval_set.preamble)

    @cached_property
    def answered(self) -> Answered:
        return answer(self.model, self.eval_set, self.eval_set.whole)

    @cached_property
    def pairs(self) -> Counterfactuals:
        return Counterfactuals(self.model, self.eval_set)


@dataclass(frozen=True)
class Analysis:
    run: Callable[[Inputs], Result | Observer]
    """An observer joins the one pass over the prompts that all observers share."""
    depends_on: tuple[str, ...] = _PROMPTS
    """The settings that its files name."""
    command: str = "analyze"
    is_default: bool = True
    may_not_apply: bool = False
    """Whether `Unanalysable` costs a model this result alone. Not every task has pairs."""
    unless: Callable[[EvalSet], str | None] | None = None
    """Why it is not for such a task."""


def _if_long(eval_set: EvalSet) -> str | None:
    return None if eval_set.place is None else "it is for answers of one token."


def _unless_long(eval_set: EvalSet) -> str | None:
    return "it is for answers of several tokens. Use `plane`." if eval_set.place is None else None


def _errors(on: Inputs) -> Result | Observer:
    is_one = on.eval_set.place is None
    return ErrorObserver() if is_one else whole_errors(on.model, on.eval_set, on.answered)


def _plane(on: Inputs) -> Result | Observer:
    if on.eval_set.place is None:
        return PlaneObserver(on.eval_set)
    is_sum = TASKS[on.eval_set.task.name].is_sum
    return accuracy_plane(on.eval_set.whole.operands, on.answered.right, is_sum)


def _of_pairs(run: Callable[[Counterfactuals], Result], is_default: bool = True) -> Analysis:
    return Analysis(lambda on: run(on.pairs), _PAIRS, "analyze", is_default, True, _if_long)


# The quick ones come first, so that bad input is refused before a long pass.
ANALYSES: dict[str, Analysis] = {
    "prompt": Analysis(
        lambda on: module_logits(on.model, *on.one_prompt, *on.reading), ("shots", *_READING)
    ),
    "reconstruction": Analysis(lambda on: reconstruct(*on.one_prompt), ("shots",)),
    "embeddings": Analysis(lambda on: model_spectra(on.model), ()),
    "clusters": Analysis(lambda on: cluster_numbers(on.model.number_embedding()), ()),
    ERRORS: Analysis(_errors, _WHOLE),
    "plane": Analysis(
        _plane,
        _WHOLE,
        unless=lambda asked: "use `places` for sampled operands." if asked.task.digits else None,
    ),
    "places": Analysis(
        lambda on: place_accuracy(on.answered, on.eval_set), _WHOLE, unless=_unless_long
    ),
    "lens": Analysis(lambda on: LensObserver(on.model)),
    "spectra": Analysis(lambda on: ModuleObserver(on.model, *on.reading), _PROMPTS + _READING),
    "heads": Analysis(lambda on: HeadObserver(on.model, *on.reading), _PROMPTS + _READING),
    "probes": Analysis(
        lambda on: ProbeObserver(on.model, len(on.eval_set.examples), *on.reading),
        _PROMPTS + _READING,
    ),
    "digits": Analysis(lambda on: DigitObserver(on.model, on.eval_set)),
    # The whole map of patches costs as much as all the others together.
    "patching": _of_pairs(patching_map, is_default=False),
    "helix": _of_pairs(fit_helix),
    "answer-helix": _of_pairs(fit_answer_helix),
    "steering": _of_pairs(steer),
    "neurons": Analysis(
        lambda on: find_neurons(on.model, on.eval_set), (*_PROMPTS, "head"), may_not_apply=True
    ),
    ABLATION: Analysis(
        lambda on: ablation_table(on.model, on.eval_set, on.request.filters, *on.reading),
        (*_PROMPTS, "head", *_READING, "position", "controls"),
        "ablate",
    ),
    CIRCUIT: Analysis(lambda on: find_circuit(on.model, on.request.history(on.model)), (), CIRCUIT),
}


def analyses_of(command: str, defaults_only: bool = False) -> list[str]:
    own = (name for name, analysis in ANALYSES.items() if analysis.command == command)
    return [name for name in own if ANALYSES[name].is_default or not defaults_only]
