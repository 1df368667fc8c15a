"""Each analysis of one loaded model, as arrays."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.behaviour.accuracy_plane import AccuracyPlane
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.whole_answers import PlaceAccuracy
from jaxfourier.analyses.causal.filters import (
    FilterSettings,
    Layers,
    choose_places,
    choose_subspaces,
)
from jaxfourier.analyses.causal.helix import AnswerHelix, Helix
from jaxfourier.analyses.causal.patching_map import PatchingMap
from jaxfourier.analyses.causal.steering import Steering
from jaxfourier.analyses.core.eval_set import PromptRequest, TaskChoice
from jaxfourier.analyses.core.runner import run_analyses
from jaxfourier.analyses.core.table import Inputs, Request
from jaxfourier.analyses.core.task_scores import TaskScores, guess_accuracy
from jaxfourier.analyses.neurons.survey import Neurons
from jaxfourier.analyses.probing.digit_probes import DigitProbes
from jaxfourier.analyses.probing.lens import Lens
from jaxfourier.analyses.probing.operand_grid import grid_of, on_grid, values_at
from jaxfourier.analyses.probing.probes import MAX_PROMPTS, Probes
from jaxfourier.analyses.spectral import module_logits as one_prompt
from jaxfourier.analyses.spectral.module_logits import ModuleLogits
from jaxfourier.analyses.spectral.module_spectra import HeadSpectra, ModuleSpectra
from jaxfourier.analyses.spectral.number_clusters import NumberClusters, cluster_numbers
from jaxfourier.analyses.spectral.reconstruction import LARGEST, Reconstruction, reconstruct
from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError, listed, require_choice, require_count
from jaxfourier.fourier.projection import ProjectionFilter
from jaxfourier.inference import decoding
from jaxfourier.inference.model import Model
from jaxfourier.inference.running import require_memory
from jaxfourier.inference.subject import Subject, encode_prompts, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.context import SITES
from jaxfourier.models.sites import site_at, state_shape
from jaxfourier.tasks.dataset import possible_problems, prompt_texts, templates_of

logger = logging.getLogger(__name__)


def examples(
    subject: Subject, *, task: TaskChoice = None, split: str = "test", limit: int | None = None
) -> tuple[list[str], Int[np.ndarray, " prompts"]]:
    """The prompts that the analyses ask this model, and their right answers.

    `task`, `split` and `limit` are as in `analyze`.

    >>> examples(subject, limit=4)[1].shape
    (4,)
    """
    eval_set = PromptRequest(task, split, limit).build(_model(subject))
    asked = eval_set.whole
    kind = np.int64 if np.abs(asked.answers).max() < 2**63 else object
    return prompt_texts(eval_set.task, asked.templates, asked.operands), np.array(
        asked.answers.tolist(), kind
    )


def logit_lens(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> Lens:
    """The accuracy of the top number if the model stops after each layer.

    `task`, `split`, `limit`, `shots` and `place` are as in `analyze`.

    >>> logit_lens(subject).exact.shape  # The embedding, and each layer.
    (3,)
    """
    return _run("lens", subject, PromptRequest(task, split, limit, "numbers", shots, place))


def module_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> ModuleSpectra:
    """The spectra of each module's logits over a split, as (attention or MLP, layer, component).

    `unembedding`, `basis`, `task`, `split`, `limit`, `shots` and `place` are as in `analyze`.

    >>> module_spectra(subject).magnitude.shape
    (2, 2, 501)
    """
    return _run(
        "spectra",
        subject,
        PromptRequest(task, split, limit, "numbers", shots, place),
        unembedding,
        basis,
    )


def head_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> HeadSpectra:
    """The spectra of each attention head's logits over a split, as (layer, head, component).

    `unembedding`, `basis`, `task`, `split`, `limit`, `shots` and `place` are as in `analyze`.

    >>> head_spectra(subject).magnitude.shape
    (2, 2, 501)
    """
    return _run(
        "heads",
        subject,
        PromptRequest(task, split, limit, "numbers", shots, place),
        unembedding,
        basis,
    )


def answer_errors(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> AnswerErrors:
    """The model's loss, its accuracy modulo 2, 5 and 10, and how far its wrong answers are off.

    `task`, `split`, `limit`, `head` and `shots` are as in `analyze`.

    >>> answer_errors(subject, limit=8).total
    8
    """
    return _run("errors", subject, PromptRequest(task, split, limit, head, shots))


def probes(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> Probes:
    """Each module's outliers, and how well each layer tells the answer modulo 2, 5 and 10.

    `unembedding`, `basis`, `task`, `split`, `limit`, `shots` and `place` are as in `analyze`.

    >>> probes(subject).kappa.shape  # (attention, MLP or stream; layer; modulus)
    (3, 2, 3)
    """
    limit = MAX_PROMPTS if limit is None else limit
    return _run(
        "probes",
        subject,
        PromptRequest(task, split, limit, "numbers", shots, place),
        unembedding,
        basis,
    )


def digit_probes(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> DigitProbes:
    """How well a linear map reads each digit of a, b and the answer at the answer position.

    `task`, `split`, `limit`, `shots` and `place` are as in `analyze`.

    >>> digit_probes(subject).accuracy.shape  # (a, b or answer; embedding and each layer; digit)
    (3, 3, 2)
    """
    limit = MAX_PROMPTS if limit is None else limit
    return _run("digits", subject, PromptRequest(task, split, limit, "numbers", shots, place))


def place_accuracy(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> PlaceAccuracy:
    """The exact match of answers of several tokens, and by place, carries and length.

    `task`, `split`, `limit`, `head` and `shots` are as in `analyze`.

    >>> list(place_accuracy(subject, task={"number_tokens": "tokenizer"}).to_frame())
    ['by', 'value', 'accuracy']
    """
    return _run("places", subject, PromptRequest(task, split, limit, head, shots))


def patching(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> PatchingMap:
    """How much each site, layer and position carries the first operand to the answer.

    `task`, `split`, `limit` and `shots` are as in `analyze`.

    >>> patching(subject).rise.shape[:2]  # (attention, MLP or stream; layer; position)
    (3, 2)
    """
    return _run("patching", subject, PromptRequest(task, split, limit, "numbers", shots))


def helix(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Helix:
    """How well a helix stands in for the first operand's state, beside PCA and the full state.

    `task`, `split`, `limit` and `shots` are as in `analyze`.

    >>> helix(subject).explained.shape  # The embedding, and each layer.
    (3,)
    """
    return _run("helix", subject, PromptRequest(task, split, limit, "numbers", shots))


def answer_helix(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> AnswerHelix:
    """How well a helix of the answer stands in for the last token's state, after each layer.

    `task`, `split`, `limit` and `shots` are as in `analyze`.

    >>> answer_helix(subject).helix.shape  # The embedding, and each layer.
    (3,)
    """
    return _run("answer-helix", subject, PromptRequest(task, split, limit, "numbers", shots))


def neurons(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    place: int = 0,
) -> Neurons:
    """Each MLP neuron's effect at the last token, how many are needed, and what each follows.

    `task`, `split`, `limit`, `head`, `shots` and `place` are as in `analyze`.

    >>> list(neurons(subject).to_frame())[:6]
    ['layer', 'neuron', 'effect', 'variable', 'period', 'explained']
    """
    prompts = PromptRequest(task, split, limit, head, shots, place)
    inputs = Inputs(_model(subject), Request(["neurons"], prompts))
    found = cast(Neurons, run_analyses(inputs)["neurons"])
    scores = TaskScores(found.accuracy[-1], guess_accuracy(inputs.eval_set.examples))
    if not scores.can_do_task:
        logger.warning(
            "%s cannot do the task: its accuracy is %.1f%%. So the count of needed neurons says "
            "nothing.",
            *(subject.name, 100 * scores.accuracy),
        )
    return found


def accuracy_plane(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> AccuracyPlane:
    """Which pairs (a, b) the model gets right, and its accuracy by the number of carries.

    `task`, `split`, `limit`, `head` and `shots` are as in `analyze`.

    >>> list(accuracy_plane(subject).to_frame())
    ['a', 'b', 'carries', 'right']
    """
    return _run("plane", subject, PromptRequest(task, split, limit, head, shots))


@explaining_lack_of_memory()
def operand_grid(
    subject: Subject,
    site: str,
    layer: int = 0,
    *,
    units: Sequence[int] | None = None,
    task: TaskChoice = None,
    template: int = -1,
    place: int = 0,
) -> np.ma.MaskedArray:
    """A `site` of one `layer` at the answer position, as (a, b, units). Index a is the operand a.

    Pairs outside the `task`, which is as in `analyze`, are masked. All are asked in one of its
    templates, by default the last: `template` is its index. `units` picks some of the site's.
    `place` is as in `analyze`. With `task.digits`, index a is the operand's group at that place.

    >>> operand_grid(subject, "neurons", layer=-1).shape
    (41, 41, 128)
    """
    model = model_of(subject)
    where, eval_set = site_at(model.config, site, layer), None
    require_choice(
        "site with units", where.name, [name for name in SITES if name != "attn_pattern"]
    )
    if model.modulus and task is None:
        settings = model.training.task if model.training else TaskSettings(modulus=model.modulus)
    else:
        eval_set = PromptRequest(task, place=place).build(model.require_number_line())
        settings = eval_set.task
    [width], templates = state_shape(model.config, where.name, 1), len(templates_of(settings))
    require_count("template", template, -templates, templates - 1)
    chosen = list(range(width)) if units is None else listed(units)
    for unit in chosen:
        require_count("A unit", unit, -width, width - 1)
    size = len(model.tokenizer.number_ids) if settings.digits else settings.operands.stop
    require_memory("The grid", 3 * size**2 * len(chosen))
    if eval_set:
        asked, cells, side = grid_of(model, eval_set, template=template)
        prompts, cells, size = (
            asked.prompts,
            cells + settings.min_operand,
            side + settings.min_operand,
        )
    else:
        require_count("place", place, 0, 0)
        cells = possible_problems(settings, model.tokenizer)[0]
        prompts = encode_prompts(model, prompt_texts(settings, np.zeros(len(cells), int), cells))
    if not len(prompts):
        raise InputError(f"No pair of that grid has an answer with a token at place {place}.")
    return on_grid(cells, values_at(model, prompts, {where: chosen}), size)


def steering(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Steering:
    """How often the last digit follows a turn of a state's phases.

    `task`, `split`, `limit` and `shots` are as in `analyze`.

    >>> steering(subject).predicted.shape  # (operand or answer, two periods or four, depth)
    (2, 2, 3)
    """
    return _run("steering", subject, PromptRequest(task, split, limit, "numbers", shots))


@explaining_lack_of_memory()
def module_logits(
    subject: Subject, prompt: str | None = None, *, unembedding: str = "raw", basis: str = "default"
) -> ModuleLogits:
    """What each module adds to the number logits of one `prompt`, and the spectrum of that.

    `unembedding`, `basis` and the default prompt are as in `analyze`.

    >>> module_logits(subject, "Calculate 2 + 3.").logits.shape  # (attention or MLP, layer, number)
    (2, 2, 1000)
    """
    return one_prompt.module_logits(_model(subject), *_asked(subject, prompt), unembedding, basis)


@explaining_lack_of_memory()
def reconstruct_logits(
    subject: Subject, prompt: str | None = None, largest: int = LARGEST
) -> Reconstruction:
    """The final number logits of one `prompt`, and the waves of their `largest` components.

    >>> reconstruct_logits(subject, "Calculate 2 + 3.", largest=4).waves.shape  # (wave, number)
    (4, 1000)
    """
    require_count("largest", largest, 1)
    return reconstruct(*_asked(subject, prompt), largest)


@explaining_lack_of_memory()
def number_clusters(subject: Subject) -> NumberClusters:
    """A t-SNE map of the number embeddings, and their ten k-means clusters.

    >>> number_clusters(subject).points.shape  # (number, coordinate)
    (1000, 2)
    """
    return cluster_numbers(_model(subject).number_embedding())


@explaining_lack_of_memory()
def filtered_logits(
    subject: Subject,
    prompts: Sequence[str],
    band: str,
    site: str = "both",
    *,
    layers: Layers = None,
    position: str = "answer",
    tau: int | None = None,
    unembedding: str = "raw",
    basis: str = "default",
) -> Float[np.ndarray, "prompts numbers"]:
    """`subject.number_logits(prompts)`, with a `band` projected out of the outputs at a `site`.

    Those two, `layers`, `position`, `tau`, `unembedding` and `basis` are as in `ablate`.

    >>> filtered_logits(subject, ["Calculate 2 + 3."], "10,5", "mlp").shape  # (prompt, number)
    (1, 1000)
    """
    model = _model(subject)
    settings = FilterSettings([band], [site], layers, position=position, tau=tau)
    [place] = choose_places(model, settings)
    [subspace] = choose_subspaces(model, settings, unembedding, basis)
    if subspace.degenerate:
        logger.warning("Band %s is degenerate here: the other components go too.", subspace.band)
    hooks = place.hooks(ProjectionFilter(model.replicate(subspace.projector())))
    tokens = encode_prompts(model, prompts)
    return decoding.number_logits(model, tokens, hooks, everywhere=position == "all")


def _model(subject: Subject) -> Model:
    return model_of(subject).require_number_line()


def _asked(subject: Subject, prompt: str | None) -> tuple[str, decoding.Completion]:
    model = _model(subject)
    if prompt is None:
        return Inputs(model, Request([])).one_prompt
    return prompt, one_prompt.complete_tokens(model, encode_prompts(model, [prompt]))


@explaining_lack_of_memory()
def _run(name: str, subject: Subject, prompts: PromptRequest, *reading: Any) -> Any:
    return run_analyses(Inputs(_model(subject), Request([name], prompts, None, *reading)))[name]
