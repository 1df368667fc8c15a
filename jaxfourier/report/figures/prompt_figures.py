"""Draws one prompt's logits: those of each module, and the final ones split into components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.analyses.spectral.module_logits import ModuleLogits
from jaxfourier.analyses.spectral.reconstruction import Reconstruction
from jaxfourier.fourier.bands import largest_high_components
from jaxfourier.fourier.basis import basis_over
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_NEARBY_RADIUS = 20
_SUMMED_WAVES = 5


def draw_prompt(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw each module's logits near the answer, and the layer with the strongest high band."""
    figure, blocks = style.panel_blocks(len(arms), 3, 2, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        result = arm.first[ModuleLogits]
        colour = palette[arm.name]
        size = int(result.periods[1])
        basis = basis_over(size, result.classes)
        nearby = _numbers_near(result.answer, result.logits.shape[-1])
        for row, (heatmap_axes, curve_axes, spectrum_axes) in enumerate(block.T):
            name = f"{style.short(arm.first.name)}: {style.MODULES[row]}"
            logits, magnitude = result.logits[row], result.magnitude[row]
            centred = logits[:, nearby] - logits[:, nearby].mean(axis=1, keepdims=True)
            style.signed_heatmap(heatmap_axes, centred, nearby[0], "Logit", np.abs(centred).max())
            style.title(heatmap_axes, name)
            _label_answers(heatmap_axes, result.classes, nearby)
            heatmap_axes.plot(
                result.answer, 0, "k^", transform=heatmap_axes.get_xaxis_transform(), clip_on=False
            )

            layer = np.linalg.norm(magnitude[:, basis.first_high_component :], axis=1).argmax()
            curve_axes.plot(logits[layer], color=colour, linewidth=0.7)
            _number_axis(curve_axes, f"{name} {layer}", result, np.arange(len(logits[layer])))

            heights = magnitude[layer]
            spectrum_axes.plot(range(1, len(heights)), heights[1:], color=colour, linewidth=1)
            peaks = [(size / k, heights[k]) for k in largest_high_components(heights, basis)]
            style.label_periods(spectrum_axes, size, peaks, colour)
            style.shade_low_band(spectrum_axes, basis)
            style.period_axis(spectrum_axes, basis)
            style.title(spectrum_axes, f"{name} {layer}, spectrum")
            spectrum_axes.set(ylabel="Magnitude", ylim=(0, 1.15 * heights[1:].max() or 1))
    return figure


def draw_reconstruction(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw the largest Fourier components of the final logits, alone and summed."""
    figure, blocks = style.panel_blocks(len(arms), 3, 2, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        result = arm.first[Reconstruction]
        colour = palette[arm.name]
        (wave_axes, sum_axes), (low_axes, high_axes), (slowest_axes, final_axes) = block
        numbers = np.arange(len(result.logits))
        nearby = _numbers_near(result.answer, len(numbers))
        largest_waves = result.waves[:_SUMMED_WAVES]
        for index, wave in enumerate(largest_waves):
            label = np.format_float_positional(result.periods[index], 3, fractional=False, trim="-")
            line_style = style.line(index) | {"markersize": 3, "markevery": 4}
            wave_axes.plot(
                nearby,
                wave[nearby],
                color=str(0.18 * (4 - index)),
                linewidth=1,
                label=label,
                **line_style,
            )
        spacing: dict[str, Any] = {"handlelength": 1.8, "columnspacing": 0.8, "borderaxespad": 0}
        wave_axes.legend(
            ncols=_SUMMED_WAVES, loc="upper center", framealpha=1, fontsize=8, **spacing
        )
        wave_axes.margins(y=0.3)
        name = style.short(arm.first.name)
        _number_axis(wave_axes, f"{name}: largest, by period", result, nearby)

        total = largest_waves.sum(axis=0)
        high_count = int(result.is_high.sum())
        low_count = len(result.waves) - high_count
        for axes, x, y, title in (
            (sum_axes, numbers, total, f"Their sum: highest at {_name(result, total.argmax())}"),
            (
                low_axes,
                numbers,
                result.waves[~result.is_high].sum(0),
                f"Ten largest: the {low_count} low",
            ),
            (
                high_axes,
                nearby,
                result.waves[result.is_high].sum(0),
                f"Ten largest: the {high_count} high",
            ),
            (slowest_axes, numbers, result.slowest_wave, f"Period {len(numbers)} alone"),
            (
                final_axes,
                numbers,
                result.logits,
                f"The final logits: highest at {_name(result, result.answer)}",
            ),
        ):
            axes.plot(x, y[x], color=colour, linewidth=0.8)
            _number_axis(axes, title, result, x)
        if result.classes:  # They have no low band.
            low_axes.remove()
            style.title(high_axes, f"The {high_count} largest")
    return figure


def _numbers_near(answer: int, count: int) -> np.ndarray:
    return np.arange(max(0, answer - _NEARBY_RADIUS), min(count, answer + _NEARBY_RADIUS + 1))


def _name(result: Reconstruction, index: Any) -> str:
    return style.short(result.classes[index].strip(), 16) if result.classes else str(index)


def _number_axis(
    axes: Axes, title: str, result: ModuleLogits | Reconstruction, shown: np.ndarray
) -> None:
    axes.axvline(result.answer, color="k", linestyle=":", linewidth=1)
    axes.set_ylabel("Logit")
    _label_answers(axes, result.classes, shown)
    axes.margins(x=0)
    style.title(axes, title)


def _label_answers(axes: Axes, classes: list[str] | None, shown: np.ndarray) -> None:
    axes.set_xlabel("Class" if classes else "Number")
    if classes:
        style.label_classes(axes, classes[shown[0] : shown[-1] + 1], int(shown[0]))
