"""The arithmetic tasks: each pair a <= b once in one template, or with a modulus, each pair."""

import hashlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxfourier.errors import InputError
from jaxfourier.settings import TaskSettings
from jaxfourier.tasks import modular
from jaxfourier.tasks.custom import tabled_pairs
from jaxfourier.tasks.splits import split_pairs
from jaxfourier.tasks.tokenizer import PADDING, Prompts, Tokenizer

TEMPLATES = {
    "addition": [
        "Total of {a} and {b}.",
        "Add together {a} and {b}.",
        "Calculate {a} + {b}.",
        "What is the sum of {a} and {b}?",
        "Put together {a} and {b}.",
    ],
    "rpn": ["{a},{b}+"],
    "multiplication": [
        "What is the product of {a} and {b}?",
        "Find the product of {a} multiplied by {b}.",
        "Calculate {a} times {b}.",
        "{a} multiplied by {b} equals what?",
        "Multiplication of {a} with {b}.",
    ],
}
SUMS = ("addition", "rpn")
MAX_PRODUCT = 10_000
MAX_TASK_CHARACTERS = 500_000_000

Pairs = Int[np.ndarray, "pairs 2"]


@dataclass(frozen=True)
class Examples:
    operands: Int[np.ndarray, "prompts 2"]
    prompts: Prompts
    answers: Int[np.ndarray, " prompts"]
    templates: Int[np.ndarray, " prompts"]

    def __len__(self) -> int:
        return len(self.answers)

    def take(self, at: slice | Int[np.ndarray, " _chosen"]) -> "Examples":
        return Examples(self.operands[at], self.prompts[at], self.answers[at], self.templates[at])


@dataclass(frozen=True)
class Task:
    train: Examples
    validation: Examples
    test: Examples

    @property
    def splits(self) -> tuple[Examples, Examples, Examples]:
        return self.train, self.validation, self.test

    def token_ids(self) -> Int[np.ndarray, " tokens"]:
        """Every token that stands in a prompt, in rising order."""
        ids = np.unique(np.concatenate([split.prompts for split in self.splits]))
        return ids[ids != PADDING]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for split in self.splits:
            digest.update(split.prompts.astype("<i4").tobytes())
            digest.update(split.answers.astype("<i4").tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Problems:
    """A task as text, before any tokenizer."""

    operands: Int[np.ndarray, "prompts 2"]
    texts: list[str]
    answers: Int[np.ndarray, " prompts"]
    templates: Int[np.ndarray, " prompts"]
    splits: dict[str, np.ndarray]


def build_task(settings: TaskSettings, tokenizer: Tokenizer, context: int) -> Task:
    return encode_task(draw_problems(settings, tokenizer), tokenizer, context)


def encode_task(problems: Problems, tokenizer: Tokenizer, context: int, preamble: int = 0) -> Task:
    prompts = tokenizer.encode(problems.texts, context, preamble)
    examples = Examples(problems.operands, prompts, problems.answers, problems.templates)
    return Task(**{name: examples.take(at) for name, at in problems.splits.items()})


def draw_problems(
    settings: TaskSettings, tokenizer: Tokenizer | None, split_as: TaskSettings | None = None
) -> Problems:
    """With a `tokenizer`, every answer is one of its tokens.

    With `split_as`, a task that differs from that one in its wording alone gets its split.
    """
    pairs, answers = solved_pairs(settings, tokenizer)
    templates = _templates(settings)
    if len(pairs) * (max(map(len, templates)) + len(settings.suffix)) > MAX_TASK_CHARACTERS:
        raise InputError(
            f"The task's {len(pairs):,} prompts pass the limit of {MAX_TASK_CHARACTERS:,} "
            "characters. Shorten task.templates, or narrow the operand range."
        )

    # NumPy promises that RandomState's stream never changes, so a run folder keeps its split.
    wording, random = (np.random.RandomState(settings.data_seed) for _ in range(2))
    chosen = wording.randint(len(templates), size=len(pairs), dtype=np.int32)
    # The split is drawn after the templates, so it depends on how many there are.
    random.randint(len(_templates(split_as or settings)), size=len(pairs), dtype=np.int32)
    texts = [
        prompt_text(settings, index, a, b)
        for index, (a, b) in zip(chosen.tolist(), pairs.tolist(), strict=True)
    ]
    return Problems(pairs, texts, answers, chosen, split_pairs(pairs, settings, random))


def example_prompt(settings: TaskSettings, examples: Examples) -> str:
    """The paper's 15 + 93 in the last template if the task has it, or else the first prompt."""
    if settings.min_operand <= 15 and settings.max_operand >= 93 and settings.name in SUMS:
        return prompt_text(settings, -1, 15, 93)
    return prompt_text(settings, int(examples.templates[0]), *examples.operands[0].tolist())


def _templates(settings: TaskSettings) -> list[str]:
    if settings.modulus:
        return [" ".join(settings.modular_words)]
    return settings.templates or TEMPLATES[settings.name]


def prompt_text(settings: TaskSettings, template: int, a: int | str, b: int | str) -> str:
    filled = _templates(settings)[template].replace("{a}", str(a)).replace("{b}", str(b))
    return filled + settings.suffix


def solved_pairs(
    settings: TaskSettings, tokenizer: Tokenizer | None
) -> tuple[Pairs, Int[np.ndarray, " pairs"]]:
    if settings.modulus:
        pairs = modular.all_pairs(np.array(settings.operands), np.array(settings.operands))
        return pairs, modular.solve(settings.name, pairs, settings.modulus)
    if settings.answers:
        return _custom(settings, tokenizer)
    upper = np.stack(np.triu_indices(len(settings.operands)), axis=1)
    solve = _products if settings.name == "multiplication" else _sums
    return solve((upper + settings.min_operand).astype(np.int32), tokenizer)


def _custom(
    settings: TaskSettings, tokenizer: Tokenizer | None
) -> tuple[Pairs, Int[np.ndarray, " pairs"]]:
    pairs, answers = tabled_pairs(settings)
    if tokenizer and answers.max() >= (count := len(tokenizer.number_ids)):
        a, b = pairs[answers.argmax()]
        raise InputError(
            f"The task's answer for a = {a} and b = {b} is {answers.max()}, beyond the number "
            f"space of {tokenizer.name}: only 0..{count - 1} are one token each. Narrow the "
            "operands, or have the function give None for such pairs."
        )
    return pairs, answers


def _sums(pairs: Pairs, tokenizer: Tokenizer | None) -> tuple[Pairs, Int[np.ndarray, " pairs"]]:
    largest = int(pairs.max())
    if tokenizer and 2 * largest >= (count := len(tokenizer.number_ids)):
        raise InputError(
            f"task.max_operand = {largest} gives sums up to {2 * largest}, beyond the number "
            f"space of {tokenizer.name}: only 0..{count - 1} are one token each. Set it to "
            f"{(count - 1) // 2} or less."
        )
    return pairs, pairs.sum(axis=1, dtype=np.int32)


def _products(
    pairs: Pairs, tokenizer: Tokenizer | None
) -> tuple[Int[np.ndarray, "kept 2"], Int[np.ndarray, " kept"]]:
    """A product of several tokens is left out, so that no first token passes for an answer."""
    largest = min(len(tokenizer.number_ids) - 1, MAX_PRODUCT) if tokenizer else MAX_PRODUCT
    products = pairs.prod(axis=1, dtype=np.int32)
    kept = products <= largest
    if not kept.any():
        space = f"the number space of {tokenizer.name}" if tokenizer else "the task's range"
        raise InputError(
            f"task.min_operand = {pairs.min()} leaves no product in {space}, which ends at "
            f"{largest}. Lower it."
        )
    return pairs[kept], products[kept]
