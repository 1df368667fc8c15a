"""Finds the problems of a task that an earlier model has been trained on."""

import itertools
import json
import logging
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Bool
from pydantic import TypeAdapter

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.models.hf.families.table import unsupported
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.runs.lineage.ancestors import Ancestor, ancestor_of, identity
from jaxfourier.tasks.dataset import draw_problems
from jaxfourier.tasks.files.overlap import mirror_key
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.table import task_named
from jaxfourier.tasks.tokenizer import Tokenizer

ANCESTORS = "jaxfourier_ancestors"
"""The key of the ancestors in an exported config.json. It lets a child detect a leak."""

_DIGITS = re.compile("[0-9]+")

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


def warn_of_leak(model: Model, asked: TaskSettings | None, split: str, problems: Problems) -> int:
    """Return how many of the problems the model, or what it started from, was trained on.

    `asked` is the task that they come from, or None if they are the user's own.
    """
    ancestors = list(model.ancestors)
    run = model.training
    if run and (asked != run.task or split == "all"):
        ancestors.append(ancestor_of(model.name, run.task, model.tokenizer))
    if split == "train" or not ancestors:
        return 0
    if count := int(leaked(ancestors, asked, problems).sum()):
        logger.warning(
            "%s was trained on %d of these %d %s, in one order or the other.",
            f"{model.name} or what it started from" if model.ancestors else model.name,
            count,
            len(problems),
            "pairs" if asked and not asked.files else "problems",
        )
    return count


def leaked(
    ancestors: Sequence[Ancestor], task: TaskSettings | None, problems: Problems
) -> Bool[np.ndarray, " problems"]:
    """Return which problems an ancestor was trained on, in any wording or as a mirror image."""
    is_seen = np.zeros(len(problems), bool)
    if problems.answer_column is None:
        return is_seen
    has_files = [bool(ancestor["task"].get("files")) for ancestor in ancestors]
    compares_text = has_files if task and not task.files else [True] * len(ancestors)
    by_operands = [each for each, text in zip(ancestors, compares_text, strict=True) if not text]
    if task and by_operands:
        is_seen |= _leaked_operands(by_operands, task, problems.operands, problems.answer_column)
    for ancestor in itertools.compress(ancestors, compares_text):
        trained = _training_texts(*identity(ancestor))
        texts = zip(problems.prompts, problems.answers or [], strict=True)
        is_seen |= np.array([not trained.isdisjoint(_text_keys(*text)) for text in texts], bool)
    return is_seen


def _leaked_operands(
    ancestors: Sequence[Ancestor], task: TaskSettings, operands: np.ndarray, answers: np.ndarray
) -> Bool[np.ndarray, " problems"]:
    """Compare built-in tasks. A mirror image counts unless the task tells the two orders apart."""
    current_task = task_named(task.name)
    forms = [_problem_tuples(operands, answers)]
    if task.order:
        forms.append(_problem_tuples(*current_task.swapped(operands, None)))
    elif task.symmetric:
        forms.append(_problem_tuples(operands[:, ::-1], answers))
    is_seen = np.zeros(len(answers), bool)
    for ancestor in ancestors:
        if is_seen.all():
            break
        operations = {
            current_task.operation,
            task_named(ancestor["task"].get("name", "addition")).operation,
        }
        if len(operations - {NotImplemented}) > 1:
            continue
        trained = _training_tuples(*identity(ancestor))
        for problems in forms:
            is_seen |= np.array([problem in trained for problem in problems], bool)
    return is_seen


def _training_problems(task: str, numbers: int) -> Problems:
    settings = TaskSettings.model_validate(json.loads(task))
    problems = draw_problems(settings, Tokenizer.modular("an earlier model", numbers))
    return problems.take(problems.splits["train"])


@lru_cache(maxsize=4)
def _training_tuples(task: str, numbers: int) -> frozenset[tuple[int, ...]]:
    problems = _training_problems(task, numbers)
    return frozenset(_problem_tuples(problems.operands, problems.right_answers))


def _training_texts(task: str, numbers: int) -> set[str]:
    try:
        problems = _training_problems(task, numbers)
    except InputError as error:  # An exported model names its files, but has no copy of them.
        logger.warning("A leak from an earlier model's training cannot be ruled out. %s", error)
        return set()
    texts = zip(problems.prompts, problems.answers or [], strict=True)
    return {key for text in texts for key in _text_keys(*text)}


def _text_keys(prompt: str, answer: str) -> list[str]:
    """Return the texts that identify a problem. A sum is the same in any wording."""
    keys = [prompt, mirror_key(prompt, answer)]
    if len(numbers := _DIGITS.findall(prompt)) > 1 and _DIGITS.search(answer):
        keys.append(mirror_key(" ".join(numbers), answer.strip()))
    return keys


def _problem_tuples(operands: np.ndarray, answers: np.ndarray) -> list[tuple[int, ...]]:
    if operands.shape[1] > 2:  # Only sums and products have that many, so the order is irrelevant.
        operands = np.sort(operands, axis=1)
    return list(map(tuple, np.column_stack([operands, answers]).tolist()))
