"""Which prompts is a model asked, and how are its answers read?"""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from jaxfourier.errors import InputError, require_choice, require_count
from jaxfourier.models.model import Model
from jaxfourier.runs.files import PathLike
from jaxfourier.settings import PAPER_MAX_OPERAND, Head, TaskSettings
from jaxfourier.study import merged, parse_study
from jaxfourier.study_file import preset_names, read_study
from jaxfourier.tasks.arithmetic import TEMPLATES, Examples, build_task, example_prompt

SPLITS = ("train", "validation", "test")
FEW_PROMPTS = 30

TaskChoice = PathLike | Mapping[str, Any] | None

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Questions:
    task: TaskSettings
    split: str
    head: str
    examples: Examples

    @property
    def example(self) -> str:
        return example_prompt(self.task, self.examples)


class Asking:
    """The user's choices. They are checked at once, and fitted to each model when it is loaded."""

    def __init__(
        self,
        task: TaskChoice = None,
        split: str = "test",
        limit: int | None = None,
        head: str | None = None,
    ) -> None:
        require_choice("split", split, SPLITS)
        if head is not None:
            require_choice("head", head, get_args(Head))
        if limit is not None:
            require_count("limit", limit, 1)
        self._changes = _task_keys(task)
        if self._changes.get("modulus"):
            raise InputError("A task with a modulus is for `jaxfourier circuit` alone.")
        self._split, self._limit, self._head = split, limit, head
        self._latest: tuple[str, Questions] | None = None

    def questions_for(self, model: Model) -> Questions:
        if model.training is None:
            return self._build(model)
        # The seeds of an arm come in a row, and share their prompts.
        if self._latest is None or self._latest[0] != model.training.arm:
            self._latest = model.training.arm, self._build(model)
        return self._latest[1]

    def _build(self, model: Model) -> Questions:
        training, settings = model.training, self._settings(model)
        split_as = training.task if training else None
        task = build_task(settings, model.tokenizer, model.config.context, split_as)
        if training and settings == training.task and task.digest() != training.data_hash:
            raise InputError(
                f"The tokenizer.json of arm {training.arm} does not give the prompts that the arm "
                "was trained on. Restore it from a copy."
            )
        head = self._head or (training.head if training else "numbers")
        # A split is shuffled, so its first prompts are a fair sample.
        examples = getattr(task, self._split).take(slice(self._limit))
        if len(examples) < FEW_PROMPTS:
            logger.warning("With %d prompts, much of what follows is chance.", len(examples))
        if training and settings != training.task and self._split != "train":
            _warn_of_overlap(model, training.task, settings, examples)
        return Questions(settings, self._split, head, examples)

    def _settings(self, model: Model) -> TaskSettings:
        if model.training:
            own = model.training.task.model_dump()
        else:
            largest = (len(model.tokenizer.number_ids) - 1) // 2
            own = {"name": "addition", "max_operand": min(PAPER_MAX_OPERAND, largest)}
        if (name := self._changes.get("name", own["name"])) != own["name"]:
            own["templates"] = None  # They word another task.
            if name == "multiplication":  # As in the preset: 0 and 1 need no multiplying.
                own["min_operand"] = max(own.get("min_operand", 0), 2)
        [arm] = parse_study({"task": merged(own, self._changes)}).arms.values()
        return arm.task


def _warn_of_overlap(
    model: Model, trained: TaskSettings, asked: TaskSettings, examples: Examples
) -> None:
    if (trained.name == "multiplication") != (asked.name == "multiplication"):
        return
    seen = build_task(trained, model.tokenizer, model.config.context).train.operands
    if shared := set(map(tuple, seen.tolist())) & set(map(tuple, examples.operands.tolist())):
        logger.warning(
            "%s was trained on %d of these %d pairs.", model.name, len(shared), len(examples)
        )


def _task_keys(task: TaskChoice) -> Mapping[str, Any]:
    if task is None or isinstance(task, Mapping):
        return task or {}
    if isinstance(task, str) and task in TEMPLATES:
        return {"name": task}
    is_path = isinstance(task, str | os.PathLike) and os.path.exists(os.path.expanduser(task))
    if not is_path and task not in preset_names():
        raise InputError(
            f"There is no task {str(task)!r:.80}. Choose from: {', '.join(TEMPLATES)}; "
            "or name a preset or a study file to take its task."
        )
    first, *others = (arm.task for arm in read_study(task).arms.values())
    if any(other != first for other in others):
        raise InputError(f"The arms of {task} have different tasks. Name a study with one task.")
    return first.model_dump()
