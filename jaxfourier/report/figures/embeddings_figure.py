"""Draws the spectra of the number embeddings, with their outliers labelled, and their clusters."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, Spectrum
from jaxfourier.analyses.spectral.number_clusters import NumberClusters
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis


def draw_spectra(models: Sequence[EmbeddingSpectra], colours: Iterable[str]) -> Figure:
    if all(model.bare.tokens for model in models):
        figure, panels = style.panel_list(len(models), 2, 2.5)
        rows = [[axes] for axes in panels]
    else:
        figure, rows = style.panels(len(models), 2, 2.5)
    for colour, model, (left, *right) in zip(colours, models, rows, strict=True):
        name = style.short(model.name, 30)
        tokens = model.bare.tokens
        ends = tokens and " to ".join(style.short(tokens[end].strip(), 12) for end in (0, -1))
        _draw_spectrum(left, model.bare, f"{name}: {ends or 'bare tokens'}", colour)
        if model.spaced:
            _draw_spectrum(right[0], model.spaced, f"{name}: spaced tokens", colour)
        elif right:
            right[0].set_visible(False)
    return figure


def draw_compared(models: Sequence[EmbeddingSpectra]) -> Figure:
    """Draw the spectra of several models, with a caption for use outside a report."""
    figure = draw_spectra(models, map(style.colour, range(len(models))))
    if models[0].bare.tokens:
        return style.captioned(
            figure,
            "Fourier spectra of the tokens' embeddings, in the given order. A circle is a peak at "
            "the longest period. A period is labelled if it beats 99% of shuffled orders.",
        )
    return style.captioned(
        figure,
        "Fourier spectra of the number embeddings. Grey is the low band, which carries a number's "
        "size. Peaks at periods 2, 2.5, 3.33, 5 and 10 carry its last digit. Outliers are marked.",
    )


def draw_embeddings(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    return draw_spectra(
        [arm[EmbeddingSpectra] for arm in arms], [palette[arm.name] for arm in arms]
    )


def draw_clusters(arms: Sequence[ArmAnalysis], _: style.Palette) -> Figure:
    figure, rows = style.panels(len(arms), 2, 3.4)
    for arm, (left, right) in zip(arms, rows, strict=True):
        result = arm.first[NumberClusters]
        name = style.short(arm.first.name)
        x, y = result.points.T
        numbers = np.arange(len(x))
        groups = sorted(
            (numbers[result.clusters == cluster] for cluster in set(result.clusters)), key=min
        )
        for index, members in enumerate(groups):
            colour = style.other_colour(index)
            marker = style.MARKERS[index]
            label = _describe_cluster(members)
            left.plot(x[members], y[members], marker, color=colour, markersize=3, label=label)
        left.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
        style.title(left, f"{name}: k-means clusters")

        dots = right.scatter(x, y, c=numbers, s=9, linewidths=0)
        right.plot(x[::10], y[::10], "o", markersize=5, color="k", mfc="none", mew=0.6)
        figure.colorbar(dots, ax=right, label="Number", pad=0.02)
        style.title(right, "By size; multiples of 10 ringed")
        for axes in (left, right):
            axes.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    return figure


def _describe_cluster(members: np.ndarray) -> str:
    digits = np.unique(members % 10)
    ending = f", end in {' or '.join(map(str, digits))}" if len(digits) <= 2 < len(members) else ""
    return f"{len(members)} in {members[0]}–{members[-1]}{ending}"


def _draw_spectrum(axes: Axes, spectrum: Spectrum, title: str, colour: str) -> None:
    style.shade_low_band(axes, spectrum.basis)
    axes.plot(
        range(1, len(spectrum.magnitudes)),
        spectrum.magnitudes[1:],
        color=colour,
        lw=1,
        **style.spectrum_line(spectrum.basis),
    )
    peaks = [(peak.period, peak.magnitude) for peak in spectrum.outliers if peak.is_outlier]
    style.label_periods(axes, spectrum.size, peaks, colour)
    style.title(axes, title)
    style.period_axis(axes, spectrum.basis)
    axes.set(ylabel="Magnitude", ylim=(0, 1.15 * max(spectrum.magnitudes[1:]) or 1))
