"""How a + b is formed: the products at each stage, and how the neurons add up."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxfourier.analyses.circuit.circuits import Circuit
from jaxfourier.report import style
from jaxfourier.report.circuit_figures import MAX_FREQUENCIES

_STAGES = ("embedding", "attention", "before ReLU", "after ReLU", "logits")
_PRODUCTS = {"cos_cos": "cos·cos", "sin_sin": "sin·sin", "cos_sin": "cos·sin", "sin_cos": "sin·cos"}
_WAVES = {"sum": "a + b", "difference": "a − b"}


def draw_terms(circuit: Circuit) -> Figure | None:
    if not circuit.mechanism:
        return None
    key = circuit.key_frequencies[:MAX_FREQUENCIES]
    figure, panels = style.panel_list(len(key), 3, 2.8)
    places = np.arange(len(_STAGES))
    for axes, k in zip(panels, key, strict=True):
        rows = [row for row in circuit.mechanism.stages if row.frequency == k]
        for shift, fields, first in ((-0.2, _PRODUCTS, 2), (0.2, _WAVES, 0)):
            bottom = np.zeros(len(rows))
            for index, (field, label) in enumerate(fields.items(), first):
                shares = np.array([getattr(row, field) for row in rows])
                axes.bar(
                    places + shift, shares, 0.36, bottom, color=style.colour(index), label=label
                )
                bottom += shares
        axes.set_xticks(places, _STAGES, rotation=30, ha="right", fontsize=9)
        axes.set(xlabel="Stage", ylabel="Share of the variance")
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        style.title(axes, f"k = {k}")
    style.top_legend(figure, panels[0])
    return figure


def draw_cancellation(circuit: Circuit) -> Figure | None:
    if not circuit.mechanism:
        return None
    key = circuit.key_frequencies[:MAX_FREQUENCIES]
    figure, panels = style.panel_list(len(key), 3, 2.3)
    for row, (axes, k) in enumerate(zip(panels, key, strict=True)):
        for index, (field, label) in enumerate(_WAVES.items()):
            steps = circuit.arrays[f"{field}_contributions"][row]
            path = np.cumsum([0, *steps[np.argsort(np.angle(steps), kind="stable")]])
            colour = style.colour(index)
            axes.plot(path.real, path.imag, color=colour, label=f"{label} − c terms")
            axes.plot(path.real[-1], path.imag[-1], "o", color=colour, markersize=5)
        axes.plot(0, 0, "k+")
        axes.set_aspect("equal", adjustable="datalim")
        axes.set(xlabel="Amplitude of the cosine", ylabel="Out of phase")
        style.title(axes, f"k = {k}")
    style.top_legend(figure, panels[0])
    return figure
