"""One token of an answer of several, as a question of its own."""

from dataclasses import replace

import numpy as np

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.dataset import Examples
from jaxfourier.tasks.encodings.table import FourierTokenizer
from jaxfourier.tasks.tokenizer import PADDING, Tokenizer, followed_by, places_in


def at_place(examples: Examples, task: TaskSettings, tokenizer: Tokenizer, place: int) -> Examples:
    """Places count from the lowest. The right tokens before that one are added to the prompt.

    A problem is left out if its answer has no such place, or that token is not in the number space.
    """
    if (targets := examples.targets) is None:
        return examples
    if isinstance(tokenizer, FourierTokenizer):
        return replace(examples, answers=targets[:, place], targets=None)
    first, end = targets[:, 0] == tokenizer.minus_id, (targets != PADDING).sum(axis=1) - 1
    index = first + place if task.reverse_answer else end - 1 - place
    is_there = (first <= index) & (index < end)
    tokens = targets[np.arange(len(index)), np.where(is_there, index, 0)]
    values = places_in(tokenizer.number_ids, tokens)
    before = np.where(np.arange(targets.shape[1]) < index[:, None], targets, PADDING)
    prompts = followed_by(examples.prompts, before)
    asked = Examples(examples.operands, prompts, values, examples.templates)
    return asked.take(np.flatnonzero(is_there & (values != PADDING)))
