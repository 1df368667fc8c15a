"""Draws the accuracy by the values of the problems' variables."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxfourier.analyses.behaviour.group_accuracy import GroupAccuracy
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

MAX_VARIABLES = 6


def draw_groups(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    panels = [
        (arm, name)
        for arm in arms
        for name in list(dict.fromkeys(arm.first[GroupAccuracy].variable))[:MAX_VARIABLES]
    ]
    figure, all_axes = style.panel_list(len(panels), 2, 2.8)
    for (arm, name), axes in zip(panels, all_axes, strict=True):
        groups, spreads = arm.first[GroupAccuracy], arm.spreads["groups"]
        rows = np.flatnonzero(np.array(groups.variable) == name)
        deviation = spreads.deviation["accuracy"][rows] if spreads.deviation else None
        accuracy = spreads.mean["accuracy"][rows]
        axes.bar(range(len(rows)), accuracy, yerr=deviation, color=palette[arm.name])
        style.label_classes(axes, [str(groups.value[row]) for row in rows])
        axes.set_xlabel(style.short(name), parse_math=False)
        style.percent_axis(axes, "Accuracy")
        style.title(axes, style.short(arm.name))
    return figure
