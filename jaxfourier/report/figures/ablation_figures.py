"""Draws the accuracy and the errors under each filter, beside those of its control."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxfourier.analyses.causal.ablation_rows import Ablation, ArmRow
from jaxfourier.analyses.causal.filters import OFF_PEAK, RANDOM, SHUFFLED
from jaxfourier.report.data.ablation_summary import is_informative
from jaxfourier.report.figures import style
from jaxfourier.report.figures.ablation_sweeps import draw_sweeps, is_sweep
from jaxfourier.report.figures.errors_figure import draw_histogram
from jaxfourier.studies.pooling import ArmAnalysis

MAX_HISTOGRAMS = 36
_CONTROL_MARKERS = {OFF_PEAK: "o", RANDOM: "D", SHUFFLED: "^", "mixed": "s"}


def _rows_to_draw(arms: Sequence[ArmAnalysis]) -> list[tuple[ArmAnalysis, list[ArmRow]]]:
    """Return the arms that have informative rows, with those rows. If none has, return them all."""
    kept = ([row for row in arm[Ablation] if is_informative(row, arm[Ablation][0])] for arm in arms)
    informative = [(arm, rows) for arm, rows in zip(arms, kept, strict=True) if len(rows) > 1]
    return informative or [(arm, arm[Ablation]) for arm in arms]


def draw_ablation(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    if any(map(is_sweep, arms)):
        return draw_sweeps(arms, palette)
    drawn = _rows_to_draw(arms)
    max_rows = max(len(rows) for _, rows in drawn)
    figure, panels = style.panel_list(len(drawn), 2, 1.0 + 0.25 * max_rows)
    for (arm, rows), axes in zip(drawn, panels, strict=True):
        _draw_bars(axes, rows, palette[arm.name])
        style.title(axes, style.short(arm.name))
    kinds = {row.control for _, rows in drawn for row in rows}
    controls = [
        Line2D([], [], ls="", marker=marker, color="k", mfc="w", label=f"{kind} control")
        for kind, marker in _CONTROL_MARKERS.items()
        if kind in kinds
    ]
    if controls:
        style.top_legend(figure, panels[0], *controls)
    return figure


def draw_ablation_errors(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure | None:
    scored = [
        (arm, row, row.errors)
        for arm, rows in _rows_to_draw(arms)
        if not is_sweep(arm)
        for row in rows[1:]
        if row.errors
    ][:MAX_HISTOGRAMS]
    if not scored:
        return None
    figure, panels = style.panel_list(len(scored), 3, 2.1)
    for (arm, row, errors), axes in zip(scored, panels, strict=True):
        name = f"{style.short(arm.name, 12)}: {_label(row)}"
        draw_histogram(axes, name, errors, palette[arm.name])
    return figure


def _draw_bars(axes: Axes, rows: Sequence[ArmRow], colour: str) -> None:
    positions = np.arange(len(rows))
    accuracy, deviation, control = _accuracy_columns(rows)
    axes.barh(positions, np.nan_to_num(accuracy), xerr=deviation, color=colour, height=0.7)
    marker_style: dict[str, Any] = {
        "color": "k",
        "mfc": "w",
        "markersize": 5,
        "clip_on": False,
        "zorder": 3,
    }
    for position, row in enumerate(rows):
        if row.control:  # Below the bar's middle, so that the two error bars do not overlap.
            marker = _CONTROL_MARKERS[row.control]
            control_spread = row.control_spread.mean
            axes.errorbar(
                control[position], position + 0.2, xerr=control_spread, fmt=marker, **marker_style
            )
        if row.degenerate:
            axes.text(0.02, position, "degenerate", va="center", fontsize=9, color="0.4")
    axes.set_yticks(positions, ["unfiltered", *map(_label, rows[1:])], fontsize=9)
    axes.set(xlabel="Accuracy", ylabel="Band, module", xlim=(0, 1.02), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False)


def _accuracy_columns(rows: Sequence[ArmRow]) -> np.ndarray:
    """Return the accuracy, its deviation and the control's accuracy, as three rows.

    A missing value is NaN, so it is not drawn.
    """
    cells = [(row.accuracy.mean, row.accuracy.deviation, row.control_accuracy.mean) for row in rows]
    return np.array(cells, float).T


def _label(row: ArmRow) -> str:
    return f"{style.short(row.band, 14)}, {row.site}"
