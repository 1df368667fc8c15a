"""Builds a task's dataset: draws its problems, words them, splits them and tokenizes them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int, Shaped

from jaxfourier.config.settings import OPERAND_NAMES, TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.answer_formats import AnswerFormat, format_of_task
from jaxfourier.tasks.encodings.base import NumberEncoding, TokenTable
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.files.splitting import task_files
from jaxfourier.tasks.problems import Problems, Rows
from jaxfourier.tasks.splits import split_pairs
from jaxfourier.tasks.table import TASKS, Pairs, Solved, task_of
from jaxfourier.tasks.tokenizer import PADDING, PromptError, Tokenizer

MAX_TASK_CHARACTERS = 500_000_000


@dataclass(frozen=True)
class Examples:
    """Problems as tokens."""

    operands: Pairs
    prompts: Shaped[np.ndarray, "pairs length"]
    answers: Shaped[np.ndarray, " pairs"]
    """The index of each answer among its format's tokens, or its value if it has several tokens."""
    templates: Int[np.ndarray, " pairs"]
    rows: Int[np.ndarray, " pairs"]
    """The index of each example in the `Problems` that were encoded."""
    targets: Int[np.ndarray, "pairs targets"] | None = None
    """The tokens of each answer, padded like a prompt. It is None for answers of one token."""

    def __len__(self) -> int:
        return len(self.answers)

    def take(self, rows: Rows) -> "Examples":
        return Examples(*(column[rows] for column in self._columns))

    def teacher_forced(self, encoding: NumberEncoding) -> Shaped[np.ndarray, "pairs _length"]:
        """Return the inputs from which a model predicts each whole answer by teacher forcing."""
        if self.targets is None:
            return self.prompts
        return encoding.teacher_forced(self.prompts, self.targets)

    def at_place(self, answer_format: AnswerFormat, place: int) -> "Examples":
        """Ask for one place of each answer. Problems whose answer lacks it are left out."""
        if self.targets is None:
            return self
        prompts, answers = answer_format.at_place(self.prompts, self.targets, place)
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
    problems: Problems
    answer_format: AnswerFormat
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
        return np.union1d(self.token_ids, self.answer_format.tokens[examples.answers])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for split in self.splits:
            digest.update(split.prompts.astype("<i4").tobytes())
            answers = split.answers if split.targets is None else split.targets
            digest.update(answers.astype("<i4").tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class WordedPrompts:
    """The prompts of a built-in task. There may be millions, so they are worded only on demand."""

    task: TaskSettings
    templates: Int[np.ndarray, " pairs"]
    operands: Pairs

    def __len__(self) -> int:
        return len(self.templates)

    def __getitem__(self, rows: Rows) -> "WordedPrompts":
        return WordedPrompts(self.task, self.templates[rows], self.operands[rows])

    def tolist(self) -> list[str]:
        return prompt_texts(self.task, self.templates, self.operands)


def worded_problems(
    task: TaskSettings,
    operands: Pairs,
    answers: Shaped[np.ndarray, " pairs"],
    templates: Int[np.ndarray, " pairs"],
) -> Problems:
    """Return these operands and answers as problems in the task's wording."""
    return Problems(
        name=task.name,
        prompt_column=WordedPrompts(task, templates, operands),
        answer_column=answers,
        variables=dict(zip(OPERAND_NAMES, operands.T, strict=False)),
        templates=templates,
    )


def build_dataset(settings: TaskSettings, tokenizer: Tokenizer, context: int) -> Dataset:
    encoding = encoding_for(settings, tokenizer)
    problems = draw_problems(settings, encoding)
    return encode_dataset(problems, format_of_task(settings, encoding), context)


def encode_dataset(problems: Problems, answer_format: AnswerFormat, context: int) -> Dataset:
    encoding = answer_format.encoding
    examples = encode_problems(problems, answer_format, context)
    prompts, table = encoding.index_prompts(examples.prompts)
    examples = replace(examples, prompts=prompts)
    splits = {name: examples.take(rows) for name, rows in problems.splits.items()}
    return Dataset(
        **splits, tokenizer=encoding, problems=problems, answer_format=answer_format, table=table
    )


def encode_problems(
    problems: Problems, answer_format: AnswerFormat, context: int, preamble: int = 0
) -> Examples:
    """Encode the prompts and the answers apart, so that each stays as it was written."""
    encoding = answer_format.encoding
    prompts = encode_texts(problems, problems.prompts, encoding, context, preamble)
    answers, targets = answer_format.encode(problems.right_answers)
    examples = Examples(
        operands=problems.operands,
        prompts=prompts,
        answers=answers,
        templates=np.zeros(len(problems), int)
        if problems.templates is None
        else problems.templates,
        rows=np.arange(len(problems)),
        targets=targets,
    )
    lengths = preamble + (examples.teacher_forced(encoding) != PADDING).sum(axis=1)
    if lengths.max(initial=0) > context:
        longest = int(lengths.argmax())
        [text] = problems.texts(np.array([longest]))
        fault = (
            f"The prompt {text!r:.100} and its answer take {lengths.max()} tokens, and the "
            f"model's context has {context}."
        )
        if problems.origins:
            raise InputError(f"{problems.where(longest)}: {fault}")
        raise InputError(f"{fault} Raise model.context, or lower task.digits.")
    return examples


def encode_texts(
    problems: Problems, texts: Sequence[str], tokenizer: Tokenizer, context: int, preamble: int
) -> Shaped[np.ndarray, "_prompts _length"]:
    """Encode one text for each problem. If one is too long, the error names its row."""
    try:
        return tokenizer.encode(texts, context, preamble)
    except PromptError as error:
        if not problems.origins:
            raise
        raise InputError(f"{problems.where(error.index)}: {error}") from None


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
    if settings.files:
        return task_files(settings).problems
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
    if settings.operands > 2 and settings.order == "either":
        draws = np.random.RandomState([settings.data_seed, 1]).random_sample(pairs.shape)
        pairs = np.take_along_axis(pairs, draws.argsort(axis=1), axis=1)
    elif settings.order in ("either", "both"):
        splits = _splits_with_mirrors(splits, pairs, settings)
        used_rows = np.unique(np.concatenate(list(splits.values())))
        splits = {name: np.searchsorted(used_rows, rows) for name, rows in splits.items()}
        pairs, answers = (column[used_rows] for column in possible_problems(settings, tokenizer))
        template_indices = template_indices[used_rows % len(template_indices)]
    return replace(worded_problems(settings, pairs, answers, template_indices), splits=splits)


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


def example_problem(settings: TaskSettings) -> tuple[str, int | str]:
    """Return a prompt and its answer, with operands for which no two operations agree."""
    if settings.files:
        problems = task_files(settings).problems
        first = problems.take(problems.splits["train"][:1])
        return first.prompts[0], first.right_answers.tolist()[0]
    task = TASKS[settings.name]
    operands, answers = task.solved_pairs(
        settings.model_copy(update={"examples": 50}) if settings.digits else settings, None
    )
    index = np.argmax((operands[:, 0] != operands[:, 1]) & (operands > 2).all(axis=1))
    return prompt_text(settings, -1, *operands[index].tolist()), int(answers[index])


def templates_of(settings: TaskSettings) -> list[str]:
    if settings.modulus:
        return [" ".join(settings.modular_words)]
    return settings.templates or TASKS[settings.name].default_templates(settings.operands)


def wordings(settings: TaskSettings) -> list[str]:
    """Return the templates that the task uses, each with the suffix."""
    return [template + settings.suffix for template in templates_of(settings)]


def prompt_text(settings: TaskSettings, template: int, *operands: int | str) -> str:
    return _filled(templates_of(settings)[template], operands) + settings.suffix


def prompt_texts(
    settings: TaskSettings,
    templates: Int[np.ndarray, " pairs"],
    pairs: Pairs,
) -> list[str]:
    texts = templates_of(settings)
    worded = zip(templates.tolist(), pairs.tolist(), strict=True)
    return [_filled(texts[template], operands) + settings.suffix for template, operands in worded]


def _filled(template: str, operands: Sequence[int | str]) -> str:
    for name, operand in zip(OPERAND_NAMES, operands, strict=False):
        template = template.replace(f"{{{name}}}", str(operand))
    return template
