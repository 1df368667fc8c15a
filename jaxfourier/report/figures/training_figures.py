"""Draws how the arms trained: their accuracy by epoch, and the contrasts between them."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxfourier.report.figures import style
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.contrasts import Contrast, Interval

_MAX_LABEL_LENGTH = 50


def draw_accuracy(arms: Sequence[ArmResults]) -> Figure:
    """Draw the validation accuracy by epoch, for each seed and as the mean of each arm."""
    longest = max(len(style.short(arm.name, _MAX_LABEL_LENGTH)) for arm in arms)
    columns = min(len(arms), 3 if longest <= 26 else 2)
    legend_inches = 0.22 * math.ceil(len(arms) / columns)
    figure, [[axes]] = style.panels(1, 1, 3.8 + legend_inches)
    legend = []
    for index, arm in enumerate(arms):
        colour, dashes = style.colour(index), style.dashes(index)
        for seed in arm.seeds:
            epochs = [metrics.epoch for metrics in seed.metrics]
            accuracy = [metrics.val_accuracy for metrics in seed.metrics]
            axes.plot(epochs, accuracy, color=colour, linestyle=dashes, linewidth=0.7, alpha=0.6)
            if seed.summary.status == "failed":
                axes.plot(epochs[-1:], accuracy[-1:], "x", color=colour, clip_on=False)
        mean = np.array([point.mean for point in arm.curve.accuracy], float)
        deviation = np.array([point.deviation or 0 for point in arm.curve.accuracy], float)
        low, high = np.clip([mean - deviation, mean + deviation], 0, 1)
        axes.fill_between(arm.curve.epochs, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(arm.curve.epochs, mean, color=colour, linestyle=dashes, linewidth=2.4)
        final = "" if arm.val_accuracy.mean is None else f": {arm.val_accuracy.mean:.2%}"
        label = style.short(arm.name, _MAX_LABEL_LENGTH) + final
        legend.append(Line2D([], [], color=colour, ls=dashes, lw=2.4, label=label))
    axes.set(xlabel="Epoch", ylabel="Validation accuracy", ylim=(0, 1.02))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    size = "small" if len(arms) > columns else "medium"
    style.show_literally(figure.legend(handles=legend, ncols=columns, fontsize=size, **style.ABOVE))
    return figure


def draw_contrasts(arms: Sequence[Contrast]) -> Figure:
    """Draw each arm's test accuracy and steps to 99%, with their confidence intervals."""
    figure, [[left, right]] = style.panels(1, 2, 0.5 + 0.42 * len(arms))
    for row, arm in enumerate(arms):
        scores = [seed.test_accuracy for seed in arm.seeds if seed.test_accuracy is not None]
        _draw_interval(left, row, scores, arm.test_accuracy)
        steps = [seed.steps_to_99 for seed in arm.seeds if seed.steps_to_99 is not None]
        _draw_interval(right, row, steps, arm.steps_to_99)
        if missing := len(arm.seeds) - arm.reached_99:
            note = f"{missing} of {len(arm.seeds)} never"
            transform = right.get_yaxis_transform()
            right.text(1, row, note, transform=transform, ha="right", va="center", fontsize=9)
    names = [style.short(arm.name, 30) for arm in arms]
    for axes, labels in ((left, names), (right, [])):
        axes.set_yticks(range(len(arms)), labels, parse_math=False)
        axes.set_ylim(len(arms) - 0.5, -0.5)
        axes.grid(axis="x", alpha=0.25)
    left.set(xlabel="Test accuracy", ylabel="Arm", xlim=(-0.02, 1.02))
    left.xaxis.set_major_formatter(PercentFormatter(1))
    right.set(xlabel="Steps to 99% on validation", xlim=(0, 1.1 * max(1, right.get_xlim()[1])))
    if not any(arm.reached_99 for arm in arms):
        right.set_xticks([])
    return figure


def _draw_interval(axes: Axes, row: int, seeds: Sequence[float], interval: Interval) -> None:
    colour = style.colour(row)
    seed_positions = np.full(len(seeds), row + 0.22)
    axes.plot(
        seeds, seed_positions, "o", color=colour, markersize=3.5, alpha=0.6, markeredgewidth=0
    )
    if interval.low is not None and interval.high is not None:
        axes.plot([interval.low, interval.high], [row, row], color=colour, linewidth=2)
    if interval.mean is not None:
        axes.plot(interval.mean, row, "D", color=colour, markersize=6)
