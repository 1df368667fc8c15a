"""Draws the spectra of the modules and the attention heads over the prompts of a split."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from scipy import ndimage

from jaxfourier.analyses.spectral.module_spectra import HeadSpectra, ModuleSpectra
from jaxfourier.fourier.basis import Basis
from jaxfourier.models.context import MODULE_SITES
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_MAX_COLUMNS = 300
_MAX_RATIO = 6.0


def draw_module_spectra(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw the spectra of attention and of the MLPs, pooled over the layers."""
    figure, blocks = style.panel_blocks(len(arms), 2, 2, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        pooled = arm[ModuleSpectra]
        colour = palette[arm.name]
        mean, deviation = pooled.over_layers.mean, pooled.over_layers.deviation
        basis = arm.first[ModuleSpectra].basis
        size, marks = basis.size, style.spectrum_line(basis)
        components = np.arange(1, size // 2 + 1)
        for row, (site, (top, bottom)) in enumerate(zip(MODULE_SITES, block.T, strict=True)):
            baseline = mean["baseline"][row, 1:]
            top.plot(
                components, baseline, color="0.6", linewidth=1, label="random", zorder=3, **marks
            )
            for axes, name in ((top, "magnitude"), (bottom, "explained")):
                line = mean[name][row, 1:]
                axes.plot(components, line, color=colour, linewidth=1.3, label="model", **marks)
                if deviation:
                    style.band(axes, components, line, deviation[name][row, 1:], colour, 0.2)
                style.shade_low_band(axes, basis)
                style.period_axis(axes, basis)
            periods = [
                peak.period for peak in pooled.peaks if peak.site == site and peak.stands_out
            ]
            heights = [mean["magnitude"][row, round(size / period)] for period in periods]
            style.label_periods(top, size, zip(periods, heights, strict=True), colour)
            _log_axis(top, np.stack([mean["magnitude"][row, 1:], mean["baseline"][row, 1:]]))
            top.legend(frameon=False, fontsize=8, ncols=2, loc="upper right", borderaxespad=0)
            style.title(top, f"{style.short(arm.name)}: {style.MODULES[row]}")
            style.percent_axis(bottom, "Variance explained")
    return figure


def draw_layer_spectra(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    """Draw heatmaps of the spectra of attention and of the MLPs, with a row for each layer."""
    has_low_band = not all(arm.first[ModuleSpectra].classes for arm in arms)
    figure, blocks = style.panel_blocks(len(arms), 3 + has_low_band, 2, 1.9)
    for arm, block in zip(arms, blocks, strict=True):
        basis = arm.first[ModuleSpectra].basis
        for row, (magnitude_axes, *middle, ratio_axes, explained_axes) in enumerate(block.T):
            spectra = {name: values[row] for name, values in arm.spreads["spectra"].mean.items()}
            name = f"{style.short(arm.name)}: {style.MODULES[row]}"
            _draw_maps((magnitude_axes, ratio_axes, explained_axes), name, spectra, basis)
            if basis.is_over_classes:  # They have no low band.
                continue
            [low_axes] = middle
            low_band = spectra["magnitude"][:, 1 : max(2, basis.first_high_component)]
            style.heatmap(low_axes, low_band, 1, "Magnitude", vmin=0)
            style.title(low_axes, f"{name}, low band")
            low_axes.set_xlabel(f"Component k (period {basis.size} / k)")
    return figure


def draw_head_spectra(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    """Draw heatmaps of the spectra of each arm's first run, with a row for each attention head."""
    max_heads = max(arm.first[HeadSpectra].magnitude[..., 0].size for arm in arms)
    figure, blocks = style.panel_blocks(len(arms), 3, 1, min(1.5 + max_heads / 60, 10))
    for arm, block in zip(arms, blocks, strict=True):
        result = arm.first[HeadSpectra]
        layers, heads, components = result.magnitude.shape
        fields = ("magnitude", "baseline", "explained")
        spectra = {name: getattr(result, name).reshape(-1, components) for name in fields}
        _draw_maps(
            list(block[:, 0]),
            f"{style.short(arm.first.name)}: attention heads",
            spectra,
            result.basis,
        )
        for axes in block[:, 0]:
            axes.set_yticks(np.arange(layers) * heads, list(map(str, range(layers))))
            axes.set_ylabel("Attention heads, by layer")
    return figure


def _draw_maps(
    panels: Sequence[Axes], name: str, spectra: dict[str, np.ndarray], basis: Basis
) -> None:
    """Draw heatmaps of the magnitude, its ratio to the baseline, and the variance explained."""
    magnitude_axes, ratio_axes, explained_axes = panels
    magnitude, baseline = spectra["magnitude"][:, 1:], spectra["baseline"][:, 1:]
    # The high band sets the colour scale, since the low band would dominate it.
    high_band_max = magnitude[:, basis.first_high_component - 1 :].max() or 1
    over_baseline = np.divide(magnitude, baseline, out=np.zeros_like(magnitude), where=baseline > 0)
    # Where components outnumber the pixels, a peak could fall between two, so each is widened.
    widening = math.ceil(magnitude.shape[1] / _MAX_COLUMNS)
    for axes, values, label, limit, title_suffix in (
        (magnitude_axes, magnitude, "Magnitude", high_band_max, ""),
        (ratio_axes, over_baseline, "÷ baseline", _MAX_RATIO, ", over the baseline"),
        (explained_axes, spectra["explained"][:, 1:], "Explained", 1, ", explained"),
    ):
        style.heatmap(
            axes, ndimage.maximum_filter1d(values, widening), 1, label, vmin=0, vmax=limit
        )
        style.title(axes, name + title_suffix)
        style.period_axis(axes, basis)


def _log_axis(axes: Axes, lines: np.ndarray) -> None:
    axes.set_ylabel("Mean magnitude")
    if (top := lines.max()) > 0:
        bottom = max(lines.min(), 1e-5 * top) / 1.3
        axes.set(yscale="log", ylim=(bottom, top * max(2, (top / bottom) ** 0.25)))
        steps = (1,) if top / bottom > 100 else (1, 3)
        ticks = [step * 10.0**power for power in range(-12, 12) for step in steps]
        ticks = [tick for tick in ticks if bottom <= tick <= axes.get_ylim()[1]]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.yaxis.set_minor_locator(NullLocator())
