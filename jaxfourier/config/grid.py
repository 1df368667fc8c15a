"""Expands a grid into one arm for each combination of the values of its keys."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxfourier.errors import InputError

_MAX_LABEL_LENGTH = 16


@dataclass(frozen=True)
class GridPoint:
    """The origin of an arm that a grid made: the arm in the study file, and the grid's keys."""

    arm: str
    keys: list[str]


def grid_size(grid: Mapping[str, Any]) -> int:
    """Validate a grid, which maps dotted keys to lists of values. Return its number of points."""
    for key, values in grid.items():
        if key == "seeds":
            raise InputError("Every arm trains once for each of `seeds`, so it needs no grid.")
        if not isinstance(values, list) or not values:
            raise InputError(f"grid.{key} must be a list of values to try; got {values!r:.80}.")
        if len(set(map(_label, values))) < len(values):
            raise InputError(f"grid.{key} has a repeated value: {values!r:.200}.")
    return math.prod(map(len, grid.values()))


def combinations(grid: Mapping[str, list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name of each grid point, and the value that it gives each key.

    A point keeps its name when more values are added to the grid.
    """
    keys = sorted(grid)
    for values in itertools.product(*(grid[key] for key in keys)):
        point = dict(zip(keys, values, strict=True))
        labels = (f"{key.rpartition('.')[2]}-{_label(value)}" for key, value in point.items())
        yield "_".join(labels), point


def _label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e9:
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, default=str, sort_keys=True)
    if isinstance(value, float):
        text = text.replace("+", "")
    if len(text) <= _MAX_LABEL_LENGTH and re.fullmatch(r"[\w.-]*\w", text, re.ASCII):
        return text
    # Shorten a value that cannot name a folder, and add a hash so that similar values differ.
    words = "-".join(re.findall(r"[A-Za-z0-9]+", text))[-_MAX_LABEL_LENGTH:].lstrip("-")
    return f"{words}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
