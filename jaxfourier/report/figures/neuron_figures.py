"""The neurons that matter, and results over the plane of (a, b)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxfourier.analyses.behaviour.accuracy_plane import AccuracyPlane
from jaxfourier.analyses.neurons.survey import PATCHED, Neurons, TopNeuron
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_MAP_COLUMNS = 4
_CELLS = 26
# Over the whole plane, such a period would be finer than the pixels.
_SHORT_PERIOD, _CORNER = 11, 30
_CARRY: dict[str, Any] = {"edgecolor": "#e00000", "linewidth": 0.8}


def draw_neurons(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, rows = style.panels(len(arms), 3, 2.6)
    for arm, (kept, patched, fits) in zip(arms, rows, strict=True):
        found, spreads, colour = arm.first[Neurons], arm.spreads["neurons"], palette[arm.name]
        for field, label, shade in (
            ("accuracy", "top", colour),
            ("control_accuracy", "random", "0.6"),
        ):
            kept.plot(found.kept, spreads.mean[field], "o-", ms=3, color=shade, label=label)
            if spreads.deviation:
                style.band(kept, found.kept, spreads.mean[field], spreads.deviation[field], shade)
        kept.set_xscale("symlog", linthresh=1, linscale=0.3)
        kept.set(xlabel="Neurons kept", xlim=(0, 1.3 * found.kept[-1]))
        kept.legend(frameon=False, fontsize=9, loc="upper left")
        style.share_axis(kept, "Accuracy")
        style.title(kept, style.short(arm.name))

        seeds = [run[Neurons] for run in arm.compared if run.find(Neurons)]
        pairs = np.array(
            [(it.effect, it.patched_effect) for seed in seeds for it in seed.top[:PATCHED]]
        )
        patched.plot(*pairs.T, "o", color=colour, markersize=3)
        patched.axline((0, 0), slope=1, color="0.3", linewidth=0.8)
        by_chance = float(np.mean([seed.control_effect for seed in seeds]))
        patched.axhline(by_chance, color="0.6", label="random")
        patched.set(
            xlabel="Estimated effect", ylabel="Effect of patching", xlim=(0, None), ylim=(0, None)
        )
        patched.legend(frameon=False, fontsize=9, loc="upper left")
        style.title(patched, f"The top {PATCHED}, patched")

        shares = [(it.explained, it.rule_explained) for seed in seeds for it in seed.top]
        fits.plot(*np.array(shares).T, "o", color=colour, markersize=2, alpha=0.6, mew=0)
        fits.axline((0, 0), slope=1, color="0.3", linewidth=0.8)
        fits.set(xlabel="A wave explains", xlim=(0, 1.03))
        fits.xaxis.set_major_formatter(PercentFormatter(1))
        style.share_axis(fits, "A rule explains")
        style.title(fits, f"The top {len(found.top)}, fitted")
    return figure


def draw_neuron_maps(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    figure, blocks = style.panel_blocks(len(arms), PATCHED // _MAP_COLUMNS, _MAP_COLUMNS, 2.2)
    for arm, block in zip(arms, blocks, strict=True):
        found = arm.first[Neurons]
        for axes, neuron, values in zip(block.flat, found.top, found.maps, strict=False):
            if (neuron.period or math.inf) <= _SHORT_PERIOD:
                values = values[:_CORNER, :_CORNER]
            ends = found.first_operand - 0.5, found.first_operand + len(values) - 0.5
            known = values[np.isfinite(values)]
            scaled = (values - known.min(initial=0)) / (np.ptp(np.append(known, 0)) or 1)
            image = _plane(axes, scaled, ends)
            where = f"{style.short(arm.name, 12)}: L{neuron.layer} N{neuron.neuron}"
            axes.set_title(
                f"{where}\n{_described(neuron)}", loc="left", size=8, parse_math=False, y=1
            )
            axes.tick_params(labelsize=7)
        label = "Activation, from the neuron's least to its most"
        figure.colorbar(image, ax=block.ravel().tolist(), label=label, shrink=0.5, pad=0.01)
    return figure


def draw_plane(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, rows = style.panels(len(arms), 3, 2.7)
    for arm, (plane, digits, bars) in zip(arms, rows, strict=True):
        found = arm.first[AccuracyPlane]
        right = np.mean([run[AccuracyPlane].right for run in arm.compared], axis=0)
        size = int(max(found.a.max(), found.b.max())) + 1
        cell = -(-size // _CELLS)
        cells = _means(found.a // cell, found.b // cell, right, -(-size // cell))
        end = len(cells) * cell - 0.5
        _plane(plane, cells, (-0.5, end))
        style.title(plane, style.short(arm.name))
        image = _plane(digits, _means(found.a % 10, found.b % 10, right, 10), (-0.5, 9.5))
        digits.set(xlabel="Last digit of b", ylabel="Last digit of a")
        style.title(digits, "By last digits")
        figure.colorbar(image, ax=digits, label="Accuracy", format=PercentFormatter(1))
        if found.carries is None:
            bars.set_visible(False)
            continue
        for b, a in np.ndindex(size // 100 + 1, size // 100 + 1):
            corners = 100 * np.array([b, a]) + [[0, 99.5], [99.5, 0], [99.5, 99.5]]
            plane.fill(*corners.T, fill=False, hatch="//", **_CARRY)
        plane.set(xlim=(-0.5, end), ylim=(-0.5, end))
        digits.stairs(9.5 - np.arange(10), np.arange(11) - 0.5, baseline=9.5, hatch="//", **_CARRY)

        spreads = arm.spreads["plane"]
        accuracy = spreads.mean["by_carries"]
        deviation = spreads.deviation["by_carries"] if spreads.deviation else None
        bars.bar(range(len(accuracy)), accuracy, yerr=deviation, color=palette[arm.name])
        bars.set(xlabel="Carries", xticks=range(len(accuracy)))
        style.share_axis(bars, "Accuracy")
        style.title(bars, "By carries")
    return figure


def _plane(axes: Axes, values: np.ndarray, ends: tuple[float, float]) -> Any:
    axes.grid(False)
    axes.set(xlabel="b", ylabel="a")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(nbins=4, integer=True))
    return axes.imshow(
        values, origin="lower", extent=(*ends, *ends), vmin=0, vmax=1, interpolation="nearest"
    )


def _means(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """NaN in a cell that has no pair."""
    sums, counts = (np.bincount(rows * size + columns, it, size**2) for it in (values, None))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).reshape(size, size)


def _described(neuron: TopNeuron) -> str:
    if max(neuron.explained, neuron.rule_explained) < EXPLAINED:
        return "no wave or rule fits"
    if neuron.better_fit == "rule":
        return f"{neuron.rule}: {neuron.rule_explained:.0%}"
    return (
        f"{neuron.variable}, period {float(f'{neuron.period or 0:.3g}'):g}: {neuron.explained:.0%}"
    )
