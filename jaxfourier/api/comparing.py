"""Compare the arms of several studies."""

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
    """The arms of the run `folders` side by side, each with its differences from the first.

    With `out`, that folder also gets compare.json, compare.csv and two figures, as PNG and SVG,
    and with `pdf` as PDF.

    >>> compare("runs/smoke", "runs/grokking")["arms"][0]["study"]
    'smoke'
    """
    saved_in = figure_folder(out, pdf)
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
    if saved_in is not None:
        write_comparison(saved_in, document, arms, pdf)
    return document
