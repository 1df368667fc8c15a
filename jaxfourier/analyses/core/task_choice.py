"""Works out which task a model is evaluated on, from its own task and the user's changes."""

import json
import os
from collections.abc import Mapping
from typing import Any

from jaxfourier.config.problem_files import with_file_digests
from jaxfourier.config.settings import FILES, PAPER_MAX_OPERAND, TaskSettings
from jaxfourier.config.study import merged, parse_study
from jaxfourier.config.study_file import preset_names, read_study
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.storage import PathLike
from jaxfourier.tasks.encodings.table import encoding_named
from jaxfourier.tasks.quiz import ANSWER_CUE
from jaxfourier.tasks.table import task_named, worded_tasks
from jaxfourier.tasks.wording import misleading_template

# The default for a model that has no task of its own.
_PAPER_TASK: dict[str, Any] = {"name": "addition", "order": "ascending"}
# What a model keeps of its own task if files replace a built-in task, or the other way round.
_NOTATION_KEYS = ("number_tokens", "reverse_answer")

TaskChoice = PathLike | Mapping[str, Any] | TaskSettings | None


class TaskChanges:
    """The task keys that the user has set. They are applied to each model's own task."""

    def __init__(self, task: TaskChoice, has_shots: bool) -> None:
        self._changes, self._sets_suffix = _task_keys(task)
        self._has_shots = has_shots
        if self._changes.get("modulus"):
            raise InputError("A task with a modulus is for `jaxfourier circuit` alone.")

    def for_free_text(self, model: Model | None) -> TaskSettings:
        """Return the task for a model that answers in free text.

        A run's model starts from its own task. All other models get the same questions, whatever
        their tokenizer is.
        """
        if model and model.training:
            model.require_number_line()
            return self._applied_to(model.training.task.model_dump())
        return self._with_answer_cue(self._applied_to(_PAPER_TASK | {"suffix": ANSWER_CUE}))

    def for_analysis(self, model: Model) -> TaskSettings:
        """Return the task for an analysis, which must suit the model's tokens."""
        tokenizer = model.tokenizer
        if model.training:
            settings = self._applied_to(model.training.task.model_dump())
        elif self._changes.get("files"):
            settings = self._applied_to({"name": FILES})
        elif not tokenizer.has_long_numbers:
            notation = {"number_tokens": self._changes.get("number_tokens") or "tokenizer"}
            defaults = self._applied_to(_PAPER_TASK | {"suffix": ANSWER_CUE} | notation)
            # Set the notation again, since a study's task may have unset it.
            settings = self._with_answer_cue(defaults.model_copy(update=notation))
        elif self._changes.get("number_tokens"):
            settings = self._with_answer_cue(self._applied_to(_PAPER_TASK))
        else:
            count = self._changes.get("operands")
            largest_sum = min(2 * PAPER_MAX_OPERAND, len(tokenizer.number_ids) - 1)
            largest = largest_sum // (count if type(count) is int and count > 2 else 2)
            settings = self._with_answer_cue(
                self._applied_to(_PAPER_TASK | {"max_operand": largest})
            )
        _require_notation(model, settings)
        return settings

    def _with_answer_cue(self, settings: TaskSettings) -> TaskSettings:
        """Add a suffix that separates each few-shot example's prompt from its answer.

        Without one, the prompt "2 + 3." and the answer "5" would read as "2 + 3.5".
        """
        has_no_suffix = not (settings.suffix or self._sets_suffix or settings.files)
        needs_cue = self._has_shots and has_no_suffix
        return settings.model_copy(update={"suffix": ANSWER_CUE}) if needs_cue else settings

    def _applied_to(self, base: dict[str, Any]) -> TaskSettings:
        """Apply the user's changes to the task settings in `base`, and validate the result."""
        keys, changes = dict(base), self._changes
        leaves_files = keys.get("files") and changes.get("name", FILES) != FILES
        if changes.get("files") or leaves_files:
            keys = {key: keys.get(key) for key in _NOTATION_KEYS}
        elif (name := changes.get("name", keys["name"])) != keys["name"]:
            keys |= dict.fromkeys(["templates", "answers", "symmetric"])  # Specific to a task.
            if keys.get("order") == "either":  # The new task may not allow it.
                keys["order"] = None
            if not keys.get("digits"):
                lowest = task_named(name).lowest_operand
                keys["min_operand"] = max(keys.get("min_operand", 0), lowest)
        if changes.get("operands", keys.get("operands", 2)) != keys.get("operands", 2):
            keys |= dict.fromkeys(["templates", "examples"])
        if changes.get("digits") and not keys.get("digits"):
            keys |= dict.fromkeys(["min_operand", "max_operand", "order", "split"])
        if changes.get("answers"):
            keys["order"] = keys["symmetric"] = None  # A table of answers has its own pairs.
        study = parse_study({"task": merged(keys, changes)})
        [arm] = (with_file_digests(study, None) if changes.get("files") else study).arms.values()
        if arm.task.number_tokens is not None:
            encoding_named(arm.task.number_tokens)
        is_reworded = arm.task.templates != base.get("templates")
        if is_reworded and (fault := misleading_template(arm.task)):
            raise InputError(fault)
        return arm.task


def _require_notation(model: Model, task: TaskSettings) -> None:
    trained = model.training.task.number_tokens if model.training else None
    if task.number_tokens != trained and {trained, task.number_tokens} != {None, "tokenizer"}:
        raise Unanalysable(
            f"{model.name} reads numbers as {json.dumps(trained or 'tokenizer')}, so it cannot be "
            f"asked with number_tokens = {json.dumps(task.number_tokens)}."
        )


def _task_keys(task: TaskChoice) -> tuple[Mapping[str, Any], bool]:
    """Return the task keys that the choice sets, and whether it sets a suffix (even "")."""
    if isinstance(task, TaskSettings):
        return task.model_dump(), True
    if task is None or isinstance(task, Mapping):
        return task or {}, (task or {}).get("suffix") is not None
    if isinstance(task, str) and task in worded_tasks():
        return {"name": task}, False
    is_path = isinstance(task, str | os.PathLike) and os.path.exists(os.path.expanduser(task))
    if not is_path and task not in preset_names():
        raise InputError(
            f"There is no task {str(task)!r:.80}. Choose from: {', '.join(worded_tasks())}; "
            "or name a preset or a study file to take its task."
        )
    first, *others = (arm.task for arm in read_study(task).arms.values())
    if any(other != first for other in others):
        raise InputError(f"The arms of {task} have different tasks. Name a study with one task.")
    return first.model_dump(), "suffix" in first.model_fields_set
