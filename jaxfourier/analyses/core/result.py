"""The base class of every analysis result.

A result's JSON, its CSV, its pooling over seeds and its default table all follow from its fields.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

import numpy as np
import pandas as pd

Pooled = TypeVar("Pooled")

_SINGULAR = {"periods": "period", "logits": "logit", "clusters": "cluster"}


@dataclass_transform(frozen_default=True)
class Result(Generic[Pooled]):
    """The result of an analysis.

    Every subclass becomes a frozen dataclass. The type parameter is the return type of `pool`.
    """

    AXES: ClassVar[Mapping[str, Sequence[object] | int]] = {}
    """The axes of the arrays. Each name maps to the axis's labels, or to its first index."""
    COLUMNS: ClassVar[Sequence[str] | None] = None
    """The fields that appear in the table. They must broadcast to `AXES`. The default is all."""
    AVERAGED: ClassVar[Sequence[str] | None] = None
    """The fields that can be averaged over seeds. The default is all fields that hold floats."""
    NOT_IN_JSON: ClassVar[Sequence[str]] = ()
    """The arrays that are too large for JSON. If they are not columns, they go to an .npz file."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each array entry, and a column for each axis and field."""
        return self.unfold({column: getattr(self, name) for name, column in self.columns().items()})

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> Pooled | None:
        """Return the statistics over the seeds of the arm `name` that are not simple means."""
        return None

    def without_details(self) -> Self:
        """Return the result without the large arrays that are shown only for an arm's first run."""
        return self

    def axes(self) -> Mapping[str, Sequence[object] | int]:
        """Return `AXES`. Override this if an axis's labels depend on the result."""
        return self.AXES

    def columns(self) -> dict[str, str]:
        """Return a mapping from each field in the table to the name of its column."""
        return {name: _SINGULAR.get(name, name) for name in self.COLUMNS or vars(self)}

    def averaged(self) -> Sequence[str]:
        """Return the names of the fields that are averaged over seeds."""
        if self.AVERAGED is not None:
            return self.AVERAGED
        return [name for name, value in vars(self).items() if np.asarray(value).dtype.kind == "f"]

    def unfold(self, columns: Mapping[str, Any]) -> pd.DataFrame:
        """Broadcast the arrays together, and flatten them to a table with a column per axis."""
        arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
        axes = self.axes() or {f"axis_{axis}": 0 for axis in range(arrays[0].ndim)}
        table = {
            axis: labels + index if isinstance(labels, int) else np.array(labels)[index]
            for (axis, labels), index in zip(axes.items(), np.indices(arrays[0].shape), strict=True)
        }
        table |= zip(columns, arrays, strict=True)
        return pd.DataFrame({name: array.ravel().tolist() for name, array in table.items()})


def frame_of(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Build a table in which a column of integers stays integer even if values are missing."""
    return pd.DataFrame({name: pd.array([row[name] for row in rows]) for name in rows[0]})
