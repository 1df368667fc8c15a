"""Finds the problems of a task that an earlier model has been trained on."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Bool
from pydantic import TypeAdapter

from jaxfourier.config.settings import TaskSettings
from jaxfourier.inference.model import Model
from jaxfourier.models.hf.families.table import unsupported
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.runs.lineage.ancestors import Ancestor, ancestor_of, identity
from jaxfourier.tasks.dataset import draw_problems
from jaxfourier.tasks.table import Solved, task_named
from jaxfourier.tasks.tokenizer import Tokenizer

ANCESTORS = "jaxfourier_ancestors"
"""The key of the ancestors in an exported config.json. It lets a child detect a leak."""

logger = logging.getLogger(__name__)


def ancestors_of_model(model: Model) -> list[Ancestor]:
    """Return what a model and all that it started from were trained on."""
    run = model.training
    itself = [ancestor_of(model.name, run.task, model.tokenizer)] if run and run.step != 0 else []
    return [*itself, *model.ancestors]


def ancestors_of_export(stored: Pretrained) -> list[Ancestor]:
    """Return the ancestors that `export` wrote into a config.json. Other models have none."""
    try:
        ancestors = TypeAdapter(list[Ancestor]).validate_python(stored.content.get(ANCESTORS, []))
        for ancestor in ancestors:
            TaskSettings.model_validate(ancestor["task"])
    except ValueError as error:
        raise unsupported(stored.name, error) from error
    return ancestors


def warn_of_leak(model: Model, asked: TaskSettings, split: str, problems: Solved) -> int:
    """Return how many of the problems the model, or what it started from, was trained on."""
    ancestors = list(model.ancestors)
    run = model.training
    if run and asked != run.task:
        ancestors.append(ancestor_of(model.name, run.task, model.tokenizer))
    if split == "train" or not ancestors:
        return 0
    if count := int(leaked(ancestors, asked, problems)[0].sum()):
        logger.warning(
            "%s was trained on %d of these %d pairs, in one order or the other.",
            f"{model.name} or what it started from" if model.ancestors else model.name,
            count,
            len(problems[1]),
        )
    return count


def leaked(
    ancestors: Sequence[Ancestor], task: TaskSettings, *splits: tuple[np.ndarray, np.ndarray]
) -> list[Bool[np.ndarray, " _prompts"]]:
    """Return a mask for each split of the problems that an ancestor was trained on.

    Each split is a pair (operands, answers). The wording of a problem does not matter. Its mirror
    image counts too, unless the task treats the two orders as different problems.
    """
    current_task = task_named(task.name)
    forms = [[_problem_tuples(*split)] for split in splits]
    for (operands, answers), split_forms in zip(splits, forms, strict=True) if ancestors else ():
        if task.order:
            split_forms.append(_problem_tuples(*current_task.swapped(operands, None)))
        elif task.symmetric:
            split_forms.append(_problem_tuples(operands[:, ::-1], answers))
    are_seen = [np.zeros(len(answers), bool) for _, answers in splits]
    for ancestor in ancestors:
        if all(mask.all() for mask in are_seen):
            break
        operations = {
            current_task.operation,
            task_named(ancestor["task"].get("name", "addition")).operation,
        }
        if len(operations - {NotImplemented}) > 1:
            continue
        trained = _training_problems(*identity(ancestor))
        for mask, split_forms in zip(are_seen, forms, strict=True):
            for problems in split_forms:
                mask |= np.array([problem in trained for problem in problems], bool)
    return are_seen


@lru_cache(maxsize=4)
def _training_problems(task: str, numbers: int) -> frozenset[tuple[int, ...]]:
    settings = TaskSettings.model_validate(json.loads(task))
    problems = draw_problems(settings, Tokenizer.modular("an earlier model", numbers))
    train = problems.splits["train"]
    return frozenset(_problem_tuples(problems.operands[train], problems.answers[train]))


def _problem_tuples(operands: np.ndarray, answers: np.ndarray) -> list[tuple[int, ...]]:
    return list(map(tuple, np.column_stack([operands, answers]).tolist()))
