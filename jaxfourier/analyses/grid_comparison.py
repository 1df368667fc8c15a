"""Which point of a grid is best?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.analyses.seed_statistics import Spread, spread
from jaxfourier.grid import GridPoint


@dataclass(frozen=True)
class GridRow:
    """Figures are those of the last step, over the finished seeds."""

    name: str
    arm: str
    """The arm whose grid this is a point of."""
    values: dict[str, Any]
    seeds: int
    finished: int
    val_accuracy: Spread
    val_loss: Spread
    test_accuracy: Spread
    test_loss: Spread


def compare_grid(arms: Sequence[ArmResults], points: Mapping[str, GridPoint]) -> list[GridRow]:
    """Best first, by validation alone: a choice made on the test split would flatter it.

    A point with a failed or unfinished seed comes after the whole ones, since its mean leaves out
    what may be its worst.
    """
    rows = [_row(arm, points[arm.name]) for arm in arms if arm.name in points]

    def rank(row: GridRow) -> tuple[bool, bool, float, float]:
        accuracy, loss = row.val_accuracy.mean or 0, row.val_loss.mean or 0
        return not row.finished, row.finished < row.seeds, -accuracy, loss

    return sorted(rows, key=rank)


def _row(arm: ArmResults, point: GridPoint) -> GridRow:
    finished = [seed for seed in arm.seeds if seed.standing.status == "finished"]
    return GridRow(
        name=arm.name,
        arm=point.arm,
        values={key: arm.settings[key] for key in point.keys},
        seeds=len(arm.seeds),
        finished=arm.finished,
        val_accuracy=arm.val_accuracy,
        val_loss=spread([line.val_loss for seed in finished for line in seed.metrics[-1:]]),
        test_accuracy=arm.test_accuracy,
        test_loss=arm.test_loss,
    )
