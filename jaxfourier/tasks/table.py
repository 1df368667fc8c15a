"""Defines the tasks. To add one, write its class and give it an entry in TASKS."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError, Unanalysable, suggestion
from jaxfourier.tasks.custom import tabled_pairs
from jaxfourier.tasks.modular import Circle, all_pairs
from jaxfourier.tasks.sampling import sampled_pairs
from jaxfourier.tasks.tokenizer import Tokenizer

MAX_PRODUCT = 10_000

Pairs = Shaped[np.ndarray, "pairs 2"]
Solved = tuple[Pairs, Shaped[np.ndarray, " pairs"]]
"""Pairs of operands and their answers. If they were sampled, they are Python's integers."""
_SEVERAL_TOKENS = 'For answers of several tokens, set task.number_tokens = "tokenizer".'


class Task:
    """A function of two numbers. Its pairs are those with a <= b or, with a modulus, all pairs."""

    operation: Any
    """A function of two integers, or of two arrays."""
    templates: Sequence[str] = ()
    """The default prompt templates. If there are none, the study must provide its own."""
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
        return None

    def solved_pairs(self, settings: TaskSettings, tokenizer: Tokenizer | None) -> Solved:
        """Return the task's pairs and answers. With a `tokenizer`, each answer is one token."""
        operands = np.array(settings.operands, np.int32)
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
        mirrored = pairs[:, ::-1], self.operation(*pairs.T[::-1])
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
        low, high = pairs.min(axis=1) % powers, pairs.max(axis=1) % powers
        return low + high >= powers if self.is_sum else low > high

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
    signs = "+", "plus"
    words = "add", "added", "addition", "sum", "plus"
    takes_modulus = True

    def fitted(self, pairs: np.ndarray, answers: np.ndarray, tokenizer: Tokenizer | None) -> Solved:
        if tokenizer and answers.max() >= (count := len(tokenizer.number_ids)):
            raise InputError(
                f"task.max_operand = {pairs.max()} gives sums up to {answers.max()}, beyond the "
                f"number space of {tokenizer.name}: only 0..{count - 1} are one token each. Set it "
                f"to {(count - 1) // 2} or less. {_SEVERAL_TOKENS}"
            )
        return pairs, answers


class ReversePolish(Addition):
    templates = ("{a},{b}+",)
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
        if settings.order in ("either", "both") and not settings.number_tokens:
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


TASKS: dict[str, Task] = {
    "addition": Addition(),
    "rpn": ReversePolish(),
    "subtraction": Subtraction(),
    "multiplication": Multiplication(),
    "custom": Custom(),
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


def worded_tasks() -> list[str]:
    """Return the names of the tasks that have default templates, and so need only their name."""
    return [name for name, task in TASKS.items() if task.templates]


def modular_tasks() -> list[str]:
    return [name for name, task in TASKS.items() if task.takes_modulus]
