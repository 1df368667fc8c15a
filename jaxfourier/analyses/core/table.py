"""The registry of analyses. To add one, write its file and give it an entry in `ANALYSES`."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import get_args

import numpy as np

from jaxfourier.analyses.behaviour import group_accuracy as groups
from jaxfourier.analyses.behaviour.accuracy_plane import accuracy_plane
from jaxfourier.analyses.behaviour.answer_errors import ErrorObserver
from jaxfourier.analyses.behaviour.whole_answers import (
    GeneratedAnswers,
    generate_answers,
    place_accuracy,
    whole_errors,
)
from jaxfourier.analyses.causal.ablation import ablation_table
from jaxfourier.analyses.causal.ablation_rows import RowStore
from jaxfourier.analyses.causal.counterfactuals import Counterfactuals, TaskPairs
from jaxfourier.analyses.causal.filters import FilterSettings
from jaxfourier.analyses.causal.given_pairs import GivenPairs
from jaxfourier.analyses.causal.helix import fit_answer_helix, fit_helix
from jaxfourier.analyses.causal.long_task_pairs import LongTaskPairs
from jaxfourier.analyses.causal.patching_map import patching_map
from jaxfourier.analyses.causal.steering import steer
from jaxfourier.analyses.core import needs
from jaxfourier.analyses.core.eval_set import EvalSet, PromptRequest
from jaxfourier.analyses.core.observers import AccuracyObserver, Observer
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
from jaxfourier.errors import Unanalysable, require_choice
from jaxfourier.fourier.basis import BasisName
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model, Unembedding
from jaxfourier.inference.subject import encode_prompts
from jaxfourier.tasks.tokenizer import PADDING

ABLATION, CIRCUIT, ERRORS = "ablation", "circuit", "errors"
# Groups of settings, for `Analysis.depends_on`.
_PAIR_KEYS = "task", "split", "shots", "score"
_ANSWER_KEYS = "task", "split", "prompts", "shots", "head"
_PROMPT_KEYS = "task", "split", "prompts", "shots", "place"
_SPECTRUM_KEYS = "unembedding", "basis"

logger = logging.getLogger(__name__)


class Unsuited(Unanalysable):
    """An analysis does not suit these problems, whichever model is given them."""


@dataclass(frozen=True)
class Request:
    """The analyses that the user chose, and their options."""

    names: Collection[str]
    prompts: PromptRequest = field(default_factory=PromptRequest)
    prompt: str | None = None
    unembedding: str = "raw"
    basis: str = "default"
    filters: FilterSettings = field(default_factory=FilterSettings)
    variable: str | None = None
    """The variable that the probes read in place of the answer."""
    by: Sequence[str] = ()
    """The variables that the accuracy is grouped by."""
    neuron_maps: bool = True
    """Whether the top neurons are mapped over the operands, which is slow in a large model."""
    history: Callable[[Model], History | None] = lambda _: None
    row_store: Callable[["Inputs"], RowStore | None] = lambda _: None
    """Returns the store in which an ablation keeps a model's finished rows, if there is one."""

    def __post_init__(self) -> None:
        require_choice("unembedding", self.unembedding, get_args(Unembedding))
        require_choice("basis", self.basis, get_args(BasisName))


class Inputs:
    """The inputs that the analyses of one model share. Each is computed when it is first used."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model.at_place(request.prompts.place)
        self.request = request
        self.spectrum_options = request.unembedding, request.basis

    @cached_property
    def eval_set(self) -> EvalSet:
        return self.request.prompts.eval_set_for(self._model.require_number_line())

    @cached_property
    def model(self) -> Model:
        """The model, with the problems' possible answers in the place of the numbers."""
        if CIRCUIT in self.request.names:
            return self._model
        return self._model.answering(self.eval_set.answer_format)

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
        if self.eval_set.task and self.eval_set.place is not None:
            return LongTaskPairs(self.model, self.eval_set)
        return (TaskPairs if self.eval_set.pair_task else GivenPairs)(self.model, self.eval_set)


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
    needs: Sequence[Callable[[EvalSet], str | None]] = ()
    """Each returns the reason why the analysis does not suit the problems, or None if it does."""


def _errors(inputs: Inputs) -> Result | Observer:
    if inputs.eval_set.place is None:
        return ErrorObserver(inputs.eval_set.answer_format.scale)
    return whole_errors(inputs.model, inputs.eval_set, inputs.answered)


def _from_right_answers(
    inputs: Inputs, summarise: Callable[[np.ndarray], Result]
) -> Result | Observer:
    """Summarise which of the problems the model answers correctly as a whole."""
    if inputs.eval_set.place is None:
        return AccuracyObserver(len(inputs.eval_set.examples), summarise)
    return summarise(inputs.answered.right)


def _plane(inputs: Inputs) -> Result | Observer:
    operands, is_sum = inputs.eval_set.whole.operands, inputs.eval_set.operation.is_sum
    return _from_right_answers(inputs, partial(accuracy_plane, operands, is_sum=is_sum))


def _groups(inputs: Inputs) -> Result | Observer:
    problems = inputs.eval_set.problems
    names = groups.checked_variables(problems, inputs.request.by)
    if not names and not inputs.eval_set.task:
        names = groups.default_variables(problems)
    if not names:
        raise Unsuited(
            f"it needs a column with 2 to {groups.MOST_DEFAULT_GROUPS} values, or one that --by "
            "names."
        )
    return _from_right_answers(inputs, partial(groups.group_accuracy, problems, names))


def _patching_analysis(
    run: Callable[[Counterfactuals], Result],
    *requirements: Callable[[EvalSet], str | None],
    is_default: bool = True,
) -> Analysis:
    return Analysis(
        run=lambda inputs: run(inputs.counterfactuals),
        depends_on=_PAIR_KEYS,
        command="analyze",
        is_default=is_default,
        may_not_apply=True,
        needs=requirements,
    )


# The quick ones come first, so that bad input is refused before a long pass.
ANALYSES: dict[str, Analysis] = {
    "prompt": Analysis(
        lambda inputs: module_logits(inputs.model, *inputs.one_prompt, *inputs.spectrum_options),
        ("shots", *_SPECTRUM_KEYS),
        needs=[needs.ordered_answers],
    ),
    "reconstruction": Analysis(
        lambda inputs: reconstruct(*inputs.one_prompt, classes=inputs.model.classes),
        ("shots",),
        needs=[needs.ordered_answers],
    ),
    "embeddings": Analysis(
        lambda inputs: model_spectra(inputs.model), (), needs=[needs.embedded_answers]
    ),
    "clusters": Analysis(
        lambda inputs: cluster_numbers(inputs.model.number_embedding()),
        (),
        needs=[needs.number_answers],
    ),
    ERRORS: Analysis(_errors, _ANSWER_KEYS),
    "plane": Analysis(
        _plane,
        _ANSWER_KEYS,
        needs=[needs.two_small_operands],
    ),
    "groups": Analysis(_groups, _ANSWER_KEYS),
    "places": Analysis(
        lambda inputs: place_accuracy(inputs.answered, inputs.eval_set),
        _ANSWER_KEYS,
        needs=[needs.number_answers, needs.several_tokens],
    ),
    "lens": Analysis(
        lambda inputs: LensObserver(
            inputs.model, inputs.eval_set.answer_format.scale != "unordered"
        )
    ),
    "spectra": Analysis(
        lambda inputs: ModuleObserver(inputs.model, *inputs.spectrum_options),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
        needs=[needs.ordered_answers],
    ),
    "heads": Analysis(
        lambda inputs: HeadObserver(inputs.model, *inputs.spectrum_options),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
        needs=[needs.ordered_answers],
    ),
    "probes": Analysis(
        lambda inputs: ProbeObserver(
            inputs.model, inputs.eval_set, inputs.request.variable, *inputs.spectrum_options
        ),
        _PROMPT_KEYS + _SPECTRUM_KEYS,
    ),
    "digits": Analysis(
        lambda inputs: DigitObserver(inputs.model, inputs.eval_set), needs=[needs.some_number]
    ),
    # The patching map costs as much as all the other analyses together.
    "patching": _patching_analysis(patching_map, is_default=False),
    "helix": _patching_analysis(fit_helix),
    "answer-helix": _patching_analysis(fit_answer_helix, needs.number_answers),
    "steering": _patching_analysis(steer, needs.number_answers),
    "neurons": Analysis(
        lambda inputs: find_neurons(inputs.model, inputs.eval_set, inputs.request.neuron_maps),
        (*_PROMPT_KEYS, "head"),
        may_not_apply=True,
    ),
    ABLATION: Analysis(
        lambda inputs: ablation_table(
            inputs.model,
            inputs.eval_set,
            inputs.request.filters,
            *inputs.spectrum_options,
            inputs.request.row_store(inputs),
        ),
        (*_PROMPT_KEYS, "head", *_SPECTRUM_KEYS, "position", "controls"),
        "ablate",
        needs=[needs.ordered_answers],
    ),
    CIRCUIT: Analysis(
        lambda inputs: find_circuit(inputs.model, inputs.request.history(inputs.model)), (), CIRCUIT
    ),
}


def analyses_of(command: str, defaults_only: bool = False) -> list[str]:
    """Return the names of the analyses that belong to a command."""
    names = (name for name, analysis in ANALYSES.items() if analysis.command == command)
    return [name for name in names if ANALYSES[name].is_default or not defaults_only]
