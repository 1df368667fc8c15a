"""Each analysis of one loaded model, as arrays."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses import module_logits as one_prompt
from jaxfourier.analyses.answer_errors import AnswerErrors, ErrorObserver
from jaxfourier.analyses.counterfactuals import Counterfactuals
from jaxfourier.analyses.filters import FilterSettings, Layers, choose_places, choose_subspaces
from jaxfourier.analyses.helix import Helix, fit_helix
from jaxfourier.analyses.lens import Lens, LensObserver
from jaxfourier.analyses.module_logits import ModuleLogits
from jaxfourier.analyses.module_spectra import HeadObserver, ModuleObserver
from jaxfourier.analyses.number_clusters import NumberClusters, cluster_numbers
from jaxfourier.analyses.observing import Observer, Result, observe
from jaxfourier.analyses.patching_map import PatchingMap, patching_map
from jaxfourier.analyses.probes import MAX_PROMPTS, ProbeObserver, Probes
from jaxfourier.analyses.questions import Asking, TaskChoice
from jaxfourier.analyses.reconstruction import LARGEST, Reconstruction, reconstruct
from jaxfourier.analyses.steering import Steering, steer
from jaxfourier.errors import require_count
from jaxfourier.fourier.moments import Spectra
from jaxfourier.models import answering
from jaxfourier.models.model import Model
from jaxfourier.models.subject import Subject, encode_prompts, model_of
from jaxfourier.tasks.arithmetic import prompt_text

logger = logging.getLogger(__name__)


def examples(
    subject: Subject, *, task: TaskChoice = None, split: str = "test", limit: int | None = None
) -> tuple[list[str], Int[np.ndarray, " prompts"]]:
    """The prompts that the analyses ask this model, and their right answers."""
    questions = Asking(task, split, limit).questions_for(_model(subject))
    asked = questions.examples
    chosen = zip(asked.templates.tolist(), asked.operands.tolist(), strict=True)
    return [prompt_text(questions.task, at, a, b) for at, (a, b) in chosen], asked.answers.copy()


def logit_lens(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Lens:
    """The accuracy of the top number if the model stops after each layer."""
    return _watch(
        subject, LensObserver(_model(subject)), Asking(task, split, limit, "numbers", shots)
    )


def module_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Spectra:
    """The spectra of each module's logits over a split, as (attention or MLP, layer, component)."""
    observer = ModuleObserver(_model(subject), unembedding, basis)
    return _watch(subject, observer, Asking(task, split, limit, "numbers", shots))


def head_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Spectra:
    """The spectra of each attention head's logits over a split, as (layer, head, component)."""
    observer = HeadObserver(_model(subject), unembedding, basis)
    return _watch(subject, observer, Asking(task, split, limit, "numbers", shots))


def answer_errors(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> AnswerErrors:
    """The model's loss, its accuracy modulo 2, 5 and 10, and how far its wrong answers are off."""
    return _watch(subject, ErrorObserver(), Asking(task, split, limit, head, shots))


def probes(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Probes:
    """Each module's outliers, and how well each layer tells the answer modulo 2, 5 and 10."""
    model = _model(subject)
    questions = Asking(task, split, limit, "numbers", shots).questions_for(model)
    questions = replace(questions, examples=questions.examples.take(slice(MAX_PROMPTS)))
    observer = ProbeObserver(model, len(questions.examples), unembedding, basis)
    observe(model, questions, [observer])
    return observer.result()


def patching(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> PatchingMap:
    """How much each site, layer and position carries the first operand to the answer."""
    return patching_map(_pairs(subject, Asking(task, split, limit, "numbers", shots)))


def helix(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Helix:
    """How well a helix stands in for the first operand's state, beside PCA and the full state."""
    return fit_helix(_pairs(subject, Asking(task, split, limit, "numbers", shots)))


def steering(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
) -> Steering:
    """How often the last digit follows a turn of a state's phases."""
    return steer(_pairs(subject, Asking(task, split, limit, "numbers", shots)))


def module_logits(
    subject: Subject, prompt: str | None = None, *, unembedding: str = "raw", basis: str = "default"
) -> ModuleLogits:
    """What each module adds to the number logits of one prompt, and the spectrum of that."""
    return one_prompt.module_logits(_model(subject), *_asked(subject, prompt), unembedding, basis)


def reconstruct_logits(
    subject: Subject, prompt: str | None = None, largest: int = LARGEST
) -> Reconstruction:
    """The final number logits of one prompt, and the waves of their largest components."""
    require_count("largest", largest, 1)
    return reconstruct(*_asked(subject, prompt), largest)


def number_clusters(subject: Subject) -> NumberClusters:
    """A t-SNE map of the number embeddings, and their ten k-means clusters."""
    return cluster_numbers(_model(subject).number_embedding())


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
    """As `subject.number_logits`, with a band projected out of the modules' outputs."""
    model = _model(subject)
    settings = FilterSettings([band], [site], layers, position=position, tau=tau)
    [place] = choose_places(model, settings)
    [subspace] = choose_subspaces(model, settings, unembedding, basis)
    if subspace.degenerate:
        logger.warning("Band %s is degenerate here: the other components go too.", subspace.band)
    modules = place.modules(model.config.layers)
    projection = answering.Projection(model.on_every_device(subspace.projector()[None]), modules)
    tokens = encode_prompts(model, prompts)
    return answering.number_logits(model, tokens, projection, everywhere=position == "all")


def _model(subject: Subject) -> Model:
    return model_of(subject).require_number_line()


def _asked(subject: Subject, prompt: str | None) -> tuple[str, answering.Reply]:
    model = _model(subject)
    prompt = Asking().questions_for(model).example if prompt is None else prompt
    return prompt, one_prompt.reply_to(model, prompt)


def _pairs(subject: Subject, asking: Asking) -> Counterfactuals:
    model = _model(subject)
    return Counterfactuals(model, asking.questions_for(model))


def _watch(subject: Subject, observer: Observer[Result], asking: Asking) -> Result:
    model = _model(subject)
    observe(model, asking.questions_for(model), [observer])
    return observer.result()
