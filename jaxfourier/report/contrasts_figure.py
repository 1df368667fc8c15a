"""Each arm's final accuracy and steps to 99%, seed by seed and with their intervals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxfourier.analyses.contrasts import Contrast, Interval
from jaxfourier.report import style


def draw_contrasts(arms: Sequence[Contrast]) -> Figure:
    figure, [[left, right]] = style.panels(1, 2, 0.5 + 0.42 * len(arms))
    for row, arm in enumerate(arms):
        _draw(left, row, [seed.test_accuracy for seed in arm.seeds], arm.test_accuracy)
        steps = [seed.steps_to_99 for seed in arm.seeds if seed.steps_to_99 is not None]
        _draw(right, row, steps, arm.steps_to_99)
        if missing := len(arm.seeds) - arm.reached_99:
            note, place = f"{missing} of {len(arm.seeds)} never", right.get_yaxis_transform()
            right.text(1, row, note, transform=place, ha="right", va="center", fontsize=9)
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


def _draw(axes: Axes, row: int, seeds: Sequence[float], interval: Interval) -> None:
    colour, below = style.colour(row), np.full(len(seeds), row + 0.22)
    axes.plot(seeds, below, "o", color=colour, markersize=3.5, alpha=0.6, markeredgewidth=0)
    if interval.low is not None and interval.high is not None:
        axes.plot([interval.low, interval.high], [row, row], color=colour, linewidth=2)
    if interval.mean is not None:
        axes.plot(interval.mean, row, "D", color=colour, markersize=6)
