"""Draws one circuit: its spectra, maps, neurons, attention, logits and Fourier terms."""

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
_TERM_SHADES = ("0.05", "0.3", "0.5", "0.68", "0.82", "0.92")
_SINGULAR_VALUES_SHOWN = 40
_PERIODS_SHOWN = 6
_MIN_CORNER_SIZE = 30
_COLOUR_BAR_INCHES = 0.6

Picture = Float[np.ndarray, "size size"]
_STAGES = ("embedding", "attention", "before ReLU", "after ReLU", "logits")
_PRODUCT_TERMS = {
    "cos_cos": "cos·cos",
    "sin_sin": "sin·sin",
    "cos_sin": "cos·sin",
    "sin_cos": "sin·cos",
}
_WAVE_TERMS = {"sum": "a + b", "difference": "a − b"}


def draw_spectra(circuit: Circuit) -> Figure:
    """Draw the spectra of the embedding, W_L and the logits, and the singular values of W_L."""
    figure, [[embedding, readout], [amplitude, singular]] = style.panels(2, 2, 2.4)
    for axes, field, name, label in (
        (embedding, "embedding_norm", "Embedding", "Norm"),
        (readout, "readout_norm", "Neuron-logit map W_L", "Norm"),
        (amplitude, "amplitude", "cos w(a + b − c) in the logits", "Amplitude"),
    ):
        _draw_bars(
            axes, circuit, [getattr(component, field) for component in circuit.frequencies], label
        )
        style.title(axes, name)
    if circuit.mechanism:
        low_rank = circuit.mechanism.readout
        values = low_rank.singular_values[: max(_SINGULAR_VALUES_SHOWN, 2 * low_rank.rank)]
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
    """Draw the two readout maps of each key frequency, each beside its 2D Fourier transform."""
    if not circuit.mechanism:
        return None
    fits = circuit.mechanism.readout.maps[:MAX_FREQUENCIES]
    figure, rows = style.panels(len(fits), 4, 2.0 + _COLOUR_BAR_INCHES / len(fits))
    for row, fit, map_pair in zip(rows, fits, circuit.arrays["readout_maps"], strict=False):
        for column, name, explained in ((0, "u", fit.cos_explained), (1, "v", fit.sin_explained)):
            panel_pair = row[2 * column : 2 * column + 2]
            if explained is None:
                for axes in panel_pair:
                    axes.set_visible(False)
            else:
                name = f"{name}, k = {fit.frequency}: FVE {explained:.1%}"
                _draw_map_and_transform(
                    panel_pair,
                    circuit,
                    map_pair[column] - map_pair[column].mean(),
                    fit.frequency,
                    name,
                )
    _add_colour_bar(np.array(rows), "Centred value")
    return figure


def draw_neurons(circuit: Circuit) -> Figure:
    """Draw how well single frequencies fit the neurons, and an example for each key frequency."""
    neuron_fits = circuit.neurons
    key_frequencies = circuit.key_frequencies[:MAX_FREQUENCIES]
    rows = math.ceil(len(key_frequencies) / 2)
    heights = [3.0, 2.0 * rows + _COLOUR_BAR_INCHES] if key_frequencies else [3.0]
    figure = style.canvas(sum(heights))
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
    fit_axes, count_axes, write_axes = subfigures[0, 0].subplots(1, 3)
    alive = neuron_fits.frequency != neurons.DEAD
    fit_axes.hist(neuron_fits.fit[alive], bins=np.linspace(0, 1, 41), color=OTHER)
    fit_axes.axvline(neurons.WELL_FITTED, color="0.4", linestyle=":")
    fit_axes.set(xlabel="Variance in its own frequency", ylabel="Neurons")
    fit_axes.xaxis.set_major_formatter(PercentFormatter(1))
    style.title(fit_axes, f"{neuron_fits.well_fitted} well fitted, {neuron_fits.dead} dead")

    max_frequency = len(circuit.frequencies)
    _draw_bars(
        count_axes,
        circuit,
        np.bincount(neuron_fits.frequency, minlength=max_frequency + 1)[1:].tolist(),
        "Neurons",
    )
    style.title(count_axes, "Each neuron's frequency")

    frequency_pairs, pair_counts = np.unique(
        np.column_stack([neuron_fits.frequency, neuron_fits.writes_to])[alive],
        axis=0,
        return_counts=True,
    )
    write_axes.axline((0, 0), slope=1, color="0.8", linewidth=1, zorder=0)
    write_axes.scatter(
        *frequency_pairs.T,
        s=4 + 150 * pair_counts / pair_counts.max(initial=1),
        color=OTHER,
        alpha=0.7,
        lw=0,
    )
    write_axes.set(xlabel="Its own frequency", ylabel="The one it writes to")
    write_axes.set(xlim=(0, max_frequency + 1), ylim=(0, max_frequency + 1))
    style.title(write_axes, f"{neuron_fits.write_to_their_own} of {alive.sum()} write their own")
    for axes in (fit_axes, count_axes, write_axes):
        axes.spines[["top", "right"]].set_visible(False)

    if key_frequencies:
        grid = subfigures[1, 0].subplots(rows, 4, squeeze=False)
        panel_pairs = grid.reshape(-1, 2)
        _add_colour_bar(grid, "Activation")
        examples = zip(
            circuit.arrays["example_neurons"], circuit.arrays["neuron_maps"], strict=True
        )
        for panel_pair, k, (index, picture) in zip(
            panel_pairs, key_frequencies, examples, strict=False
        ):
            _draw_map_and_transform(
                panel_pair,
                circuit,
                picture,
                k,
                f"Neuron {index}, k = {k}: {neuron_fits.fit[index]:.0%}",
            )
        for unused in panel_pairs[len(key_frequencies) :].flat:
            unused.set_visible(False)
    return figure


def draw_attention(circuit: Circuit) -> Figure:
    """Draw the weight that each attention head gives to a and to b, over all pairs (a, b)."""
    heads = circuit.heads[:MAX_HEADS]
    figure, rows = style.panels(2, len(heads), min(2.2, 8.4 / len(heads)) + 0.1)
    for row, operand, pictures in zip(
        rows, "ab", circuit.arrays["attention"].swapaxes(0, 1), strict=True
    ):
        for axes, head, picture in zip(row, heads, pictures, strict=False):
            image = _draw_map(axes, circuit, picture, cmap="viridis", vmin=0, vmax=1)
            frequency_note = f", k = {head.frequency}" if head.frequency and operand == "a" else ""
            style.title(axes, f"Head {head.head} on {operand}{frequency_note}")
    figure.colorbar(image, ax=np.array(rows), label="Attention weight", shrink=0.7)
    return figure


def draw_logits(circuit: Circuit) -> Figure:
    """Draw the logits and their fit, and the loss when one frequency is dropped or kept alone."""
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
    image = _draw_map(correct, circuit, circuit.arrays["correct_logits"], cmap="viridis")
    figure.colorbar(image, ax=correct, label="Logit")
    style.title(correct, "The answer's logit")
    for axes, field, name in ((dropped, "dropped", "without"), (kept, "kept", "with only")):
        frequencies = [component.frequency for component in circuit.frequencies]
        losses = [getattr(component, field).loss for component in circuit.frequencies]
        _label_key_frequencies(axes, circuit, losses)
        axes.scatter(frequencies, losses, s=12, c=_frequency_colours(circuit))
        axes.set(xlabel="Frequency k", ylabel="Loss over all pairs")
        if field == "dropped" and min(losses) > 0 and max(losses) > 10 * min(losses):
            axes.set_yscale("log")
        axes.margins(y=0.15)
        style.title(axes, f"The logits {name} one frequency")
    return figure


def _frequency_colours(circuit: Circuit) -> list[str]:
    return [KEY if component.is_key else OTHER for component in circuit.frequencies]


def _draw_bars(axes: Axes, circuit: Circuit, heights: Sequence[float], label: str) -> None:
    frequencies = np.arange(len(heights)) + 1
    axes.vlines(
        frequencies,
        0,
        heights,
        colors=_frequency_colours(circuit),
        linewidth=min(6, 130 / len(frequencies)),
    )
    _label_key_frequencies(axes, circuit, heights)
    axes.set(xlabel="Frequency k", ylabel=label, xlim=(0, len(frequencies) + 1))
    axes.margins(y=0.12)
    axes.set_ylim(bottom=min(0, *heights))


def _label_key_frequencies(axes: Axes, circuit: Circuit, heights: Sequence[float]) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for k in circuit.key_frequencies[: 2 * MAX_FREQUENCIES]:
        offset: dict[str, Any] = {"xytext": (0, 3), "textcoords": "offset points"}
        axes.annotate(str(k), (k, heights[k - 1]), ha="center", fontsize=8, **offset)


def _draw_map(axes: Axes, circuit: Circuit, picture: Picture, **options: Any) -> Any:
    image = axes.imshow(picture.T, origin="lower", interpolation="nearest", **options)
    _label_plane(axes, *TASKS[circuit.operation].operand_labels)
    return image


def _draw_map_and_transform(
    panels: Sequence[Axes], circuit: Circuit, picture: Picture, k: int, name: str
) -> None:
    """Draw a map on the first of two panels, and its 2D Fourier transform on the second."""
    scaled = picture / (np.abs(picture).max() or 1)
    # Only a corner of the map is shown, since more periods would blur the stripes.
    corner = max(_MIN_CORNER_SIZE, _PERIODS_SHOWN * len(picture) // k)
    _draw_map(panels[0], circuit, scaled[:corner, :corner], cmap=style.SIGNED, vmin=-1, vmax=1)
    style.title(panels[0], name)
    # A peak is one pixel of the transform, so it is drawn as a disc instead.
    magnitudes = plane_spectrum(picture)
    middle = len(picture) // 2
    magnitudes /= max(magnitudes.max(), np.finfo(float).tiny)
    a, b = np.nonzero(magnitudes > 0.02)
    panels[1].scatter(a - middle, b - middle, s=60 * magnitudes[a, b], color="k", linewidth=0)
    limit = 1.1 * middle
    panels[1].set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    _label_plane(panels[1], "Frequency in a", "Frequency in b")
    for slope in (1, -1):
        panels[1].axline((0, 0), slope=slope, color="0.85", linewidth=0.7, zorder=0)


def _add_colour_bar(panels: np.ndarray, quantity: str) -> None:
    """Add one colour bar for several maps, each of which is divided by its largest magnitude."""
    scale = ScalarMappable(Normalize(-1, 1), style.SIGNED)
    label = f"{quantity} ÷ the map's largest"
    placement = {"location": "bottom", "shrink": 0.4, "aspect": 30, "pad": 0.01}
    panels.flat[0].figure.colorbar(scale, ax=panels, label=label, ticks=[-1, 0, 1], **placement)


def _label_plane(axes: Axes, x_label: str, y_label: str) -> None:
    axes.grid(False)
    axes.set_xlabel(x_label, fontsize=8, labelpad=1)
    axes.set_ylabel(y_label, fontsize=8, labelpad=1)
    axes.tick_params(labelsize=8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5, 10]))


def draw_terms(circuit: Circuit) -> Figure | None:
    """Draw the share of the variance in each Fourier term, by stage and key frequency."""
    if not circuit.mechanism:
        return None
    key_frequencies = circuit.key_frequencies[:MAX_FREQUENCIES]
    figure, panels = style.panel_list(len(key_frequencies), 3, 2.8)
    positions = np.arange(len(_STAGES))
    for axes, k in zip(panels, key_frequencies, strict=True):
        rows = [row for row in circuit.mechanism.stages if row.frequency == k]
        for shift, fields, first_shade in ((-0.2, _PRODUCT_TERMS, 2), (0.2, _WAVE_TERMS, 0)):
            bottom = np.zeros(len(rows))
            for index, (field, label) in enumerate(fields.items(), first_shade):
                shares = np.array([getattr(row, field) for row in rows])
                axes.bar(
                    positions + shift, shares, 0.36, bottom, color=_TERM_SHADES[index], label=label
                )
                bottom += shares
        axes.set_xticks(positions, _STAGES, rotation=30, ha="right", fontsize=9)
        axes.set(xlabel="Stage", ylabel="Share of the variance")
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        style.title(axes, f"k = {k}")
    style.top_legend(figure, panels[0])
    return figure


def draw_cancellation(circuit: Circuit) -> Figure | None:
    """Draw the contributions to each key frequency's terms, added up in the complex plane."""
    if not circuit.mechanism:
        return None
    key_frequencies = circuit.key_frequencies[:MAX_FREQUENCIES]
    figure, panels = style.panel_list(len(key_frequencies), 3, 2.3)
    for row, (axes, k) in enumerate(zip(panels, key_frequencies, strict=True)):
        for index, (field, label) in enumerate(_WAVE_TERMS.items()):
            contributions = circuit.arrays[f"{field}_contributions"][row]
            path = np.cumsum(
                [0, *contributions[np.argsort(np.angle(contributions), kind="stable")]]
            )
            colour = style.other_colour(1 + index % 5)
            axes.plot(path.real, path.imag, color=colour, label=f"{label} − c terms")
            axes.plot(path.real[-1], path.imag[-1], "o", color=colour, markersize=5)
        axes.plot(0, 0, "k+")
        axes.set_aspect("equal", adjustable="datalim")
        axes.set(xlabel="Amplitude of the cosine", ylabel="Out of phase")
        style.title(axes, f"k = {k}")
    style.top_legend(figure, panels[0])
    return figure
