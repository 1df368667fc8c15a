"""Chooses the rows of an ablation table that a page shows."""

from typing import NamedTuple

from jaxfourier.analyses.causal.ablation_rows import Ablation, AblationRow, ArmRow
from jaxfourier.studies.pooling import ArmAnalysis

MAX_FILTERS_IN_FULL = 50
MAX_FILTERS_ON_PAGE = 2_000
_FILTERS_IN_SUMMARY = 20
LAST_DIGIT_BAND = "modular"


def is_informative(row: ArmRow, unfiltered: ArmRow) -> bool:
    """Return whether a row of the ablation shows anything about its filter.

    It does not if the filter is degenerate, or if its control also removes more than half of the
    accuracy. The unfiltered row always counts as informative.
    """
    control = row.control_accuracy.mean
    unfiltered_accuracy = unfiltered.accuracy.mean or 0
    return row is unfiltered or (control is not None and control >= unfiltered_accuracy / 2)


class MainFilter(NamedTuple):
    """The one filter of an arm's table that a page shows first."""

    row: ArmRow
    unfiltered: ArmRow
    seeds: list[AblationRow]
    """The same row in each seed in which it is not degenerate."""
    chosen_from: int
    """The number of filters among which it has the largest effect, or 1 if it was set before."""


def main_filter(arm: ArmAnalysis) -> MainFilter:
    """Return the filter that removes the last-digit periods from attention and the MLPs.

    That choice does not depend on the results. If the table does not have exactly one such filter,
    the one that costs the most accuracy beyond its control stands in.
    """
    unfiltered, *filters = rows = arm[Ablation]
    planned = [row for row in filters if (row.band, row.site) == (LAST_DIGIT_BAND, "both")]
    candidates = planned if len(planned) == 1 else filters

    def effect(row: ArmRow) -> tuple[bool, bool, float]:
        removes_something = bool(row.rank.mean) and not row.degenerate
        return removes_something, is_informative(row, unfiltered), row.accuracy_lost.mean or 0

    row = max(candidates, key=effect)
    seeds = [run[Ablation].rows[rows.index(row)] for run in arm.compared if run.find(Ablation)]
    scored = [seed for seed in seeds if not seed.degenerate]
    return MainFilter(row, unfiltered, scored, len(candidates))


class StepRow(NamedTuple):
    """A row of an arm's table, and the arm at the row's step."""

    arm: ArmAnalysis
    row: ArmRow

    @property
    def step(self) -> int | None:
        return self.arm.first.step

    @property
    def unfiltered(self) -> ArmRow:
        return self.arm[Ablation][0]


def rows_at_each_step(arm: ArmAnalysis) -> list[StepRow]:
    """Return the arm's whole table. The rows of each step start with the unfiltered one."""
    return [StepRow(at_step, row) for at_step in arm.at_each_step for row in at_step[Ablation]]


class PageTables(NamedTuple):
    """An arm's table, divided into the rows that a page shows and those that it folds away."""

    shown: list[StepRow]
    folded: list[StepRow]
    filters: int
    """The number of filtered rows in the whole table."""
    is_summary: bool
    """If True, `shown` has the filters that differ most from their control, and `folded` has the
    whole table unless that is too long. If False, `folded` has the uninformative rows."""
    has_steps: bool
    has_taus: bool
    has_empty_band: bool


def page_tables(arm: ArmAnalysis) -> PageTables:
    rows = rows_at_each_step(arm)
    filters = [entry for entry in rows if entry.row is not entry.unfiltered]
    if is_summary := len(filters) > MAX_FILTERS_IN_FULL:
        scored = [entry for entry in filters if not entry.row.degenerate]
        scored.sort(key=lambda entry: -abs(entry.row.accuracy_lost.mean or 0))
        largest = scored[:_FILTERS_IN_SUMMARY]
        steps = {rows[-1].step, *(entry.step for entry in largest)}
        unfiltered = [entry for entry in rows if entry.row is entry.unfiltered]
        shown = [entry for entry in unfiltered if entry.step in steps] + largest
        folded = rows if len(filters) <= MAX_FILTERS_ON_PAGE else []
    else:
        shown = [entry for entry in rows if is_informative(entry.row, entry.unfiltered)]
        folded = [entry for entry in rows if not is_informative(entry.row, entry.unfiltered)]
    return PageTables(
        shown=shown,
        folded=folded,
        filters=len(filters),
        is_summary=is_summary,
        has_steps=len(arm.at_each_step) > 1,
        has_taus=len({entry.row.tau for entry in filters}) > 1,
        has_empty_band=any(not entry.row.rank.mean for entry in filters),
    )
