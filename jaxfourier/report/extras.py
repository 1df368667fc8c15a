"""How a user's own analyses are shown: their tables stacked over the runs, or their figures."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from jaxfourier.report.data.document import Document
from jaxfourier.studies.pooling import ArmAnalysis

_REUSED = "it returned a Figure that was drawn on again. Make a new one in each call."

logger = logging.getLogger(__name__)


class Extra(NamedTuple):
    table: pd.DataFrame
    """Each run's rows, after its name, arm, seed and step."""
    figures: dict[str, Figure]
    failures: dict[str, str]
    """Both by the run's name."""

    def document(self) -> Document:
        rows = json.loads(
            self.table.to_json(orient="records", default_handler=str, double_precision=15)
        )
        content = {"rows": rows, "failures": self.failures}
        return Document(content, self.table.copy, lambda: next(iter(self.figures.values()), None))


def extras_of(arms: Sequence[ArmAnalysis]) -> dict[str, Extra]:
    runs, extras = [run for arm in arms for run in arm.runs], {}
    # As from plt.gcf(). It would show the last run under every run's name.
    uses = Counter(id(it) for run in runs for it in run.extras.values() if isinstance(it, Figure))
    for name in runs[0].extras if runs else ():
        tables = []
        for run in runs:
            if isinstance(table := run.extras[name], pd.DataFrame):
                lead = {
                    f"run_{key}" if key in table else key: it for key, it in run.identity.items()
                }
                tables.append(table.assign(**lead)[[*lead, *table]])
        results: dict[str, Any] = {run.name: run.extras[name] for run in runs}
        if reused := [run for run, it in results.items() if uses[id(it)] > 1]:
            logger.warning("%s failed: %s", name, _REUSED)
            results |= dict.fromkeys(reused, _REUSED)
        figures = {run: it for run, it in results.items() if isinstance(it, Figure)}
        failures = {run: it for run, it in results.items() if isinstance(it, str)}
        stacked = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        extras[name] = Extra(stacked, figures, failures)
    return extras
