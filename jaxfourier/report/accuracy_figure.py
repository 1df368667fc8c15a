"""Validation accuracy against epoch."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxfourier.analyses.arm_results import ArmResults
from jaxfourier.report import style

_LONGEST_LABEL = 50


def draw_accuracy(arms: Sequence[ArmResults]) -> Figure:
    longest = max(len(style.short(arm.name, _LONGEST_LABEL)) for arm in arms)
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
            if seed.standing.status == "failed":
                axes.plot(epochs[-1:], accuracy[-1:], "x", color=colour, clip_on=False)
        mean = np.array([point.mean for point in arm.curve.accuracy], float)
        deviation = np.array([point.deviation or 0 for point in arm.curve.accuracy], float)
        low, high = np.clip([mean - deviation, mean + deviation], 0, 1)
        axes.fill_between(arm.curve.epochs, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(arm.curve.epochs, mean, color=colour, linestyle=dashes, linewidth=2.4)
        final = "" if arm.val_accuracy.mean is None else f": {arm.val_accuracy.mean:.2%}"
        label = style.short(arm.name, _LONGEST_LABEL) + final
        legend.append(Line2D([], [], color=colour, ls=dashes, lw=2.4, label=label))
    axes.set(xlabel="Epoch", ylabel="Validation accuracy", ylim=(0, 1.02))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    size = "small" if len(arms) > columns else "medium"
    figure.legend(
        handles=legend, loc="outside upper center", ncols=columns, frameon=False, fontsize=size
    )
    return figure
