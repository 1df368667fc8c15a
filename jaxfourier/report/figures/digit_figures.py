"""Draws results for long answers: accuracy by place, carries and length, and the digit probes."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from jaxfourier.analyses.probing.digit_probes import DigitProbes
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_PANELS = {
    "by_place": ("Digit, from the last", "Digits right", 0),
    "by_carries": ("Carries", "Exact answers", 0),
    "by_length": ("Digits of the longer operand", "Exact answers", 1),
}


def draw_places(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, [row] = style.panels(1, len(_PANELS), 3.0)
    for axes, (field, (x_label, y_label, first_x)) in zip(row, _PANELS.items(), strict=True):
        for index, arm in enumerate(arms):
            spreads = arm.spreads["places"]
            colour = palette[arm.name]
            mean = spreads.mean[field]
            line_style = style.line(index)
            values = first_x + np.arange(len(mean))
            axes.plot(values, mean, color=colour, label=style.short(arm.name), **line_style)
            if spreads.deviation:
                style.band(axes, values, mean, spreads.deviation[field], colour)
        style.percent_axis(axes, y_label)
        has_values = any(len(arm.spreads["places"].mean[field]) for arm in arms)
        axes.set(xlabel=x_label, visible=has_values)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True))
    handles = row[0].get_legend_handles_labels()[0]
    if row[0].figure is figure:
        style.show_literally(figure.legend(handles=handles, ncols=4, **style.ABOVE))
    else:  # The first panel is an Axes that the user passed to `plot`.
        style.show_literally(row[0].legend(frameon=False))
    return figure


def draw_digit_probes(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    most_numbers = max(len(arm.first[DigitProbes].numbers) for arm in arms)
    columns = min(most_numbers, 4)
    figure, blocks = style.panel_blocks(len(arms), math.ceil(most_numbers / columns), columns, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        numbers = arm.first[DigitProbes].numbers
        for unused in block.flat[len(numbers) :]:
            unused.set_visible(False)
        mean = arm.spreads["digits"].mean
        gains = (mean["accuracy"] - mean["chance"]) / np.maximum(1 - mean["chance"], 1e-9)
        for axes, number, gain in zip(block.flat, numbers, gains, strict=False):
            image = axes.imshow(gain, origin="lower", aspect="auto", vmin=0, vmax=1)
            style.title(axes, f"{style.short(arm.name, 18)}: {style.short(number, 12)}")
            axes.set(xlabel="Digit, from the last", ylabel="After layer")
            axes.grid(False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
            axes.yaxis.set_major_formatter(
                FuncFormatter(lambda y, _: f"{y - 1:g}" if y else "emb.")
            )
        figure.colorbar(image, ax=axes, label="Above chance", format=PercentFormatter(1))
    return figure
