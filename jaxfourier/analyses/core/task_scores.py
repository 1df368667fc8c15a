"""Measures whether a model can do its task at all, and whether it can with swapped operands."""

import operator
from collections import Counter
from dataclasses import dataclass, replace

from jaxfourier.analyses.behaviour.answer_errors import ErrorObserver
from jaxfourier.analyses.behaviour.whole_answers import generate_answers
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import observe
from jaxfourier.analyses.core.thresholds import ABOVE_GUESSING
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import Examples, encode_problems, one_token, worded_problems
from jaxfourier.tasks.table import TASKS


@dataclass(frozen=True)
class TaskScores:
    """A model's accuracy on its task, and the figures to compare it with."""

    accuracy: float
    guess_accuracy: float
    """The accuracy of always giving the most common answer."""
    swapped_accuracy: float | None = None
    """The accuracy on the same prompts with a and b exchanged, if the task has only a <= b."""
    leaked_prompts: int = 0
    """The number of prompts that the model was trained on, although they are not in the training
    split."""
    last_number_accuracy: float | None = None
    """For text answers, the share whose last number is right."""

    @property
    def can_do_task(self) -> bool:
        return self.accuracy >= self.guess_accuracy + ABOVE_GUESSING * (1 - self.guess_accuracy)


def task_scores(model: Model, eval_set: EvalSet, accuracy: float) -> TaskScores:
    """Combine a measured accuracy with the guessing baseline and the swapped accuracy."""
    swapped = None
    if (examples := _swapped(model, eval_set)) and eval_set.place is not None:
        swapped = float(generate_answers(model, eval_set, examples).right.mean())
    elif examples:
        errors = ErrorObserver()
        observe(model, replace(eval_set, examples=examples), [errors])
        swapped = errors.result().accuracy
    return TaskScores(accuracy, guess_accuracy(eval_set.whole), swapped, eval_set.leaked)


def guess_accuracy(examples: Examples) -> float:
    """Return the accuracy of always giving the most common answer."""
    return max(Counter(examples.answers.tolist()).values()) / len(examples)


def _swapped(model: Model, eval_set: EvalSet) -> Examples | None:
    """Return the prompts with a and b exchanged, or None if that does not apply to the task."""
    task, original, tokenizer = eval_set.pair_task, eval_set.whole, model.tokenizer
    if not task or task.order != "ascending" or TASKS[task.name].operation is operator.sub:
        return None
    try:
        pairs, answers = TASKS[task.name].swapped(original.operands, one_token(task, tokenizer))
        context, preamble_length = model.config.context, len(eval_set.preamble)
        swapped = worded_problems(task, pairs, answers, original.templates)
        return encode_problems(swapped, eval_set.answer_format, context, preamble_length)
    except InputError:  # A swapped answer is not a token, or a swapped prompt is too long.
        return None
