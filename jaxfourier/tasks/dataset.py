"""Builds a task's dataset: draws its problems, words them, splits them and tokenizes them."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int, Shaped

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.encodings.base import NumberEncoding, TokenTable
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.splits import split_pairs
from jaxfourier.tasks.table import TASKS, Pairs, Solved, task_of
from jaxfourier.tasks.tokenizer import PADDING, Tokenizer, padded

MAX_TASK_CHARACTERS = 500_000_000


@dataclass(frozen=True)
class Examples:
    operands: Pairs
    prompts: Shaped[np.ndarray, "pairs length"]
    answers: Shaped[np.ndarray, " pairs"]
    templates: Int[np.ndarray, " pairs"]
    targets: Int[np.ndarray, "pairs targets"] | None = None
    """The tokens of each answer, padded like a prompt. It is None without task.number_tokens."""

    def __len__(self) -> int:
        return len(self.answers)

    def take(self, rows: slice | Int[np.ndarray, " _chosen"]) -> "Examples":
        return Examples(*(column[rows] for column in self._columns))

    def teacher_forced(self, encoding: NumberEncoding) -> Shaped[np.ndarray, "pairs _length"]:
        """Return the inputs from which a model predicts each whole answer by teacher forcing."""
        if self.targets is None:
            return self.prompts
        return encoding.teacher_forced(self.prompts, self.targets)

    def at_place(self, encoding: NumberEncoding, place: int, reverse: bool) -> "Examples":
        """Ask for one place of each answer. Problems whose answer lacks it are left out."""
        if self.targets is None:
            return self
        prompts, answers = encoding.at_place(self.prompts, self.targets, place, reverse)
        examples = replace(self, prompts=prompts, answers=answers, targets=None)
        return examples.take(np.flatnonzero(answers != PADDING))

    @property
    def _columns(self) -> list[np.ndarray]:
        return [column for column in vars(self).values() if column is not None]


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    test: Examples
    tokenizer: NumberEncoding
    table: TokenTable | None = None
    """The embedding row and the features of each prompt id, or None if the ids are the rows."""

    @property
    def splits(self) -> tuple[Examples, Examples, Examples]:
        return self.train, self.validation, self.test

    def joined(self) -> Examples:
        """Return the training, validation and test examples together, in that order."""
        columns = zip(*(split._columns for split in self.splits), strict=True)
        return Examples(*map(np.concatenate, columns))

    @cached_property
    def token_ids(self) -> Int[np.ndarray, " tokens"]:
        """Every token that the model reads, in rising order."""
        ids = np.unique(self.joined().teacher_forced(self.tokenizer))
        ids = ids[ids != PADDING]
        return ids if self.table is None else np.unique(self.table.rows[ids])

    @cached_property
    def used_tokens(self) -> Int[np.ndarray, " tokens"]:
        """The tokens of the prompts and of the answers, in rising order."""
        if (examples := self.joined()).targets is not None:
            return self.token_ids
        return np.union1d(self.token_ids, self.tokenizer.number_ids[examples.answers])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for split in self.splits:
            digest.update(split.prompts.astype("<i4").tobytes())
            answers = split.answers if split.targets is None else split.targets
            digest.update(answers.astype("<i4").tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Problems:
    """A task's problems and their splits, before they are tokenized."""

    task: TaskSettings
    operands: Pairs
    answers: Shaped[np.ndarray, " pairs"]
    templates: Int[np.ndarray, " pairs"]
    splits: dict[str, np.ndarray]

    def texts(self, rows: slice | Int[np.ndarray, " _chosen"]) -> list[str]:
        return prompt_texts(self.task, self.templates[rows], self.operands[rows])

    def encoded(
        self, rows: slice | np.ndarray, tokenizer: NumberEncoding, context: int, preamble: int = 0
    ) -> Examples:
        pairs, answers = self.operands[rows], self.answers[rows]
        return encode_pairs(
            self.task, pairs, answers, self.templates[rows], tokenizer, context, preamble
        )


def build_dataset(settings: TaskSettings, tokenizer: Tokenizer, context: int) -> Dataset:
    encoding = encoding_for(settings, tokenizer)
    return encode_dataset(draw_problems(settings, encoding), encoding, context)


def encode_dataset(
    problems: Problems, tokenizer: NumberEncoding, context: int, preamble: int = 0
) -> Dataset:
    examples = problems.encoded(slice(None), tokenizer, context, preamble)
    prompts, table = tokenizer.index_prompts(examples.prompts)
    examples = replace(examples, prompts=prompts)
    splits = {name: examples.take(rows) for name, rows in problems.splits.items()}
    return Dataset(**splits, tokenizer=tokenizer, table=table)


def encode_pairs(
    task: TaskSettings,
    pairs: Pairs,
    answers: Shaped[np.ndarray, " pairs"],
    templates: Int[np.ndarray, " pairs"],
    tokenizer: NumberEncoding,
    context: int,
    preamble: int = 0,
) -> Examples:
    prompts = tokenizer.encode(prompt_texts(task, templates, pairs), context, preamble)
    if not task.number_tokens:
        return Examples(pairs, prompts, answers, templates)
    targets = padded([tokenizer.spell(answer, task.reverse_answer) for answer in answers.tolist()])
    examples = Examples(pairs, prompts, answers, templates, targets)
    lengths = preamble + (examples.teacher_forced(tokenizer) != PADDING).sum(axis=1)
    if lengths.max(initial=0) > context:
        longest = [lengths.argmax()]
        [text] = prompt_texts(task, templates[longest], pairs[longest])
        raise InputError(
            f"The prompt {text!r:.100} and its answer take {lengths.max()} tokens, and the "
            f"model's context has {context}. Raise model.context, or lower task.digits."
        )
    return examples


def one_token(settings: TaskSettings, tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Return the tokenizer if every answer must be a single token of it, and otherwise None."""
    return None if settings.number_tokens else tokenizer


def draw_problems(
    settings: TaskSettings, tokenizer: Tokenizer | None, split_as: TaskSettings | None = None
) -> Problems:
    """Return a task's problems, with their templates and their splits.

    If `split_as` is a task that differs from this one only in its wording, the problems get the
    same split as in that task.
    """
    pairs, answers = task_of(settings).solved_pairs(settings, one_token(settings, tokenizer))
    templates = templates_of(settings)
    count = len(pairs) * (2 if settings.order == "both" else 1)
    if count * (max(map(len, templates)) + len(settings.suffix)) > MAX_TASK_CHARACTERS:
        raise InputError(
            f"The task's {count:,} prompts pass the limit of {MAX_TASK_CHARACTERS:,} "
            "characters. Shorten task.templates, or narrow the operand range."
        )

    # NumPy promises that RandomState's stream never changes, so a run folder keeps its split.
    template_random, split_random = (np.random.RandomState(settings.data_seed) for _ in range(2))
    template_indices = template_random.randint(len(templates), size=len(pairs), dtype=np.int32)
    # The split is drawn after the templates, so it depends on how many there are.
    split_random.randint(len(templates_of(split_as or settings)), size=len(pairs), dtype=np.int32)
    splits = split_pairs(pairs, settings, split_random)
    if settings.order in ("either", "both"):
        splits = _splits_with_mirrors(splits, pairs, settings)
        used_rows = np.unique(np.concatenate(list(splits.values())))
        splits = {name: np.searchsorted(used_rows, rows) for name, rows in splits.items()}
        pairs, answers = (column[used_rows] for column in possible_problems(settings, tokenizer))
        template_indices = template_indices[used_rows % len(template_indices)]
    return Problems(settings, pairs, answers, template_indices, splits)


def possible_problems(settings: TaskSettings, tokenizer: Tokenizer | None) -> Solved:
    """Return the task's pairs and answers, followed by their mirror images if the order allows."""
    task = task_of(settings)
    tokenizer = one_token(settings, tokenizer)
    pairs, answers = task.solved_pairs(settings, tokenizer)
    if settings.order not in ("either", "both"):
        return pairs, answers
    mirrored, mirrored_answers = task.swapped(pairs, tokenizer)
    return np.concatenate([pairs, mirrored]), np.concatenate([answers, mirrored_answers])


def _splits_with_mirrors(
    splits: dict[str, np.ndarray], pairs: Pairs, settings: TaskSettings
) -> dict[str, np.ndarray]:
    """Return the splits as indices into `possible_problems`.

    A pair stays in the same split under every value of task.order.
    """
    # A separate random stream, with one draw for each pair, so that no split depends on another.
    draws = np.random.RandomState([settings.data_seed, 1]).random_sample(2 * len(pairs))
    if settings.order == "either":
        return {name: rows + len(pairs) * (draws[rows] < 0.5) for name, rows in splits.items()}
    has_mirror = pairs[:, 0] != pairs[:, 1]
    both = {name: np.r_[rows, rows[has_mirror[rows]] + len(pairs)] for name, rows in splits.items()}
    return {name: rows[np.argsort(draws[rows], kind="stable")] for name, rows in both.items()}


def example_prompt(settings: TaskSettings, examples: Examples) -> str:
    """Return a prompt to show as an example.

    This is the paper's 15 + 93 in the last template if the task has that problem, and otherwise the
    first prompt.
    """
    has_paper_operands = (
        not settings.digits and settings.min_operand <= 15 and settings.max_operand >= 93
    )
    if has_paper_operands and TASKS[settings.name].is_sum:
        return prompt_text(settings, -1, 15, 93)
    return prompt_text(settings, int(examples.templates[0]), *examples.operands[0].tolist())


def example_problem(settings: TaskSettings) -> tuple[str, int]:
    """Return a prompt and its answer, with operands for which no two operations agree."""
    small_task = settings.model_copy(update={"examples": 50}) if settings.digits else settings
    pairs, answers = TASKS[settings.name].solved_pairs(small_task, None)
    a, b = pairs.T
    index = np.argmax((a != b) & (a > 2) & (b > 2))
    return prompt_text(settings, -1, int(a[index]), int(b[index])), int(answers[index])


def templates_of(settings: TaskSettings) -> list[str]:
    if settings.modulus:
        return [" ".join(settings.modular_words)]
    return settings.templates or list(TASKS[settings.name].templates)


def wordings(settings: TaskSettings) -> list[str]:
    """Return the templates that the task uses, each with the suffix."""
    return [template + settings.suffix for template in templates_of(settings)]


def prompt_text(settings: TaskSettings, template: int, a: int | str, b: int | str) -> str:
    filled = templates_of(settings)[template].replace("{a}", str(a)).replace("{b}", str(b))
    return filled + settings.suffix


def prompt_texts(
    settings: TaskSettings,
    templates: Int[np.ndarray, " pairs"],
    pairs: Pairs,
) -> list[str]:
    worded = zip(templates.tolist(), pairs.tolist(), strict=True)
    return [prompt_text(settings, template, a, b) for template, (a, b) in worded]
