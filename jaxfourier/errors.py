"""The errors that a caller is expected to handle, and the checks of input that raise them."""

import difflib
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """Bad input. The message names the cause and the way out."""


class Unanalysable(InputError):
    """An analysis does not apply to this model, though it may to others from the same source."""


class StorageError(OSError):
    """A run folder could not be written or reached. What was saved before is intact."""


class LaunchError(RuntimeError):
    """The cloud could not run the study. What was saved before is intact."""


class Interrupted(KeyboardInterrupt):
    """A sweep stopped on a signal or on the loss of a process, and can be resumed."""


class PeerLost(Interrupted):
    """The processes are no longer synchronised, so JAX cannot shut down cleanly."""


def failure_of(what: str, error: Exception) -> InputError:
    """Return the error for a user's function that has raised `error`."""
    return InputError(f"{what} raised {type(error).__name__}: {str(error).rstrip('.'):.500}.")


@contextmanager
def calling_user_code(what: str) -> Iterator[None]:
    """Raise any failure inside as an InputError that names `what`, and keeps the traceback."""
    try:
        yield
    except Exception as error:
        raise failure_of(what, error) from error


def suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return the hint for an unknown name. It gives the closest choice, or else lists them all."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {prefix + nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def listed(given: Any) -> list[Any]:
    """Return an iterable as a list. A string or any other single value becomes a list of one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def require_count(name: str, given: object, lowest: int, highest: float = math.inf) -> None:
    if not isinstance(given, Integral) or not lowest <= int(given) <= highest:
        valid = f"{lowest} or more" if highest == math.inf else f"in {lowest}..{highest}"
        raise InputError(f"{name} must be a whole number, {valid}; got {given!r:.80}.")


def require_choice(kind: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"There is no {kind} {given!r:.80}. Choose from: {', '.join(choices)}.")
