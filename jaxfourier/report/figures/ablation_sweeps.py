"""Draws an ablation that sweeps over bands, steps, values of tau or layers.

A sweep over one of these is a curve, and a sweep over two is a heat map. Any others get further
panels.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxfourier.analyses.causal.ablation_rows import Ablation
from jaxfourier.fourier.bands import EACH, KEEP
from jaxfourier.fourier.basis import Basis
from jaxfourier.report.data.ablation_summary import StepRow, rows_at_each_step
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

MAX_PANEL_ROWS = 24
# Up to this many bands get panels of their own. More of them go along an axis.
_MAX_SEPARATE_BANDS = 6
_MAX_BARS = 24
# A panel with more values along its x axis takes the figure's whole width.
_MAX_NARROW_VALUES = 60
# A wider map has fewer pixels than columns.
_MAX_MAP_COLUMNS = 1_000
_MAX_MARKED_POINTS = 30
_LABELLED_PERIODS = 5
_ROW_INCHES = 2.3
_CONTROL_LINE: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 1}
_UNFILTERED_LINE: dict[str, Any] = {"color": "k", "linestyle": ":", "linewidth": 1}

Limits = tuple[float, float]
Score = Callable[[StepRow], float | None]


@dataclass(frozen=True)
class _Setting:
    """A setting that a table can sweep over."""

    label: str
    title: str
    """The format of one value in a panel's title."""
    value_of: Callable[[StepRow], Any]


_COMPONENT = _Setting("Period (even steps in frequency)", "", lambda entry: entry.row.component)
_BAND = _Setting("Band", "", lambda entry: entry.row.band)
_STEP = _Setting("Step", "step {}", lambda entry: entry.step)
_TAU = _Setting("τ", "τ = {}", lambda entry: entry.row.tau)
_LAYER = _Setting("The one filtered layer", "layer {}", lambda entry: entry.row.first_layer)


@dataclass(frozen=True, eq=False)
class _Sweep:
    """Rows of one arm and one site that differ in the one or two settings of `axes`."""

    arm: str
    title: Sequence[str]
    """The lines of the title. An empty one is not shown."""
    axes: Sequence[_Setting]
    entries: Sequence[StepRow]

    @cached_property
    def values(self) -> list[list[Any]]:
        """The values along each axis."""
        return [_values_of(setting, self.entries) for setting in self.axes]

    @property
    def is_wide(self) -> bool:
        most = _MAX_SEPARATE_BANDS if self.axes[0] is _BAND else _MAX_NARROW_VALUES
        return len(self.values[0]) > most

    @property
    def is_degenerate(self) -> bool:
        return all(entry.row.degenerate for entry in self.entries)

    @property
    def control(self) -> str:
        """The kinds of control in these rows."""
        kinds = sorted({entry.row.control for entry in self.entries if entry.row.control})
        return f"{kinds[0] if len(kinds) == 1 else 'mixed'} control" if kinds else "degenerate"

    def grid(self, score: Score) -> Float[np.ndarray, "*axes"]:
        """Return a score at each combination of values. It is NaN for a degenerate filter."""
        indices = [{value: index for index, value in enumerate(axis)} for axis in self.values]
        scores = np.full([len(axis) for axis in self.values], np.nan)
        for entry in self.entries:
            settings = zip(indices, self.axes, strict=True)
            cell = tuple(index[setting.value_of(entry)] for index, setting in settings)
            scores[cell] = np.nan if (value := score(entry)) is None else value
        return scores


def _accuracy(entry: StepRow) -> float | None:
    return entry.row.accuracy.mean


def _deviation(entry: StepRow) -> float | None:
    return entry.row.accuracy.deviation


def _control(entry: StepRow) -> float | None:
    return entry.row.control_accuracy.mean


def _control_deviation(entry: StepRow) -> float | None:
    return entry.row.control_accuracy.deviation


def _unfiltered(entry: StepRow) -> float | None:
    return entry.unfiltered.accuracy.mean


_Panel = tuple[_Sweep, Score]
"""A curve of the accuracy, or a heat map of this score."""


def is_sweep(arm: ArmAnalysis) -> bool:
    """Return whether the arm's table needs curves or heat maps, and not a bar for each row."""
    rows = arm[Ablation][1:]
    has_many_bands = len({row.band for row in rows}) > _MAX_SEPARATE_BANDS and len(rows) > _MAX_BARS
    has_several_settings = len({(row.tau, row.first_layer) for row in rows}) > 1
    return has_many_bands or has_several_settings or len(arm.at_each_step) > 1


def draw_sweeps(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    """Draw the accuracy over the swept settings, with its control and its spread over seeds."""
    all_sweeps = [_sweeps_of(arm) for arm in arms]
    scored = [[sweep for sweep in of_arm if not sweep.is_degenerate] for of_arm in all_sweeps]
    drawn = [
        _first_that_fit(with_scores, MAX_PANEL_ROWS // len(arms)) or of_arm[:1]
        for with_scores, of_arm in zip(scored, all_sweeps, strict=True)
    ]
    rows = [row for of_arm in drawn for row in _panel_rows(of_arm)]
    sweeps = list(itertools.chain(*drawn))
    curves = [sweep for sweep in sweeps if len(sweep.axes) == 1]
    limits = _limits([grid for sweep in sweeps for grid in _drawn_accuracies(sweep)])
    deviations = [sweep.grid(_deviation) for sweep in sweeps]
    deviation_limits = 0.0, _limits(deviations)[1]
    figure, grid = style.panels(len(rows), max(map(len, rows)), _ROW_INCHES)
    for row, cells in zip(rows, grid, strict=True):
        for (sweep, score), axes in zip(row, _fit_cells(figure, cells, row), strict=True):
            if len(sweep.axes) == 1:
                _draw_curve(axes, sweep, palette[sweep.arm], limits)
            else:
                _draw_map(axes, sweep, score, deviation_limits if score is _deviation else limits)
    first_axes = grid[0][0]
    if curves and (first_axes.figure is figure or len(sweeps[0].axes) == 1):
        has_seeds = any(np.isfinite(sweep.grid(_deviation)).any() for sweep in curves)
        style.top_legend(
            figure,
            first_axes,
            Line2D([], [], color="k", label="filtered" + has_seeds * ", ± deviation over seeds"),
            Line2D([], [], label="control", **_CONTROL_LINE),
            Line2D([], [], label="unfiltered", **_UNFILTERED_LINE),
        )
    left_out = [sweep for sweep in itertools.chain(*all_sweeps) if sweep not in sweeps]
    return style.captioned(figure, _note_on(left_out)) if left_out else figure


def _first_that_fit(sweeps: Sequence[_Sweep], most_rows: int) -> list[_Sweep]:
    """Return the first sweeps whose panels fit in this many rows."""
    fitting: list[_Sweep] = []
    for sweep in sweeps:
        if len(_panel_rows([*fitting, sweep])) > most_rows:
            break
        fitting.append(sweep)
    return fitting


def _note_on(left_out: Sequence[_Sweep]) -> str:
    notes = []
    if degenerate := sum(sweep.is_degenerate for sweep in left_out):
        notes.append(f"Curves or maps left out because every filter is degenerate: {degenerate:,}.")
    if others := len(left_out) - degenerate:
        notes.append(
            f"Curves or maps left out for lack of room: {others:,}. To see them, ask for fewer "
            "arms, sites, layers or steps."
        )
    return " ".join(notes)


def _drawn_accuracies(sweep: _Sweep) -> Iterator[Float[np.ndarray, "*axes"]]:
    """Yield the accuracies that a sweep's panels show, with the edges of any shading."""
    for mean, deviation in ((_accuracy, _deviation), (_control, _control_deviation)):
        yield sweep.grid(mean)
        if len(sweep.axes) == 1:
            for sign in (-1, 1):
                yield np.clip(sweep.grid(mean) + sign * sweep.grid(deviation), 0, 1)
    yield sweep.grid(_unfiltered)


def _sweeps_of(arm: ArmAnalysis) -> list[_Sweep]:
    """Divide an arm's table into curves and heat maps."""
    filters = [entry for entry in rows_at_each_step(arm) if entry.row is not entry.unfiltered]
    settings = [each for each in (_STEP, _TAU, _LAYER) if len(_values_of(each, filters)) > 1]
    # The setting with the most values goes along the x axis.
    settings.sort(key=lambda setting: -len(_values_of(setting, filters)))
    sweeps = []
    for name, band_axis, entries in _band_groups(filters, needs_axis=not settings):
        varied = [band_axis, *settings] if band_axis else settings
        axes, fixed = varied[:2], varied[2:]
        if _STEP in fixed:  # The latest step comes first, since not every panel may fit.
            entries = sorted(entries, key=lambda entry: -(entry.step or 0))
        panels = _grouped(entries, [*(each.value_of for each in fixed), lambda e: e.row.site])
        for (*values, site), members in panels.items():
            details = (each.title.format(value) for each, value in zip(fixed, values, strict=True))
            title = [f"{style.short(arm.name, 12)}: {name}, {site}", ", ".join(details)]
            sweeps.append(_Sweep(arm.name, title, axes, members))
    return sweeps


def _band_groups(
    filters: Sequence[StepRow], needs_axis: bool
) -> list[tuple[str, _Setting | None, list[StepRow]]]:
    """Group the rows by band, or put many bands into one group that has an axis for them.

    Returns:
        The name of each group, its axis if it has one, and its rows.
    """
    groups: list[tuple[str, _Setting | None, list[StepRow]]] = []
    others = []
    kinds = _grouped(
        filters, [lambda e: e.row.component is not None, lambda e: e.row.band.startswith(KEEP)]
    )
    for (is_single, is_kept), entries in kinds.items():
        if is_single and len(_values_of(_BAND, entries)) > _MAX_SEPARATE_BANDS:
            groups.append((KEEP * is_kept + EACH, _COMPONENT, entries))
        else:
            others += entries
    bands = _grouped(others, [_BAND.value_of])
    if len(bands) > _MAX_SEPARATE_BANDS or (bands and needs_axis):
        return [*groups, ("bands", _BAND, others)]
    return groups + [(style.short(band, 14), None, entries) for (band,), entries in bands.items()]


def _grouped(
    entries: Sequence[StepRow], keys: Sequence[Callable[[StepRow], Any]]
) -> dict[tuple[Any, ...], list[StepRow]]:
    groups: dict[tuple[Any, ...], list[StepRow]] = {}
    for entry in entries:
        groups.setdefault(tuple(key(entry) for key in keys), []).append(entry)
    return groups


def _values_of(setting: _Setting, entries: Sequence[StepRow]) -> list[Any]:
    values = list(dict.fromkeys(map(setting.value_of, entries)))
    return values if setting is _BAND or len(values) == 1 else sorted(values)


def _panel_rows(sweeps: Sequence[_Sweep]) -> list[list[_Panel]]:
    """Arrange the panels in rows. The heat maps of a sweep are side by side, if they are narrow."""
    rows: list[list[_Panel]] = []
    for is_small, group in itertools.groupby(sweeps, lambda s: len(s.axes) == 1 and not s.is_wide):
        if is_small:
            curves = [(sweep, _accuracy) for sweep in group]
            columns = 2 if len({sweep.entries[0].row.site for sweep, _ in curves}) == 2 else 3
            rows += [[*curves[first : first + columns]] for first in range(0, len(curves), columns)]
            continue
        for sweep in group:
            panels: list[_Panel] = [(sweep, _accuracy)]
            if len(sweep.axes) == 2:
                has_seeds = np.isfinite(sweep.grid(_deviation)).any()
                panels += [(sweep, _control), *([(sweep, _deviation)] if has_seeds else [])]
            rows += [[panel] for panel in panels] if sweep.is_wide else [panels]
    return rows


def _fit_cells(figure: Figure, cells: list[Axes], row: Sequence[_Panel]) -> list[Axes]:
    """Hide the cells that a row does not use, and stretch a wide panel over them."""
    for unused in cells[len(row) :]:
        unused.set_visible(False)
    place = cells[0].get_subplotspec()
    if row[0][0].is_wide and place and cells[0].figure is figure:  # Never move the user's axes.
        cells[0].set_subplotspec(place.get_gridspec()[place.rowspan.start, :])
    return cells[: len(row)]


def _limits(grids: Sequence[np.ndarray]) -> Limits:
    """Return a range that holds all these shares. One component often costs only a few points."""
    values = np.concatenate([grid[np.isfinite(grid)] for grid in grids])
    if not len(values):
        return 0.0, 1.0
    low = min(math.floor(20 * values.min()), 19)
    return low / 20, max(math.ceil(20 * values.max()), low + 1) / 20


def _draw_curve(axes: Axes, sweep: _Sweep, colour: str, limits: Limits) -> None:
    [setting], [values] = sweep.axes, sweep.values
    x = np.arange(len(values)) if setting is _BAND else np.array(values)
    accuracy, control = sweep.grid(_accuracy), sweep.grid(_control)
    series: list[tuple[np.ndarray, np.ndarray, dict[str, Any]]] = [
        (control, sweep.grid(_control_deviation), _CONTROL_LINE),
        (accuracy, sweep.grid(_deviation), {"color": colour, "linewidth": 1.2}),
    ]
    for (mean, deviation, line), marker in zip(series, "xo", strict=True):
        if setting is _BAND:  # Bands have no order, so no line joins them.
            axes.errorbar(x, mean, deviation, fmt=marker, markersize=4, color=line["color"], lw=1)
        else:
            has_markers = len(x) <= _MAX_MARKED_POINTS
            axes.plot(x, mean, marker=marker if has_markers else "", markersize=3, **line)
            style.band(axes, x, mean, deviation, line["color"])
    axes.plot(x, sweep.grid(_unfiltered), marker="_" if len(x) == 1 else "", **_UNFILTERED_LINE)
    if setting is _COMPONENT:
        _label_largest_effects(axes, sweep, x, accuracy, control)
        indices, labels = _ticks(sweep, 0)
        axes.set_xticks(x[indices], labels)
    elif setting is _BAND:
        style.label_classes(axes, values)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4, integer=True, min_n_ticks=1))
    margin = 0.04 * (limits[1] - limits[0])
    axes.update_datalim([(x[0], limits[0]), (x[-1], limits[0])])  # Degenerate ends show as gaps.
    axes.set(xlabel=setting.label, ylabel="Accuracy", ylim=(limits[0] - margin, limits[1] + margin))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _set_title(axes, sweep, sweep.control)


def _set_title(axes: Axes, sweep: _Sweep, subtitle: str) -> None:
    style.title(
        axes, (", " if sweep.is_wide else "\n").join(filter(None, [*sweep.title, subtitle]))
    )


def _label_largest_effects(
    axes: Axes,
    sweep: _Sweep,
    components: Float[np.ndarray, " components"],
    accuracy: Float[np.ndarray, " components"],
    control: Float[np.ndarray, " components"],
) -> None:
    """Write the period beside the points that are furthest from their control."""
    periods = {entry.row.component: entry.row.period for entry in sweep.entries}
    distances = np.nan_to_num(np.abs(accuracy - control))
    spacing = (0.04 if sweep.is_wide else 0.15) * np.ptp(components)
    labelled: list[int] = []
    for index in np.argsort(-distances, kind="stable")[:_LABELLED_PERIODS]:
        component = components[index]
        if distances[index] and all(abs(component - other) > spacing for other in labelled):
            labelled.append(component)
            is_dip = accuracy[index] < control[index]
            axes.annotate(
                f"{periods[component]:.4g}",
                (component, accuracy[index]),
                xytext=(2, -2 if is_dip else 2),
                textcoords="offset points",
                va="top" if is_dip else "bottom",
                fontsize=8,
                bbox={"facecolor": "w", "alpha": 0.7, "linewidth": 0, "pad": 0.5},
            )


def _draw_map(axes: Axes, sweep: _Sweep, score: Score, limits: Limits) -> None:
    scores = sweep.grid(score).T
    rows, columns = scores.shape
    # Merge neighbouring columns and keep the extreme one, so that no effect falls between pixels.
    has_peaks = score is _deviation or sweep.entries[0].row.band.startswith(KEEP)
    extreme = np.fmax if has_peaks else np.fmin
    merged = extreme.reduceat(scores, range(0, columns, math.ceil(columns / _MAX_MAP_COLUMNS)), 1)
    image = axes.imshow(
        merged,
        aspect="auto",
        origin="lower",
        extent=(-0.5, columns - 0.5, -0.5, rows - 0.5),
        interpolation="nearest",
        cmap="cividis" if score is _deviation else "viridis",
        vmin=limits[0],
        vmax=limits[1],
    )
    label = "Deviation" if score is _deviation else "Accuracy"
    axes.figure.colorbar(
        image, ax=axes, label=label, pad=0.02, ticks=MaxNLocator(3), format=PercentFormatter(1)
    )
    if sweep.axes[0] is _BAND:
        style.label_classes(axes, sweep.values[0])
    else:
        axes.set_xticks(*_ticks(sweep, 0), fontsize=9)
    axes.set_yticks(*_ticks(sweep, 1), fontsize=9)
    axes.set(xlabel=sweep.axes[0].label, ylabel=sweep.axes[1].label)
    axes.grid(False)
    kinds: dict[Score, str] = {
        _accuracy: "filtered",
        _control: sweep.control,
        _deviation: "deviation over seeds",
    }
    _set_title(axes, sweep, kinds[score])


def _ticks(sweep: _Sweep, axis: int) -> tuple[list[int], list[str]]:
    """Return the indices of a few values along an axis, and their labels."""
    setting, values = sweep.axes[axis], sweep.values[axis]
    most = 10 if sweep.is_wide and not axis else 4
    indices = list(range(0, len(values), math.ceil(len(values) / most)))
    if setting is not _COMPONENT:
        return indices, [str(values[index]) for index in indices]
    arm, row = sweep.entries[0]
    assert row.period and row.component
    size = round(row.period * row.component)
    if len(values) < size // 2:
        return indices, [f"{size / values[index]:.4g}" for index in indices]
    basis = Basis(size, size, is_over_classes=arm.first.method["scale"] == "classes")
    components, labels = style.period_ticks(basis)
    return [component - 1 for component in components], labels
