"""Draws a causal subspace's accuracy beside its controls, and its angles to the Fourier planes."""

import numpy as np
from matplotlib.figure import Figure

from jaxfourier.analyses.subspaces.das import CausalSubspace
from jaxfourier.report.figures import style

_LABELS = "learned", "random\nsubspace", "untrained\nmodel"


def draw_subspace(result: CausalSubspace) -> Figure:
    figure, [accuracy, *others] = style.panel_list(2 if len(result.periods) else 1, 2, 3.0)
    table, places = result.to_frame(), np.arange(len(_LABELS))
    colours = style.other_colour(1), style.other_colour(0)
    has_variable = not table.variable_accuracy.isna().any()
    accuracy.bar(
        places - 0.2 * has_variable, table.accuracy, 0.4, color=colours[0], label="whole answer"
    )
    if has_variable:
        accuracy.bar(
            places + 0.2, table.variable_accuracy, 0.4, color="0.7", label="variable alone"
        )
        accuracy.legend(frameon=False, fontsize=9)
    accuracy.set_xticks(places, _LABELS)
    style.percent_axis(accuracy, f"Right on {result.pairs:,} held-out pairs")
    style.title(
        accuracy, f"{style.short(result.variable)} at {result.site}, rank {len(result.basis)}"
    )
    for axes in others:
        series = {
            "to the states' plane": (result.angles, colours[0]),
            "to the plane that the logits read": (result.readout_angles, colours[1]),
            "random subspace": (result.random_angles, "0.6"),
        }
        for index, (label, (angles, colour)) in enumerate(series.items()):
            if not np.isnan(angles).all():
                x = np.arange(len(angles)).repeat(2) + 0.15 * (index - 1)
                axes.plot(x, angles.ravel(), style.MARKERS[index], color=colour, ms=5, label=label)
        axes.set_xticks(range(len(result.periods)), [f"{period:.3g}" for period in result.periods])
        axes.set(xlabel="Period", ylabel="Principal angles (degrees)", ylim=(-2, 118))
        axes.set_yticks(range(0, 91, 15))  # The legend stands above the largest possible angle.
        axes.legend(frameon=False, fontsize=8, loc="upper left")
        style.title(axes, "Angles to the Fourier planes")
    return figure
