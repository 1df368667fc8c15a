"""Builds the document that compares the arms of several studies, and writes its files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jaxfourier.report.data.document import Document
from jaxfourier.report.data.documents import plain
from jaxfourier.report.data.tables import as_csv, contrasts_table
from jaxfourier.report.figures.selection import file_name, parts_of
from jaxfourier.report.figures.style import save_figure
from jaxfourier.report.figures.training_figures import draw_accuracy, draw_contrasts
from jaxfourier.report.views import ARMS_PER_FIGURE
from jaxfourier.storage import write_file, write_json
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.contrasts import contrast_arms


def comparison_document(names: Sequence[dict[str, str]], arms: Sequence[ArmResults]) -> Document:
    """Return a document with a row for each arm. `names` holds the first fields of each row."""
    score_fields = "finished", "val_accuracy", "leaked_test_prompts", "clean_test_accuracy"
    rows = [
        name
        | {key: plain(getattr(arm, key)) for key in score_fields}
        | plain(contrast)
        | {"distinct_runs": arm.distinct_runs}
        for name, arm, contrast in zip(names, arms, contrast_arms(arms), strict=True)
    ]
    return Document(
        {"arms": rows},
        lambda: contrasts_table(rows).infer_objects(),
        partial(draw_accuracy, arms[:ARMS_PER_FIGURE]),
    )


def write_comparison(
    folder: Path, document: Document, arms: Sequence[ArmResults], pdf: bool
) -> None:
    """Write the comparison to the folder as JSON, CSV and figures."""
    write_json(folder / "compare.json", document)
    write_file(folder / "compare.csv", as_csv(document.to_frame()))
    for part, arm_group in enumerate(parts_of(arms, ARMS_PER_FIGURE)):
        save_figure(draw_accuracy(arm_group), folder, file_name("compare", part), pdf)
    for part, contrasts in enumerate(parts_of(contrast_arms(arms), ARMS_PER_FIGURE)):
        save_figure(draw_contrasts(contrasts), folder, file_name("compare-contrasts", part), pdf)
