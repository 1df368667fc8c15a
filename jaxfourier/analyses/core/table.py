"""The registry of analyses. To add one, write its file and give it an entry in `ANALYSES`."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

from jaxfourier.analyses.behaviour.accuracy_plane import PlaneObserver, accuracy_plane
from jaxfourier.analyses.behaviour.answer_errors import ErrorObserver
from jaxfourier.analyses.behaviour.whole_answers import (
    GeneratedAnswers,
    generate_answers,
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
# Groups of settings, for `Analysis.depends_on`.
_PAIR_KEYS = "task", "split", "shots"
_ANSWER_KEYS = "task", "split", "prompts", "shots", "head"
_PROMPT_KEYS = "task", "split", "prompts", "shots", "place"
_SPECTRUM_KEYS = "unembedding", "basis"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The analyses that the user chose, and their options."""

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
    """The inputs that the analyses of one model share. Each is computed when it is first used."""

    def __init__(self, model: Model, request: Request) -> None:
        self.model = model.at_place(request.prompts.place)
        self.request = request
        self.spectrum_options = request.unembedding, request.basis

    @cached_property
    def eval_set(self) -> EvalSet:
        return self.request.prompts.eval_set_for(self.model.require_number_line())

    @cached_property
    def one_prompt(self) -> tuple[str, Completion]:
        """The prompt for the analyses of a single prompt, and the model's completion of it."""
        model, prompt, eval_set = self.model, self.request.prompt, self.eval_set
        if prompt is None and eval_set.place is not None:
            first = eval_set.examples.prompts[0]  # It includes the answer's earlier tokens.
            ids = first[first != PADDING]
            prompt = model.tokenizer.decode(ids.tolist())
            tokens = ids[None]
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
    def answered(self) -> GeneratedAnswers:
        return generate_answers(self.model, self.eval_set, self.eval_set.whole)

    @cached_property
    def counterfactuals(self) -> Counterfactuals:
        return Counterfactuals(self.model, self.eval_set)


@dataclass(frozen=True)
class Analysis:
    """An entry of `ANALYSES`."""

    run: Callable[[Inputs], Result | Observer]
    """Returns the result, or an observer that joins the shared pass over the prompts."""
    depends_on: tuple[str, ...] = _PROMPT_KEYS
    """The settings that the result depends on, which its output files record."""
    command: str = "analyze"
    is_default: bool = True
    may_not_apply: bool = False
    """If True, an `Unanalysable` error skips this analysis only, and the others still run. For
    example, not every task has counterfactual pairs."""
    unless: Callable[[EvalSet], str | None] | None = None
    """Returns the reason why the analysis does not suit a task, or None if it does."""


def _needs_one_token(eval_set: EvalSet) -> str | None:
    return None if eval_set.place is None else "it is for answers of one token."


def _needs_several_tokens(eval_set: EvalSet) -> str | None:
    return "it is for answers of several tokens. Use `plane`." if eval_set.place is None else None


def _errors(inputs: Inputs) -> Result | Observer:
    if inputs.eval_set.place is None:
        return ErrorObserver()
    return whole_errors(inputs.model, inputs.eval_set, inputs.answered)


def _plane(inputs: Inputs) -> Result | Observer:
    if inputs.eval_set.place is None:
        return PlaneObserver(inputs.eval_set)
    is_sum = TASKS[inputs.eval_set.task.name].is_sum
    return accuracy_plane(inputs.eval_set.whole.operands, inputs.answered.right, is_sum)


def _patching_analysis(
    run: Callable[[Counterfactuals], Result], is_default: bool = True
) -> Analysis:
    return Analysis(
        run=lambda inputs: run(inputs.counterfactuals),
        depends_on=_PAIR_KEYS,
        command="analyze",
        is_default=is_default,
        may_not_apply=True,
        unless=_needs_one_token,
    )


# The quick ones come first, so that bad input is refused before a long pass.
ANALYSES: dict[str, Analysis] = {
    "prompt": Analysis(
        lambda inputs: module_logits(inputs.model, *inputs.one_prompt, *inputs.spectrum_options),
        ("shots", *_SPECTRUM_KEYS),
    ),
    "reconstruction": Analysis(lambda inputs: reconstruct(*inputs.one_prompt), ("shots",)),
    "embeddings": Analysis(lambda inputs: model_spectra(inputs.model), ()),
    "clusters": Analysis(lambda inputs: cluster_numbers(inputs.model.number_embedding()), ()),
    ERRORS: Analysis(_errors, _ANSWER_KEYS),
    "plane": Analysis(
        _plane,
        _ANSWER_KEYS,
        unless=lambda eval_set: (
            "use `places` for sampled operands." if eval_set.task.digits else None
        ),
    ),
    "places": Analysis(
        lambda inputs: place_accuracy(inputs.answered, inputs.eval_set),
        _ANSWER_KEYS,
        unless=_needs_several_tokens,
    ),
    "lens": Analysis(lambda inputs: LensObserver(inputs.model)),
    "spectra": Analysis(
        lambda inputs: ModuleObserver(inputs.model, *inputs.spectrum_options),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
    ),
    "heads": Analysis(
        lambda inputs: HeadObserver(inputs.model, *inputs.spectrum_options),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
    ),
    "probes": Analysis(
        lambda inputs: ProbeObserver(
            inputs.model, len(inputs.eval_set.examples), *inputs.spectrum_options
        ),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
    ),
    "digits": Analysis(lambda inputs: DigitObserver(inputs.model, inputs.eval_set)),
    # The patching map costs as much as all the other analyses together.
    "patching": _patching_analysis(patching_map, is_default=False),
    "helix": _patching_analysis(fit_helix),
    "answer-helix": _patching_analysis(fit_answer_helix),
    "steering": _patching_analysis(steer),
    "neurons": Analysis(
        lambda inputs: find_neurons(inputs.model, inputs.eval_set),
        (*_PROMPT_KEYS, "head"),
        may_not_apply=True,
    ),
    ABLATION: Analysis(
        lambda inputs: ablation_table(
            inputs.model, inputs.eval_set, inputs.request.filters, *inputs.spectrum_options
        ),
        (*_PROMPT_KEYS, "head", *_SPECTRUM_KEYS, "position", "controls"),
        "ablate",
    ),
    CIRCUIT: Analysis(
        lambda inputs: find_circuit(inputs.model, inputs.request.history(inputs.model)), (), CIRCUIT
    ),
}


def analyses_of(command: str, defaults_only: bool = False) -> list[str]:
    """Return the names of the analyses that belong to a command."""
    names = (name for name, analysis in ANALYSES.items() if analysis.command == command)
    return [name for name in names if ANALYSES[name].is_default or not defaults_only]
