"""Draws the strength of each period by training step, above the accuracy modulo 2, 5 and 10."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy import ndimage

from jaxfourier.fourier.basis import basis_for
from jaxfourier.report.figures import style
from jaxfourier.studies.dynamics import Dynamics

SEEDS_PER_FIGURE = 5
_MAX_STRENGTH = 2.0
# A component is thinner than a pixel, so each is drawn as wide as this share of the axis.
_LINE_SHARE = 1 / 50
_MAX_COLUMNS = 400


def draw_dynamics(runs: Sequence[Dynamics], palette: style.Palette) -> Figure:
    figure, rows = style.panels(3, len(runs), 1.7, share_axes=True)
    for run, (*heatmaps, accuracy_axes) in zip(runs, zip(*rows, strict=True), strict=True):
        size = 2 * (run.strength.shape[-1] - 1)
        # Validations need not be evenly spaced: each column shows the nearest.
        steps = np.linspace(run.steps[0], run.steps[-1], _MAX_COLUMNS)
        nearest = np.interp(steps, run.steps, np.arange(len(run.steps))).round().astype(int)
        thickness = 1 + 2 * round(_LINE_SHARE * size / 4)
        strength = ndimage.maximum_filter1d(run.strength[nearest, :, 1:], thickness, axis=-1)
        extent = run.steps[0], max(run.steps[-1], run.steps[0] + 1), 0.5, size / 2 + 0.5
        for site, axes in enumerate(heatmaps):
            image = axes.imshow(
                strength[:, site].T,
                aspect="auto",
                origin="lower",
                extent=extent,
                interpolation="nearest",
                vmin=0,
                vmax=_MAX_STRENGTH,
            )
            axes.set_yticks(*style.period_ticks(basis_for(size)))
            axes.set_ylim(0.5, 0.51 * size + 0.5)
            axes.grid(False)
        for index, onset in enumerate(run.onsets):
            line_style = {"color": palette[run.arm], "linestyle": ("-", "--", ":")[index]}
            accuracy_axes.plot(run.steps, onset.accuracy, label=f"mod {onset.period}", **line_style)
        accuracy_axes.xaxis.set_major_locator(MaxNLocator(nbins=3, integer=True))
        accuracy_axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        accuracy_axes.set_xlabel("Step")
        style.title(heatmaps[0], f"seed {run.seed}")
    for module, row in zip(style.MODULES, rows, strict=False):
        row[0].set_ylabel(f"Period, {module}")
    style.percent_axis(rows[2][0], "Accuracy")
    figure.legend(
        handles=list(accuracy_axes.lines), loc="outside lower center", ncols=3, frameon=False
    )
    figure.colorbar(image, ax=rows[0] + rows[1], label="Follows the answer ÷ baseline", pad=0.01)
    figure.suptitle(style.short(runs[0].arm, 80), x=0.01, ha="left", fontsize=11, parse_math=False)
    return figure
