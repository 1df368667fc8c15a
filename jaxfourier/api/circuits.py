"""The functions that study a loaded model's attention heads, edges and causal subspaces."""

from typing import Any

from jaxfourier.analyses.circuits.choosing import MetricChoice, choose_prompts
from jaxfourier.analyses.circuits.edge_scores import score_edges
from jaxfourier.analyses.circuits.edges import EdgeAttribution
from jaxfourier.analyses.circuits.head_patching import (
    ABLATIONS,
    PATCHED_SITES,
    RESAMPLE,
    HeadPatching,
    patch_heads,
)
from jaxfourier.analyses.circuits.logit_attribution import LogitAttribution, attribute_logit
from jaxfourier.analyses.circuits.metrics import DIFFERENCE, LOGIT
from jaxfourier.analyses.circuits.passes import DIRECTIONS
from jaxfourier.analyses.circuits.path_patching import PathPatching, patch_paths
from jaxfourier.analyses.circuits.patterns import AttentionPatterns, read_patterns
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.task_choice import TaskChoice
from jaxfourier.analyses.subspaces.das import CausalSubspace, find_subspace
from jaxfourier.analyses.subspaces.variables import Variable
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, require_choice, require_count
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.context import MODULE_SITES
from jaxfourier.models.sites import site_at, state_shape
from jaxfourier.tasks.files.sources import ProblemSource

TASK_PROMPTS = 256
DAS_PROMPTS = 2_048
MAX_INTEGRATION_STEPS = 1_000
MAX_SEARCH_STEPS = 100_000


@explaining_lack_of_memory()
@outside_users_mesh()
def attention_patterns(subject: Subject, prompt: str, heads: Any = None) -> AttentionPatterns:
    """Read where attention heads look in one prompt. `plot` draws that with the tokens.

    Args:
        subject: The model, as `load` returns it.
        prompt: The text.
        heads: One name or a list, such as "a5.h1", or "a5" for a whole layer. By default, all.

    Returns:
        The `tokens`, the names of the `heads`, and their `pattern` (heads, query, key).

    Raises:
        InputError: If the prompt is invalid, or there is no such attention head.

    >>> attention_patterns(subject, "Calculate 2 + 3.", "a1").pattern.shape
    (2, 5, 5)
    """
    return read_patterns(model_of(subject), prompt, "heads" if heads is None else heads)


@explaining_lack_of_memory()
@outside_users_mesh()
def logit_attribution(
    subject: Subject,
    *,
    metric: str | None = None,
    period: Any = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> LogitAttribution:
    """Divide the right answer's logit among the embedding, the attention heads and the MLPs.

    Args:
        subject: The model, as `load` returns it.
        metric: "logit", the default, or "logit_difference" for that less the corrupt answer's.
        period, task, problems, split, limit, shots: As in `head_patching`.
        place: For answers of several tokens, the token whose logit is divided. By default, 0.

    Returns:
        The mean `logit`, and its parts: `embedding`, `heads` (layers, heads), `mlps` (layers,) and
        the biases. `to_frame()` has a row for each, and they add up to the logit.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> list(logit_attribution(subject, limit=8).to_frame())
    ['layer', 'component', 'head', 'contribution']
    """
    if metric is not None:
        require_choice("metric that is a sum of parts,", metric, (LOGIT, DIFFERENCE))
    choice = MetricChoice(LOGIT if metric is None and period is None else metric, period)
    request = _request(task, problems, split, limit, shots, place)
    return attribute_logit(choose_prompts(model_of(subject), request, choice, with_corrupt=False))


@explaining_lack_of_memory()
@outside_users_mesh()
def head_patching(
    subject: Subject,
    *,
    site: str = "heads",
    direction: str = "denoise",
    by_position: bool = False,
    operand: str | None = None,
    metric: Any = None,
    period: Any = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> HeadPatching:
    """Patch each attention head in turn between clean and corrupt prompts, and measure a metric.

    Args:
        subject: The model, as `load` returns it.
        site: What is patched: "heads" for an attention head's output, or its "query", "key" or
            "value". With "attn_out", "mlp_out" or "resid", a whole layer's is patched. "attn" and
            "attn_out" are both accepted, as are "mlp" and "mlp_out".
        direction: "denoise" puts the clean value into the corrupt prompt, and "noise" the corrupt
            value into the clean prompt.
        by_position: Whether to patch one position at a time, and not all at once.
        operand: For a built-in task, the operand in which a corrupt prompt differs: "a", the
            default, or "b". Your own problems have a column `corrupt_prompt` instead.
        metric: "logit_difference", "logit" or "log_probability" of the right answer. The default is
            the first if the answers are one token and the corrupt ones are known, and else the
            last. It may also be a function of the last position's logits (prompts, vocabulary) and
            a dictionary of those prompts' numeric columns, which returns a value for each prompt.
            Write it with `jax.numpy`. The problems then need no answers.
        period: In place of `metric`, the part of the right answer's logit that a period such as 5
            carries. It may also be a list of periods, or a band such as "low".
        task, problems, split, shots: As in `analyze`.
        limit: The greatest number of prompts. By default, 256 of a task's, or all of your own.
        place: For answers of several tokens, the one token to score. By default, the
            log-probability is that of the whole answer, and a logit or a period is at place 0.

    Returns:
        The `effect` (layers, heads) of each patch on the mean metric, and that as a `share` of the
        gap between `clean` and `corrupt`. With `by_position`, they have a last axis for the
        `tokens` from the first difference on, which are counted from the end of each prompt.

    Raises:
        InputError: If an argument is invalid, the prompts of a pair differ in length, a prompt
            does not fit in memory, or the model is one for modular arithmetic.

    >>> head_patching(subject, limit=8).effect.shape  # (layer, attention head)
    (2, 2)
    """
    name = _patched_site(site)
    require_choice("direction", direction, DIRECTIONS)
    request = _request(task, problems, split, limit, shots, place)
    choice = MetricChoice(metric, period)
    prompts = choose_prompts(model_of(subject), request, choice, operand=operand)
    return patch_heads(prompts, name, direction, bool(by_position))


@explaining_lack_of_memory()
@outside_users_mesh()
def head_ablation(
    subject: Subject,
    to: str = "mean",
    *,
    site: str = "heads",
    by_position: bool = False,
    operand: str | None = None,
    metric: Any = None,
    period: Any = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> HeadPatching:
    """Ablate each attention head in turn, and measure a metric.

    Args:
        subject: The model, as `load` returns it.
        to: "zero", "mean" or "resample". The mean is over the prompts of the same template, at each
            position from the end. "resample" takes the value in the problem's corrupt partner.
        site, by_position, operand, period, task, problems, split, limit, shots, place: As in
            `head_patching`. Few-shot examples are not ablated.
        metric: As in `head_patching`. The default is "log_probability".

    Returns:
        The `effect` (layers, heads) of each ablation on the mean metric, as in `head_patching`.

    Raises:
        InputError: As in `head_patching`.

    >>> head_ablation(subject, "zero", limit=8).effect.shape  # (layer, attention head)
    (2, 2)
    """
    name = _patched_site(site)
    require_choice("ablation", to, ABLATIONS)
    if operand is not None and to != RESAMPLE:
        raise InputError('operand chooses the corrupt partners, so it goes with to="resample".')
    choice = MetricChoice(
        "log_probability" if metric is None and period is None else metric, period
    )
    prompts = choose_prompts(
        model_of(subject),
        _request(task, problems, split, limit, shots, place),
        choice,
        with_corrupt=to == RESAMPLE,
        operand=operand,
    )
    return patch_heads(prompts, name, to, bool(by_position))


@explaining_lack_of_memory()
@outside_users_mesh()
def path_patching(
    subject: Subject,
    senders: Any,
    receivers: Any,
    *,
    direction: str = "noise",
    operand: str | None = None,
    metric: Any = None,
    period: Any = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> PathPatching:
    """Patch only the paths from some senders to some receivers, and measure a metric.

    The senders get their values from the corrupt prompt, and every other attention head is held at
    its clean value. So the change reaches the receivers directly, or through MLPs. The clean prompt
    is then run again with only the receivers' inputs replaced.

    Args:
        subject: The model, as `load` returns it.
        senders: One name or a list: "embed", an attention head such as "a5.h1" or (5, 1), those of
            a layer such as "a5", an MLP such as "m3", or all "heads" or "mlps".
        receivers: The same without "embed", or "logits", or one input of an attention head, such as
            "a9.h1.q", "a9.h1.k" or "a9.h1.v".
        direction: "noise", as described, or "denoise" to swap the roles of the two prompts.
        operand, metric, period, task, problems, split, limit, shots, place: As in `head_patching`.

    Returns:
        The `effect` of all the senders together on the mean metric, its `share` of the gap between
        `clean` and `corrupt`, and the effect of each sender alone, `by_sender`.

    Raises:
        InputError: As in `head_patching`, or if no sender comes before a receiver.

    >>> path_patching(subject, "a0", "a1.h0.v", limit=8).senders
    ['a0.h0', 'a0.h1']
    """
    require_choice("direction", direction, DIRECTIONS)
    request = _request(task, problems, split, limit, shots, place)
    choice = MetricChoice(metric, period)
    prompts = choose_prompts(model_of(subject), request, choice, operand=operand)
    return patch_paths(prompts, senders, receivers, direction)


@explaining_lack_of_memory()
@outside_users_mesh()
def edge_attribution(
    subject: Subject,
    *,
    steps: int = 5,
    operand: str | None = None,
    metric: Any = None,
    period: Any = None,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> EdgeAttribution:
    """Estimate what every edge between two parts of the model does to a metric.

    An edge's score is its sender's clean output less its corrupt output, times the metric's
    gradient at its receiver's input.

    Args:
        subject: The model, as `load` returns it.
        steps: With 1, the gradient is that on the clean prompt, which is edge attribution patching
            (EAP). With more, it is the mean over that many embeddings on the way from the corrupt
            prompt to the clean one (EAP-IG).
        operand, metric, period, task, problems, split, limit, shots, place: As in `head_patching`.

    Returns:
        The scores, and the metric of the whole model, `clean` and `corrupt`. `to_frame()` lists the
        edges, `circuit(top=200)` runs the best of them alone, and `faithfulness_curve()` does that
        for many sizes.

    Raises:
        InputError: As in `head_patching`.

    >>> list(edge_attribution(subject, period=5, limit=8).to_frame())
    ['sender', 'receiver', 'score']
    """
    require_count("steps", steps, 1, MAX_INTEGRATION_STEPS)
    request = _request(task, problems, split, limit, shots, place)
    choice = MetricChoice(metric, period)
    prompts = choose_prompts(model_of(subject), request, choice, operand=operand)
    return EdgeAttribution(*score_edges(prompts, int(steps)), prompts)


@explaining_lack_of_memory()
@outside_users_mesh()
def das(
    subject: Subject,
    variable: str,
    site: Any,
    rank: int,
    *,
    position: int | None = None,
    steps: int = 300,
    seed: int = 0,
    task: TaskChoice = None,
    problems: ProblemSource = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    place: int | None = None,
) -> CausalSubspace:
    """Learn the subspace that carries a variable, by distributed alignment search.

    Copying that subspace from a source problem should make the model answer as if only this
    variable had the source's value. It is learned on half of the problems, and scored on the rest.

    Args:
        subject: The model, as `load` returns it.
        variable: "answer", an operand or another column. It may be followed by % or // and a whole
            number, as in "answer % 10".
        site: A name and a layer, such as ("resid", 0). It must have one vector for each position.
        rank: The number of dimensions.
        position: The token, counted from -1 for the last. By default that is the last, but for an
            operand of a built-in task it is the operand's own token.
        steps: The number of steps of Adam, on up to 128 pairs each.
        seed: Chooses the halves, the pairs, the first basis and the controls.
        task, problems, split, shots: As in `analyze`.
        limit: The greatest number of problems. By default, 2,048.
        place: For answers of several tokens, the token that "answer" stands for. By default, 0.

    Returns:
        The `basis` (rank, units), its held-out `accuracy`, the controls `random_accuracy` and
        `untrained_accuracy`, and its `angles` (periods, 2) to the Fourier planes, in degrees.

    Raises:
        InputError: If an argument is invalid, there are too few problems whose answer the variable
            changes, or the model is one for modular arithmetic.

    >>> das(subject, "answer % 10", site=("resid", -1), rank=4, steps=2).basis.shape
    (4, 32)
    """
    parsed = Variable.parse(variable)
    request = _request(task, problems, split, DAS_PROMPTS if limit is None else limit, shots, place)
    model = model_of(subject).require_number_line().at_place(request.place)
    if site != "embed" and not (isinstance(site, tuple | list) and len(site) == 2):
        raise InputError(f'site is a name and a layer, such as ("resid", 0); got {site!r:.80}.')
    chosen_site = site_at(model.config, *(["embed"] if site == "embed" else site))
    units, *others = state_shape(model.config, chosen_site.name, 1)
    if others:
        raise InputError(f"The site {chosen_site.name} has several vectors for each position.")
    require_count("rank", rank, 1, units)
    require_count("steps", steps, 1, MAX_SEARCH_STEPS)
    require_count("seed", seed, 0, 2**31 - 1)
    if position is not None:
        require_count("position, which counts from the end,", position, -model.config.context, -1)
    eval_set = request.build(model)
    return find_subspace(
        model.answering(eval_set.answer_format),
        eval_set,
        parsed,
        chosen_site,
        rank=int(rank),
        position=position,
        steps=int(steps),
        seed=int(seed),
    )


def _request(
    task: TaskChoice,
    problems: ProblemSource,
    split: str,
    limit: int | None,
    shots: int,
    place: int | None,
) -> PromptRequest:
    limit = TASK_PROMPTS if limit is None and problems is None else limit
    return PromptRequest(
        task=task, problems=problems, split=split, limit=limit, shots=shots, place=place
    )


def _patched_site(site: str) -> str:
    require_choice("site to patch", site, [*PATCHED_SITES, *MODULE_SITES])
    return MODULE_SITES.get(site, site)
