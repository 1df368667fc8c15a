"""Gives a built-in task's problems their corrupt partners, for patching."""

from dataclasses import replace

import numpy as np

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.dataset import possible_problems, prompt_texts
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.table import task_of
from jaxfourier.tasks.tokenizer import PADDING, Tokenizer

_ATTEMPTS = 50
_ANY_LENGTH = 2**30


def with_partners(
    problems: Problems, task: TaskSettings, tokenizer: Tokenizer, operand: int = 0
) -> Problems:
    """Return the problems with a partner for each: one with another a, and another answer.

    A partner has the same template and as many tokens. It keeps the task's order of the operands
    and its range of answers. A problem for which no such partner is found gets None.
    `operand` is the index of the operand that changes, if that is not a.
    """
    assert problems.templates is not None
    pool, pool_answers = possible_problems(task, tokenizer)
    is_listed = not task.is_sampled
    listed_answers = (
        dict(zip(map(tuple, pool.tolist()), pool_answers.tolist(), strict=True))
        if is_listed
        else {}
    )
    lowest, highest = pool_answers.min(), pool_answers.max()

    def answers_to(operands: np.ndarray) -> list[int | None]:
        """Return the answer to each problem, or None if the task would not have that problem."""
        if is_listed:
            return [listed_answers.get(tuple(row)) for row in operands.tolist()]
        answers = task_of(task).answers_to(operands)
        is_valid = (lowest <= answers) & (answers <= highest)
        if task.order == "ascending":
            is_valid &= (task_of(task).oriented(np.sort(operands, axis=1)) == operands).all(axis=1)
        return np.where(is_valid, answers, np.array(None)).tolist()

    def lengths(texts: list[str]) -> np.ndarray:
        return (tokenizer.encode(texts, _ANY_LENGTH) != PADDING).sum(axis=1)

    random = np.random.RandomState(0)
    clean_lengths = lengths(problems.prompts)
    prompts, answers = np.full((2, len(problems)), None, object)
    waiting = np.arange(len(problems))
    for _ in range(_ATTEMPTS):
        if not len(waiting):
            break
        operands = problems.operands[waiting].copy()
        operands[:, operand] = pool[random.randint(len(pool), size=len(waiting)), operand]
        new_answers = np.array(answers_to(operands), object)
        texts = np.array(prompt_texts(task, problems.templates[waiting], operands), object)
        is_found = np.not_equal(new_answers, np.array(None))
        is_found &= new_answers != problems.right_answers[waiting]
        is_found &= lengths(texts.tolist()) == clean_lengths[waiting]
        prompts[waiting[is_found]] = texts[is_found]
        answers[waiting[is_found]] = list(map(str, new_answers[is_found]))
        waiting = waiting[~is_found]
    return replace(problems, corrupt_prompt_column=prompts, corrupt_answer_column=answers)
