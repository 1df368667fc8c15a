"""Chooses and encodes the prompts that a model is evaluated on."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from jaxfourier.config.settings import PAPER_MAX_OPERAND, Head, TaskSettings
from jaxfourier.config.study import merged, parse_study
from jaxfourier.config.study_file import preset_names, read_study
from jaxfourier.errors import InputError, Unanalysable, require_choice, require_count
from jaxfourier.inference.model import Model
from jaxfourier.runs.lineage.leaks import warn_of_leak
from jaxfourier.storage import PathLike
from jaxfourier.tasks import dataset
from jaxfourier.tasks.dataset import Examples, Problems, draw_problems
from jaxfourier.tasks.encodings.table import encoding_named
from jaxfourier.tasks.quiz import ANSWER_CUE, MAX_SHOTS, Question, Quiz, encode_shots, questions_at
from jaxfourier.tasks.table import Pairs, task_named, worded_tasks
from jaxfourier.tasks.wording import misleading_template

SPLITS = ("train", "validation", "test")
FEW_PROMPTS = 30
# The default for a model that has no task of its own.
_PAPER_TASK: dict[str, Any] = {"name": "addition", "order": "ascending"}

TaskChoice = PathLike | Mapping[str, Any] | TaskSettings | None

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    """The encoded prompts that one model is evaluated on, and the settings that produced them."""

    task: TaskSettings
    split: str
    head: str
    """The classes that an answer is chosen from: the numbers, or the whole vocabulary."""
    examples: Examples
    """The prompts, each with one token as its answer. In a longer answer, that is the token at
    `place`."""
    shots: int
    """The number of few-shot examples."""
    preamble: list[int]
    """The tokens of the few-shot examples, which come before every prompt."""
    whole: Examples
    """The prompts with their whole answers, which may have several tokens."""
    place: int | None = None
    """The index of the analysed answer token, from 0 for the lowest. It is None if the task's
    answers are single tokens."""
    leaked: int = 0
    """The number of problems in `whole` that the model was trained on, although they are not in the
    training split."""

    @property
    def whole_answers(self) -> np.ndarray:
        """The whole answer to each prompt in `examples`."""
        by_pair = dict(
            zip(map(tuple, self.whole.operands.tolist()), self.whole.answers, strict=True)
        )
        return np.array([by_pair[a, b] for a, b in self.examples.operands.tolist()], object)

    def encode_problems(
        self, model: Model, pairs: Pairs, answers: np.ndarray, template: int = -1
    ) -> Examples:
        """Encode other problems in the same way as `examples`, all with one template."""
        templates = np.full(len(pairs), template)
        whole = dataset.encode_pairs(
            self.task,
            pairs,
            answers,
            templates,
            model.tokenizer,
            model.config.context,
            len(self.preamble),
        )
        return whole.at_place(model.tokenizer, self.place or 0, self.task.reverse_answer)

    @property
    def example(self) -> str:
        return dataset.example_prompt(self.task, self.examples)


class PromptRequest:
    """The user's choice of prompts.

    The choice is validated at once, and adapted to each model when that model is loaded.
    """

    def __init__(
        self,
        task: TaskChoice = None,
        split: str = "test",
        limit: int | None = None,
        head: str | None = None,
        shots: int = 0,
        place: int = 0,
    ) -> None:
        require_count("place", place, 0)
        self.place = int(place)
        require_choice("split", split, SPLITS)
        if head is not None:
            require_choice("head", head, get_args(Head))
        if limit is not None:
            require_count("limit", limit, 1)
        require_count("shots", shots, 0, MAX_SHOTS)
        self._changes, self._sets_suffix = _task_keys(task)
        if self._changes.get("modulus"):
            raise InputError("A task with a modulus is for `jaxfourier circuit` alone.")
        self._split = split
        self._limit = limit
        self._head = head
        self._shots = int(shots)
        self._cached: tuple[str | None, EvalSet] | None = None

    def eval_set_for(self, model: Model) -> EvalSet:
        """Return the prompts for an analysis of this model, and warn if there are few of them."""
        # The seeds of an arm come one after another, and share their prompts.
        arm = model.training.arm if model.training else None
        if self._cached is None or not arm or self._cached[0] != arm:
            self._cached = arm, self.build(model)
            if (count := len(self._cached[1].examples)) < FEW_PROMPTS:
                logger.warning("With %d prompts, much of what follows is chance.", count)
        return self._cached[1]

    def quiz(self, model: Model | None) -> Quiz:
        """Return the questions for a model that answers in free text.

        A run's model starts from its own task. All other models get the same questions, whatever
        their tokenizer is.
        """
        if model is None or (training := model.training) is None:
            settings = self._with_answer_cue(self._settings(_PAPER_TASK | {"suffix": ANSWER_CUE}))
            problems = draw_problems(settings, None)
        else:
            model.require_number_line()
            settings = self._settings(training.task.model_dump())
            problems = draw_problems(settings, model.tokenizer, training.task)
        rows = problems.splits[self._split][self._selection()]
        if model:
            solved = problems.operands[rows], problems.answers[rows]
            warn_of_leak(model, settings, self._split, solved)
        return Quiz(settings, self._few_shot_examples(problems), questions_at(problems, rows))

    def build(self, model: Model) -> EvalSet:
        """Draw and encode the prompts for this model."""
        training, tokenizer = model.training, model.tokenizer
        if training:
            settings = self._settings(training.task.model_dump())
        elif not tokenizer.has_long_numbers:
            notation = {"number_tokens": self._changes.get("number_tokens") or "tokenizer"}
            defaults = self._settings(_PAPER_TASK | {"suffix": ANSWER_CUE} | notation)
            # Set the notation again, since a study's task may have unset it.
            settings = self._with_answer_cue(defaults.model_copy(update=notation))
        elif self._changes.get("number_tokens"):
            settings = self._with_answer_cue(self._settings(_PAPER_TASK))
        else:
            largest = min(PAPER_MAX_OPERAND, (len(tokenizer.number_ids) - 1) // 2)
            settings = self._with_answer_cue(self._settings(_PAPER_TASK | {"max_operand": largest}))
        _require_notation(model, settings)
        problems = draw_problems(settings, tokenizer, training.task if training else None)
        context = model.config.context
        rows = problems.splits[self._split][self._selection()]
        preamble = encode_shots(
            tokenizer, self._few_shot_examples(problems), context, settings.reverse_answer
        )
        if settings.number_tokens:  # There may be millions of problems, so encode only these.
            whole = problems.encoded(rows, tokenizer, context, len(preamble))
        else:
            encoded = _encode_and_verify(model, problems, len(preamble))
            whole = getattr(encoded, self._split).take(self._selection())
        leaked = warn_of_leak(model, settings, self._split, (whole.operands, whole.answers))
        examples = whole.at_place(tokenizer, self.place, settings.reverse_answer)
        if not len(examples) or (self.place and not settings.number_tokens):
            raise Unanalysable(
                f"No answer of {model.name} has a number token at place {self.place}. Places "
                "count an answer's tokens from its lowest, which is 0."
            )
        head = self._head or (training.head if training else "numbers")
        place = self.place if settings.number_tokens else None
        return EvalSet(
            task=settings,
            split=self._split,
            head=head,
            examples=examples,
            shots=self._shots,
            preamble=preamble,
            whole=whole,
            place=place,
            leaked=leaked,
        )

    def _with_answer_cue(self, settings: TaskSettings) -> TaskSettings:
        """Add a suffix that separates each few-shot example's prompt from its answer.

        Without one, the prompt "2 + 3." and the answer "5" would read as "2 + 3.5".
        """
        needs_cue = self._shots and not settings.suffix and not self._sets_suffix
        return settings.model_copy(update={"suffix": ANSWER_CUE}) if needs_cue else settings

    def _few_shot_examples(self, problems: Problems) -> list[Question]:
        if self._shots >= len(train := problems.splits["train"]):
            raise InputError(f"The training split has {len(train)} pairs. Use fewer shots.")
        return questions_at(problems, train[: self._shots])

    def _selection(self) -> slice:
        """Return the part of the split to evaluate on, which excludes the few-shot examples.

        A split is shuffled, so its first prompts are a fair sample.
        """
        first = self._shots if self._split == "train" else 0
        return slice(first, self._limit and first + self._limit)

    def _settings(self, base: dict[str, Any]) -> TaskSettings:
        """Apply the user's changes to the task settings in `base`, and validate the result."""
        keys = dict(base)
        if (name := self._changes.get("name", keys["name"])) != keys["name"]:
            keys |= dict.fromkeys(["templates", "answers", "symmetric"])  # Specific to a task.
            if keys.get("order") == "either":  # The new task may not allow it.
                keys["order"] = None
            if not keys.get("digits"):
                lowest = task_named(name).lowest_operand
                keys["min_operand"] = max(keys.get("min_operand", 0), lowest)
        if self._changes.get("digits") and not keys.get("digits"):
            keys |= dict.fromkeys(["min_operand", "max_operand", "order", "split"])
        if self._changes.get("answers"):
            keys["order"] = keys["symmetric"] = None  # A table of answers has its own pairs.
        [arm] = parse_study({"task": merged(keys, self._changes)}).arms.values()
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


def _encode_and_verify(model: Model, problems: Problems, preamble_length: int) -> dataset.Dataset:
    """Encode the problems, and check that a run's own task still gives its training prompts."""
    training, tokenizer, context = model.training, model.tokenizer, model.config.context
    encoded = dataset.encode_dataset(problems, tokenizer, context)
    is_trained_task = training and training.data_hash and problems.task == training.task
    if training and is_trained_task and encoded.digest() != training.data_hash:
        raise InputError(
            f"The tokenizer.json of arm {training.arm} does not give the prompts that the arm "
            "was trained on. Restore it from a copy."
        )
    if preamble_length:
        return dataset.encode_dataset(problems, tokenizer, context, preamble_length)
    return encoded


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
