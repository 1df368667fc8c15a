"""The figures of one circuit: its spectra, maps, neurons, attention, logits and terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxfourier.analyses.modular import neurons
from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.fourier.circle import plane_spectrum
from jaxfourier.report.figures import style
from jaxfourier.tasks.table import TASKS

MAX_FREQUENCIES = 10
MAX_HEADS = 8
KEY, OTHER = style.other_colour(0), "0.6"
_TERMS = ("0.05", "0.3", "0.5", "0.68", "0.82", "0.92")
_SINGULAR_VALUES = 40
_PERIODS_SHOWN = 6
_LEAST_CORNER = 30
_BAR_INCHES = 0.6

Picture = Float[np.ndarray, "size size"]
_STAGES = ("embedding", "attention", "before ReLU", "after ReLU", "logits")
_PRODUCTS = {"cos_cos": "cos·cos", "sin_sin": "sin·sin", "cos_sin": "cos·sin", "sin_cos": "sin·cos"}
_WAVES = {"sum": "a + b", "difference": "a − b"}


def draw_spectra(circuit: Circuit) -> Figure:
    figure, [[embedding, readout], [amplitude, singular]] = style.panels(2, 2, 2.4)
    for axes, field, name, label in (
        (embedding, "embedding_norm", "Embedding", "Norm"),
        (readout, "readout_norm", "Neuron-logit map W_L", "Norm"),
        (amplitude, "amplitude", "cos w(a + b − c) in the logits", "Amplitude"),
    ):
        _bars(axes, circuit, [getattr(each, field) for each in circuit.frequencies], label)
        style.title(axes, name)
    if circuit.mechanism:
        low_rank = circuit.mechanism.readout
        values = low_rank.singular_values[: max(_SINGULAR_VALUES, 2 * low_rank.rank)]
        singular.plot(np.arange(len(values)) + 1, values, "o", color=OTHER, markersize=3)
        singular.axvline(low_rank.rank + 0.5, color="0.4", linestyle=":")
        singular.set(xlabel="Rank", ylabel="Singular value", ylim=(0, None))
        style.title(
            singular, f"W_L: rank {low_rank.rank} leaves {low_rank.residual:.1%} of its norm"
        )
    else:
        singular.set_visible(False)
    return figure


def draw_maps(circuit: Circuit) -> Figure | None:
    if not circuit.mechanism:
        return None
    fits = circuit.mechanism.readout.maps[:MAX_FREQUENCIES]
    figure, rows = style.panels(len(fits), 4, 2.0 + _BAR_INCHES / len(fits))
    for row, fit, pair in zip(rows, fits, circuit.arrays["readout_maps"], strict=False):
        for column, name, explained in ((0, "u", fit.cos_explained), (1, "v", fit.sin_explained)):
            beside = row[2 * column : 2 * column + 2]
            if explained is None:
                for axes in beside:
                    axes.set_visible(False)
            else:
                name = f"{name}, k = {fit.frequency}: FVE {explained:.1%}"
                _with_transform(
                    beside, circuit, pair[column] - pair[column].mean(), fit.frequency, name
                )
    _scale_bar(np.array(rows), "Centred value")
    return figure


def draw_neurons(circuit: Circuit) -> Figure:
    found, key = circuit.neurons, circuit.key_frequencies[:MAX_FREQUENCIES]
    rows = math.ceil(len(key) / 2)
    inches = [3.0, 2.0 * rows + _BAR_INCHES] if key else [3.0]
    figure = style.canvas(sum(inches))
    parts = figure.subfigures(len(inches), squeeze=False, height_ratios=inches)
    fits, counts, writes = parts[0, 0].subplots(1, 3)
    alive = found.frequency != neurons.DEAD
    fits.hist(found.fit[alive], bins=np.linspace(0, 1, 41), color=OTHER)
    fits.axvline(neurons.WELL_FITTED, color="0.4", linestyle=":")
    fits.set(xlabel="Variance in its own frequency", ylabel="Neurons")
    fits.xaxis.set_major_formatter(PercentFormatter(1))
    style.title(fits, f"{found.well_fitted} well fitted, {found.dead} dead")

    top = len(circuit.frequencies)
    _bars(counts, circuit, np.bincount(found.frequency, minlength=top + 1)[1:].tolist(), "Neurons")
    style.title(counts, "Each neuron's frequency")

    places, number = np.unique(
        np.column_stack([found.frequency, found.writes_to])[alive], axis=0, return_counts=True
    )
    writes.axline((0, 0), slope=1, color="0.8", linewidth=1, zorder=0)
    writes.scatter(
        *places.T, s=4 + 150 * number / number.max(initial=1), color=OTHER, alpha=0.7, lw=0
    )
    writes.set(xlabel="Its own frequency", ylabel="The one it writes to")
    writes.set(xlim=(0, top + 1), ylim=(0, top + 1))
    style.title(writes, f"{found.write_to_their_own} of {alive.sum()} write their own")
    for axes in (fits, counts, writes):
        axes.spines[["top", "right"]].set_visible(False)

    if key:
        grid = parts[1, 0].subplots(rows, 4, squeeze=False)
        every = grid.reshape(-1, 2)
        _scale_bar(grid, "Activation")
        examples = zip(
            circuit.arrays["example_neurons"], circuit.arrays["neuron_maps"], strict=True
        )
        for beside, k, (index, picture) in zip(every, key, examples, strict=False):
            _with_transform(
                beside, circuit, picture, k, f"Neuron {index}, k = {k}: {found.fit[index]:.0%}"
            )
        for spare in every[len(key) :].flat:
            spare.set_visible(False)
    return figure


def draw_attention(circuit: Circuit) -> Figure:
    heads = circuit.heads[:MAX_HEADS]
    figure, rows = style.panels(2, len(heads), min(2.2, 8.4 / len(heads)) + 0.1)
    for row, operand, pictures in zip(
        rows, "ab", circuit.arrays["attention"].swapaxes(0, 1), strict=True
    ):
        for axes, head, picture in zip(row, heads, pictures, strict=False):
            image = _picture(axes, circuit, picture, cmap="viridis", vmin=0, vmax=1)
            tuned = f", k = {head.frequency}" if head.frequency and operand == "a" else ""
            style.title(axes, f"Head {head.head} on {operand}{tuned}")
    figure.colorbar(image, ax=np.array(rows), label="Attention weight", shrink=0.7)
    return figure


def draw_logits(circuit: Circuit) -> Figure:
    figure, [[profile, correct], [dropped, kept]] = style.panels(2, 2, 2.9)
    if circuit.mechanism:
        fit = circuit.mechanism.logit_fit
        middle = len(fit.profile) // 2
        offsets = np.arange(len(fit.profile)) - middle
        profile.plot(offsets, np.roll(fit.fitted, middle), color=KEY, linewidth=1, label="fit")
        profile.plot(offsets, np.roll(fit.profile, middle), ".", color=OTHER, ms=4, label="model")
        profile.set(xlabel="a + b − c", ylabel="Mean logit")
        profile.legend(frameon=False, loc="upper right", fontsize="small")
        style.title(profile, f"The fit explains {fit.explained:.1%} of the variance")
    else:
        profile.set_visible(False)
    image = _picture(correct, circuit, circuit.arrays["correct_logits"], cmap="viridis")
    figure.colorbar(image, ax=correct, label="Logit")
    style.title(correct, "The answer's logit")
    for axes, field, name in ((dropped, "dropped", "without"), (kept, "kept", "with only")):
        ks = [each.frequency for each in circuit.frequencies]
        losses = [getattr(each, field).loss for each in circuit.frequencies]
        _mark_key(axes, circuit, losses)
        axes.scatter(ks, losses, s=12, c=_colours(circuit))
        axes.set(xlabel="Frequency k", ylabel="Loss over all pairs")
        if field == "dropped" and min(losses) > 0 and max(losses) > 10 * min(losses):
            axes.set_yscale("log")
        axes.margins(y=0.15)
        style.title(axes, f"The logits {name} one frequency")
    return figure


def _colours(circuit: Circuit) -> list[str]:
    return [KEY if each.is_key else OTHER for each in circuit.frequencies]


def _bars(axes: Axes, circuit: Circuit, heights: Sequence[float], label: str) -> None:
    ks = np.arange(len(heights)) + 1
    axes.vlines(ks, 0, heights, colors=_colours(circuit), linewidth=min(6, 130 / len(ks)))
    _mark_key(axes, circuit, heights)
    axes.set(xlabel="Frequency k", ylabel=label, xlim=(0, len(ks) + 1))
    axes.margins(y=0.12)
    axes.set_ylim(bottom=min(0, *heights))


def _mark_key(axes: Axes, circuit: Circuit, heights: Sequence[float]) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for k in circuit.key_frequencies[: 2 * MAX_FREQUENCIES]:
        place: dict[str, Any] = {"xytext": (0, 3), "textcoords": "offset points"}
        axes.annotate(str(k), (k, heights[k - 1]), ha="center", fontsize=8, **place)


def _picture(axes: Axes, circuit: Circuit, picture: Picture, **options: Any) -> Any:
    image = axes.imshow(picture.T, origin="lower", interpolation="nearest", **options)
    _label_plane(axes, *TASKS[circuit.operation].operand_labels)
    return image


def _with_transform(
    pair: Sequence[Axes], circuit: Circuit, picture: Picture, k: int, name: str
) -> None:
    scaled = picture / (np.abs(picture).max() or 1)
    corner = max(_LEAST_CORNER, _PERIODS_SHOWN * len(picture) // k)  # More would blur the stripes.
    _picture(pair[0], circuit, scaled[:corner, :corner], cmap=style.SIGNED, vmin=-1, vmax=1)
    style.title(pair[0], name)
    # A peak is one pixel of the transform, so it is drawn as a disc instead.
    magnitudes, middle = plane_spectrum(picture), len(picture) // 2
    magnitudes /= max(magnitudes.max(), np.finfo(float).tiny)
    a, b = np.nonzero(magnitudes > 0.02)
    pair[1].scatter(a - middle, b - middle, s=60 * magnitudes[a, b], color="k", linewidth=0)
    reach = 1.1 * middle
    pair[1].set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    _label_plane(pair[1], "Frequency in a", "Frequency in b")
    for slope in (1, -1):
        pair[1].axline((0, 0), slope=slope, color="0.85", linewidth=0.7, zorder=0)


def _scale_bar(panels: np.ndarray, what: str) -> None:
    """One colour bar for all the maps of `_with_transform`, each on the scale of its largest."""
    scale, label = ScalarMappable(Normalize(-1, 1), style.SIGNED), f"{what} ÷ the map's largest"
    place = {"location": "bottom", "shrink": 0.4, "aspect": 30, "pad": 0.01}
    panels.flat[0].figure.colorbar(scale, ax=panels, label=label, ticks=[-1, 0, 1], **place)


def _label_plane(axes: Axes, across: str, up: str) -> None:
    axes.grid(False)
    axes.set_xlabel(across, fontsize=8, labelpad=1)
    axes.set_ylabel(up, fontsize=8, labelpad=1)
    axes.tick_params(labelsize=8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5, 10]))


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
                axes.bar(places + shift, shares, 0.36, bottom, color=_TERMS[index], label=label)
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
            colour = style.other_colour(1 + index % 5)
            axes.plot(path.real, path.imag, color=colour, label=f"{label} − c terms")
            axes.plot(path.real[-1], path.imag[-1], "o", color=colour, markersize=5)
        axes.plot(0, 0, "k+")
        axes.set_aspect("equal", adjustable="datalim")
        axes.set(xlabel="Amplitude of the cosine", ylabel="Out of phase")
        style.title(axes, f"k = {k}")
    style.top_legend(figure, panels[0])
    return figure
