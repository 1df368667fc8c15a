"""Chooses and encodes the prompts that a model is evaluated on."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np

from jaxfourier.analyses.core.task_choice import TaskChanges, TaskChoice
from jaxfourier.config.settings import Head, TaskSettings
from jaxfourier.errors import InputError, Unanalysable, require_choice, require_count
from jaxfourier.inference.model import Model
from jaxfourier.runs.lineage.leaks import warn_of_leak
from jaxfourier.tasks import dataset
from jaxfourier.tasks.answer_formats import AnswerFormat, format_of_problems, format_of_task
from jaxfourier.tasks.dataset import Examples, draw_problems
from jaxfourier.tasks.files.sources import ProblemSource, read_problems
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.tasks.problems import SPLITS, Problems
from jaxfourier.tasks.quiz import MAX_SHOTS, Question, Quiz, encode_shots, questions_at
from jaxfourier.tasks.table import TASKS, Pairs, Task, task_fitting

ALL = "all"
FEW_PROMPTS = 30
LOGIT = "logit"

_Value = TypeVar("_Value")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    """The encoded prompts that one model is evaluated on, and the settings that produced them."""

    task: TaskSettings | None
    """The built-in task that the problems come from, or None for those of a file or a table."""
    name: str
    """The name of the task, or of the user's file."""
    split: str
    head: str
    """The classes that an answer is chosen from: its format's tokens, or the whole vocabulary."""
    problems: Problems
    """The chosen problems as text. The `rows` of the examples are indices into these."""
    answer_format: AnswerFormat
    examples: Examples
    """The prompts, each with one token as its answer. In a longer answer, that is the token at
    `place`."""
    shots: int
    """The number of few-shot examples."""
    preamble: list[int]
    """The tokens of the few-shot examples, which come before every prompt."""
    whole: Examples
    """The prompts with their whole answers, which may have several tokens."""
    example: str
    """The prompt that the analyses of a single prompt take by default."""
    place: int | None = None
    """The index of the analysed answer token, from 0 for the lowest digits or for a text's start.
    It is None if the answers are single tokens."""
    leaked: int = 0
    """The number of problems in `whole` that the model was trained on, although they are not in the
    training split."""
    limit: int | None = None
    scored_place: int | None = None
    """The one token of a longer answer that patching scores, if the user chose a place. Otherwise
    patching scores the whole answer, while `place` is 0."""
    _shared: dict[Hashable, Any] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def score(self) -> str:
        """The name of what patching measures of an answer."""
        if self.place is None:
            return LOGIT
        if self.scored_place is None:
            return "log-probability of the whole answer"
        return f"log-probability at place {self.scored_place}"

    @property
    def scored_examples(self) -> Examples:
        """The examples of `whole` that patching can score: those that have its place, if any."""
        return self.whole if self.scored_place is None else self.whole.take(self.examples.rows)

    @property
    def pair_task(self) -> TaskSettings | None:
        """The task, if it is a built-in one of two operands. Any other pair can then be worded."""
        return self.task if self.task and self.task.is_of_pairs else None

    @cached_property
    def operation(self) -> Task:
        """The kind of arithmetic that the problems ask for, as far as that is known."""
        return TASKS[self.task.name] if self.task else task_fitting(self.problems)

    def variable(self, name: str) -> np.ndarray:
        """Return a variable's value for each prompt in `examples`."""
        return self.problems.variable(name)[self.examples.rows]

    def shared(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Return the result of `build`, which is called only the first time that `key` is given.

        The seeds of an arm share an `EvalSet`, so the result must not depend on the weights.
        """
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    def encode_pairs(
        self, model: Model, pairs: Pairs, answers: np.ndarray, template: int = -1
    ) -> Examples:
        """Encode other operands of the built-in task as `examples` are, all with one template."""
        assert self.task
        problems = dataset.worded_problems(self.task, pairs, answers, np.full(len(pairs), template))
        whole = dataset.encode_problems(
            problems, self.answer_format, model.config.context, len(self.preamble)
        )
        return whole.at_place(self.answer_format, self.place or 0)


class ChosenProblems(NamedTuple):
    """Problems, and those among them that a request asks for."""

    task: TaskSettings | None
    problems: Problems
    split: str
    rows: np.ndarray
    shots: Problems | None

    @property
    def chosen(self) -> Problems:
        return replace(self.problems.take(self.rows), shots=self.shots)

    @property
    def solved_examples(self) -> list[Question]:
        if self.shots is None:
            return []
        return questions_at(self.shots, np.arange(len(self.shots.right_answers)))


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
        place: int | None = None,
        problems: ProblemSource = None,
        columns: Mapping[str, str] | None = None,
        classes: Any = None,
        scores_answers: bool = True,
    ) -> None:
        """Check the arguments, which `analyze` describes.

        If `scores_answers` is False, the analysis reads only the logits of the possible answers.
        The others are then not computed.
        """
        if place is not None:
            require_count("place", place, 0)
        self.place = int(place or 0)
        self.has_place = place is not None
        require_choice("split", split, [*SPLITS, ALL])
        if head is not None:
            require_choice("head", head, get_args(Head))
        if limit is not None:
            require_count("limit", limit, 1)
        require_count("shots", shots, 0, MAX_SHOTS)
        if problems is not None and task is not None:
            raise InputError("task and problems both choose the prompts. Leave one of them out.")
        if problems is None and (columns or classes is not None):
            raise InputError("--column and --class go with --problems.")
        self._task = TaskChanges(task, has_shots=bool(shots))
        self._problems = None if problems is None else read_problems(problems, columns, classes)
        self._split = split
        self._limit = limit
        self._head = head
        self._shots = int(shots)
        self._scores_answers = scores_answers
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
        """Return the questions for a model that answers in free text."""
        task = self._task.for_free_text(model) if self._problems is None else None
        selection = self._select(task, model if model and model.training else None)
        if model:
            warn_of_leak(model, task, selection.split, selection.chosen)
        questions = questions_at(selection.problems, selection.rows)
        return Quiz(task, selection.problems, selection.solved_examples, questions)

    def select(self, model: Model) -> ChosenProblems:
        """Return the problems for an analysis of this model, as text."""
        task = self._task.for_analysis(model) if self._problems is None else None
        return self._select(task, model)

    def build(self, model: Model) -> EvalSet:
        """Draw and encode the prompts for this model."""
        selection = self.select(model)
        task, problems, context = selection.task, selection.chosen, model.config.context
        built_in_task = task if task and not task.files else None
        answer_format, head = self._format_and_head(model, selection)
        if built_in_task and not answer_format.has_several_tokens:
            _verify_training_prompts(model, built_in_task, selection.problems)
        example = _example_prompt(built_in_task, problems)
        if not task and problems.origins:  # Some analyses take the first prompts as a sample.
            problems = problems.take(np.random.RandomState(0).permutation(len(problems)))
        shots = selection.solved_examples
        preamble = encode_shots(model.tokenizer, shots, context, answer_format)
        whole = dataset.encode_problems(problems, answer_format, context, len(preamble))
        examples = whole.at_place(answer_format, self.place)
        if not len(examples) or (self.place and not answer_format.has_several_tokens):
            raise Unanalysable(
                f"No answer of {model.name} has a number token at place {self.place}. Places "
                "count a number's tokens from its lowest, and a text's from its first, which is 0."
            )
        place = self.place if answer_format.has_several_tokens else None
        return EvalSet(
            task=built_in_task,
            name=task.name if task else problems.name,
            split=selection.split,
            head=head if self._scores_answers else "numbers",
            problems=problems,
            answer_format=answer_format,
            examples=examples,
            shots=len(shots),
            preamble=preamble,
            whole=whole,
            example=example,
            place=place,
            leaked=warn_of_leak(model, task, selection.split, problems) or _own_leaks(selection),
            limit=self._limit,
            scored_place=place if self.has_place else None,
        )

    def _format_and_head(self, model: Model, selection: ChosenProblems) -> tuple[AnswerFormat, str]:
        task, training = selection.task, model.training
        if task and (not task.files or (training and task == training.task)):
            answer_format = format_of_task(task, model.tokenizer)
        else:
            answer_format = format_of_problems(
                selection.problems, model.tokenizer, model.answer_format
            )
        is_unordered = answer_format.scale == "unordered"
        default_head = "vocabulary" if is_unordered else "numbers"
        if training and _is_trained_format(answer_format, model.answer_format):
            default_head = training.head
        head = self._head or default_head
        if is_unordered and head == "vocabulary":
            all_tokens = np.arange(model.config.vocabulary, dtype=np.int32)
            answer_format = replace(answer_format, tokens=all_tokens)
        return answer_format, head

    def _select(self, task: TaskSettings | None, model: Model | None) -> ChosenProblems:
        if task:
            trained_task = model.training.task if model and model.training else None
            split_as = None if trained_task and trained_task.files else trained_task
            problems = draw_problems(task, model.tokenizer if model else None, split_as)
        else:
            assert self._problems is not None
            problems = self._problems
        split, rows = self._rows_of_split(problems, is_task=task is not None)
        if task and task.files and split == "test":
            is_clean = ~task_files(task).is_leaked[rows]
            rows = rows[is_clean] if is_clean.any() else rows
        shots = problems.shots
        if self._shots and shots is not None:
            raise InputError("These problems have few-shot examples already. Leave out shots.")
        if self._shots:
            pool = problems.splits.get("train", rows)
            if self._shots >= len(pool):
                raise InputError(
                    f"The training split has {len(pool)} pairs. Use fewer shots."
                    if task
                    else f"{problems.name} has {len(pool)} problems for examples. Use fewer shots."
                )
            shots = problems.take(pool[: self._shots])
            rows = rows[~np.isin(rows, pool[: self._shots])]
        if self._limit and not task and problems.origins:  # The user's rows are often sorted.
            rows = np.sort(np.random.RandomState(0).permutation(rows)[: self._limit])
        return ChosenProblems(task, problems, split, rows[: self._limit], shots)

    def _rows_of_split(self, problems: Problems, is_task: bool) -> tuple[str, np.ndarray]:
        """Return the split's name and rows. A task's are shuffled, so any first are a sample."""
        splits, split = problems.splits, self._split
        if split == ALL and is_task:
            rows = np.concatenate(list(splits.values()))
            return ALL, np.random.RandomState(0).permutation(rows)
        if split in splits:
            return split, splits[split]
        if split == ALL or (split == "test" and len(splits) <= 1):  # The default takes them all.
            return next(iter(splits)) if len(splits) == 1 else ALL, np.arange(len(problems))
        found = f"only {' and '.join(splits)}" if splits else "no column split"
        raise InputError(f"{problems.name} has no {split} split, but {found}. Give --split all.")


def _is_trained_format(asked: AnswerFormat, trained: AnswerFormat | None) -> bool:
    """Return whether a run was trained to choose among answers of this kind.

    If not, its head says nothing about them: among a file's own few words, any model does well.
    """
    if asked.is_plain_number:
        return True
    if trained is None or type(asked) is not type(trained):
        return False
    return asked.has_several_tokens or np.array_equal(
        np.sort(asked.tokens), np.sort(trained.tokens)
    )


def _own_leaks(selection: ChosenProblems) -> int:
    """Return how many of the problems from a task's files are also in its training file."""
    task = selection.task
    return int(task_files(task).is_leaked[selection.rows].sum()) if task and task.files else 0


def _example_prompt(task: TaskSettings | None, problems: Problems) -> str:
    """Return the paper's 15 + 93 in the last template if the task has it, or the first prompt."""
    is_listed_sum = task and not task.is_sampled and TASKS[task.name].is_sum
    if task and is_listed_sum and task.min_operand <= 15 and task.max_operand >= 93:
        return dataset.prompt_text(task, -1, 15, 93)
    return problems.texts(slice(1))[0]


def _verify_training_prompts(model: Model, task: TaskSettings, problems: Problems) -> None:
    """Check that a run's own task still gives the prompts that the run was trained on."""
    training = model.training
    if not (training and training.data_hash and model.answer_format and task == training.task):
        return
    encoded = dataset.encode_dataset(problems, model.answer_format, model.config.context)
    if encoded.digest() != training.data_hash:
        raise InputError(
            f"The tokenizer.json of arm {training.arm} does not give the prompts that the arm "
            "was trained on. Restore it from a copy."
        )
