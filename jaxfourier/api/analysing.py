"""Analyse, ablate or explain every model at a source, and write a report."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxfourier.analyses.causal.filters import CONTROLS, FILTER_SITES, FilterSettings, Layers
from jaxfourier.analyses.core.eval_set import PromptRequest, TaskChoice
from jaxfourier.analyses.core.runner import examine
from jaxfourier.analyses.core.table import ABLATION, CIRCUIT, Request, analyses_of
from jaxfourier.api.loading import loaders_of, revision_loaders, revision_name
from jaxfourier.errors import InputError, listed, require_choice
from jaxfourier.fourier.bands import NAMED_BANDS
from jaxfourier.inference.subject import Subject
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.grokking.weights_file import is_weights_file
from jaxfourier.report.extras import extras_of
from jaxfourier.report.figures.style import figure_folder
from jaxfourier.report.html.page import write_report
from jaxfourier.report.revisions import REVISIONS, revisions_document
from jaxfourier.report.views import documents_of
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.storage import PathLike, locate
from jaxfourier.studies.analysing import Analyses, Loader, analyse_each, history_of
from jaxfourier.studies.extras import Extras, checked_extras, with_extras
from jaxfourier.studies.pooling import by_arm
from jaxfourier.studies.revisions import Revision, RevisionChoice, over_revisions, revisions_in


@explaining_lack_of_memory()
def analyze(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    only: Sequence[str] | None = None,
    prompt: str | None = None,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: RevisionChoice = None,
    dtype: str = "float32",
    extra: Extras | None = None,
    pdf: bool = False,
    place: int = 0,
) -> dict[str, Any]:
    """Run the analyses on every model at `source`, and return each one's document by its name.

    Args:
        source: A `Subject`, or anything that `load` takes.
        out: A folder for report.html, figures/ and results/.
        only: The analyses' names. By default, all but "patching".
        prompt: The one prompt to take apart. By default, 15 + 93 in the task's wording.
        unembedding: "raw", or "folded" with the final norm.
        basis: "default", which is orthonormal, or "paper".
        task: A task's name, a study, or a table of task keys. By default the run's, or addition.
        split, limit: "train", "validation" or "test", and the most prompts to take from it.
        head: "numbers" or "vocabulary". By default the run's, or "numbers".
        shots: How many solved training examples stand before each prompt.
        arm, seed, step, dtype: As in `load`, but several runs may match.
        revision: As in `load`, or a list. Then "revisions" tells when the features appear.
        extra: Your own analyses by name. Each takes a `Subject`, and gives a DataFrame or a Figure.
        pdf: Whether the figures are saved as PDF too.
        place: Which token of an answer of several is analysed, from 0 for the lowest.

    >>> analyze("runs/smoke", arm="scratch", only=["lens"])["lens"]["arms"][0]["name"]
    'scratch'
    """
    names = _words(only) if only else analyses_of("analyze", defaults_only=True)
    for name in names:
        require_choice("analysis", name, analyses_of("analyze"))
    prompts = PromptRequest(task, split, limit, head, shots, place)
    request = Request(names, prompts, prompt, unembedding, basis)
    page, extra, revisions = (
        _page(out, "report.html", pdf),
        checked_extras(extra),
        revisions_in(revision),
    )
    if len(revisions) < 2:
        selection = Selection(arm, seed, step, next(iter(revisions), None), dtype)
        return _run(source, loaders_of(source, selection).values(), request, page, pdf, extra)
    loaders = revision_loaders(source, Selection(arm, seed, step, None, dtype), revisions)
    return _run(source, loaders, request, page, pdf, extra, revisions)


@explaining_lack_of_memory()
def ablate(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    bands: Sequence[str] = NAMED_BANDS,
    sites: Sequence[str] = FILTER_SITES,
    layers: Layers = None,
    by_layer: bool = False,
    position: str = "answer",
    tau: int | None = None,
    controls: int = CONTROLS,
    unembedding: str = "raw",
    basis: str = "default",
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    head: str | None = None,
    shots: int = 0,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
    pdf: bool = False,
    place: int = 0,
) -> dict[str, Any]:
    """Filter each band out of each site of every model at `source`, and return the table.

    Args:
        out: A folder for ablation.html, figures/ and results/.
        bands: "low", "high", "modular", or periods such as "10,5". "keep:BAND" removes all else.
        sites: "attn", "mlp" or "both".
        layers, by_layer: One layer or a range, by default all; and whether to take one at a time.
        position: "answer" or "all".
        tau: The high band's first component. By default, that of period 10.4.
        controls: How many subspaces of the same rank each row is compared with. For a set of
            periods they are off-peak components, and for other bands they are random.
        unembedding, basis, task, split, limit, head, shots, pdf, place: As in `analyze`.
        arm, seed, step, revision, dtype: As in `load`, but several runs may match.

    >>> [row["band"] for row in ablate(subject, bands=["10,5"], sites=["mlp"])["rows"]]
    ['none', '10,5']
    """
    filters = FilterSettings(
        listed(bands), _words(sites), layers, by_layer, position, tau, controls
    )
    prompts = PromptRequest(task, split, limit, head, shots, place)
    request = Request([ABLATION], prompts, None, unembedding, basis, filters)
    page = _page(out, "ablation.html", pdf)
    loaders = loaders_of(source, Selection(arm, seed, step, revision, dtype)).values()
    return _run(source, loaders, request, page, pdf, {})[ABLATION]


@explaining_lack_of_memory()
def circuit(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    progress: bool = True,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    pdf: bool = False,
    attention_rate: float | None = None,
    activation: str | None = None,
) -> dict[str, Any]:
    """Explain how each model at `source` computes modulo P, and return the document.

    `progress` adds the progress measures of a run folder's earlier checkpoints. With `out`, that
    folder also gets circuit.html, figures/ and results/; `pdf` is as in `analyze`. `arm`, `seed`
    and `step` choose runs. `attention_rate` and `activation` are as in `load`.

    >>> circuit("runs/grokking", seed=1, progress=False)["runs"][0]["operation"]
    'addition'
    """
    page, request = _page(out, "circuit.html", pdf), Request([CIRCUIT])
    selection = Selection(arm, seed, step, attention_rate=attention_rate, activation=activation)
    if not isinstance(source, Subject):
        if found := find_runs(source, selection):
            request = Request([CIRCUIT], history=partial(history_of, found[0], progress))
        elif not is_weights_file(locate(source)):  # Refused before a language model is downloaded.
            raise InputError(
                f"{source} is neither a run folder nor a weights file. `circuit` reads what "
                "`jaxfourier sweep grokking` writes, or a .safetensors, .pt or .pth file."
            )
    return _run(source, loaders_of(source, selection).values(), request, page, pdf, {})[CIRCUIT]


def _words(given: Sequence[str]) -> list[str]:
    return [word.strip() for each in listed(given) for word in str(each).split(",")]


def _page(out: PathLike | None, name: str, pdf: bool) -> Path | None:
    if (folder := figure_folder(out, pdf)) is None:
        return None
    if RunFolder(folder).exists:
        raise InputError(
            f"{out} is a run folder, and its own report would be overwritten. "
            f"Choose another with --out, such as {folder / 'analysis'}."
        )
    return folder / name


def _run(
    source: PathLike | Subject,
    loaders: Iterable[Loader],
    request: Request,
    page: Path | None,
    pdf: bool,
    extra: Extras,
    revisions: Sequence[str] = (),
) -> dict[str, Any]:
    title = source.name if isinstance(source, Subject) else os.fspath(source)
    runs, left_out = analyse_each(
        loaders, lambda model: with_extras(examine(model, request), model, extra)
    )
    arms, named = by_arm(runs), {revision_name(title, each): each for each in revisions}
    several = [Revision.of(named[run.name], run) for run in runs if named]
    over = over_revisions(several) if len(several) > 1 else None
    if page is not None:
        return write_report(page, title, Analyses(arms, left_out, revisions=over), pdf=pdf)[0]
    own = {name: it.document() for name, it in extras_of(arms).items()}
    return documents_of(arms) | own | ({REVISIONS: revisions_document(over)} if over else {})
