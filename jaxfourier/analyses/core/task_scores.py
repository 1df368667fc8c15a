"""Can the model do the task at all, and can it with the operands swapped?"""

import operator
from collections import Counter
from dataclasses import dataclass, replace

from jaxfourier.analyses.behaviour.answer_errors import ErrorObserver
from jaxfourier.analyses.behaviour.whole_answers import answer
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import observe
from jaxfourier.analyses.core.thresholds import ABOVE_GUESSING
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import Examples, encode_pairs, one_token
from jaxfourier.tasks.table import TASKS


@dataclass(frozen=True)
class TaskScores:
    accuracy: float
    guess_accuracy: float
    """Of always giving the commonest answer."""
    swapped_accuracy: float | None = None
    """On the same prompts with a and b exchanged, if the task has only a <= b."""
    leaked_prompts: int = 0

    @property
    def can_do_task(self) -> bool:
        return self.accuracy >= self.guess_accuracy + ABOVE_GUESSING * (1 - self.guess_accuracy)


def task_scores(model: Model, eval_set: EvalSet, accuracy: float) -> TaskScores:
    swapped = None
    if (examples := _swapped(model, eval_set)) and eval_set.place is not None:
        swapped = float(answer(model, eval_set, examples).right.mean())
    elif examples:
        observe(model, replace(eval_set, examples=examples), [errors := ErrorObserver()])
        swapped = errors.result().accuracy
    return TaskScores(accuracy, guess_accuracy(eval_set.whole), swapped, eval_set.leaked)


def guess_accuracy(examples: Examples) -> float:
    return max(Counter(examples.answers.tolist()).values()) / len(examples)


def _swapped(model: Model, eval_set: EvalSet) -> Examples | None:
    task, own, tokenizer = eval_set.task, eval_set.whole, model.tokenizer
    if task.order != "ascending" or TASKS[task.name].operation is operator.sub:
        return None
    try:
        solved = TASKS[task.name].swapped(own.operands, one_token(task, tokenizer))
        room = model.config.context, len(eval_set.preamble)
        return encode_pairs(task, *solved, own.templates, tokenizer, *room)
    except InputError:  # Such an answer is no token, or such a prompt is too long.
        return None
