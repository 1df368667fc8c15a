"""One prompt: each module's logits, and the final logits rebuilt from a few components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.analyses.spectral.module_logits import ModuleLogits
from jaxfourier.analyses.spectral.reconstruction import Reconstruction
from jaxfourier.fourier.bands import largest_high_components
from jaxfourier.fourier.basis import high_band_start
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_NEAR = 20
_SUMMED = 5


def draw_prompt(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, blocks = style.panel_blocks(len(arms), 3, 2, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        found, colour = arm.first[ModuleLogits], palette[arm.name]
        size, near = int(found.periods[1]), _near(found.answer, found.logits.shape[-1])
        for row, (heat, curve, spectrum) in enumerate(block.T):
            name = f"{style.short(arm.first.name)}: {style.MODULES[row]}"
            logits, magnitude = found.logits[row], found.magnitude[row]
            shown = logits[:, near] - logits[:, near].mean(axis=1, keepdims=True)
            style.signed_heatmap(heat, shown, near[0], "Logit", np.abs(shown).max())
            style.title(heat, name)
            heat.set_xlabel("Number")
            heat.plot(found.answer, 0, "k^", transform=heat.get_xaxis_transform(), clip_on=False)

            layer = np.linalg.norm(magnitude[:, high_band_start(size) :], axis=1).argmax()
            curve.plot(logits[layer], color=colour, linewidth=0.7)
            _number_axis(curve, f"{name} {layer}", found.answer)

            heights = magnitude[layer]
            spectrum.plot(range(1, len(heights)), heights[1:], color=colour, linewidth=1)
            peaks = [(size / k, heights[k]) for k in largest_high_components(heights)]
            style.label_periods(spectrum, size, peaks, colour)
            style.shade_low_band(spectrum, size)
            style.period_axis(spectrum, size)
            style.title(spectrum, f"{name} {layer}, spectrum")
            spectrum.set(ylabel="Magnitude", ylim=(0, 1.15 * heights[1:].max() or 1))
    return figure


def draw_reconstruction(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, blocks = style.panel_blocks(len(arms), 3, 2, 2.1)
    for arm, block in zip(arms, blocks, strict=True):
        found, colour = arm.first[Reconstruction], palette[arm.name]
        (each, summed), (low, high), (slowest, final) = block
        numbers = np.arange(len(found.logits))
        near, five = _near(found.answer, len(numbers)), found.waves[:_SUMMED]
        for index, wave in enumerate(five):
            label = np.format_float_positional(found.periods[index], 3, fractional=False, trim="-")
            look = style.line(index) | {"markersize": 3, "markevery": 4}
            each.plot(
                near, wave[near], color=str(0.18 * (4 - index)), linewidth=1, label=label, **look
            )
        tight: dict[str, Any] = {"handlelength": 1.8, "columnspacing": 0.8, "borderaxespad": 0}
        each.legend(ncols=_SUMMED, loc="upper center", framealpha=1, fontsize=8, **tight)
        each.margins(y=0.3)
        name = style.short(arm.first.name)
        _number_axis(each, f"{name}: five largest, by period", found.answer)

        total, highs = five.sum(axis=0), int(found.is_high.sum())
        lows = len(found.waves) - highs
        for axes, x, y, title in (
            (summed, numbers, total, f"Their sum: highest at {total.argmax()}"),
            (low, numbers, found.waves[~found.is_high].sum(0), f"Ten largest: the {lows} low"),
            (high, near, found.waves[found.is_high].sum(0), f"Ten largest: the {highs} high"),
            (slowest, numbers, found.slowest_wave, f"Period {len(numbers)} alone"),
            (final, numbers, found.logits, f"The final logits: highest at {found.answer}"),
        ):
            axes.plot(x, y[x], color=colour, linewidth=0.8)
            _number_axis(axes, title, found.answer)
    return figure


def _near(answer: int, count: int) -> np.ndarray:
    return np.arange(max(0, answer - _NEAR), min(count, answer + _NEAR + 1))


def _number_axis(axes: Axes, title: str, answer: int) -> None:
    axes.axvline(answer, color="k", linestyle=":", linewidth=1)
    axes.set(xlabel="Number", ylabel="Logit")
    axes.margins(x=0)
    style.title(axes, title)
