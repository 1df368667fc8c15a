"""Final validation accuracy over a grid's keys."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.report.figures import style
from jaxfourier.studies.contrasts import GridRow

# The table has every point.
MAX_PANELS = 6
MAX_LINES = 12
_MAX_TICKS = 12


def draw_grid(rows: Sequence[GridRow]) -> Figure:
    """A panel for each arm. Its key with most values runs along x, and others give the lines."""
    arms = sorted({row.arm for row in rows})[:MAX_PANELS]
    figure, panels = style.panel_list(len(arms), 1, 3.2)
    for arm, axes in zip(arms, panels, strict=True):
        _draw_arm(axes, [row for row in rows if row.arm == arm])
        style.title(axes, arm)
    return figure


def _draw_arm(axes: Axes, rows: list[GridRow]) -> None:
    values = {key: _ordered(row.values[key] for row in rows) for key in rows[0].values}
    along = max(values, key=lambda key: len(values[key]))
    others = [key for key in values if key != along]
    lines: dict[tuple[int, ...], list[GridRow]] = {}
    for row in rows:  # Best first, so the lines that are left out are the worst.
        places = tuple(values[key].index(row.values[key]) for key in others)
        lines.setdefault(places, []).append(row)

    shown = sorted(list(lines)[:MAX_LINES])
    for index, places in enumerate(shown):
        mean, deviation = np.full((2, len(values[along])), np.nan)
        for row in lines[places]:
            column = values[along].index(row.values[along])
            if row.val_accuracy.mean is not None:
                mean[column], deviation[column] = (
                    row.val_accuracy.mean,
                    row.val_accuracy.deviation or 0,
                )
        named = lines[places][0].values
        axes.errorbar(
            np.arange(len(mean)) + 0.02 * (index - (len(shown) - 1) / 2),
            mean,
            deviation,
            color=str(0.55 * index / len(shown)),  # A line has many arms, and no arm's colour.
            **style.line(index),
            label=", ".join(f"{key.rpartition('.')[2]} {_text(named[key])}" for key in others),
        )
    ticks = range(0, len(values[along]), 1 + len(values[along]) // _MAX_TICKS)
    axes.set_xticks(ticks, [_text(values[along][tick]) for tick in ticks], parse_math=False)
    axes.set(xlabel=along, xlim=(-0.3, len(values[along]) - 0.7))
    style.share_axis(axes, "Validation accuracy")
    if others:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
        style.show_literally(legend)


def _ordered(values: Iterable[Any]) -> list[Any]:
    distinct = {json.dumps(value): value for value in values}
    return sorted(
        distinct.values(), key=lambda value: (value is not None, isinstance(value, str), value)
    )


def _text(value: Any) -> str:
    return style.short(f"{value:g}" if isinstance(value, float) else str(value))
