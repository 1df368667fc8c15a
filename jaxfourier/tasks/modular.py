"""Arithmetic modulo P, and the order in which each operation is an addition on a circle."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxfourier.errors import Unanalysable
from jaxfourier.settings import TaskSettings

OPERATIONS = {"addition": np.add, "subtraction": np.subtract, "multiplication": np.multiply}

Form = tuple[str, ...]
"""A prompt token by token: "{a}", "{b}" or "="."""


@dataclass(frozen=True)
class Circle:
    """Operands `first[i]` and `second[j]` give the answer `first[(i + j) % size]`."""

    first: Int[np.ndarray, " size"]
    second: Int[np.ndarray, " size"]
    generator: int | None = None
    """The base of the discrete logarithm, for multiplication."""

    @property
    def size(self) -> int:
        return len(self.first)


def form_of(task: TaskSettings) -> Form:
    return tuple(task.modular_words)


def all_pairs(
    first: Int[np.ndarray, " size"], second: Int[np.ndarray, " size"]
) -> Int[np.ndarray, "pairs 2"]:
    return np.stack(np.meshgrid(first, second, indexing="ij"), -1).reshape(-1, 2).astype(np.int32)


def solve(name: str, pairs: Int[np.ndarray, "pairs 2"], modulus: int) -> Int[np.ndarray, " pairs"]:
    return OPERATIONS[name](*pairs.T) % modulus


def prompts_of(
    form: Form, pairs: Int[np.ndarray, "pairs 2"], modulus: int
) -> Int[np.ndarray, "pairs length"]:
    columns = {"{a}": pairs[:, 0], "{b}": pairs[:, 1], "=": np.full(len(pairs), modulus)}
    return np.stack([columns[word] for word in form], axis=1).astype(np.int32)


def circle_of(name: str, modulus: int) -> Circle:
    """Subtraction adds -b. Multiplication adds logarithms, which 0 lacks."""
    numbers = np.arange(modulus)
    if name != "multiplication":
        return Circle(numbers, numbers if name == "addition" else -numbers % modulus)
    for generator in range(2, modulus):
        powers = [pow(generator, exponent, modulus) for exponent in range(modulus - 1)]
        if set(powers) == set(range(1, modulus)):
            return Circle(np.array(powers), np.array(powers), generator)
    raise Unanalysable(
        f"Multiplication is analysed by discrete logarithms, which need a prime modulus, and "
        f"{modulus} is not prime."
    )
