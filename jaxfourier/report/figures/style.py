"""What all figures share. Matplotlib's global state is left alone."""

import io
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import high_band_start
from jaxfourier.storage import PathLike, exists, locate, require_writable, write_file

# The arms'. Six are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933")
# For what is no arm, where dashes and markers would not do. No arm has any of these.
_OTHER_COLOURS = ("#882255", "#332288", "#117733", "#661100", "#AA4499", "#000000")
_DASHES = ("-", "--", ":", "-.")
_LABEL_SPACING = 0.1
_WIDTH_INCHES = 9.0
_DPI = 150
_CAPTION_COLUMNS = 135
SIGNED = "RdBu_r"  # Red and blue stay apart for the colour-blind, and white is zero.
MARKERS = "os^Dv<>PX*"
ABOVE: dict[str, Any] = {"loc": "outside upper center", "frameon": False}
"""For a legend of all panels."""
MODULES = ("attention", "MLP")

_first_panel: ContextVar[Axes | None] = ContextVar("first_panel", default=None)

Palette = Mapping[str, str]
"""Each arm's colour, which is the same in every figure."""


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def other_colour(index: int) -> str:
    return _OTHER_COLOURS[index % len(_OTHER_COLOURS)]


def line(index: int) -> dict[str, Any]:
    """Tells apart the lines of one arm, which all have its colour."""
    return {
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "markerfacecolor": "w" if index % 2 else None,
    }


def dashes(index: int) -> str:
    return _DASHES[index // len(_COLOURS) % len(_DASHES)]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it, though pyplot does not know of it."""
        self.savefig(png := io.BytesIO(), format="png", dpi=100)
        return png.getvalue()


@contextmanager
def first_panel_in(axes: Axes | None) -> Iterator[None]:
    """A figure that is drawn meanwhile puts its first panel there."""
    token = _first_panel.set(axes)
    try:
        yield
    finally:
        _first_panel.reset(token)


def canvas(inches: float) -> Figure:
    # At the files' resolution from the start, so that text is measured only once.
    return _Figure(figsize=(_WIDTH_INCHES, inches), dpi=_DPI, layout="constrained")


def panels(
    rows: int, columns: int, row_inches: float, share_axes: bool = False
) -> tuple[Figure, list[list[Axes]]]:
    figure = canvas(0.4 + rows * row_inches)
    shared: dict[str, Any] = {"sharex": "col", "sharey": "row"} if share_axes else {}
    grid = figure.subplots(rows, columns, squeeze=False, **shared)
    grid[0, 0] = _first_panel.get() or grid[0, 0]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
    return figure, grid.tolist()


def panel_list(count: int, columns: int, row_inches: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    figure, rows = panels(math.ceil(count / columns), columns, row_inches)
    every = [axes for row in rows for axes in row]
    for spare in every[count:]:
        spare.set_visible(False)
    return figure, every[:count]


def panel_blocks(
    count: int, rows: int, columns: int, row_inches: float
) -> tuple[Figure, list[np.ndarray]]:
    """A block of (rows, columns) panels for each of `count` arms, one below the other."""
    figure, grid = panels(count * rows, columns, row_inches)
    return figure, np.split(np.array(grid, object), count)


def title(axes: Axes, text: str) -> None:
    # A stated height spares Matplotlib a slow search for one.
    axes.set_title(text, loc="left", fontsize=10, parse_math=False, y=1)


def captioned(figure: Figure, text: str) -> Figure:
    """For a figure that has no page to explain it."""
    figure.set_figheight(figure.get_figheight() + 0.4)
    lines = textwrap.fill(text, _CAPTION_COLUMNS)
    figure.supxlabel(lines, x=0.01, ha="left", fontsize=9, color="0.3", parse_math=False)
    return figure


def short(name: str, length: int = 24) -> str:
    if len(name) > length:  # A grid's point is told apart by its arm and values, not its keys.
        name = re.sub(r"_[a-z_]+-", " ", name)
    return name if len(name) <= length else f"…{name[1 - length :]}"


def share_axis(axes: Axes, label: str) -> None:
    axes.set(ylabel=label, ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def period_ticks(size: int) -> tuple[list[int], list[str]]:
    """The slowest component and those that carry the last digit, with their periods."""
    ticks = [size // 10 * multiple for multiple in range(1, 6)]
    return [1, *ticks], [str(size), *(f"{size / k:.3g}" for k in ticks)]


def period_axis(axes: Axes, size: int) -> None:
    axes.set_xticks(*period_ticks(size))
    axes.set(xlabel="Period (even steps in frequency)", xlim=(0.5, 0.51 * size + 0.5))


def top_legend(figure: Figure, axes: Axes, *more: Artist) -> None:
    """One legend for all panels, with the labels of one of them."""
    handles = [*axes.get_legend_handles_labels()[0], *more]
    if axes.figure is not figure:
        axes.legend(handles=handles, frameon=False)
        return
    legend = figure.legend(handles=handles, ncols=len(handles), **ABOVE)
    for handle in legend.legend_handles:
        if isinstance(handle, Line2D):  # It stands for the lines of every arm.
            handle.set_color("0.25")


def show_literally(legend: Legend) -> None:
    """Keep a $ in a label, as in the name of a user's folder, from starting a formula."""
    for text in legend.get_texts():
        text.set_parse_math(False)


def band(axes: Axes, x: Any, mean: Any, deviation: Any, colour: str, alpha: float = 0.15) -> None:
    axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=alpha, linewidth=0)


def shade_low_band(axes: Axes, size: int) -> None:
    axes.axvspan(0, high_band_start(size) - 0.5, color="0.93", linewidth=0, zorder=0)


def label_periods(axes: Axes, size: int, peaks: Iterable[tuple[float, float]], colour: str) -> None:
    """Marks each (period, height), and labels it unless an earlier label is in the way."""
    labelled: list[float] = []
    for period, height in peaks:
        k = size / period
        axes.plot(k, height, "o", color=colour, markersize=3)
        if all(abs(k - other) > _LABEL_SPACING * size / 2 for other in labelled):
            labelled.append(k)
            place: dict[str, Any] = {"xytext": (0, 4), "textcoords": "offset points"}
            axes.annotate(f"{period:.3g}", (k, height), ha="center", fontsize=9, **place)


def heatmap(
    axes: Axes, values: Float[np.ndarray, "rows columns"], first: int, label: str, **options: Any
) -> None:
    """Rows are layers, from the bottom up. The first column stands at x = `first`."""
    extent = (first - 0.5, first + values.shape[1] - 0.5, -0.5, len(values) - 0.5)
    image = axes.imshow(
        values, aspect="auto", origin="lower", extent=extent, interpolation="nearest", **options
    )
    axes.grid(False)
    axes.set_ylabel("Layer")
    axes.yaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes, label=label, pad=0.02, ticks=MaxNLocator(nbins=3))


def signed_heatmap(
    axes: Axes, values: Float[np.ndarray, "rows columns"], first: int, label: str, limit: float
) -> None:
    heatmap(axes, values, first, label, cmap=SIGNED, vmin=-(limit or 1), vmax=limit or 1)


def figure_folder(out: PathLike | None, pdf: bool) -> Path | None:
    """Checks a command's `out` before any work is done."""
    if out is None:
        if pdf:
            raise InputError("--pdf needs --out, the folder to save the figures in.")
        return None
    require_writable(locate(out))
    return locate(out)


def save_figure(
    figure: Figure, folder: Path, name: str, pdf: bool = False
) -> UInt8[np.ndarray, "height width 4"]:
    """Write the figure as PNG and SVG, or as PDF too, and return its pixels."""
    pdf = pdf or exists(folder / f"{name}.pdf")  # Or an earlier one would show other results.
    renderer = FigureCanvasAgg(figure)
    renderer.draw()
    figure.set_layout_engine(None)  # The SVG need not be laid out again.
    pixels = np.array(renderer.buffer_rgba())
    imsave(png := io.BytesIO(), pixels, format="png", dpi=_DPI)
    write_file(folder / f"{name}.png", png.getvalue())
    # Text stays text, and the same results give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": name}):
        for kind, date in [("svg", "Date"), *[("pdf", "CreationDate")] * pdf]:
            figure.savefig(content := io.BytesIO(), format=kind, dpi=_DPI, metadata={date: None})
            write_file(folder / f"{name}.{kind}", content.getvalue())
    return pixels
