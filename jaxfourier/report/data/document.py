"""What a command's function returns: its JSON, which can also give a table and a figure."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Document(dict[str, Any]):
    """A dictionary. `to_frame` gives its table, and `jaxfourier.plot` its figure."""

    def __init__(
        self,
        content: Mapping[str, Any],
        table: "Callable[[], pd.DataFrame]",
        figure: "Callable[[], Figure | None]",
    ) -> None:
        super().__init__(content)
        self.to_frame, self.draw = table, figure

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dictionary, without the results behind it."""
        return dict, (dict(self),)


# JSON and pickle take it for a dictionary by themselves.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(Document, _dumper.represent_dict, _dumper)
