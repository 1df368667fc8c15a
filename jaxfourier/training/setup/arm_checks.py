"""Finds settings that are valid one by one, but together would not train what the user intends."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import numpy as np

from jaxfourier.config.settings import (
    BUILTIN_BASES,
    OPERAND_NAMES,
    Arm,
    ModelSettings,
    SplitSettings,
    TaskSettings,
)
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import weight_shapes
from jaxfourier.tasks.custom import is_symmetric
from jaxfourier.tasks.dataset import Dataset
from jaxfourier.tasks.wording import misleading_template

MAX_STEPS = 1_000_000_000


def task_fault(task: TaskSettings, dataset: Dataset) -> str | None:
    if (
        task.split.held_out or task.split.by == "length"
    ) and task.split.test != SplitSettings().test:
        return (
            "task.split.held_out names the test operands, so task.split.test does not apply. "
            "Leave one of them out."
        )
    if task.answers and not task.symmetric and is_symmetric(task):
        return (
            "the task's function is symmetric, so its test split would hold mirror images of "
            "training pairs. Set task.symmetric = true, which keeps the two in one split."
        )
    if task.modulus or task.files:  # The problems in files are counted, and not refused.
        return None
    return misleading_template(task) or _ambiguity(task, dataset)


def check_steps(total_steps: int, warmup_steps: int) -> None:
    if total_steps > MAX_STEPS:
        raise InputError(
            f"train.epochs comes to {total_steps:,} steps; the limit is {MAX_STEPS:,}."
        )
    if warmup_steps >= total_steps:
        raise InputError(
            f"train.warmup_steps = {warmup_steps} must be below the run's {total_steps} steps."
        )


def frozen_weights(arm: Arm, config: TransformerConfig) -> frozenset[str]:
    names = list(weight_shapes(config))
    for pattern in arm.train.freeze:
        if not any(fnmatchcase(name, pattern) for name in names):
            kinds = dict.fromkeys(re.sub(r"\d+", "N", name) for name in names)
            raise InputError(
                f"train.freeze: {pattern!r:.80} matches no weight. With N from 0 to "
                f"{config.layers - 1}, they are: {', '.join(kinds)}. A * stands for any text."
            )
    if len(frozen := frozenset(filter(arm.freezes, names))) == len(names):
        raise InputError("train.freeze matches every weight, so nothing would train.")
    return frozen


def config_warnings(arm: Arm) -> Iterator[str]:
    """Yield a warning for each key that has no effect on this arm.

    These are not errors, because such a key is often shared with other arms that do use it.
    """
    model = arm.model
    if model.revision and model.base in BUILTIN_BASES:
        yield f'model.base = "{model.base}" has no revisions, so model.revision has no effect.'
    for key in arm.train.ignored_keys:
        yield f'train.optimizer = "{arm.train.optimizer}" does not use train.{key}.'
    draws_nothing = model.weights == "pretrained" and arm.embedding_source != "random"
    if draws_nothing and model.init_std != ModelSettings().init_std:
        yield "every weight is pre-trained, so model.init_std has no effect."


def _ambiguity(task: TaskSettings, dataset: Dataset) -> str | None:
    """Return an error message if two problems have the same prompt, and otherwise None.

    This is a fault if the prompt then has two answers, or appears in two splits.
    """
    examples = dataset.joined()
    splits = np.repeat(range(3), list(map(len, dataset.splits)))
    order = np.lexsort(examples.prompts.T)
    first, second = order[:-1], order[1:]
    clashes = (examples.prompts[first] == examples.prompts[second]).all(axis=1) & (
        (examples.answers[first] != examples.answers[second]) | (splits[first] != splits[second])
    )
    if not clashes.any():
        return None
    one, other = (int(indices[clashes.argmax()]) for indices in (first, second))
    [prompt] = dataset.problems.texts(examples.rows[[one]])
    first_values, second_values = (
        ", ".join(f"{name} = {value}" for name, value in zip(OPERAND_NAMES, row, strict=False))
        for row in examples.operands[[one, other]].tolist()
    )
    return (
        f"task.templates gives the same prompt, {prompt!r:.80}, for {first_values} and for "
        f"{second_values}. So prompts have two answers, or stand in two splits. Put a space or a "
        "sign between {a} and {b}, and keep them in one order."
    )
