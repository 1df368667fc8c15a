"""A task's examples as arrays, for a user's own training loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfourier.config.settings import TaskSettings
from jaxfourier.config.study_file import read_study
from jaxfourier.errors import InputError, require_choice
from jaxfourier.models.config import TransformerConfig
from jaxfourier.runs.lineage.parents import with_inherited_keys
from jaxfourier.storage import PathLike
from jaxfourier.tasks.problems import SPLITS
from jaxfourier.tasks.tokenizer import PADDING
from jaxfourier.training.setup.arm_spec import task_setups


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """One split of a task, as `dataset` returns it. Its arrays are NumPy's.

    Attributes:
        prompts: The text of each prompt.
        answers: (prompts,): the right answers, as numbers, or as text if some are not numbers.
        operands: (prompts, operands): a, b and any further operands.
        tokens: (prompts, length): the prompts' token ids, padded on the right with 0.
        lengths: (prompts,): the number of tokens. The answer is read at position `lengths - 1`.
        mask: (prompts, length): true at the tokens, and false at the padding.
        targets: (prompts,): each answer's token id. For answers of several tokens it is
            (prompts, tokens): the answer's tokens and its end mark, padded with -1. For FoNE it
            has the digit of each place, from the lowest.
        features: (prompts, length, features), to give to the model if its number encoding has
            features, as FoNE does. Otherwise None.
        number_ids: (numbers,): entry n is the token id of the number n.
        tokenizer: The tokenizer, to give to `Subject.from_model`.
        task: The task's settings, to give to `Subject.from_model`.
        config: The `TransformerConfig` of the study's model.
    """

    prompts: list[str]
    answers: np.ndarray
    operands: np.ndarray
    tokens: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray
    targets: np.ndarray
    features: np.ndarray | None
    number_ids: np.ndarray
    tokenizer: Any
    task: TaskSettings
    config: TransformerConfig

    def __len__(self) -> int:
        return len(self.prompts)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} prompts, such as {self.prompts[0]!r}>"


def dataset(
    study: PathLike,
    split: str = "train",
    *,
    overrides: Mapping[str, Any] | None = None,
    arm: str | None = None,
) -> Dataset:
    """Return one split of a study's task, with the same examples that a sweep would use.

    Args:
        study: The name of a preset, or the path of a study file.
        split: "train", "validation" or "test".
        overrides: Study keys to change, as in `sweep`.
        arm: The arm whose task and model to use. By default, the first. It must be given if the
            arms have different data.

    Returns:
        The examples as NumPy arrays, such as `tokens` (prompts, length) and `answers` (prompts,),
        together with the tokenizer, the task and the model's config.

    Raises:
        InputError: If the study is invalid, or its arms have different data and none is named.

    >>> data = dataset("smoke", split="test")
    >>> data.tokens.shape[0] == len(data.prompts) == len(data.targets)
    True
    """
    require_choice("split", split, SPLITS)
    parsed_study = with_inherited_keys(read_study(study, overrides), None)
    setups = task_setups(parsed_study.with_parents(None if arm is None else [arm]))
    names = list(parsed_study.select(None if arm is None else [arm]))
    if len({setups[name].dataset.digest() for name in names}) > 1:
        raise InputError(f"The arms have different data. Choose one with arm=: {', '.join(names)}.")
    data = setups[names[0]].dataset
    config = setups[names[0]].config
    task = parsed_study.arms[names[0]].task
    examples = getattr(data, split)
    table = data.table
    mask = examples.prompts != PADDING
    ids = np.maximum(examples.prompts, 0)
    number_ids = data.tokenizer.number_ids
    return Dataset(
        prompts=data.problems.texts(examples.rows),
        answers=data.problems.right_answers[examples.rows],
        operands=examples.operands,
        tokens=ids if table is None else table.rows[ids],
        lengths=mask.sum(axis=1, dtype=np.int32),
        mask=mask,
        targets=data.answer_format.tokens[examples.answers]
        if examples.targets is None
        else examples.targets,
        features=None if table is None else table.features[ids],
        number_ids=number_ids,
        tokenizer=data.tokenizer,
        task=task,
        config=config,
    )
