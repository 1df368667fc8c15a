"""Draws results by layer: the logit lens, probes, patching, the helix and steering."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxfourier.analyses.causal.patching_map import PatchingMap
from jaxfourier.analyses.causal.steering import PLACES, TURNS, Steering
from jaxfourier.analyses.core.eval_set import LOGIT
from jaxfourier.analyses.core.seed_statistics import Spreads
from jaxfourier.analyses.probing.probes import Probes
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_LENS_LINES = {"exact": ("-", "o"), "within_2": ("--", "s"), "within_10": (":", "^")}
_HELIX_FORMS = {
    "full": "full state",
    "helix": "helix",
    "pca": "PCA of the same rank",
    "shuffled": "helix of shuffled answers",
}
_SITES = (*style.MODULES, "residual stream")


def draw_lens(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, panels = style.panel_list(len(arms), 2, 2.8)
    for arm, axes in zip(arms, panels, strict=True):
        lens = arm.spreads["lens"]
        colour = palette[arm.name]
        for name, (dashes, marker) in _LENS_LINES.items():
            mean = lens.mean[name]
            # Among a few classes, every answer is that near.
            is_trivial = (
                name != "exact" and arm.first.method.get("scale") == "classes" and mean.min() == 1
            )
            if is_trivial or np.isnan(mean).all():
                continue
            label = name.replace("_", " ")
            layers = np.arange(len(mean)) - 1
            axes.plot(layers, mean, ls=dashes, marker=marker, ms=4, color=colour, label=label)
            if lens.deviation:
                style.band(axes, layers, mean, lens.deviation[name], colour)
        style.title(axes, style.short(arm.name))
        style.percent_axis(axes, "Accuracy")
        axes.set_xlabel("Residual stream after layer")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=14, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: "emb." if x < 0 else f"{x:g}"))
        axes.legend(frameon=False, fontsize=9, loc="upper left")
    return figure


def draw_probes(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, rows = style.panels(len(arms), len(_SITES), 1.9)
    for arm, row in zip(arms, rows, strict=True):
        probes = arm.first[Probes]
        for site, axes in enumerate(row):
            for index, modulus in enumerate(probes.moduli):
                _draw_by_layer(
                    axes,
                    arm.spreads["probes"],
                    "kappa",
                    selection=(site, slice(None), index),
                    line_index=index,
                    label=_probe_label(probes, modulus),
                    colour=palette[arm.name],
                    first_layer=0,
                )
            style.title(axes, f"{style.short(arm.name, 18)}: {_SITES[site]}")
            axes.set(xlabel="Layer", ylabel="Cohen's κ", ylim=(min(-0.3, axes.get_ylim()[0]), 1.05))
    style.top_legend(figure, rows[0][0])
    return figure


def _probe_label(probes: Probes, modulus: int) -> str:
    variable = style.short(probes.variable)
    if probes.is_categorical:
        return f"{variable}, one of {modulus}"
    return f"mod {modulus}" if variable == "answer" else f"{variable} mod {modulus}"


def draw_helix(arms: Sequence[ArmAnalysis], palette: style.Palette, name: str = "helix") -> Figure:
    figure, panels = style.panel_list(len(arms), 3, 2.4)
    for arm, axes in zip(arms, panels, strict=True):
        spreads = arm.spreads[name]
        for index, form in enumerate(form for form in _HELIX_FORMS if form in spreads.mean):
            _draw_by_layer(axes, spreads, form, (), index, _HELIX_FORMS[form], palette[arm.name])
        style.title(axes, style.short(arm.name))
        axes.set_ylabel(_rise_label(vars(arm.first.results[name])["score"]))
    style.top_legend(figure, panels[0])
    return figure


def draw_steering(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    shown = [
        (arm, field, position)
        for arm in arms
        for field in ("predicted", "log_probability")
        if field in arm.spreads["steering"].mean
        for position in range(len(PLACES))
    ]
    figure, panels = style.panel_list(len(shown), 4, 2.3)
    unsteered_lines = []
    for (arm, field, position), axes in zip(shown, panels, strict=True):
        spreads = arm.spreads["steering"]
        for rotation, periods in enumerate(TURNS):
            _draw_by_layer(
                axes,
                spreads,
                field,
                selection=(position, rotation),
                line_index=rotation,
                label=f"periods {periods.replace(',', ', ')}",
                colour=palette[arm.name],
            )
        style.title(axes, f"{style.short(arm.name, 20)}\nat the {PLACES[position]}")
        if field == "predicted":
            other = spreads.mean["other"][position].max(axis=0)
            axes.plot(np.arange(len(other)) - 1, other, ":", color="0.4", label="by another shift")
            style.percent_axis(axes, "Moves as predicted")
        else:
            level = spreads.mean["unsteered"][position].item()
            unsteered_lines = [axes.axhline(level, ls="-.", lw=1, color="0.4", label="not steered")]
            axes.set_ylabel(_on_two_lines(arm.first[Steering].score).capitalize())
            lowest = axes.get_ylim()[0]
            axes.set_ylim(1.03 * lowest, -0.03 * lowest)  # Room for markers at both ends.
    style.top_legend(figure, panels[0], *unsteered_lines)
    return figure


def draw_patching(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    figure, rows = style.panels(len(arms), len(_SITES), 2.6)
    for arm, row in zip(arms, rows, strict=True):
        rise = arm.spreads["patching"].mean["rise"]
        tokens, score = arm.first[PatchingMap].tokens, arm.first[PatchingMap].score
        label = "Rise of the logit" if score == LOGIT else _rise_label(score)
        limit = np.abs(rise).max()
        for site, axes in enumerate(row):
            style.signed_heatmap(axes, rise[site], 0, label, limit)
            labels = [repr(style.short(token, 16)) for token in tokens]
            axes.set_xticks(range(len(tokens)), labels, rotation=90, parse_math=False)
            axes.set_xlabel("Position")
            style.title(axes, f"{style.short(arm.name, 18)}: {_SITES[site]}")
    return figure


def _rise_label(score: str) -> str:
    return "Rise of the right logit" if score == LOGIT else f"Rise of the {_on_two_lines(score)}"


def _on_two_lines(score: str) -> str:
    return score.replace(" ", "\n", 1)


def _draw_by_layer(
    axes: Axes,
    spreads: Spreads,
    field: str,
    selection: tuple,
    line_index: int,
    label: str,
    colour: str,
    first_layer: int = -1,
) -> None:
    """Draw the mean of a field by layer, with its deviation. Layer -1 is the embedding."""
    mean = spreads.mean[field][selection]
    layers = np.arange(len(mean)) + first_layer
    axes.plot(layers, mean, color=colour, label=label, **style.line(line_index))
    if spreads.deviation:
        style.band(axes, layers, mean, spreads.deviation[field][selection], colour)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda layer, _: "emb." if layer == -1 else f"{layer:g}")
    axes.set(xlabel="After layer", xlim=(first_layer - 0.3, layers[-1] + 0.3))
