"""Draws histograms of how far the wrong answers are from the correct ones."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.behaviour.error_counts import ErrorCounts
from jaxfourier.analyses.behaviour.file_errors import FileErrors, ModelErrors
from jaxfourier.report.figures import style
from jaxfourier.studies.pooling import ArmAnalysis

_WINDOWS = (12, 25, 55, 110, 260, 520, 1_000, 4_000)
_SHARE_IN_WINDOW = 0.95
_MAX_MODELS = 6


def draw_errors(arms: Sequence[ArmAnalysis], palette: style.Palette) -> Figure:
    figure, panels = style.panel_list(len(arms), 2, 2.7)
    for arm, axes in zip(arms, panels, strict=True):
        draw_histogram(axes, style.short(arm.name), arm[AnswerErrors], palette[arm.name])
    return figure


def draw_file_errors(name: str, errors: FileErrors) -> Figure:
    """Draw the errors in a file of answers, with a row of panels for each model.

    If the file names no model, the row is labelled `name`. If it has more models than fit in the
    figure, they are pooled in one row.
    """
    models: Mapping[str, ModelErrors] = errors.by_model
    if len(models) > _MAX_MODELS:
        models = {f"{len(models):,} models pooled": errors}
    elif len(models) <= 1:
        models = {next(iter(models), name): errors}
    if errors.scale != "numbers":
        figure, [axes] = style.panel_list(1, 1, 3.0)
        draw_histogram(axes, style.short(next(iter(models)), 44), errors, style.colour(0))
        return figure
    figure, rows = style.panels(len(models), 2, 3.0)
    for index, (model, counts) in enumerate(models.items()):
        size_axes, digit_axes = rows[index]
        draw_histogram(
            size_axes, style.short(model or "(no name)", 44), counts, style.colour(index)
        )
        _draw_last_digits(digit_axes, counts, style.colour(index))
    return style.captioned(
        figure,
        "Errors of 1 or 2 mean that a model estimates the answer but misses its last digit. A bar "
        "above chance at 0, on the right, means the reverse.",
    )


def _draw_last_digits(axes: Axes, errors: ModelErrors, colour: str) -> None:
    """Draw the errors modulo 10, which stay readable when a histogram has too few answers."""
    share = errors.multiple_of_10_share
    heading = "No wrong answers"
    if share.value is not None and share.low is not None and share.high is not None:
        axes.bar(range(10), np.divide(errors.by_last_digit, errors.wrong), color=colour)
        axes.vlines(0, share.low, share.high, color="k", label="95% interval")
        heading = f"{share.value:.1%} off by a multiple of 10"
    axes.axhline(share.chance, color="0.3", linestyle="--", linewidth=1, label="chance")
    style.title(axes, heading)
    axes.set(xlabel="(Answer − truth) mod 10", xticks=range(10), xlim=(-0.6, 9.6))
    style.percent_axis(axes, "Wrong answers")
    axes.legend(frameon=False, fontsize=8, loc="upper right")


def draw_histogram(axes: Axes, name: str, errors: ErrorCounts, colour: str) -> None:
    """Draw a histogram of the errors, over the smallest window that holds most of them."""
    if errors.scale == "unordered":
        _draw_shares(axes, name, errors, colour)
        return
    # A few very large errors would squeeze the rest into one bar.
    for window in _WINDOWS if errors.scale == "numbers" else (6, *_WINDOWS):
        counts = [errors.histogram.get(size, 0) for size in range(-window, window + 1)]
        if sum(counts) >= _SHARE_IN_WINDOW * errors.wrong:
            break
    edges = np.arange(-window, window + 2) - 0.5
    axes.stairs(counts, edges, fill=True, color=colour, edgecolor=colour, linewidth=0.4)
    style.title(axes, f"{name}\n{errors.wrong:,} wrong of {errors.total:,}")
    kinds = {
        "by tens": errors.multiple_of_10,
        f"beyond ±{window}": errors.wrong - sum(counts),
        "not a number" if errors.scale == "numbers" else "not a class": errors.unparsed,
    }
    notes = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    unit = "" if errors.scale == "numbers" else ", in classes"
    axes.text(1, 1, notes, transform=axes.transAxes, ha="right", va="top", fontsize=8)
    axes.set(xlabel=f"Answer − truth{unit}", ylabel="Prompts", xlim=(-window - 1, window + 1))
    axes.set_ylim(0, 1.15 * max(*counts, 1))
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(nbins=4, integer=True))


def _draw_shares(axes: Axes, name: str, errors: ErrorCounts, colour: str) -> None:
    """Draw the accuracy of answers that have no order, and so no size of an error."""
    shares = {"whole answer": errors.accuracy, "last number": errors.last_number_accuracy}
    known = {label: share for label, share in shares.items() if share is not None}
    axes.bar_label(axes.bar(list(known), list(known.values()), 0.5, color=colour), fmt="{:.1%}")
    axes.set(xlabel="What is compared", xlim=(-1, len(known)))
    style.percent_axis(axes, "Accuracy")
    style.title(axes, f"{name}\n{errors.wrong:,} wrong of {errors.total:,}")
