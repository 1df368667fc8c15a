"""The comparison of the number embeddings of several models."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.spectral.embedding_spectra import (
    EmbeddingSpectra,
    embedding_spectra,
    model_spectra,
    token_spectra,
)
from jaxfourier.api.loading import is_hugging_face, loaders_of, require_revisions, revision_name
from jaxfourier.devices import outside_users_mesh, prepare_jax
from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.hf.token_embedding import number_rows, token_rows
from jaxfourier.report.data.document import Document
from jaxfourier.report.figures.embeddings_figure import draw_compared
from jaxfourier.report.figures.style import captioned, figure_folder, save_figure
from jaxfourier.report.revisions import CAPTION, REVISIONS, draw_revisions
from jaxfourier.runs.sources import Selection
from jaxfourier.storage import PathLike, write_json
from jaxfourier.studies.analysing import analyse_each
from jaxfourier.studies.revisions import Revision, RevisionChoice, over_revisions, revisions_in
from jaxfourier.tasks.answer_formats import single_tokens
from jaxfourier.tasks.files.columns import checked_labels

MAX_MODELS_IN_FIGURE = 100

logger = logging.getLogger(__name__)


@explaining_lack_of_memory()
@outside_users_mesh()
def embeddings(
    *sources: PathLike | Subject,
    step: int | None = None,
    revision: RevisionChoice = None,
    out: PathLike | None = None,
    pdf: bool = False,
    tokens: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Compute the Fourier spectra of the number embeddings of one or more models.

    Args:
        sources: A `Subject`, or anything that `load` takes. A run folder stands for all its runs.
        step: As in `load`.
        revision: As in `load`, or a list of revisions of one model to compare.
        out: A folder to write embeddings.json, embeddings.png and embeddings.svg into. With several
            revisions, it also gets revisions.png. By default, nothing is written.
        pdf: Whether to save the figures as PDF too. This needs `out`.
        tokens: Any ordered tokens, such as the weekdays, to take in place of the numbers. The
            transform covers all of them, and each period is tested against shuffled orders.

    Returns:
        A dictionary whose "models" have an entry for each model, with its "name" and the fields of
        the record `Spectrum`. With several revisions, the entry "revisions" shows at which of them
        the Fourier features appear. Its `to_frame()` method gives a table, and `plot` draws it.

    Raises:
        InputError: If no source is given, a source cannot be read, or several revisions are given
            with several sources.

    >>> embeddings("runs/smoke/scratch/seed-0")["models"][0]["count"]
    1000
    """
    prepare_jax()
    if not sources:
        raise InputError("Name at least one model or run folder.")
    folder = figure_folder(out, pdf)
    revisions = revisions_in(revision)
    if len(revisions) > 1 and len(sources) > 1:
        raise InputError("Several revisions are for one model. Give each model its own command.")
    labels = None if tokens is None else checked_labels("tokens", tokens)
    models = [each for source in sources for each in _spectra_at(source, step, revisions, labels)]
    document: dict[str, Any] = {
        "models": [
            {"name": model.name, **asdict(model.bare), "spaced": asdict(model)["spaced"]}
            for model in models
        ]
    }
    drawn = models[:MAX_MODELS_IN_FIGURE]
    draw: Callable[[], Figure | None] = partial(draw_compared, drawn)
    if len(revisions) > 1:
        comparison = over_revisions(list(map(Revision, revisions, models)))
        document[REVISIONS] = asdict(comparison)
        draw = partial(draw_revisions, comparison)
    if folder is not None:
        if len(drawn) < len(models):
            logger.warning("The figure shows the first %d models; the JSON has all.", len(drawn))
        write_json(folder / "embeddings.json", document)
        save_figure(draw_compared(drawn), folder, "embeddings", pdf)
        if len(revisions) > 1 and (figure := draw()):
            save_figure(captioned(figure, CAPTION), folder, REVISIONS, pdf)
    return Document(document, partial(_table, models), draw)


def _table(models: list[EmbeddingSpectra]) -> pd.DataFrame:
    return pd.concat(
        [model.to_frame().assign(name=model.name) for model in models], ignore_index=True
    )


def _spectra_at(
    source: PathLike | Subject, step: int | None, revisions: list[str], tokens: Sequence[str] | None
) -> list[EmbeddingSpectra]:
    revision = next(iter(revisions), None)
    if len(revisions) > 1 and not isinstance(source, Subject):
        require_revisions(source, Selection(step=step), revisions)
        name = os.fspath(source)
        progress = Progress(f"Revisions of {name}", len(revisions))
        spectra = []
        for each in revisions:
            spectra.append(_stored_spectra(revision_name(name, each), name, each, tokens))
            progress.advance(1)
        return spectra
    if is_hugging_face(source, step, revision):
        return [_stored_spectra(os.fspath(source), os.fspath(source), revision, tokens)]
    loaders = loaders_of(source, Selection(step=step, revision=revision)).values()
    return analyse_each(loaders, partial(_loaded_spectra, tokens))[0]


def _stored_spectra(
    label: str, name: str, revision: str | None, tokens: Sequence[str] | None
) -> EmbeddingSpectra:
    """Return the spectra of a Hugging Face model, of which only the embedding is read."""
    if tokens is None:
        return embedding_spectra(label, *number_rows(name, revision))
    [rows] = token_rows(
        name, revision, lambda tokenizer: [single_tokens(tokenizer, tokens, "text")]
    )
    return token_spectra(label, rows, tokens)


def _loaded_spectra(tokens: Sequence[str] | None, model: Model) -> EmbeddingSpectra:
    if tokens is None:
        return model_spectra(model.require_number_line())
    rows = model.token_embedding(single_tokens(model.tokenizer, tokens, "text"))
    return token_spectra(model.name, rows, tokens)
