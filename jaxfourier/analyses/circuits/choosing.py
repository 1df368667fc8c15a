"""Chooses the prompts of a circuit analysis, their corrupt partners, and the metric."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxfourier.analyses.causal.given_pairs import encode_corrupt, partners_within
from jaxfourier.analyses.circuits import metrics
from jaxfourier.analyses.circuits.metrics import DIFFERENCE, LOG_PROBABILITY, LOGIT, Metric
from jaxfourier.analyses.circuits.passes import ScoredPrompts
from jaxfourier.analyses.core import needs
from jaxfourier.analyses.core.eval_set import EvalSet, PromptRequest
from jaxfourier.config.settings import OPERAND_NAMES
from jaxfourier.errors import InputError, Unanalysable, require_choice
from jaxfourier.inference.model import Model
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, scored_answers
from jaxfourier.tasks.answer_formats import SeveralTokens, class_indices
from jaxfourier.tasks.dataset import encode_texts
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PADDING, Prompts, followed_by


@dataclass(frozen=True)
class MetricChoice:
    """The user's `metric` and `period`, of which at most one is given."""

    metric: Any = None
    period: Any = None

    def __post_init__(self) -> None:
        if self.metric is not None and self.period is not None:
            raise InputError("metric and period both choose what is measured. Leave one out.")
        if self.metric is not None and not callable(self.metric):
            require_choice("metric", self.metric, metrics.NAMES)


def choose_prompts(
    model: Model,
    request: PromptRequest,
    choice: MetricChoice,
    *,
    with_corrupt: bool = True,
    operand: str | None = None,
) -> ScoredPrompts:
    """Return the requested prompts, without those that lack a partner or the chosen place."""
    model = model.require_number_line().at_place(request.place)
    eval_set = None
    preamble: list[int] = []
    needs_no_answers = callable(choice.metric) and not request.has_place
    selection = request.select(model) if needs_no_answers else None
    if selection and selection.problems.answer_column is None and selection.shots is None:
        problems = selection.chosen
    else:
        eval_set = request.build(model)
        model = model.answering(eval_set.answer_format)
        problems, preamble = eval_set.problems, eval_set.preamble
    if with_corrupt or choice.metric == DIFFERENCE:
        problems = _paired(model, eval_set, problems, operand)
    clean = encode_texts(
        problems, problems.prompts, model.tokenizer, model.config.context, len(preamble)
    )
    corrupt = encode_corrupt(model, len(preamble), problems, clean) if with_corrupt else None

    rows, forced = np.arange(len(problems)), clean[:, :0]
    if needs_no_answers:
        metric = metrics.user_metric(model, choice.metric, problems)
    else:
        assert eval_set
        rows, forced, metric = _metric_of_answers(model, eval_set, problems, choice)

    def whole(prompts: Prompts) -> Prompts:
        examples = np.tile(np.array(preamble, prompts.dtype), (len(rows), 1))
        return followed_by(np.hstack([examples, prompts[rows]]), forced)

    return ScoredPrompts(
        model=model,
        problems=problems.take(rows),
        clean=whole(clean),
        corrupt=None if corrupt is None else whole(corrupt),
        metric=metric,
        preamble_length=len(preamble),
    )


def _paired(
    model: Model, eval_set: EvalSet | None, problems: Problems, operand: str | None
) -> Problems:
    """Return the problems that have a corrupt partner, with that in their columns."""
    if eval_set and eval_set.task:
        names = OPERAND_NAMES[: eval_set.task.operands]
        require_choice("operand", operand or "a", list(names))
        problems = with_partners(
            problems, eval_set.task, model.tokenizer, names.index(operand or "a")
        )
    elif operand is not None:
        raise InputError(
            "operand is for a built-in task. For your own problems, give a column corrupt_prompt."
        )
    elif problems.corrupt_prompt_column is None:
        if eval_set is None:
            found = ", ".join(map(ascii, problems.variables)) or "none"
            raise InputError(
                f"{problems.name} has no column corrupt_prompt. Its unused columns are: "
                f'{found:.600}. Say which to use, as in columns={{"corrupt_prompt": "NAME"}}.'
            )
        try:
            clean_rows, partner_rows = partners_within(eval_set, len(problems))
        except Unanalysable as error:
            raise Unanalysable(f"No pairs to patch in {problems.name}: {error}") from None
        partners = problems.take(eval_set.examples.rows[partner_rows])
        problems = replace(
            problems.take(eval_set.examples.rows[clean_rows]),
            corrupt_prompt_column=np.array(partners.prompts, object),
            corrupt_answer_column=np.array(partners.answers, object),
        )
    has_partner = [text is not None for text in problems.corrupt_prompts or []]
    if not any(has_partner):
        raise Unanalysable(f"No problem of {problems.name} has a corrupt partner.")
    return problems.take(np.flatnonzero(has_partner))


def _metric_of_answers(
    model: Model, eval_set: EvalSet, problems: Problems, choice: MetricChoice
) -> tuple[np.ndarray, Prompts, Metric]:
    """Return the rows that can be scored, the answer tokens after their prompts, and the metric."""
    answer_format, name = eval_set.answer_format, choice.metric
    answers, targets = answer_format.encode(problems.right_answers)
    rows, forced = np.arange(len(problems)), np.zeros((len(problems), 0), int)
    if isinstance(answer_format, SeveralTokens):
        if name == DIFFERENCE:
            raise InputError(f"The metric {DIFFERENCE} is for answers of one token.")
        is_log_probability = choice.period is None and name in (None, LOG_PROBABILITY)
        place = eval_set.scored_place if is_log_probability else eval_set.place
        scored = scored_answers(model, answer_format, problems.right_answers.tolist(), place)
        if not len(rows := np.flatnonzero(scored.is_scored)):
            raise Unanalysable(f"No answer of these problems has a token at place {place}.")
        forced = scored.forced[rows]
        if is_log_probability:
            return rows, forced, metrics.log_probability_metric(model, scored.take(rows))
        assert targets is not None
        answers = answer_format.at_place(forced[:, :0], targets[rows], place or 0).answers

    classes = model.number_classes
    if callable(name):
        return rows, forced, metrics.user_metric(model, name, problems.take(rows))
    if choice.period is not None:
        if reason := needs.ordered_answers(eval_set):
            raise Unanalysable(f"No period of the logits of {model.name}: {reason}")
        return rows, forced, metrics.period_metric(model, answers, choice.period)
    if name == LOGIT:
        return rows, forced, metrics.logit_metric(model, classes[answers])
    texts = problems.corrupt_answers or [None] * len(problems)
    others = class_indices(answer_format, [text or "" for text in texts])
    if name == DIFFERENCE and (others == PADDING).any():
        raise InputError(
            f"{problems.where(int(others.argmin()))} has no corrupt_answer that is one token of "
            f"the same kind as the answers, and the metric {DIFFERENCE} needs that."
        )
    if name != LOG_PROBABILITY and (others != PADDING).all():
        return rows, forced, metrics.logit_metric(model, classes[answers], classes[others])
    is_whole = model.tokenizer.uses_whole_vocabulary(eval_set.head)
    scored = ScoredAnswers(
        forced=forced,
        offsets=np.zeros((len(rows), 1), int),
        classes=(classes[answers] if is_whole else answers)[:, None],
        softmax_tokens=None if is_whole else classes,
    )
    return rows, forced, metrics.log_probability_metric(model, scored)
