"""The functions that run one analysis on one loaded model, and return its results as arrays."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.behaviour.accuracy_plane import AccuracyPlane
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.group_accuracy import GroupAccuracy
from jaxfourier.analyses.behaviour.whole_answers import PlaceAccuracy
from jaxfourier.analyses.causal.filters import (
    FilterSettings,
    Layers,
    choose_subspaces,
    choose_targets,
)
from jaxfourier.analyses.causal.helix import AnswerHelix, Helix
from jaxfourier.analyses.causal.patching_map import PatchingMap
from jaxfourier.analyses.causal.steering import Steering
from jaxfourier.analyses.core import needs
from jaxfourier.analyses.core.eval_set import EvalSet, PromptRequest
from jaxfourier.analyses.core.runner import run_analyses
from jaxfourier.analyses.core.table import Inputs, Request
from jaxfourier.analyses.core.task_choice import TaskChanges, TaskChoice
from jaxfourier.analyses.core.task_scores import TaskScores, guess_accuracy
from jaxfourier.analyses.neurons.survey import Neurons
from jaxfourier.analyses.probing.digit_probes import DigitProbes
from jaxfourier.analyses.probing.lens import Lens
from jaxfourier.analyses.probing.operand_grid import (
    cells_by_variables,
    grid_of,
    last_token_values,
    on_grid,
)
from jaxfourier.analyses.probing.probes import MAX_PROMPTS, Probes
from jaxfourier.analyses.spectral import module_logits as one_prompt
from jaxfourier.analyses.spectral.module_logits import ModuleLogits
from jaxfourier.analyses.spectral.module_spectra import HeadSpectra, ModuleSpectra
from jaxfourier.analyses.spectral.number_clusters import NumberClusters, cluster_numbers
from jaxfourier.analyses.spectral.reconstruction import LARGEST, Reconstruction, reconstruct
from jaxfourier.config.settings import TaskSettings
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, listed, require_choice, require_count
from jaxfourier.fourier.projection import ProjectionFilter
from jaxfourier.inference import decoding
from jaxfourier.inference.model import Model
from jaxfourier.inference.running import require_memory
from jaxfourier.inference.subject import Subject, encode_prompts, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.context import SITES
from jaxfourier.models.sites import WIDE_SITES, site_at, state_shape
from jaxfourier.tasks.answer_formats import OneToken, single_tokens
from jaxfourier.tasks.dataset import possible_problems, prompt_texts, templates_of
from jaxfourier.tasks.files.columns import checked_labels
from jaxfourier.tasks.files.sources import ProblemSource

logger = logging.getLogger(__name__)


def logit_lens(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> Lens:
    """Measure the accuracy of the likeliest number if the model stops after each layer.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, shots, place: As in `analyze`.

    Returns:
        The accuracies `exact`, `within_2` and `within_10`, each (layers + 1,). Entry 0 is for the
        embedding, and entry i + 1 for the residual stream after layer i.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> logit_lens(subject).exact.shape  # The embedding, and each layer.
    (3,)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("lens", subject, prompts)


def module_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> ModuleSpectra:
    """Compute the Fourier spectra of what attention and the MLPs add to the number logits.

    Args:
        subject: The model, as `load` returns it.
        unembedding, basis, task, problems, split, limit, shots, place: As in `analyze`.

    Returns:
        The spectra over the prompts of the split. `periods` is (components,). `magnitude`,
        `baseline`, `variance` and `explained` are each (2, layers, components), with attention
        first and the MLP second.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> module_spectra(subject).magnitude.shape
    (2, 2, 501)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("spectra", subject, prompts, unembedding, basis)


def head_spectra(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> HeadSpectra:
    """Compute the Fourier spectra of what each attention head adds to the number logits.

    Args:
        subject: The model, as `load` returns it.
        unembedding, basis, task, problems, split, limit, shots, place: As in `analyze`.

    Returns:
        The spectra over the prompts of the split. `periods` is (components,). `magnitude`,
        `baseline`, `variance` and `explained` are each (layers, heads, components).

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> head_spectra(subject).magnitude.shape
    (2, 2, 501)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("heads", subject, prompts, unembedding, basis)


def answer_errors(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> AnswerErrors:
    """Measure a model's loss and accuracy, and how far its wrong answers are from the right ones.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, head, shots: As in `analyze`.

    Returns:
        The `loss`, the `accuracy`, the accuracies modulo 2, 5 and 10, and counts of the kinds of
        error, all as scalars. `histogram` maps each difference from the right answer to its count.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> answer_errors(subject, limit=8).total
    8
    """
    prompts = PromptRequest(
        task=task, problems=problems, split=split, limit=limit, head=head, shots=shots
    )
    return _run("errors", subject, prompts)


def probes(
    subject: Subject,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
    variable: str | None = None,
) -> Probes:
    """Probe each layer for the answer modulo 2, 5 and 10, and find each module's spectral outliers.

    Args:
        subject: The model, as `load` returns it.
        unembedding, basis, task, problems, split, shots, place: As in `analyze`.
        limit: The greatest number of prompts to use. By default, 1,024.
        variable: A variable of the problems, to read in place of the answer.

    Returns:
        The probes' scores `kappa` (3, layers, 3), and the list of `outliers`. The first axis of
        `kappa` is attention's output, the MLP's output and the residual stream. The last is the
        moduli 2, 5 and 10. For words, and for a variable with at most 12 values, the probe reads
        the value itself, so that axis has one entry.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> probes(subject).kappa.shape  # (attention, MLP or stream; layer; modulus)
    (3, 2, 3)
    """
    limit = MAX_PROMPTS if limit is None else limit
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("probes", subject, prompts, unembedding, basis, variable=variable)


def digit_probes(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int = 0,
) -> DigitProbes:
    """Measure how well linear probes read each digit of a, b and the answer at the last token.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, shots, place: As in `analyze`.
        limit: The greatest number of prompts to use. By default, 1,024.

    Returns:
        The probes' `accuracy` (3, layers + 1, digits), and the `chance` level (3, 1, digits). The
        first axis is its `numbers`, usually a, b and the answer. The second is the embedding, and
        then the residual stream after each layer. Digit 0 is the last digit.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> digit_probes(subject).accuracy.shape  # (a, b or answer; embedding and each layer; digit)
    (3, 3, 2)
    """
    limit = MAX_PROMPTS if limit is None else limit
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("digits", subject, prompts)


def place_accuracy(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> PlaceAccuracy:
    """Measure the accuracy of answers of several tokens, overall and by digit, carries and length.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, head, shots: As in `analyze`.

    Returns:
        The exact-match `accuracy`, and three arrays of accuracies. `by_place` (digits,) starts at
        the last digit, `by_carries` (counts,) at no carry, and `by_length` (lengths,) at operands
        of one digit.

    Raises:
        InputError: If an argument is invalid, the task's answers are single tokens, or the model is
            one for modular arithmetic.

    >>> list(place_accuracy(subject, task={"number_tokens": "tokenizer"}).to_frame())
    ['by', 'value', 'accuracy']
    """
    prompts = PromptRequest(
        task=task, problems=problems, split=split, limit=limit, head=head, shots=shots
    )
    return _run("places", subject, prompts)


def patching(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> PatchingMap:
    """Measure by activation patching where the model carries the first operand to the answer.

    Each state of a clean prompt is patched into a prompt with another first operand, or into the
    problem's own corrupt prompt.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, shots: As in `analyze`.
        place: If answers have several tokens, score only this one, counted as in `analyze`. By
            default, the whole answer is scored.

    Returns:
        The `rise` (3, layers, tokens) of the clean answer's score under each patch. Its first axis
        is attention's output, the MLP's output and the residual stream. Its last axis is the
        `tokens` of the prompt, from the first operand on. `score` names what was measured: the
        logit of an answer of one token, or the log-probability of a longer one.

    Raises:
        InputError: If an argument is invalid, no two prompts of the same length form a pair, or
            the model is one for modular arithmetic.

    >>> patching(subject).rise.shape[:2]  # (attention, MLP or stream; layer; position)
    (3, 2)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("patching", subject, prompts)


def helix(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> Helix:
    """Fit a helix to the first operand's state, and test how well it can replace that state.

    An operand of several tokens is patched at all of them. Each has its own helix, in the number
    that has been read up to that token.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, shots: As in `analyze`.
        place: As in `patching`.

    Returns:
        Arrays of shape (layers + 1,). `explained` is the helix's share of the variance. `helix`,
        `pca` and `full` are the rise of the right answer's `score` when the helix, a PCA fit or the
        full state is patched in. Entry 0 is for the embedding, and entry i + 1 for the residual
        stream after layer i.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic. Also if
            the first operand stands twice in the prompt, or has fewer than ten values.

    >>> helix(subject).explained.shape  # The embedding, and each layer.
    (3,)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("helix", subject, prompts)


def answer_helix(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> AnswerHelix:
    """Fit a helix of the answer to the last token's state, and test how well it can replace it.

    That is the last token of the prompt. With `place`, the helix is in the answer without the
    digits below that place.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, shots: As in `analyze`.
        place: As in `patching`.

    Returns:
        The arrays `explained`, `helix`, `pca` and `full`, as in `helix`, and the control
        `shuffled`, which is a helix fitted to shuffled answers. Each is (layers + 1,).

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic. Also if
            the answers are not numbers, or the task has too few pairs to fit the helix on.

    >>> answer_helix(subject).helix.shape  # The embedding, and each layer.
    (3,)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("answer-helix", subject, prompts)


@explaining_lack_of_memory()
@outside_users_mesh()
def neurons(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    place: int = 0,
) -> Neurons:
    """Measure each MLP neuron's effect at the last token, and how many neurons the model needs.

    It logs a warning if the model cannot do the task, since the count then has no meaning.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, head, shots, place: As in `analyze`.

    Returns:
        Each neuron's `effect` on the right logit, and the `variable`, `period` and `explained`
        share of the wave that fits it best. Each of these is (layers, neurons). `accuracy`
        (counts,) is measured with only the top `kept` neurons, and `needed` is the fewest that keep
        95% of the accuracy.

    Raises:
        InputError: If an argument is invalid, there are too few prompts, or the model is one for
            modular arithmetic.

    >>> list(neurons(subject).to_frame())[:6]
    ['layer', 'neuron', 'effect', 'variable', 'period', 'explained']
    """
    prompts = PromptRequest(
        task=task, problems=problems, split=split, limit=limit, head=head, shots=shots, place=place
    )
    inputs = Inputs(_checked_model(subject), Request(names=["neurons"], prompts=prompts))
    result = cast(Neurons, run_analyses(inputs)[0]["neurons"])
    scores = TaskScores(result.accuracy[-1], guess_accuracy(inputs.eval_set.examples))
    if not scores.can_do_task:
        logger.warning(
            "%s cannot do the task: its accuracy is %.1f%%. So the count of needed neurons says "
            "nothing.",
            subject.name,
            100 * scores.accuracy,
        )
    return result


def accuracy_plane(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> AccuracyPlane:
    """Find which pairs (a, b) a model gets right, and its accuracy by the number of carries.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, head, shots: As in `analyze`.

    Returns:
        The arrays `a`, `b`, `carries` and `right`, each (prompts,), and the accuracies `by_carries`
        (counts,). If the task is not a sum, `carries` is None and `by_carries` is empty.

    Raises:
        InputError: If an argument is invalid, the task samples its operands (`task.digits`), or the
            model is one for modular arithmetic.

    >>> list(accuracy_plane(subject).to_frame())
    ['a', 'b', 'carries', 'right']
    """
    prompts = PromptRequest(
        task=task, problems=problems, split=split, limit=limit, head=head, shots=shots
    )
    return _run("plane", subject, prompts)


def group_accuracy(
    subject: Subject,
    by: Sequence[str] | str = (),
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
) -> GroupAccuracy:
    """Measure the accuracy for each value of some of the problems' variables.

    Args:
        subject: The model, as `load` returns it.
        by: One variable's name, or several. "answer" groups by the right answer. By default, your
            own problems are grouped by each column that has 2 to 50 values.
        task, problems, split, limit, head, shots: As in `analyze`.

    Returns:
        The lists `variable`, `value`, `count` and `accuracy`, with an entry for each group.

    Raises:
        InputError: If an argument is invalid, there is no variable to group by, or the model is one
            for modular arithmetic.

    >>> list(group_accuracy(subject, "a").to_frame())
    ['variable', 'value', 'count', 'accuracy']
    """
    prompts = PromptRequest(
        task=task, problems=problems, split=split, limit=limit, head=head, shots=shots
    )
    return _run("groups", subject, prompts, by=listed(by))


@explaining_lack_of_memory()
@outside_users_mesh()
def operand_grid(
    subject: Subject,
    site: str,
    layer: int = 0,
    *,
    units: Sequence[int] | None = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    variables: Sequence[str] | None = None,
    template: int = -1,
    place: int = 0,
) -> np.ma.MaskedArray:
    """Return the activations of one site at the last token, for every pair of operands (a, b).

    Args:
        subject: The model, as `load` returns it. It may be one for modular arithmetic, if `task` is
            not given.
        site: The name of any site with one vector for each position. "attn" and "attn_out" are both
            accepted, as are "mlp" and "mlp_out".
        layer: The site's layer. A negative layer counts from the last.
        units: The indices of the site's units to keep. By default, all.
        task, problems, place: As in `analyze`.
        variables: The two variables that index the grid of your own problems. By default, a and b.
            A whole number is its own index, and texts are numbered in sorted order. All splits are
            used, and a cell with several prompts has their mean.
        template: The index of the task's template in which all pairs are written. By default, the
            last.

    Returns:
        A masked array (a, b, units), whose first two indices are the operands themselves. Pairs
        that are not in the task are masked. With `task.digits`, the indices are the operands'
        groups of digits at `place`.

    Raises:
        InputError: If an argument is invalid, the grid would not fit in memory, or no answer has a
            token at `place`.

    >>> operand_grid(subject, "neurons", layer=-1).shape
    (41, 41, 128)
    """
    model = model_of(subject)
    chosen_site = site_at(model.config, site, layer)
    eval_set = None
    require_choice(
        "site with units",
        chosen_site.name,
        [name for name in SITES if name not in ("attn_pattern", *WIDE_SITES)],
    )
    if model.modulus and task is None and problems is None:
        settings: TaskSettings | None = (
            model.training.task if model.training else TaskSettings(modulus=model.modulus)
        )
    else:
        eval_set = _grid_prompts(model.require_number_line(), task, problems, variables, place)
        settings = None if variables else eval_set.pair_task
    [width] = state_shape(model.config, chosen_site.name, 1)
    template_count = len(templates_of(settings)) if settings else 1
    require_count("template", template, -template_count, template_count - 1)
    chosen_units = list(range(width)) if units is None else listed(units)
    for unit in chosen_units:
        require_count("A unit", unit, -width, width - 1)
    if settings is None:
        assert eval_set
        cells = cells_by_variables(eval_set, listed(variables or ("a", "b")))
        rows, columns = (cells.max(axis=0) + 1).tolist()
        require_memory("The grid", (3 * rows * columns + len(cells)) * len(chosen_units))
        prompts, site_units = eval_set.examples.prompts, {chosen_site: chosen_units}
        values = last_token_values(model, prompts, site_units, eval_set.preamble)
        return on_grid(cells, values, (rows, columns))
    if variables:
        raise InputError("A model for modular arithmetic has only a and b. Leave out variables.")
    size = len(model.tokenizer.number_ids) if settings.digits else settings.operand_range.stop
    require_memory("The grid", 3 * size**2 * len(chosen_units))
    if eval_set:
        examples, cells, side = grid_of(model, eval_set, template=template)
        prompts = examples.prompts
        cells = cells + settings.min_operand
        size = side + settings.min_operand
    else:
        require_count("place", place, 0, 0)
        cells = possible_problems(settings, model.tokenizer)[0]
        prompts = encode_prompts(model, prompt_texts(settings, np.zeros(len(cells), int), cells))
    if not len(prompts):
        raise InputError(f"No pair of that grid has an answer with a token at place {place}.")
    values = last_token_values(model, prompts, {chosen_site: chosen_units})
    return on_grid(cells, values, (size, size))


def _grid_prompts(
    model: Model, task: TaskChoice, problems: ProblemSource, variables: object, place: int
) -> EvalSet:
    """Return the prompts of all splits, unless a built-in task can word every pair by itself."""
    uses_task = problems is None and not variables
    is_of_pairs = uses_task and TaskChanges(task, has_shots=False).for_analysis(model).is_of_pairs
    split = "test" if is_of_pairs else "all"
    return PromptRequest(task=task, problems=problems, split=split, place=place).build(model)


def steering(
    subject: Subject,
    *,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> Steering:
    """Rotate the Fourier phases of a state, and measure how often the answer's last digit follows.

    Args:
        subject: The model, as `load` returns it.
        task, problems, split, limit, shots: As in `analyze`.
        place: As in `patching`.

    Returns:
        Two arrays (2, 2, layers + 1). `predicted` is the share of prompts whose last digit moves by
        the intended shift, and `other` is the mean share for the other shifts. The first axis is
        the operand's state and the answer's. The second is a rotation of two periods and of four.
        The third is the embedding, and then the residual stream after each layer. For answers of
        several tokens, `log_probability` has the same axes. It is the `score` of the answer that
        the rotation should give, and `unsteered` (2, 1, 1) is that score without a rotation.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic. Also if
            the task is not a sum, or the first operand has no digit at `place`.

    >>> steering(subject).predicted.shape  # (operand or answer, two periods or four, depth)
    (2, 2, 3)
    """
    prompts = PromptRequest(
        task=task,
        problems=problems,
        split=split,
        limit=limit,
        scores_answers=False,
        shots=shots,
        place=place,
    )
    return _run("steering", subject, prompts)


@explaining_lack_of_memory()
@outside_users_mesh()
def module_logits(
    subject: Subject,
    prompt: str | None = None,
    *,
    unembedding: str = "raw",
    basis: str = "default",
    problems: ProblemSource = None,
) -> ModuleLogits:
    """Compute what attention and the MLPs add to the number logits of one prompt, with its spectra.

    Args:
        subject: The model, as `load` returns it.
        prompt, unembedding, basis: As in `analyze`.
        problems: Your own problems. Their first prompt is the default, and their classes apply.

    Returns:
        The `logits` (2, layers, numbers), their Fourier `magnitude` (2, layers, components), and
        the `periods` (components,). The first axis is attention and then the MLP.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> module_logits(subject, "Calculate 2 + 3.").logits.shape  # (attention or MLP, layer, number)
    (2, 2, 1000)
    """
    model, text, completion = _one_prompt(subject, prompt, problems)
    return one_prompt.module_logits(model, text, completion, unembedding, basis)


@explaining_lack_of_memory()
@outside_users_mesh()
def reconstruct_logits(
    subject: Subject,
    prompt: str | None = None,
    largest: int = LARGEST,
    *,
    problems: ProblemSource = None,
) -> Reconstruction:
    """Split the final number logits of one prompt into their largest Fourier components.

    Args:
        subject: The model, as `load` returns it.
        prompt: As in `analyze`.
        largest: The number of components to return. The constant is never among them.
        problems: As in `module_logits`.

    Returns:
        The `logits` (N,) and each component's part of them, `waves` (largest, N), where N is as in
        `fourier.spectrum`. `periods` and `magnitude` are each (largest,). The largest component
        comes first.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> reconstruct_logits(subject, "Calculate 2 + 3.", largest=4).waves.shape  # (wave, number)
    (4, 1000)
    """
    require_count("largest", largest, 1)
    model, text, completion = _one_prompt(subject, prompt, problems)
    return reconstruct(text, completion, largest, model.classes)


@explaining_lack_of_memory()
@outside_users_mesh()
def number_clusters(subject: Subject) -> NumberClusters:
    """Map the number embeddings to two dimensions with t-SNE, and find ten k-means clusters.

    Args:
        subject: The model, as `load` returns it.

    Returns:
        The t-SNE `points` (numbers, 2) and the `clusters` (numbers,), with scores for how well the
        clusters agree with a number's size and with its last digit.

    Raises:
        InputError: If `subject` is not a `Subject`, or is a model for modular arithmetic.

    >>> number_clusters(subject).points.shape  # (number, coordinate)
    (1000, 2)
    """
    return cluster_numbers(_checked_model(subject).number_embedding())


@explaining_lack_of_memory()
@outside_users_mesh()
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
    classes: Sequence[str] | None = None,
) -> Float[np.ndarray, "prompts numbers"]:
    """Return the number logits with a Fourier band removed from attention's or the MLPs' outputs.

    Args:
        subject: The model, as `load` returns it.
        prompts: A list of texts.
        band: The band to remove, as one of the `bands` of `ablate`, other than "each".
        site: The outputs to filter: "attn", "mlp" or "both". "attn" and "attn_out" are both
            accepted, as are "mlp" and "mlp_out".
        layers, position, tau: As in `ablate`, with one value of `tau`.
        unembedding, basis: As in `analyze`.
        classes: Ordered tokens that take the place of the numbers, in the band and in the result.

    Returns:
        An array (prompts, numbers), like that of `Subject.number_logits`.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> filtered_logits(subject, ["Calculate 2 + 3."], "10,5", "mlp").shape  # (prompt, number)
    (1, 1000)
    """
    model = _checked_model(subject)
    if classes is not None:
        labels = checked_labels("classes", classes)
        tokens = single_tokens(model.tokenizer, labels, "class")
        model = model.answering(OneToken(model.tokenizer, tokens, "classes", labels))
    settings = FilterSettings(bands=[band], sites=[site], layers=layers, position=position, tau=tau)
    [modules] = choose_targets(model, settings)
    [subspace] = choose_subspaces(model, settings, unembedding, basis)
    if subspace.degenerate:
        logger.warning("Band %s is degenerate here: the other components go too.", subspace.band)
    hooks = modules.hooks(ProjectionFilter(model.replicate(subspace.projector())))
    tokens = encode_prompts(model, prompts)
    return decoding.number_logits(model, tokens, hooks, everywhere=position == "all")


def _checked_model(subject: Subject) -> Model:
    """Return the subject's model, and refuse one for modular arithmetic."""
    return model_of(subject).require_number_line()


def _one_prompt(
    subject: Subject, prompt: str | None, problems: ProblemSource
) -> tuple[Model, str, decoding.Completion]:
    """Return the model with its possible answers, the prompt, and the model's completion of it."""
    model = _checked_model(subject)
    has_numbers = model.answer_format is None or model.answer_format.is_plain_number
    if prompt is not None and problems is None and has_numbers:
        return model, prompt, one_prompt.complete_tokens(model, encode_prompts(model, [prompt]))
    inputs = Inputs(model, Request([], PromptRequest(problems=problems), prompt))
    if reason := needs.ordered_answers(inputs.eval_set):
        raise InputError(f"No spectrum of the logits of {model.name}: {reason}")
    return inputs.model, *inputs.one_prompt


@explaining_lack_of_memory()
@outside_users_mesh()
def _run(
    name: str,
    subject: Subject,
    prompts: PromptRequest,
    unembedding: str = "raw",
    basis: str = "default",
    **options: Any,
) -> Any:
    model = _checked_model(subject)
    request = Request(
        names=[name], prompts=prompts, unembedding=unembedding, basis=basis, **options
    )
    return run_analyses(Inputs(model, request))[0][name]
