"""Tasks that a user defines with a function of two numbers.

The function is stored as a table of its answers, so that a run folder holds no code.
"""

import base64
import zlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import MAX_CUSTOM_OPERAND, PAPER_MAX_OPERAND, TaskSettings
from jaxfourier.errors import InputError, failure_of, listed, require_count

_LEFT_OUT = -1
_STORED_DTYPE = "<i2"
_MAX_ANSWER = np.iinfo(_STORED_DTYPE).max


def custom_task(
    function: Callable[[int, int], Any],
    templates: Sequence[str] | str,
    *,
    min_operand: int = 0,
    max_operand: int = PAPER_MAX_OPERAND,
) -> dict[str, Any]:
    """Build a task from your own function of two numbers.

    The function is called once for every ordered pair of operands, and its answers are stored.

    Args:
        function: Takes a and b. It returns the answer, an integer from 0 to 32,767, or None to
            leave the pair out.
        templates: One wording of the prompt, or a list of them. Each contains {a} and {b}.
        min_operand: The smallest operand.
        max_operand: The largest operand, at most 1,000.

    Returns:
        A dictionary of task keys, to use as a study's `task` table. Its "symmetric" is true if most
        pairs (a, b) have the same answer as (b, a). The two are then kept in the same split.

    Raises:
        InputError: If the range of the operands is invalid, or the function raises an error or
            returns an invalid answer.

    >>> custom_task(max, "The larger of {a} and {b} is", max_operand=9)["name"]
    'custom'
    """
    require_count("min_operand", min_operand, 0, MAX_CUSTOM_OPERAND - 1)
    require_count("max_operand", max_operand, min_operand + 1, MAX_CUSTOM_OPERAND)
    operands = range(min_operand, max_operand + 1)
    table = np.array([_answer(function, a, b) for a in operands for b in operands], _STORED_DTYPE)
    return {
        "name": "custom",
        "templates": listed(templates),
        "min_operand": int(min_operand),
        "max_operand": int(max_operand),
        "answers": base64.b64encode(zlib.compress(table.tobytes())).decode(),
        "symmetric": _mirrors_agree(table.reshape(len(operands), -1)),
    }


def is_symmetric(settings: TaskSettings) -> bool:
    """Return whether (a, b) and (b, a) mostly have the same answer, where the task has both."""
    return _mirrors_agree(_table_of(settings))


def _mirrors_agree(table: Int[np.ndarray, "operands operands"]) -> bool:
    has_mirror = np.triu((table != _LEFT_OUT) & (table.T != _LEFT_OUT), k=1)
    return bool(2 * (table == table.T)[has_mirror].sum() > has_mirror.sum())


def tabled_pairs(
    settings: TaskSettings,
) -> tuple[Int[np.ndarray, "pairs 2"], Int[np.ndarray, " pairs"]]:
    """Return the pairs of operands that a custom task has, and their answers."""
    table = _table_of(settings)
    if not (table >= 0).any():
        raise InputError("The task's function leaves out every pair.")
    return (np.argwhere(table >= 0) + settings.min_operand).astype(np.int32), table[table >= 0]


def _table_of(settings: TaskSettings) -> Int[np.ndarray, "operands operands"]:
    count = len(settings.operand_range)
    size = count**2 * np.dtype(_STORED_DTYPE).itemsize
    try:
        content = zlib.decompressobj().decompress(
            base64.b64decode(settings.answers or ""), size + 1
        )
    except (ValueError, zlib.error):
        content = b""
    if len(content) != size:
        raise InputError(
            f"task.answers is no table for the operands {settings.min_operand}.."
            f"{settings.max_operand}. Make it again with jaxfourier.custom_task."
        )
    return np.frombuffer(content, _STORED_DTYPE).reshape(count, count).astype(np.int32)


def _answer(function: Callable[[int, int], Any], a: int, b: int) -> int:
    try:
        answer = function(a, b)
    except Exception as error:
        raise failure_of(f"For a = {a} and b = {b}, the task's function", error) from error
    if answer is None:
        return _LEFT_OUT
    if not isinstance(answer, Integral) or not 0 <= int(answer) <= _MAX_ANSWER:
        raise InputError(
            f"The function gives {answer!r:.80} for a = {a} and b = {b}. An answer is an integer "
            f"from 0 to {_MAX_ANSWER:,}, or None to leave the pair out."
        )
    return int(answer)
