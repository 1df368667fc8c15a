"""Which prompts is a model asked, and how are its answers read?"""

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
# What a model is asked if it has no task of its own.
_PAPER_TASK: dict[str, Any] = {"name": "addition", "order": "ascending"}

TaskChoice = PathLike | Mapping[str, Any] | TaskSettings | None

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    task: TaskSettings
    split: str
    head: str
    examples: Examples
    """Each has one token as its answer: in a longer answer, that at `place`."""
    shots: int
    preamble: list[int]
    """The tokens of the solved examples that stand before every prompt."""
    whole: Examples
    """With their whole answers."""
    place: int | None = None
    """None where answers are one token."""
    leaked: int = 0
    """How many of the `whole` were in training, though the split says otherwise."""

    @property
    def whole_answers(self) -> np.ndarray:
        """Of the `examples`."""
        known = dict(zip(map(tuple, self.whole.operands.tolist()), self.whole.answers, strict=True))
        return np.array([known[a, b] for a, b in self.examples.operands.tolist()], object)

    def about(
        self, model: Model, pairs: Pairs, answers: np.ndarray, template: int = -1
    ) -> Examples:
        """Other problems, all in one template, asked as the `examples` are."""
        where = np.full(len(pairs), template), model.tokenizer, model.config.context
        whole = dataset.encode_pairs(self.task, pairs, answers, *where, len(self.preamble))
        return whole.at_place(model.tokenizer, self.place or 0, self.task.reverse_answer)

    @property
    def example(self) -> str:
        return dataset.example_prompt(self.task, self.examples)


class PromptRequest:
    """The user's choices. They are checked at once, and fitted to each model when it is loaded."""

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
        self._changes, self._names_suffix = _task_keys(task)
        if self._changes.get("modulus"):
            raise InputError("A task with a modulus is for `jaxfourier circuit` alone.")
        self._split, self._limit, self._head, self._shots = split, limit, head, int(shots)
        self._latest: tuple[str | None, EvalSet] | None = None

    def eval_set_for(self, model: Model) -> EvalSet:
        """For an analysis, which is warned if they are few."""
        # The seeds of an arm come one after another, and share their prompts.
        arm = model.training.arm if model.training else None
        if self._latest is None or not arm or self._latest[0] != arm:
            self._latest = arm, self.build(model)
            if (count := len(self._latest[1].examples)) < FEW_PROMPTS:
                logger.warning("With %d prompts, much of what follows is chance.", count)
        return self._latest[1]

    def quiz(self, model: Model | None) -> Quiz:
        """For answers in free text. All but a run's model get the same, whatever their tokens."""
        if model is None or (training := model.training) is None:
            settings = self._cued(self._settings(_PAPER_TASK | {"suffix": ANSWER_CUE}))
            problems = draw_problems(settings, None)
        else:
            model.require_number_line()
            settings = self._settings(training.task.model_dump())
            problems = draw_problems(settings, model.tokenizer, training.task)
        asked = problems.splits[self._split][self._asked()]
        if model:
            solved = problems.operands[asked], problems.answers[asked]
            warn_of_leak(model, settings, self._split, solved)
        return Quiz(settings, self._shots_of(problems), questions_at(problems, asked))

    def build(self, model: Model) -> EvalSet:
        training, tokenizer = model.training, model.tokenizer
        if training:
            settings = self._settings(training.task.model_dump())
        elif not tokenizer.has_long_numbers:
            spelt = {"number_tokens": self._changes.get("number_tokens") or "tokenizer"}
            own = self._settings(_PAPER_TASK | {"suffix": ANSWER_CUE} | spelt)
            settings = self._cued(own.model_copy(update=spelt))  # A study's task may unset it.
        elif self._changes.get("number_tokens"):
            settings = self._cued(self._settings(_PAPER_TASK))
        else:
            largest = min(PAPER_MAX_OPERAND, (len(tokenizer.number_ids) - 1) // 2)
            settings = self._cued(self._settings(_PAPER_TASK | {"max_operand": largest}))
        _require_notation(model, settings)
        problems = draw_problems(settings, tokenizer, training.task if training else None)
        context, rows = model.config.context, problems.splits[self._split][self._asked()]
        preamble = encode_shots(
            tokenizer, self._shots_of(problems), context, settings.reverse_answer
        )
        if settings.number_tokens:  # There may be millions, so only those asked are encoded.
            whole = problems.encoded(rows, tokenizer, context, len(preamble))
        else:
            whole = getattr(_checked(model, problems, len(preamble)), self._split).take(
                self._asked()
            )
        seen = warn_of_leak(model, settings, self._split, (whole.operands, whole.answers))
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
            leaked=seen,
        )

    def _cued(self, settings: TaskSettings) -> TaskSettings:
        """Without a cue, an example's answer would run on from its prompt: "2 + 3.5"."""
        needs_cue = self._shots and not settings.suffix and not self._names_suffix
        return settings.model_copy(update={"suffix": ANSWER_CUE}) if needs_cue else settings

    def _shots_of(self, problems: Problems) -> list[Question]:
        if self._shots >= len(train := problems.splits["train"]):
            raise InputError(f"The training split has {len(train)} pairs. Use fewer shots.")
        return questions_at(problems, train[: self._shots])

    def _asked(self) -> slice:
        """A split is shuffled, so its first prompts are a fair sample. No example is asked."""
        first = self._shots if self._split == "train" else 0
        return slice(first, self._limit and first + self._limit)

    def _settings(self, base: dict[str, Any]) -> TaskSettings:
        own = dict(base)
        if (name := self._changes.get("name", own["name"])) != own["name"]:
            own |= dict.fromkeys(["templates", "answers", "symmetric"])  # Of another task.
            if own.get("order") == "either":  # The new task may not allow it.
                own["order"] = None
            if not own.get("digits"):
                own["min_operand"] = max(own.get("min_operand", 0), task_named(name).lowest_operand)
        if self._changes.get("digits") and not own.get("digits"):
            own |= dict.fromkeys(["min_operand", "max_operand", "order", "split"])
        if self._changes.get("answers"):
            own["order"] = own["symmetric"] = None  # A table of answers has its own pairs.
        [arm] = parse_study({"task": merged(own, self._changes)}).arms.values()
        if arm.task.number_tokens is not None:
            encoding_named(arm.task.number_tokens)
        is_reworded = arm.task.templates != base.get("templates")
        if is_reworded and (fault := misleading_template(arm.task)):
            raise InputError(fault)
        return arm.task


def _require_notation(model: Model, asked: TaskSettings) -> None:
    own = model.training.task.number_tokens if model.training else None
    if asked.number_tokens != own and {own, asked.number_tokens} != {None, "tokenizer"}:
        raise Unanalysable(
            f"{model.name} reads numbers as {json.dumps(own or 'tokenizer')}, so it cannot be "
            f"asked with number_tokens = {json.dumps(asked.number_tokens)}."
        )


def _checked(model: Model, problems: Problems, preamble: int) -> dataset.Dataset:
    """A run's own must be those that it was trained on."""
    training, encoding = model.training, (model.tokenizer, model.config.context)
    encoded = dataset.encode_dataset(problems, *encoding)
    is_run = training and training.data_hash and problems.task == training.task
    if training and is_run and encoded.digest() != training.data_hash:
        raise InputError(
            f"The tokenizer.json of arm {training.arm} does not give the prompts that the arm "
            "was trained on. Restore it from a copy."
        )
    return dataset.encode_dataset(problems, *encoding, preamble) if preamble else encoded


def _task_keys(task: TaskChoice) -> tuple[Mapping[str, Any], bool]:
    """Return the keys that the choice sets, and whether the user wrote a suffix, even ""."""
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
