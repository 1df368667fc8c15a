"""Defines the tasks. To add one, write its class and give it an entry in TASKS."""

import operator
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from jaxfourier.config.settings import FILES, OPERAND_NAMES, TaskSettings
from jaxfourier.errors import InputError, Unanalysable, suggestion
from jaxfourier.tasks.custom import tabled_pairs
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.tasks.modular import Circle, all_pairs
from jaxfourier.tasks.problems import Problems, is_whole
from jaxfourier.tasks.sampling import sampled_operands, sampled_pairs
from jaxfourier.tasks.tokenizer import Tokenizer

MAX_PRODUCT = 10_000

Pairs = Shaped[np.ndarray, "pairs operands"]
Solved = tuple[Pairs, Shaped[np.ndarray, " pairs"]]
"""Pairs of operands and their answers. If they were sampled, they are Python's integers."""
_SEVERAL_TOKENS = 'For answers of several tokens, set task.number_tokens = "tokenizer".'


class Task:
    """A function of two numbers. Its pairs are those with a <= b or, with a modulus, all pairs."""

    operation: Any
    """A function of two integers, or of two arrays."""
    templates: Sequence[str] = ()
    """The default prompt templates. If there are none, the study must provide its own."""
    templates_for_many: Sequence[tuple[str, str, str]] = ()
    """The default templates for three or more operands, if the task allows those. Each is the text
    before the operands, between them, and after them."""
    signs: Sequence[str] = ()
    """The signs that may stand between the operands. A template with another task's is refused."""
    words: Sequence[str] = ()
    """The words that name the operation elsewhere in a template."""
    takes_modulus = False
    """Whether the task can have a modulus. If so, `circle` applies to it."""
    lowest_operand = 0
    """The lowest operand that an analysis uses with a model that was trained on something else."""
    operand_labels = "a", "b"

    @property
    def is_sum(self) -> bool:
        return self.operation is operator.add

    def fault(self, settings: TaskSettings) -> str | None:
        """Return why these settings are invalid for this task, or None if they are valid."""
        if settings.answers:
            return _CUSTOM_KEYS
        if settings.modulus and not self.takes_modulus:
            *others, last = modular_tasks()
            return f"with a modulus, name is {', '.join(others)} or {last}"
        if settings.operands > 2 and not self.templates_for_many:
            names = [name for name, task in TASKS.items() if task.templates_for_many]
            return f"with more than two operands, name is {' or '.join(names)}"
        return None

    def default_templates(self, operands: int) -> list[str]:
        if operands == 2:
            return list(self.templates)
        fields = [f"{{{name}}}" for name in OPERAND_NAMES[:operands]]
        return [start + sign.join(fields) + end for start, sign, end in self.templates_for_many]

    def answers_to(self, operands: Pairs) -> Shaped[np.ndarray, " pairs"]:
        return reduce(self.operation, operands.T)

    def operand_digits(self, settings: TaskSettings) -> int:
        """Return the number of digits of the longest operand."""
        return settings.digits or len(str(settings.max_operand))

    def solved_pairs(self, settings: TaskSettings, tokenizer: Tokenizer | None) -> Solved:
        """Return the task's pairs and answers. With a `tokenizer`, each answer is one token."""
        if settings.operands > 2:
            problems = sampled_operands(settings)
            if not settings.number_tokens:
                problems = problems.astype(np.int32)
            solved = problems, self.answers_to(problems)
            return self.fitted(*solved, tokenizer) if tokenizer else solved
        operands = np.array(settings.operand_range, np.int32)
        if settings.modulus:
            pairs = all_pairs(operands, operands)
            return pairs, self.operation(*pairs.T) % settings.modulus
        if settings.digits:
            pairs = self.oriented(sampled_pairs(settings))
            return pairs, self.operation(*pairs.T)
        pairs = self.oriented(operands[np.stack(np.triu_indices(len(operands)), axis=1)])
        return self.fitted(pairs, self.operation(*pairs.T), tokenizer)

    def oriented(self, ascending: Pairs) -> Pairs:
        """Return pairs a <= b with their operands in the task's default order."""
        return ascending

    def answer_range(self, settings: TaskSettings) -> tuple[int, int]:
        """Return the lowest and the highest answer.

        For sampled operands, these are computed from the corners of the operands' range.
        """
        if settings.operands > 2:
            top = 10**settings.digits - 1 if settings.digits else settings.max_operand
            corners = [[value] * settings.operands for value in (settings.min_operand, top)]
            lowest, highest = self.answers_to(np.array(corners, object))
            return lowest, highest
        if settings.digits:
            top = 10**settings.digits - 1
            pairs = self.oriented(np.array([[0, 0], [0, top], [top, top]], object))
            answers = self.operation(*pairs.T)
        else:
            pairs, answers = self.solved_pairs(settings, None)
        if settings.order in ("either", "both"):
            answers = np.concatenate([answers, self.operation(*pairs.T[::-1])])
        return int(answers.min()), int(answers.max())

    def swapped(self, pairs: Pairs, tokenizer: Tokenizer | None) -> Solved:
        """Return the pairs with their operands swapped, and the answers to those."""
        mirrored = pairs[:, ::-1], self.answers_to(pairs[:, ::-1])
        return self.fitted(*mirrored, tokenizer) if tokenizer else mirrored

    def fitted(self, pairs: np.ndarray, answers: np.ndarray, tokenizer: Tokenizer | None) -> Solved:
        """Return the pairs and answers, after checking that each answer is a single token.

        A subclass may leave out the other answers instead of raising an error.
        """
        count = len(tokenizer.number_ids) if tokenizer else np.inf
        if tokenizer and (answers.min() < 0 or answers.max() >= count):
            worst = answers.argmin() if answers.min() < 0 else answers.argmax()
            raise InputError(
                f"The task's answer for a = {pairs[worst, 0]} and b = {pairs[worst, 1]} is "
                f"{answers[worst]}, beyond the number space of {tokenizer.name}: only "
                f"0..{count - 1} are one token each. Narrow the operands, or have the function "
                f"give None for such pairs. {_SEVERAL_TOKENS}"
            )
        return pairs, answers

    def carries(self, pairs: Pairs) -> Bool[np.ndarray, "places pairs"] | None:
        """Return whether each decimal place carries or borrows, or None for other operations."""
        if self.operation not in (operator.add, operator.sub):
            return None
        powers = np.array([[10**place] for place in range(1, len(str(pairs.max())) + 1)], object)
        if self.is_sum:
            return sum(column % powers for column in pairs.T) >= powers
        return pairs.min(axis=1) % powers > pairs.max(axis=1) % powers

    def circle(self, modulus: int) -> Circle:
        """Return the ordering of the numbers in which this operation is an addition."""
        return Circle(np.arange(modulus), np.arange(modulus))


class Addition(Task):
    operation = operator.add
    templates: Sequence[str] = (
        "Total of {a} and {b}.",
        "Add together {a} and {b}.",
        "Calculate {a} + {b}.",
        "What is the sum of {a} and {b}?",
        "Put together {a} and {b}.",
    )
    templates_for_many: Sequence[tuple[str, str, str]] = (
        ("Total of ", " and ", "."),
        ("Calculate ", " + ", "."),
        ("What is the sum of ", " and ", "?"),
    )
    signs = "+", "plus"
    words = "add", "added", "addition", "sum", "plus"
    takes_modulus = True

    def fitted(self, pairs: np.ndarray, answers: np.ndarray, tokenizer: Tokenizer | None) -> Solved:
        if tokenizer and answers.max() >= (count := len(tokenizer.number_ids)):
            raise InputError(
                f"task.max_operand = {pairs.max()} gives sums up to {answers.max()}, beyond the "
                f"number space of {tokenizer.name}: only 0..{count - 1} are one token each. Set it "
                f"to {(count - 1) // pairs.shape[1]} or less. {_SEVERAL_TOKENS}"
            )
        return pairs, answers


class ReversePolish(Addition):
    templates = ("{a},{b}+",)
    templates_for_many = ()
    takes_modulus = False


class Subtraction(Task):
    operation = operator.sub
    templates = (
        "Difference of {a} and {b}.",
        "From {a} take {b}.",
        "Calculate {a} - {b}.",
        "What is {a} minus {b}?",
        "Reduce {a} by {b}.",
    )
    signs = "-", "−", "minus"
    words = "subtract", "subtracted", "subtraction", "difference", "minus"
    takes_modulus = True
    operand_labels = "a", "b (negated)"

    def fault(self, settings: TaskSettings) -> str | None:
        is_mirrored = settings.order in ("either", "both") and settings.operands == 2
        if is_mirrored and not settings.number_tokens:
            return f'order = "{settings.order}" gives negative differences, so set number_tokens'
        return super().fault(settings)

    def oriented(self, ascending: Pairs) -> Pairs:
        return ascending[:, ::-1]

    def circle(self, modulus: int) -> Circle:
        reading = "Below, b is the second operand negated, so a + b is the difference."
        return Circle(np.arange(modulus), -np.arange(modulus) % modulus, reading=reading)


class Multiplication(Task):
    operation = operator.mul
    templates = (
        "What is the product of {a} and {b}?",
        "Find the product of {a} multiplied by {b}.",
        "Calculate {a} times {b}.",
        "{a} multiplied by {b} equals what?",
        "Multiplication of {a} with {b}.",
    )
    templates_for_many = (("What is the product of ", " and ", "?"), ("Calculate ", " times ", "."))
    signs = "*", "×", "x", "times", "multiplied by"
    words = "multiply", "multiplied", "multiplication", "product", "times"
    takes_modulus = True
    lowest_operand = 2  # As in the preset: 0 and 1 need no multiplying.
    operand_labels = "log a", "log b"

    def fitted(self, pairs: np.ndarray, answers: np.ndarray, tokenizer: Tokenizer | None) -> Solved:
        """Leave out products of several tokens, so that no first token is taken for the answer."""
        largest = min(len(tokenizer.number_ids) - 1, MAX_PRODUCT) if tokenizer else MAX_PRODUCT
        if not (kept := answers <= largest).any():
            space = f"the number space of {tokenizer.name}" if tokenizer else "the task's range"
            raise InputError(
                f"task.min_operand = {pairs.min()} leaves no product in {space}, which ends at "
                f"{largest}. Lower it."
            )
        return pairs[kept], answers[kept]

    def circle(self, modulus: int) -> Circle:
        for generator in range(2, modulus):
            powers = [pow(generator, exponent, modulus) for exponent in range(modulus - 1)]
            if set(powers) == set(range(1, modulus)):
                reading = (
                    f"Below, a, b and c are discrete logarithms to base {generator}, so a + b is "
                    "the product's. 0 has none, so it counts in the model's own scores but in no "
                    "ablation."
                )
                return Circle(np.array(powers), np.array(powers), generator, reading)
        raise Unanalysable(
            f"Multiplication is analysed by discrete logarithms, which need a prime modulus, and "
            f"{modulus} is not prime."
        )


class Custom(Task):
    """A task whose answers are a table in the study, so its operation is unknown."""

    operation = NotImplemented

    def fault(self, settings: TaskSettings) -> str | None:
        if not settings.answers or not settings.templates:
            return _CUSTOM_KEYS
        return super().fault(settings.model_copy(update={"answers": None}))

    def solved_pairs(self, settings: TaskSettings, tokenizer: Tokenizer | None) -> Solved:
        return self.fitted(*tabled_pairs(settings), tokenizer)


class Files(Task):
    """A task whose problems are in the user's files."""

    operation = NotImplemented

    def answer_range(self, settings: TaskSettings) -> tuple[int, int]:
        answers = task_files(settings).problems.right_answers
        if not is_whole(answers):
            raise InputError(
                f'task.number_tokens = "{settings.number_tokens}" needs every answer in task.files '
                "to be a whole number, with no space before it."
            )
        return int(answers.min()), int(answers.max())

    def operand_digits(self, settings: TaskSettings) -> int:
        prompts = task_files(settings).problems.prompts
        return max(map(len, re.findall("[0-9]+", "\n".join(prompts))), default=1)


TASKS: dict[str, Task] = {
    "addition": Addition(),
    "rpn": ReversePolish(),
    "subtraction": Subtraction(),
    "multiplication": Multiplication(),
    "custom": Custom(),
    FILES: Files(),
}
_CUSTOM_KEYS = (
    'name = "custom", templates and answers go together. In Python, jaxfourier.custom_task makes '
    "them from your function"
)


def task_named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(
            f"task.name: there is no task {name!r:.80}. {suggestion(str(name), TASKS)}"
        )
    return TASKS[name]


def task_of(settings: TaskSettings) -> Task:
    """Return the task that the settings name, after checking that they suit it."""
    task = task_named(settings.name)
    if fault := task.fault(settings):
        raise InputError(f"task: {fault}.")
    return task


def task_fitting(problems: Problems) -> Task:
    """Return the task whose operation turns the problems' operands into all of their answers."""
    operands, answers = problems.operands, problems.answer_column
    if operands.shape[1] >= 2 and answers is not None and is_whole(answers) and operands.min() >= 0:
        for name in ("addition", "subtraction", "multiplication"):
            is_allowed = operands.shape[1] == 2 or TASKS[name].templates_for_many
            if is_allowed and (TASKS[name].answers_to(operands.astype(object)) == answers).all():
                return TASKS[name]
    return TASKS[FILES]


def worded_tasks() -> list[str]:
    """Return the names of the tasks that have default templates, and so need only their name."""
    return [name for name, task in TASKS.items() if task.templates]


def modular_tasks() -> list[str]:
    return [name for name, task in TASKS.items() if task.takes_modulus]
