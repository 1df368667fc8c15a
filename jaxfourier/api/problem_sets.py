"""The functions that give problems as data: the user's own, and those of a model's task."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.task_choice import TaskChoice
from jaxfourier.config.settings import DEFAULT_SEPARATOR
from jaxfourier.errors import InputError
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.tasks.files.sources import ProblemSource, read_problems
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.problems import Problems, is_whole


def problems(
    source: ProblemSource,
    *,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
    separator: str = DEFAULT_SEPARATOR,
) -> Problems:
    """Read your own prompts and answers, for any analysis, `ablate` or `ask`.

    The columns are `prompt` and `answer`, and optionally `corrupt_prompt`, `corrupt_answer` and
    `split`. Any other column is a variable. Prompts and answers are used exactly as written.

    Args:
        source: A file of CSV, JSON Lines, JSON or lines such as `12+7=19`. It may also be a
            DataFrame, a list of dictionaries, or other `Problems`.
        columns: The source's own names for those columns, as in `{"prompt": "clean"}`.
        classes: The possible answers in their order, each one token. They take the place of the
            number line.
        separator: In a file of lines, the prompt ends with the last occurrence of this text.

    Returns:
        The problems, in the order of the source.

    Raises:
        InputError: If the source cannot be read, lacks a column or is over a limit, or if a row has
            an empty prompt or an answer that is not among the classes.

    >>> problems([{"prompt": "After Monday comes", "answer": " Tuesday", "day": 0}]).answers
    [' Tuesday']
    """
    return read_problems(source, columns, classes, separator)


def examples(
    subject: Subject,
    *,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    as_problems: bool = False,
) -> Any:
    """Return the prompts that the analyses give to a model, and their right answers.

    Args:
        subject: The model, as `load` returns it.
        task, split, limit: As in `analyze`.
        shots: The number of few-shot examples. This needs `as_problems`.
        as_problems: Whether to return `Problems`. A built-in task's have the operands as the
            variables a, b and so on. Each also has a corrupt partner with another a, if one exists.

    Returns:
        `Problems`, or by default `(prompts, answers)`, a list of texts and an array (prompts,). The
        array holds integers, which are Python's if an answer is too large for int64. It holds text
        if some answer is not a number.

    Raises:
        InputError: If an argument is invalid, or the model is one for modular arithmetic.

    >>> examples(subject, limit=4)[1].shape
    (4,)
    >>> list(examples(subject, as_problems=True).to_frame())
    ['prompt', 'answer', 'corrupt_prompt', 'corrupt_answer', 'split', 'a', 'b']
    """
    if shots and not as_problems:
        raise InputError(
            "shots needs as_problems=True. As part of a prompt's text, an example's answer would "
            "get other tokens than it has in the analyses."
        )
    model = model_of(subject).require_number_line()
    request = PromptRequest(task=task, split=split, limit=limit, shots=shots)
    eval_set = request.build(model)
    chosen = eval_set.problems
    if as_problems:
        return with_partners(chosen, eval_set.task, model.tokenizer) if eval_set.task else chosen
    answers = chosen.right_answers
    fits_int64 = is_whole(answers) and np.abs(answers).max() < 2**63
    return chosen.prompts, np.array(answers.tolist(), np.int64 if fits_int64 else object)
