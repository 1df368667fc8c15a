"""Defines `Document`, the JSON result of a command, which can also give a table and a figure."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NoReturn

import yaml

from jaxfourier.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Document(dict[str, Any]):
    """A dictionary of results. `to_frame` returns its table, and `jaxfourier.plot` its figure."""

    def __init__(
        self,
        content: Mapping[str, Any],
        table: "Callable[[], pd.DataFrame]",
        figure: "Callable[[], Figure | None]",
    ) -> None:
        super().__init__(content)
        self.to_frame = table
        self.draw = figure

    def copy(self) -> "Document":
        return Document(self, self.to_frame, self.draw)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Document":
        return Document(deepcopy(dict(self), memo), self.to_frame, self.draw)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the content and the table, but not the large arrays that the figure needs."""
        return _unpickled, (dict(self), self.to_frame())


def _unpickled(content: dict[str, Any], table: "pd.DataFrame") -> Document:
    return Document(content, table.copy, _no_figure)


def _no_figure() -> NoReturn:
    raise InputError("A pickled result keeps its table, but not its figure. Plot it beforehand.")


# YAML must be told to treat a Document as a dictionary. JSON already does so.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(Document, _dumper.represent_dict, _dumper)
