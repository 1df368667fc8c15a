"""Runs a user's own analyses. If one fails, the rest of the report is not affected."""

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

# The names of other files of a report start with these words.
_RESERVED_NAMES = ("accuracy", "claims", "contrasts", "dynamics", "grid", "revisions", "notes")

logger = logging.getLogger(__name__)


def checked_extras(extra: Extras | None) -> Extras:
    """Check the argument `extra` and return it. None becomes an empty mapping.

    Raises:
        InputError: If it is not a mapping to functions, or if a name is not a valid file name or
            could clash with the files of another result.
    """
    if not isinstance(extra := extra or {}, Mapping) or not all(map(callable, extra.values())):
        raise InputError('extra maps names to functions of a Subject, as in {"mine": function}.')
    for name in extra:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
            raise InputError(
                f"The name {name!r:.80} in extra cannot name a file. Use up to 64 letters, digits, "
                "'-' and '_', and start with a letter."
            )
        taken_names = (
            *ANALYSES,
            *_RESERVED_NAMES,
            *(other.lower() for other in extra if other != name),
        )
        if any(f"{name.lower()}-".startswith(f"{other}-") for other in taken_names):
            raise InputError(f"The name {name!r} in extra is too like another result's. Rename it.")
    return extra


def with_extras(found: RunAnalysis, model: Model, extra: Extras) -> RunAnalysis:
    """Run the user's analyses on the model, and return `found` with their results added."""
    return replace(found, extras={name: _run_extra(name, extra[name], model) for name in extra})


def _run_extra(name: str, analyse: Callable[[Subject], Any], model: Model) -> Any:
    """Return the analysis's table or figure, or the error message if it fails."""
    try:
        result = analyse(Subject(model))
        is_table = isinstance(result, pd.DataFrame)  # A column could be named "to_frame".
        result = result.to_frame() if hasattr(result, "to_frame") and not is_table else result
        if not isinstance(result, pd.DataFrame | Figure):
            raise TypeError(f"it returned {result!r:.80}, and not a DataFrame or a Figure")
        return result if isinstance(result, Figure) else _flatten_table(result)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        logger.warning("%s failed on %s: %s", name, model.name, reason, exc_info=True)
        return reason


def _flatten_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with flat column names, and with its index moved into the columns.

    An index that only numbers the rows is dropped.
    """
    has_default_index = table.index.names == [None] and table.index.equals(
        pd.RangeIndex(len(table))
    )
    levels = [f"by_{level}" if level in table else level for level in table.index.names]
    table = table.rename_axis(levels)
    table = table.reset_index(drop=has_default_index).rename(columns=str)
    table.columns = [name if isinstance(name, str) else "_".join(name) for name in table.columns]
    if not table.columns.is_unique:
        raise ValueError("two of its columns have one name")
    return table
