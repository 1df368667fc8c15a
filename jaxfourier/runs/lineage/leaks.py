"""Which of a task's problems has an earlier model been trained on?"""

import json
import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from jaxtyping import Bool
from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from jaxfourier.config.settings import TaskSettings
from jaxfourier.inference.model import Model
from jaxfourier.models.hf.families.table import unsupported
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.tasks.dataset import draw_problems
from jaxfourier.tasks.table import Solved, task_named
from jaxfourier.tasks.tokenizer import Tokenizer

ANCESTORS = "jaxfourier_ancestors"
"""The key of an exported config.json under which they stand, so that a child can tell a leak."""

logger = logging.getLogger(__name__)


class Ancestor(TypedDict):
    """An arm that some of a model's weights come from. Run folders and exports store this."""

    name: str
    task: dict[str, Any]
    numbers: Annotated[int, Field(ge=1, le=1_000_000)]
    """The size of its number space, which decides what pairs a task may hold."""


def ancestor_of(name: str, task: TaskSettings, tokenizer: Tokenizer) -> Ancestor:
    table = task.model_dump(exclude_none=True)
    return Ancestor(name=name, task=table, numbers=len(tokenizer.number_ids))


def ancestors_of_model(model: Model) -> list[Ancestor]:
    """Return what a model and all that it started from were trained on."""
    run = model.training
    own = [ancestor_of(model.name, run.task, model.tokenizer)] if run and run.step != 0 else []
    return [*own, *model.ancestors]


def ancestors_of_export(stored: Pretrained) -> list[Ancestor]:
    """Return those that `export` wrote into a model's config.json. Other models have none."""
    try:
        ancestors = TypeAdapter(list[Ancestor]).validate_python(stored.content.get(ANCESTORS, []))
        for ancestor in ancestors:
            TaskSettings.model_validate(ancestor["task"])
    except ValueError as error:
        raise unsupported(stored.name, error) from error
    return ancestors


def warn_of_leak(model: Model, asked: TaskSettings, split: str, problems: Solved) -> int:
    """Return how many of the problems the model, or what it started from, was trained on."""
    ancestors, run = list(model.ancestors), model.training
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
    """In each split of (operands, answers), those of a training problem, in any words.

    A mirror image counts, unless the task itself takes the two orders for two problems.
    """
    own = task_named(task.name)
    forms = [[_solved(*split)] for split in splits]
    for (operands, answers), found in zip(splits, forms, strict=True) if ancestors else ():
        if task.order:
            found.append(_solved(*own.swapped(operands, None)))
        elif task.symmetric:
            found.append(_solved(operands[:, ::-1], answers))
    are_seen = [np.zeros(len(answers), bool) for _, answers in splits]
    for ancestor in ancestors:
        if all(mask.all() for mask in are_seen):
            break
        operations = {own.operation, task_named(ancestor["task"].get("name", "addition")).operation}
        if len(operations - {NotImplemented}) > 1:
            continue
        trained = _training_problems(*_identity(ancestor))
        for mask, found in zip(are_seen, forms, strict=True):
            for problems in found:
                mask |= np.array([problem in trained for problem in problems], bool)
    return are_seen


def distinct(ancestors: Iterable[Ancestor]) -> list[Ancestor]:
    """Keep the first ancestor of each task. Along a chain of runs, the list would keep doubling."""
    firsts: dict[tuple[str, int], Ancestor] = {}
    for ancestor in ancestors:
        firsts.setdefault(_identity(ancestor), ancestor)
    return list(firsts.values())


def _identity(ancestor: Ancestor) -> tuple[str, int]:
    return json.dumps(ancestor["task"], sort_keys=True), ancestor["numbers"]


@lru_cache(maxsize=4)
def _training_problems(task: str, numbers: int) -> frozenset[tuple[int, ...]]:
    settings = TaskSettings.model_validate(json.loads(task))
    problems = draw_problems(settings, Tokenizer.modular("an earlier model", numbers))
    train = problems.splits["train"]
    return frozenset(_solved(problems.operands[train], problems.answers[train]))


def _solved(operands: np.ndarray, answers: np.ndarray) -> list[tuple[int, ...]]:
    return list(map(tuple, np.column_stack([operands, answers]).tolist()))
