"""Helpers for arithmetic modulo P, where each operation is an addition on some circle."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import MODULAR_TEMPLATE, TaskSettings

Form = tuple[str, ...]
"""The form of a prompt, token by token. Each entry is "{a}", "{b}" or "="."""


@dataclass(frozen=True)
class Circle:
    """An ordering of the numbers in which an operation becomes an addition.

    The operands `first[i]` and `second[j]` give the answer `first[(i + j) % size]`.
    """

    first: Int[np.ndarray, " size"]
    second: Int[np.ndarray, " size"]
    generator: int | None = None
    """The base of the discrete logarithm, for multiplication."""
    reading: str | None = None
    """A note on what a, b and c stand for in this order, or None if they are the plain numbers."""

    @property
    def size(self) -> int:
        return len(self.first)


def form_of(task: TaskSettings) -> Form:
    return tuple(task.modular_words)


def form_of_length(tokens: int) -> Form:
    """Return the default form with this many tokens, for a model whose task is not recorded."""
    return tuple(MODULAR_TEMPLATE.split()[:tokens])


def all_pairs(
    first: Int[np.ndarray, " size"], second: Int[np.ndarray, " size"]
) -> Int[np.ndarray, "pairs 2"]:
    return np.stack(np.meshgrid(first, second, indexing="ij"), -1).reshape(-1, 2).astype(np.int32)


def prompts_of(
    form: Form, pairs: Int[np.ndarray, "pairs 2"], modulus: int
) -> Int[np.ndarray, "pairs length"]:
    columns = {"{a}": pairs[:, 0], "{b}": pairs[:, 1], "=": np.full(len(pairs), modulus)}
    return np.stack([columns[word] for word in form], axis=1).astype(np.int32)
