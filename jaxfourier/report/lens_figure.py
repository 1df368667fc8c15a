"""Logit-lens accuracy by layer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxfourier.analyses.arm_findings import ArmFindings
from jaxfourier.report import style

_LINES = {"exact": ("-", "o"), "within_2": ("--", "s"), "within_10": (":", "^")}


def draw_lens(arms: Sequence[ArmFindings], palette: style.Palette) -> Figure:
    figure, panels = style.panel_list(len(arms), 2, 2.8)
    for arm, axes in zip(arms, panels, strict=True):
        lens, colour = arm.spreads["lens"], palette[arm.name]
        for name, (dashes, marker) in _LINES.items():
            mean, label = lens.mean[name], name.replace("_", " ")
            layers = np.arange(len(mean)) - 1
            axes.plot(layers, mean, ls=dashes, marker=marker, ms=4, color=colour, label=label)
            if lens.deviation:
                low, high = mean - lens.deviation[name], mean + lens.deviation[name]
                axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        style.title(axes, style.short(arm.name))
        style.share_axis(axes, "Accuracy")
        axes.set_xlabel("Residual stream after layer")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=14, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: "emb." if x < 0 else f"{x:g}"))
        axes.legend(frameon=False, fontsize=9, loc="upper left")
    return figure
