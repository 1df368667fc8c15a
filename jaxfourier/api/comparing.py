"""The comparison of the arms of several studies."""

import logging
from dataclasses import replace
from typing import Any

from jaxfourier.api.tables import named_folders
from jaxfourier.errors import InputError
from jaxfourier.report.comparison import comparison_document, write_comparison
from jaxfourier.report.figures.style import figure_folder
from jaxfourier.runs.migrations import PARTIAL_EDITS
from jaxfourier.storage import PathLike
from jaxfourier.studies.study_results import study_results

logger = logging.getLogger(__name__)


def compare(*folders: PathLike, out: PathLike | None = None, pdf: bool = False) -> dict[str, Any]:
    """Compare the arms of several run folders with the first of those arms.

    Args:
        folders: One or more run folders.
        out: A folder to write compare.json, compare.csv and two figures into. The figures are saved
            as PNG and SVG. By default, nothing is written.
        pdf: Whether to save the figures as PDF too. This needs `out`.

    Returns:
        A dictionary whose "arms" have an entry for each arm, with its "study", its "arm", its
        scores and its differences from the first arm. Its `to_frame()` method gives a table, and
        `plot` draws it.

    Raises:
        InputError: If no folder is given, one is not a run folder, or no arm has started training.

    >>> compare("runs/smoke", "runs/grokking")["arms"][0]["study"]
    'smoke'
    """
    out_folder = figure_folder(out, pdf)
    names, arms = [], []
    for study, folder in named_folders(folders).items():
        for arm in study_results(folder).arms:
            for seed in (seed for seed in arm.seeds if seed.summary.status == "damaged"):
                logger.warning("Left out: %s", seed.summary.error)
            if arm.has_partial_edits:
                logger.warning(
                    "An earlier version began %s/%s, so its %s", study, arm.name, PARTIAL_EDITS
                )
            names.append({"study": study, "arm": arm.name})
            arms.append(replace(arm, name=f"{study}/{arm.name}"))
    if not arms:
        raise InputError("No arm of these folders has started. Run the sweep first.")
    document = comparison_document(names, arms)
    if out_folder is not None:
        write_comparison(out_folder, document, arms, pdf)
    return document
