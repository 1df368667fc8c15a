"""A user's own analyses. One that fails costs the report nothing else."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.table import ANALYSES
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject

Extras = Mapping[str, Callable[[Subject], Any]]

# Other files of a report start with these.
_TAKEN = ("accuracy", "claims", "contrasts", "dynamics", "grid", "revisions")

logger = logging.getLogger(__name__)


def checked_extras(extra: Extras | None) -> Extras:
    if not isinstance(extra := extra or {}, Mapping) or not all(map(callable, extra.values())):
        raise InputError('extra maps names to functions of a Subject, as in {"mine": function}.')
    for name in extra:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
            raise InputError(
                f"The name {name!r:.80} in extra cannot name a file. Use up to 64 letters, digits, "
                "'-' and '_', and start with a letter."
            )
        others = (*ANALYSES, *_TAKEN, *(other.lower() for other in extra if other != name))
        if any(f"{name.lower()}-".startswith(f"{other}-") for other in others):
            raise InputError(f"The name {name!r} in extra is too like another result's. Rename it.")
    return extra


def with_extras(found: RunAnalysis, model: Model, extra: Extras) -> RunAnalysis:
    return replace(found, extras={name: _tried(name, extra[name], model) for name in extra})


def _tried(name: str, analyse: Callable[[Subject], Any], model: Model) -> Any:
    try:
        result = analyse(Subject(model))
        is_table = isinstance(result, pd.DataFrame)  # Its columns pass for attributes.
        result = result.to_frame() if hasattr(result, "to_frame") and not is_table else result
        if not isinstance(result, pd.DataFrame | Figure):
            raise TypeError(f"it returned {result!r:.80}, and not a DataFrame or a Figure")
        return result if isinstance(result, Figure) else _flat(result)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        logger.warning("%s failed on %s: %s", name, model.name, reason, exc_info=True)
        return reason


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """With its index among its columns, unless that only counts the rows."""
    only_counts = table.index.names == [None] and table.index.equals(pd.RangeIndex(len(table)))
    table = table.rename_axis([f"by_{it}" if it in table else it for it in table.index.names])
    table = table.reset_index(drop=only_counts).rename(columns=str)
    table.columns = [it if isinstance(it, str) else "_".join(it) for it in table.columns]
    if not table.columns.is_unique:
        raise ValueError("two of its columns have one name")
    return table
