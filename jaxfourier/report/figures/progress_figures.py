"""Draws grokking over time: the losses of all seeds, and the progress measures of one seed."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.report.figures import style

_LINES = (
    ("Loss", {"train_loss": "training", "test_loss": "test"}),
    ("Loss", {"restricted_loss": "restricted", "excluded_loss": "excluded"}),
    ("Gini coefficient", {"embedding_gini": "embedding", "readout_gini": "W_L"}),
    ("Norm of all weights", {"weight_norm": ""}),
)
_MAX_SEEDS_IN_LEGEND = 7


def draw_losses(seeds: Sequence[Circuit]) -> Figure | None:
    if not any(seed.curve and len(seed.curve.steps) > 1 for seed in seeds):
        return None
    figure, [[axes]] = style.panels(1, 1, 3.4)
    legend = [
        Line2D([], [], color="0.3", label="validation"),
        Line2D([], [], color="0.3", linestyle="--", label="training"),
    ]
    for index, seed in enumerate(seeds):
        if seed.curve:
            colour = str(0.7 * index / len(seeds))
            steps = seed.curve.steps
            [line] = axes.plot(steps, seed.curve.val_loss, color=colour, label=f"seed {seed.seed}")
            axes.plot(steps, np.array(seed.curve.train_loss, float), "--", color=colour, lw=1)
            if len(seeds) <= _MAX_SEEDS_IN_LEGEND:
                legend.append(line)
    axes.set(xlabel="Step", ylabel="Loss", yscale="log", xlim=(0, None))
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    return figure


def draw_progress(circuit: Circuit) -> Figure | None:
    if len(circuit.progress) < 2:
        return None
    figure, panels = style.panel_list(6, 2, 2.4)
    panels[1].sharey(panels[0])
    steps = [moment.step for moment in circuit.progress]

    def series(field: str) -> np.ndarray:
        return np.array([getattr(moment, field) for moment in circuit.progress], float)

    for axes, (label, lines) in zip(panels, _LINES, strict=False):
        for index, (field, name) in enumerate(lines.items()):
            colour, dashes = ("0.45", "--") if index else ("0", "-")
            axes.plot(steps, series(field), dashes, color=colour, label=name)
        axes.set(xlabel="Step", ylabel=label, xlim=(0, steps[-1]))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if label == "Loss" and any((series(field) > 0).any() for field in lines):
            axes.set_yscale("log")
        if len(lines) > 1:
            axes.legend(frameon=False, fontsize="small")
    panels[1].set_visible(bool(circuit.key_frequencies))
    _draw_spectra_by_step(panels[4], steps, series("embedding_spectrum"), "Embedding")
    _draw_spectra_by_step(panels[5], steps, series("readout_spectrum"), "Neuron-logit map W_L")
    return figure


def _draw_spectra_by_step(axes: Axes, steps: list[int], spectra: np.ndarray, name: str) -> None:
    power = np.square(spectra[:, 1:])
    shares = np.sqrt(power / np.maximum(power.sum(axis=1, keepdims=True), np.finfo(float).tiny))
    edges = [steps[0], *(np.add(steps[1:], steps[:-1]) / 2), steps[-1]]
    mesh = axes.pcolormesh(
        edges, np.arange(shares.shape[1] + 1) + 0.5, shares.T, vmin=0, rasterized=True
    )
    axes.grid(False)
    axes.set(xlabel="Step", ylabel="Frequency k")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    axes.figure.colorbar(mesh, ax=axes, label="Norm ÷ that of all", pad=0.02)
    style.title(axes, name)
