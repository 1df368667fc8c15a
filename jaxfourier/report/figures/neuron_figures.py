"""Draws the most important neurons, and results over the plane of the operands (a, b)."""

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
_MAX_CELLS = 26
# Over the whole plane, a short period would be finer than the pixels, so only a corner is shown.
_SHORT_PERIOD = 11
_CORNER_SIZE = 30
_CARRY_STYLE: dict[str, Any] = {"edgecolor": "#e00000", "linewidth": 0.8}


def draw_neurons(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw the accuracy with only the top neurons, their patching effects, and their fits."""
    figure, rows = style.panels(len(arms), 3, 2.6)
    for arm, (kept_axes, patched_axes, fit_axes) in zip(arms, rows, strict=True):
        neurons = arm.first[Neurons]
        spreads = arm.spreads["neurons"]
        colour = palette[arm.name]
        for field, label, shade in (
            ("accuracy", "top", colour),
            ("control_accuracy", "random", "0.6"),
        ):
            kept_axes.plot(neurons.kept, spreads.mean[field], "o-", ms=3, color=shade, label=label)
            if spreads.deviation:
                style.band(
                    kept_axes, neurons.kept, spreads.mean[field], spreads.deviation[field], shade
                )
        kept_axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        kept_axes.set(xlabel="Neurons kept", xlim=(0, 1.3 * neurons.kept[-1]))
        kept_axes.legend(frameon=False, fontsize=9, loc="upper left")
        style.percent_axis(kept_axes, "Accuracy")
        style.title(kept_axes, style.short(arm.name))

        seeds = [run[Neurons] for run in arm.compared if run.find(Neurons)]
        pairs = np.array(
            [
                (neuron.effect, neuron.patched_effect)
                for seed in seeds
                for neuron in seed.top[:PATCHED]
            ]
        )
        patched_axes.plot(*pairs.T, "o", color=colour, markersize=3)
        patched_axes.axline((0, 0), slope=1, color="0.3", linewidth=0.8)
        control_effect = float(np.mean([seed.control_effect for seed in seeds]))
        patched_axes.axhline(control_effect, color="0.6", label="random")
        patched_axes.set(
            xlabel="Estimated effect", ylabel="Effect of patching", xlim=(0, None), ylim=(0, None)
        )
        patched_axes.legend(frameon=False, fontsize=9, loc="upper left")
        style.title(patched_axes, f"The top {PATCHED}, patched")

        shares = [
            (neuron.explained, neuron.rule_explained) for seed in seeds for neuron in seed.top
        ]
        fit_axes.plot(*np.array(shares).T, "o", color=colour, markersize=2, alpha=0.6, mew=0)
        fit_axes.axline((0, 0), slope=1, color="0.3", linewidth=0.8)
        fit_axes.set(xlabel="A wave explains", xlim=(0, 1.03))
        fit_axes.xaxis.set_major_formatter(PercentFormatter(1))
        style.percent_axis(fit_axes, "A rule explains")
        style.title(fit_axes, f"The top {len(neurons.top)}, fitted")
    return figure


def draw_neuron_maps(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure | None:
    """Draw the activation of each top neuron over the plane of (a, b), where there is one."""
    if not (arms := [arm for arm in arms if arm.first[Neurons].maps.shape[-1] > 1]):
        return None
    figure, blocks = style.panel_blocks(len(arms), PATCHED // _MAP_COLUMNS, _MAP_COLUMNS, 2.2)
    for arm, block in zip(arms, blocks, strict=True):
        neurons = arm.first[Neurons]
        for axes, neuron, values in zip(block.flat, neurons.top, neurons.maps, strict=False):
            if (neuron.period or math.inf) <= _SHORT_PERIOD:
                values = values[:_CORNER_SIZE, :_CORNER_SIZE]
            limits = neurons.first_operand - 0.5, neurons.first_operand + len(values) - 0.5
            finite = values[np.isfinite(values)]
            scaled = (values - finite.min(initial=0)) / (np.ptp(np.append(finite, 0)) or 1)
            image = _draw_plane_image(axes, scaled, limits)
            location = f"{style.short(arm.name, 12)}: L{neuron.layer} N{neuron.neuron}"
            axes.set_title(
                f"{location}\n{_describe_fit(neuron)}", loc="left", size=8, parse_math=False, y=1
            )
            axes.tick_params(labelsize=7)
        label = "Activation, from the neuron's least to its most"
        figure.colorbar(image, ax=block.ravel().tolist(), label=label, shrink=0.5, pad=0.01)
    return figure


def draw_plane(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw the accuracy by the operands, by their last digits, and by the number of carries."""
    figure, rows = style.panels(len(arms), 3, 2.7)
    for arm, (plane_axes, digit_axes, carry_axes) in zip(arms, rows, strict=True):
        result = arm.first[AccuracyPlane]
        correct = np.mean([run[AccuracyPlane].right for run in arm.compared], axis=0)
        size = int(max(result.a.max(), result.b.max())) + 1
        cell_size = -(-size // _MAX_CELLS)
        cells = _cell_means(
            result.a // cell_size, result.b // cell_size, correct, -(-size // cell_size)
        )
        end = len(cells) * cell_size - 0.5
        _draw_plane_image(plane_axes, cells, (-0.5, end))
        style.title(plane_axes, style.short(arm.name))
        image = _draw_plane_image(
            digit_axes, _cell_means(result.a % 10, result.b % 10, correct, 10), (-0.5, 9.5)
        )
        digit_axes.set(xlabel="Last digit of b", ylabel="Last digit of a")
        style.title(digit_axes, "By last digits")
        figure.colorbar(image, ax=digit_axes, label="Accuracy", format=PercentFormatter(1))
        if result.carries is None:
            carry_axes.set_visible(False)
            continue
        for b, a in np.ndindex(size // 100 + 1, size // 100 + 1):
            corners = 100 * np.array([b, a]) + [[0, 99.5], [99.5, 0], [99.5, 99.5]]
            plane_axes.fill(*corners.T, fill=False, hatch="//", **_CARRY_STYLE)
        plane_axes.set(xlim=(-0.5, end), ylim=(-0.5, end))
        digit_axes.stairs(
            9.5 - np.arange(10), np.arange(11) - 0.5, baseline=9.5, hatch="//", **_CARRY_STYLE
        )

        spreads = arm.spreads["plane"]
        accuracy = spreads.mean["by_carries"]
        deviation = spreads.deviation["by_carries"] if spreads.deviation else None
        carry_axes.bar(range(len(accuracy)), accuracy, yerr=deviation, color=palette[arm.name])
        carry_axes.set(xlabel="Carries", xticks=range(len(accuracy)))
        style.percent_axis(carry_axes, "Accuracy")
        style.title(carry_axes, "By carries")
    return figure


def _draw_plane_image(axes: Axes, values: np.ndarray, limits: tuple[float, float]) -> Any:
    axes.grid(False)
    axes.set(xlabel="b", ylabel="a")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(nbins=4, integer=True))
    return axes.imshow(
        values, origin="lower", extent=(*limits, *limits), vmin=0, vmax=1, interpolation="nearest"
    )


def _cell_means(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return the mean of the values in each cell of a square grid, or NaN for an empty cell."""
    sums, counts = (
        np.bincount(rows * size + columns, weights, size**2) for weights in (values, None)
    )
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).reshape(size, size)


def _describe_fit(neuron: TopNeuron) -> str:
    if max(neuron.explained, neuron.rule_explained) < EXPLAINED:
        return "no wave or rule fits"
    if neuron.better_fit == "rule":
        return f"{neuron.rule}: {neuron.rule_explained:.0%}"
    return (
        f"{neuron.variable}, period {float(f'{neuron.period or 0:.3g}'):g}: {neuron.explained:.0%}"
    )
