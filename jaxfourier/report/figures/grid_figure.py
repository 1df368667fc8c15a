"""Draws the final validation accuracy over the points of a grid."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.report.figures import style
from jaxfourier.studies.contrasts import GridRow

# The figure stops at these limits. The table has every point.
MAX_PANELS = 6
MAX_LINES = 12
_MAX_TICKS = 12


def draw_grid(rows: Sequence[GridRow]) -> Figure:
    """Draw a panel for each arm.

    The key with the most values runs along the x axis. Each combination of the other keys is a
    line.
    """
    arms = sorted({row.arm for row in rows})[:MAX_PANELS]
    figure, panels = style.panel_list(len(arms), 1, 3.2)
    for arm, axes in zip(arms, panels, strict=True):
        _draw_arm(axes, [row for row in rows if row.arm == arm])
        style.title(axes, arm)
    return figure


def _draw_arm(axes: Axes, rows: list[GridRow]) -> None:
    values = {key: _sorted_distinct(row.values[key] for row in rows) for key in rows[0].values}
    x_key = max(values, key=lambda key: len(values[key]))
    other_keys = [key for key in values if key != x_key]
    lines: dict[tuple[int, ...], list[GridRow]] = {}
    for row in rows:  # The best rows come first, so the lines that are left out are the worst.
        value_indices = tuple(values[key].index(row.values[key]) for key in other_keys)
        lines.setdefault(value_indices, []).append(row)

    shown = sorted(list(lines)[:MAX_LINES])
    for index, value_indices in enumerate(shown):
        mean, deviation = np.full((2, len(values[x_key])), np.nan)
        for row in lines[value_indices]:
            column = values[x_key].index(row.values[x_key])
            if row.val_accuracy.mean is not None:
                mean[column] = row.val_accuracy.mean
                deviation[column] = row.val_accuracy.deviation or 0
        settings = lines[value_indices][0].values
        axes.errorbar(
            np.arange(len(mean)) + 0.02 * (index - (len(shown) - 1) / 2),
            mean,
            deviation,
            color=str(0.55 * index / len(shown)),  # Grey, since a line joins several arms.
            **style.line(index),
            label=", ".join(
                f"{key.rpartition('.')[2]} {_format_value(settings[key])}" for key in other_keys
            ),
        )
    ticks = range(0, len(values[x_key]), 1 + len(values[x_key]) // _MAX_TICKS)
    axes.set_xticks(ticks, [_format_value(values[x_key][tick]) for tick in ticks], parse_math=False)
    axes.set(xlabel=x_key, xlim=(-0.3, len(values[x_key]) - 0.7))
    style.percent_axis(axes, "Validation accuracy")
    if other_keys:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
        style.show_literally(legend)


def _sorted_distinct(values: Iterable[Any]) -> list[Any]:
    distinct = {json.dumps(value): value for value in values}
    return sorted(
        distinct.values(), key=lambda value: (value is not None, isinstance(value, str), value)
    )


def _format_value(value: Any) -> str:
    return style.short(f"{value:g}" if isinstance(value, float) else str(value))
