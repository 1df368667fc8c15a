"""Chooses the figures of a report, and the arms that each figure shows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from matplotlib.figure import Figure

from jaxfourier.report.figures import style
from jaxfourier.report.figures.dynamics_figure import SEEDS_PER_FIGURE, draw_dynamics
from jaxfourier.report.figures.grid_figure import draw_grid
from jaxfourier.report.figures.training_figures import draw_accuracy, draw_contrasts
from jaxfourier.report.views import ARMS_IN_DETAIL, ARMS_PER_FIGURE, VIEWS, Arms
from jaxfourier.studies.pooling import arms_with
from jaxfourier.studies.study_results import StudyResults

SEEDS_IN_DETAIL = 20

_Item = TypeVar("_Item")
# A figure's name and its parts, which are drawn lazily. A part is None if it has nothing to show.
_Series = tuple[str, Iterable[Figure | None]]


def draw_all(arms: Arms, study: StudyResults | None) -> Iterator[tuple[str, int, Figure]]:
    """Yield `(name, part, figure)` for every figure of the report. Parts are counted from 0."""
    names = [arm.name for arm in study.arms] if study else [arm.name for arm in arms]
    palette = {name: style.colour(index) for index, name in enumerate(names)}
    series = list(_training_figures(study, palette)) if study else []
    for analysis, view in VIEWS.items():
        groups = parts_of(arms_with(arms, analysis)[: view.most_arms], view.arms_per_figure)
        for name, draw in view.figures.items():
            series.append((name, map(draw, groups, itertools.repeat(palette))))
    for name, figures in series:
        for part, figure in enumerate(figures):
            if figure is not None:
                yield name, part, figure


def file_name(name: str, part: int) -> str:
    """Return the file name of one part of a series: NAME, then NAME-2, NAME-3 and so on."""
    return f"{name}-{part + 1}" if part else name


def _training_figures(study: StudyResults, palette: style.Palette) -> Iterator[_Series]:
    yield "accuracy", map(draw_accuracy, parts_of(study.arms, ARMS_PER_FIGURE))
    if study.grid:
        yield "grid", [draw_grid(study.grid)]
    elif len(study.arms) > 1:
        yield "contrasts", map(draw_contrasts, parts_of(study.contrasts, ARMS_PER_FIGURE))
    groups = itertools.groupby(study.dynamics, lambda run: run.arm)
    runs_by_arm = [list(runs)[:SEEDS_IN_DETAIL] for _, runs in groups][:ARMS_IN_DETAIL]
    seed_groups = (part for runs in runs_by_arm for part in parts_of(runs, SEEDS_PER_FIGURE))
    yield "dynamics", map(draw_dynamics, seed_groups, itertools.repeat(palette))


def parts_of(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    """Split the items into consecutive groups of at most `size`."""
    return [items[first : first + size] for first in range(0, len(items), size)]
