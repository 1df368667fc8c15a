"""What every analysis returns. JSON, CSV, pooling over seeds and a default table follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

import numpy as np
import pandas as pd

Pooled = TypeVar("Pooled")

_SINGULAR = {"periods": "period", "logits": "logit", "clusters": "cluster"}


@dataclass_transform(frozen_default=True)
class Result(Generic[Pooled]):
    """A subclass is a frozen dataclass. `Pooled` is what its `pool` gives."""

    AXES: ClassVar[Mapping[str, Sequence[object] | int]] = {}
    """The axes of its arrays by name, each with its labels or with its first number."""
    COLUMNS: ClassVar[Sequence[str] | None] = None
    """The fields in its table, which broadcast to those axes. By default, all."""
    AVERAGED: ClassVar[Sequence[str] | None] = None
    """The fields whose mean over seeds has a meaning. By default, those that hold floats."""
    NOT_IN_JSON: ClassVar[Sequence[str]] = ()
    """Arrays that are too large for it. Those that are no column go into an .npz file."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def to_frame(self) -> pd.DataFrame:
        """A row for each entry of the arrays, with a column for each axis and for each field."""
        return self.unfold({column: getattr(self, name) for name, column in self.columns().items()})

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> Pooled | None:
        """Figures over the seeds of the arm `name` that are no plain mean."""
        return None

    def columns(self) -> dict[str, str]:
        """From the field to its column."""
        return {name: _SINGULAR.get(name, name) for name in self.COLUMNS or vars(self)}

    def averaged(self) -> Sequence[str]:
        if self.AVERAGED is not None:
            return self.AVERAGED
        return [name for name, value in vars(self).items() if np.asarray(value).dtype.kind == "f"]

    def unfold(self, columns: Mapping[str, Any]) -> pd.DataFrame:
        arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
        axes = self.AXES or {f"axis_{axis}": 0 for axis in range(arrays[0].ndim)}
        table = {
            axis: labels + index if isinstance(labels, int) else np.array(labels)[index]
            for (axis, labels), index in zip(axes.items(), np.indices(arrays[0].shape), strict=True)
        }
        table |= zip(columns, arrays, strict=True)
        return pd.DataFrame({name: array.ravel().tolist() for name, array in table.items()})


def frame_of(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Whole numbers stay whole beside a missing value."""
    return pd.DataFrame({name: pd.array([row[name] for row in rows]) for name in rows[0]})
