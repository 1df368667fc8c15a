"""The rows of an ablation table, for one model and over the seeds of an arm."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

import pandas as pd

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.core.result import Result, frame_of
from jaxfourier.analyses.core.seed_statistics import Spread, spread

UNFILTERED = "none"


@dataclass(frozen=True)
class AblationRow:
    """The scores of one model with one band removed from one set of modules.

    The unfiltered row has no layers and no control. A degenerate row has no scores.
    """

    site: str = UNFILTERED
    """The filtered modules: "attn", "mlp" or "both". It is "none" in the unfiltered row."""
    band: str = UNFILTERED
    """The name of the band. It is "none" in the unfiltered row."""
    first_layer: int | None = None
    """The first filtered layer."""
    last_layer: int | None = None
    """The last filtered layer, inclusive."""
    tau: int | None = None
    """The first component of the high band."""
    rank: int = 0
    """The dimension of the removed subspace."""
    degenerate: bool = False
    """Whether removing this subspace would remove all other components too."""
    loss: float | None = None
    """The loss with the band removed."""
    accuracy: float | None = None
    """The accuracy with the band removed."""
    control_loss: float | None = None
    """The mean loss over the draws of the control, which removes another subspace of this rank."""
    control_accuracy: float | None = None
    """The mean accuracy over the draws of the control."""
    variance_removed: float | None = None
    """The subspace's share of the unfiltered modules' variance at the answer position."""
    control_variance_removed: float | None = None
    """The same share for the control, as the mean over its draws."""
    errors: AnswerErrors | None = None
    """The sizes of the errors with the band removed."""
    control: str | None = None
    """The kind of control: "off-peak" for other Fourier components, "shuffled" for the same
    periods of the classes in another order, or "random" for a random subspace."""
    control_spread: float | None = None
    """The standard deviation of the control's accuracy over its draws."""
    component: int | None = None
    """If the band is a single period, to remove or to keep, the k of its component."""
    period: float | None = None
    """The exact period of that component."""
    accuracy_lost: float | None = None
    """The control's accuracy minus the accuracy. It is positive if the band matters more."""

    @property
    def key(self) -> tuple[object, ...]:
        """The settings that tell this row from the other rows of its model."""
        return self.band, self.tau, self.site, self.first_layer, self.last_layer


class RowStore(Protocol):
    """Keeps the finished rows of one model's table, so that a stopped table can resume."""

    def read(self) -> list[AblationRow]: ...

    def add(self, rows: Sequence[AblationRow]) -> None: ...


@dataclass(frozen=True)
class ArmRow:
    """An `AblationRow` summarised over the seeds of an arm.

    The fields mean the same as there. The scores leave out the seeds in which the row is
    degenerate.
    """

    site: str
    band: str
    first_layer: int | None
    last_layer: int | None
    rank: Spread
    degenerate: bool
    """Whether the row is degenerate in every seed."""
    seeds: int
    """The number of seeds in which the row is not degenerate."""
    loss: Spread
    accuracy: Spread
    control_loss: Spread
    control_accuracy: Spread
    variance_removed: Spread
    control_variance_removed: Spread
    errors: AnswerErrors | None
    """The errors of those seeds, counted together."""
    control: str | None
    """The kind of control, or "mixed" if the seeds have different kinds."""
    control_spread: Spread
    tau: int | None
    component: int | None
    period: float | None
    accuracy_lost: Spread


class Ablation(Result[list[ArmRow]]):
    """The ablation table of one model."""

    AVERAGED = ()

    rows: list[AblationRow]
    """The unfiltered row, followed by a row for each band, tau and set of modules."""

    def to_frame(self) -> pd.DataFrame:
        return frame_of([vars(row) | {"errors": None} for row in self.rows]).drop(columns="errors")

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> list[ArmRow]:
        return [_pool_rows(name, rows) for rows in zip(*(seed.rows for seed in seeds), strict=True)]


def _pool_rows(name: str, rows: Sequence[AblationRow]) -> ArmRow:
    first = rows[0]
    errors = [row.errors for row in rows if row.errors]
    names = (field.name for field in fields(ArmRow) if field.type is Spread)
    scores: Any = {key: spread([getattr(row, key) for row in rows]) for key in names}
    pooled = AnswerErrors.pool(name, errors) if errors else None
    kinds = {row.control for row in rows if row.control}
    scores["control"] = "mixed" if len(kinds) > 1 else min(kinds, default=None)
    return ArmRow(
        site=first.site,
        band=first.band,
        first_layer=first.first_layer,
        last_layer=first.last_layer,
        degenerate=not errors,
        seeds=len(errors),
        errors=pooled,
        tau=first.tau,
        component=first.component,
        period=first.period,
        **scores,
    )
