"""Lists the number encodings. To add one, write its class and give it an entry in ENCODINGS."""

import json

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.encodings.digit_groups import DigitGroups
from jaxfourier.tasks.encodings.fone import FourierEncoding
from jaxfourier.tasks.tokenizer import Tokenizer

# By the value of task.number_tokens.
ENCODINGS: dict[int | str, type[NumberEncoding]] = {
    "tokenizer": NumberEncoding,
    1: DigitGroups,
    2: DigitGroups,
    3: DigitGroups,
    "fourier": FourierEncoding,
}


def encoding_for(task: TaskSettings, tokenizer: Tokenizer) -> NumberEncoding:
    """Return the tokenizer with the task's way of writing numbers."""
    name = "tokenizer" if task.number_tokens is None else task.number_tokens
    return encoding_named(name).for_task(tokenizer.plain, task)


def encoding_named(name: int | str) -> type[NumberEncoding]:
    if name not in ENCODINGS:
        raise InputError(
            f"task.number_tokens should be one of {', '.join(map(json.dumps, ENCODINGS))}; got "
            f"{name!r:.80}."
        )
    return ENCODINGS[name]
