"""Collects the tables and figures of a user's own analyses over all runs, for the report."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from jaxfourier.report.data.document import Document
from jaxfourier.studies.pooling import ArmAnalysis

_REUSED_FIGURE_MESSAGE = (
    "it returned a Figure that was drawn on again. Make a new one in each call."
)

logger = logging.getLogger(__name__)


class Extra(NamedTuple):
    """The results of one of the user's analyses, over all runs."""

    table: pd.DataFrame
    """The rows of all runs. The first columns are the run's name, arm, seed, step and status."""
    figures: dict[str, Figure]
    """The figure of each run that returned one, by the name of the run."""
    failures: dict[str, str]
    """The error message of each run that failed, by the name of the run."""

    def document(self) -> Document:
        rows = json.loads(
            self.table.to_json(orient="records", default_handler=str, double_precision=15)
        )
        content = {"rows": rows, "failures": self.failures}
        return Document(content, self.table.copy, lambda: next(iter(self.figures.values()), None))


def extras_of(arms: Sequence[ArmAnalysis]) -> dict[str, Extra]:
    """Return the results of each of the user's analyses, by its name."""
    runs = [run for arm in arms for run in arm.runs]
    extras = {}
    # A reused figure, such as that of plt.gcf(), would show the last run under every run's name.
    figure_uses = Counter(
        id(value) for run in runs for value in run.extras.values() if isinstance(value, Figure)
    )
    for name in runs[0].extras if runs else ():
        tables = []
        for run in runs:
            if isinstance(table := run.extras[name], pd.DataFrame):
                identity = {
                    f"run_{key}" if key in table else key: value
                    for key, value in run.identity.items()
                }
                tables.append(table.assign(**identity)[[*identity, *table]])
        results: dict[str, Any] = {run.name: run.extras[name] for run in runs}
        if reused := [run for run, value in results.items() if figure_uses[id(value)] > 1]:
            logger.warning("%s failed: %s", name, _REUSED_FIGURE_MESSAGE)
            results |= dict.fromkeys(reused, _REUSED_FIGURE_MESSAGE)
        figures = {run: value for run, value in results.items() if isinstance(value, Figure)}
        failures = {run: value for run, value in results.items() if isinstance(value, str)}
        stacked = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        extras[name] = Extra(stacked, figures, failures)
    return extras
