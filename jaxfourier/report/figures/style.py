"""The colours, layouts and helpers that all figures share.

Nothing here leaves Matplotlib's global state changed.
"""

import io
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from jaxfourier.fourier.basis import Basis
from jaxfourier.storage import PathLike, exists, locate, require_writable, write_file

# The colours of the arms. Six are from Okabe and Ito, and colour-blind readers can tell them apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933")
# Colours for things other than arms, where dashes and markers are not enough. No arm uses them.
_OTHER_COLOURS = ("#882255", "#332288", "#117733", "#661100", "#AA4499", "#000000")
_DASHES = ("-", "--", ":", "-.")
_LABEL_SPACING = 0.1
_MOST_CLASS_LABELS = 25
_UNTURNED_CHARACTERS = 36
_WIDTH_INCHES = 9.0
_DPI = 150
_CAPTION_COLUMNS = 135
SIGNED = "RdBu_r"  # Colour-blind readers can tell red from blue, and white is zero.
MARKERS = "os^Dv<>PX*"
ABOVE: dict[str, Any] = {"loc": "outside upper center", "frameon": False}
"""The options that place one legend above all panels."""
MODULES = ("attention", "MLP")

_first_panel: ContextVar[Axes | None] = ContextVar("first_panel", default=None)

Palette = Mapping[str, str]
"""The colour of each arm by its name, which is the same in every figure."""


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def other_colour(index: int) -> str:
    return _OTHER_COLOURS[index % len(_OTHER_COLOURS)]


def line(index: int) -> dict[str, Any]:
    """Return a line style and a marker, to distinguish lines that share one arm's colour."""
    return {
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "markerfacecolor": "w" if index % 2 else None,
    }


def dashes(index: int) -> str:
    """Return the line style of an arm. It changes each time that the colours start to repeat."""
    return _DASHES[index // len(_COLOURS) % len(_DASHES)]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Return the figure as PNG, so that a notebook shows it without pyplot."""
        self.savefig(png := io.BytesIO(), format="png", dpi=100)
        return png.getvalue()


@contextmanager
def first_panel_in(axes: Axes | None) -> Iterator[None]:
    """Make any figure that is drawn inside this context put its first panel on these axes."""
    token = _first_panel.set(axes)
    try:
        yield
    finally:
        _first_panel.reset(token)


def canvas(inches: float) -> Figure:
    """Return an empty figure of the standard width and of this height."""
    # Using the resolution of the files from the start means that text is measured only once.
    return _Figure(figsize=(_WIDTH_INCHES, inches), dpi=_DPI, layout="constrained")


def panels(
    rows: int, columns: int, row_inches: float, share_axes: bool = False
) -> tuple[Figure, list[list[Axes]]]:
    """Return a figure and its grid of panels, as a list of rows."""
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
    """Return a figure and a flat list of `count` panels. Unused cells of the grid are hidden."""
    columns = min(count, columns)
    figure, rows = panels(math.ceil(count / columns), columns, row_inches)
    all_panels = [axes for row in rows for axes in row]
    for unused in all_panels[count:]:
        unused.set_visible(False)
    return figure, all_panels[:count]


def panel_blocks(
    count: int, rows: int, columns: int, row_inches: float
) -> tuple[Figure, list[np.ndarray]]:
    """Return a figure and `count` blocks of (rows, columns) panels, one below the other."""
    figure, grid = panels(count * rows, columns, row_inches)
    return figure, np.split(np.array(grid, object), count)


def title(axes: Axes, text: str) -> None:
    # With an explicit y, Matplotlib skips its slow search for a position.
    axes.set_title(text, loc="left", fontsize=10, parse_math=False, y=1)


def captioned(figure: Figure, text: str) -> Figure:
    """Add a caption to a figure that has no page to explain it, and return the figure."""
    figure.set_figheight(figure.get_figheight() + 0.4)
    lines = textwrap.fill(text, _CAPTION_COLUMNS)
    figure.supxlabel(lines, x=0.01, ha="left", fontsize=9, color="0.3", parse_math=False)
    return figure


def short(name: str, length: int = 24) -> str:
    """Shorten a name to at most `length` characters."""
    if len(name) > length:  # The arm and the values identify a grid point, so drop the keys.
        name = re.sub(r"_[a-z_]+-", " ", name)
    return name if len(name) <= length else f"…{name[1 - length :]}"


def percent_axis(axes: Axes, label: str) -> None:
    """Label the y axis, and make it run from 0 to 100%."""
    axes.set(ylabel=label, ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def period_ticks(basis: Basis) -> tuple[list[int], list[str]]:
    """Return tick positions and period labels: component 1, and those of the last digit."""
    size = basis.size
    if basis.is_over_classes:
        ticks = np.unique(np.linspace(1, size // 2, 6).round().astype(int)).tolist()[1:]
    else:
        ticks = [size // 10 * multiple for multiple in range(1, 6)]
    return [1, *ticks], [str(size), *(f"{size / k:.3g}" for k in ticks)]


def period_axis(axes: Axes, basis: Basis) -> None:
    axes.set_xticks(*period_ticks(basis))
    end = basis.size // 2 if basis.is_over_classes else 0.51 * basis.size
    axes.set(xlabel="Period (even steps in frequency)", xlim=(0.5, end + 0.5))


def spectrum_line(basis: Basis) -> dict[str, Any]:
    """Return the options that mark each component, if the classes have only a few."""
    return {"marker": "."} if basis.is_over_classes and basis.size <= 100 else {}


def label_classes(axes: Axes, labels: Sequence[str], first: int = 0) -> None:
    """Put the user's texts along the x axis, or some of them if there are many."""
    indices = range(0, len(labels), math.ceil(len(labels) / _MOST_CLASS_LABELS))
    texts = [short(" ".join(labels[index].split()), 12) for index in indices]
    rotation = 90 if sum(map(len, texts)) > _UNTURNED_CHARACTERS else 0
    ticks = [first + index for index in indices]
    axes.set_xticks(ticks, texts, rotation=rotation, fontsize=8, parse_math=False)


def top_legend(figure: Figure, axes: Axes, *more: Artist) -> None:
    """Add one legend above all panels, with the labels of the panel `axes`."""
    handles = [*axes.get_legend_handles_labels()[0], *more]
    if axes.figure is not figure:
        show_literally(axes.legend(handles=handles, frameon=False))
        return
    legend = figure.legend(handles=handles, ncols=len(handles), **ABOVE)
    show_literally(legend)
    for handle in legend.legend_handles:
        if isinstance(handle, Line2D):  # Grey, because it represents the lines of every arm.
            handle.set_color("0.25")


def show_literally(legend: Legend) -> None:
    """Keep a $ in a label, as in the name of a user's folder, from starting a formula."""
    for text in legend.get_texts():
        text.set_parse_math(False)


def band(axes: Axes, x: Any, mean: Any, deviation: Any, colour: str, alpha: float = 0.15) -> None:
    """Shade the area within one deviation of the mean."""
    axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=alpha, linewidth=0)


def shade_low_band(axes: Axes, basis: Basis) -> None:
    axes.axvspan(0, basis.first_high_component - 0.5, color="0.93", linewidth=0, zorder=0)


def label_periods(axes: Axes, size: int, peaks: Iterable[tuple[float, float]], colour: str) -> None:
    """Mark each (period, height), and label it unless an earlier label is in the way."""
    labelled: list[float] = []
    for period, height in peaks:
        k = size / period
        axes.plot(k, height, "o", color=colour, markersize=3)
        if all(abs(k - other) > _LABEL_SPACING * size / 2 for other in labelled):
            labelled.append(k)
            offset: dict[str, Any] = {"xytext": (0, 4), "textcoords": "offset points"}
            axes.annotate(f"{period:.3g}", (k, height), ha="center", fontsize=9, **offset)


def heatmap(
    axes: Axes, values: Float[np.ndarray, "rows columns"], first: int, label: str, **options: Any
) -> None:
    """Draw a heatmap whose rows are layers, from the bottom up. Column 0 is at x = `first`."""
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
    """Check a command's `out` before any work is done, and return it as a path or None."""
    if out is None:
        if pdf:
            raise InputError("--pdf needs --out, the folder to save the figures in.")
        return None
    require_writable(locate(out))
    return locate(out)


def save_figure(
    figure: Figure, folder: Path, name: str, pdf: bool = False
) -> UInt8[np.ndarray, "height width 4"]:
    """Write the figure as PNG and SVG, and as PDF if requested. Return its pixels."""
    pdf = pdf or exists(folder / f"{name}.pdf")  # An old PDF would show outdated results.
    renderer = FigureCanvasAgg(figure)
    renderer.draw()
    figure.set_layout_engine(None)  # The SVG need not be laid out again.
    pixels = np.array(renderer.buffer_rgba())
    imsave(png := io.BytesIO(), pixels, format="png", dpi=_DPI)
    write_file(folder / f"{name}.png", png.getvalue())
    date_keys = {"svg": "Date", "pdf": "CreationDate"} if pdf else {"svg": "Date"}
    # These settings keep text as text, and make the same results give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": name}):
        for suffix, date_key in date_keys.items():
            content = io.BytesIO()
            figure.savefig(content, format=suffix, dpi=_DPI, metadata={date_key: None})
            write_file(folder / f"{name}.{suffix}", content.getvalue())
    return pixels
