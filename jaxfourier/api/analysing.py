"""The functions that analyse, ablate or explain every model at a source, and write a report."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxfourier.analyses.causal.filters import (
    CONTROLS,
    FILTER_SITES,
    FilterSettings,
    Layers,
    WholeNumbers,
    whole_numbers,
)
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.runner import RunAnalysis, analyse_model
from jaxfourier.analyses.core.table import ABLATION, CIRCUIT, Request, analyses_of
from jaxfourier.analyses.core.task_choice import TaskChoice
from jaxfourier.api.loading import loaders_of, revision_loaders, revision_name
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, listed, require_choice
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
from jaxfourier.studies.ablating import ALL_STEPS, ablate_each, checkpoint_loaders
from jaxfourier.studies.analysing import Analyses, Loader, analyse_each, history_of
from jaxfourier.studies.extras import Extras, checked_extras, with_extras
from jaxfourier.studies.pooling import by_arm, notes_of
from jaxfourier.studies.revisions import Revision, RevisionChoice, over_revisions, revisions_in
from jaxfourier.tasks.files.sources import ProblemSource

_KEPT_ROWS_FOLDER = "ablation-rows"


@explaining_lack_of_memory()
@outside_users_mesh()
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
    place: int | None = None,
    problems: ProblemSource = None,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
    variable: str | None = None,
    by: Sequence[str] = (),
) -> dict[str, Any]:
    """Run the analyses on every model at a source.

    Args:
        source: A `Subject`, or anything that `load` takes.
        out: A folder to write report.html, figures/ and results/ into. By default, nothing is
            written.
        only: The names of the analyses to run. By default, all except "patching".
        prompt: The prompt for the analyses that look at a single prompt. By default, 15 + 93 in the
            task's wording.
        unembedding: "raw" for the output layer as it is, or "folded" to include the final norm's
            gain and centring.
        basis: The Fourier basis: "default", which is orthonormal, or "paper".
        task: The task that the prompts come from: a task's name, a study, or a table of task keys.
            By default, the task that the model was trained on, or else addition.
        split: The split that the prompts come from: "train", "validation", "test" or "all". Your
            own problems are all used if they have no splits.
        limit: The greatest number of prompts to take from the split. By default, all.
        head: "numbers" if the model's answer is its likeliest number, or "vocabulary" if it is its
            likeliest token. By default, the one that the model was trained with, or else "numbers".
        shots: The number of few-shot examples before each prompt. They come from the training
            split.
        arm, seed, step, dtype: As in `load`, but several runs may match.
        revision: As in `load`, or a list of revisions to compare.
        extra: Your own analyses, by name. Each is a function that takes a `Subject` and returns a
            DataFrame or a Figure.
        pdf: Whether to save the figures as PDF too. This needs `out`.
        place: If answers have several tokens, the one to analyse. Place 0 is the token with the
            lowest digits, or the first token of a text. By default, patching, the helices and
            steering score the whole answer, and the other analyses take place 0.
        problems: Your own problems, in place of a task: anything that `problems` returns or reads.
        columns, classes: As in `problems`.
        variable: A variable of the problems, for the probes to read in place of the answer.
        by: The variables to group the accuracy by, as in `group_accuracy`.

    Returns:
        A dictionary from each analysis's name to its results, which are a dictionary of JSON
        values. Their `to_frame()` method gives a table, and `plot` draws them. With several
        revisions, the entry "revisions" shows at which of them the Fourier features appear. With
        your own problems, the entry "notes" says what each analysis that was left out needs.

    Raises:
        InputError: If an argument is invalid, no model at `source` can be analysed, or `out` is a
            run folder.

    >>> analyze("runs/smoke", arm="scratch", only=["lens"])["lens"]["arms"][0]["name"]
    'scratch'
    """
    names = _split_at_commas(only) if only else analyses_of("analyze", defaults_only=True)
    for name in names:
        require_choice("analysis", name, analyses_of("analyze"))
    for option, value, name in (("variable", variable, "probes"), ("by", by, "groups")):
        if value and name not in names:
            raise InputError(f"--{option} is for the analysis {name}. Add that to --only.")
    prompts = PromptRequest(
        task=task,
        split=split,
        limit=limit,
        head=head,
        shots=shots,
        place=place,
        problems=problems,
        columns=columns,
        classes=classes,
    )
    request = Request(
        names=names,
        prompts=prompts,
        prompt=prompt,
        unembedding=unembedding,
        basis=basis,
        variable=variable,
        by=_split_at_commas(by),
    )
    page = _page_path(out, "report.html", pdf)
    extra = checked_extras(extra)
    revisions = revisions_in(revision)
    if len(revisions) < 2:
        selection = Selection(arm, seed, step, next(iter(revisions), None), dtype)
        return _run(source, loaders_of(source, selection).values(), request, page, pdf, extra)
    loaders = revision_loaders(source, Selection(arm, seed, step, None, dtype), revisions)
    return _run(source, loaders, request, page, pdf, extra, revisions)


@explaining_lack_of_memory()
@outside_users_mesh()
def ablate(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    bands: Sequence[str] | None = None,
    sites: Sequence[str] = FILTER_SITES,
    layers: Layers = None,
    by_layer: bool = False,
    position: str = "answer",
    tau: WholeNumbers | None = None,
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
    step: WholeNumbers | None = None,
    revision: str | None = None,
    dtype: str = "float32",
    pdf: bool = False,
    place: int = 0,
    problems: ProblemSource = None,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Filter Fourier bands out of the outputs of attention and the MLPs, and measure the effect.

    Each band is removed at each site, for each `tau`, and for every model at `source` at each
    `step`. The table may have up to 50,000 rows.

    Args:
        source: A `Subject`, or anything that `load` takes.
        out: A folder to write ablation.html, figures/ and results/ into. Finished rows are kept
            there too, so the same call resumes a table that was stopped. By default, nothing is
            written.
        bands: The bands to remove. Each is "low", "high", "modular", or a set of periods such as
            "10,5". "each" gives a band for every single component. "keep:BAND" removes everything
            except that band and the constant. By default, "low", "high" and "modular", or with
            classes each of their six longest periods.
        sites: The outputs to filter. Each is "attn", "mlp" or "both". "attn" and "attn_out" are
            both accepted, as are "mlp" and "mlp_out".
        layers: The layers to filter: one layer, a `range`, or the first and the last as in "0-3".
            By default, all.
        by_layer: Whether to filter these layers one at a time.
        position: "answer" to filter only at the last token of each prompt, or "all" to filter at
            every token.
        tau: The first component of the high band, or a list of values to try. By default, the first
            whose period is 10.4 or less.
        controls: The number of control subspaces, of the same rank, that each filter is compared
            with. For a set of periods, they are made of other components that are not peaks, if
            there are enough of those. With classes, they are the same periods of the classes in a
            shuffled order. Otherwise they are random.
        unembedding, basis, task, split, limit, head, shots, pdf, place: As in `analyze`.
        problems, columns, classes: As in `analyze`.
        arm, seed, revision, dtype: As in `load`, but several runs may match.
        step: In a run folder, the step of a saved checkpoint, a list of steps, or "all" for every
            saved one. By default, the last.

    Returns:
        A dictionary of JSON values. Its "rows" have an entry for each model and filter, and each
        model's first entry is the one without a filter. "arms" has the same results over the seeds
        of each arm, at each step, and "scores" says how well each arm does the task at the last of
        these steps. Its `to_frame()` method gives a table, and `plot` draws it.

    Raises:
        InputError: If an argument is invalid, the table is too large, no model at `source` can be
            analysed, or `out` is a run folder.

    >>> [row["band"] for row in ablate(subject, bands=["10,5"], sites=["mlp"])["rows"]]
    ['none', '10,5']
    >>> [row["tau"] for row in ablate(subject, bands=["low"], sites=["mlp"], tau=[3, 5])["rows"]]
    [None, 3, 5]
    """
    filters = FilterSettings(
        bands=None if bands is None else listed(bands),
        sites=_split_at_commas(sites),
        layers=layers,
        by_layer=by_layer,
        position=position,
        tau=tau,
        controls=controls,
    )
    prompts = PromptRequest(
        task=task,
        split=split,
        limit=limit,
        head=head,
        shots=shots,
        place=place,
        problems=problems,
        columns=columns,
        classes=classes,
    )
    request = Request(
        names=[ABLATION], prompts=prompts, unembedding=unembedding, basis=basis, filters=filters
    )
    page = _page_path(out, "ablation.html", pdf)
    loaders = _loaders_by_arm(source, Selection(arm, seed, None, revision, dtype), _steps_in(step))
    runs, left_out = ablate_each(loaders, request, page and page.parent / _KEPT_ROWS_FOLDER)
    return _documents(source, runs, left_out, page, pdf)[ABLATION]


@explaining_lack_of_memory()
@outside_users_mesh()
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
    """Find the circuit with which each model at a source does arithmetic modulo P.

    Args:
        source: A `Subject`, a run folder, or the weights file of a one-layer model.
        out: A folder to write circuit.html, figures/ and results/ into. By default, nothing is
            written.
        progress: Whether to add the progress measures of a run folder's earlier checkpoints.
        arm, seed, step: As in `load`, but several runs may match.
        pdf: As in `analyze`.
        attention_rate, activation: As in `load`.

    Returns:
        A dictionary of JSON values. Its "runs" have the circuit of each model. The "name",
        "accuracy", "loss" and "key_frequencies" of one of them are repeated at the top level. Its
        `to_frame()` method gives a table, and `plot` draws it.

    Raises:
        InputError: If `source` has no model for modular arithmetic, an argument is invalid, or
            `out` is a run folder.

    >>> circuit("runs/grokking", seed=1, progress=False)["runs"][0]["operation"]
    'addition'
    """
    page = _page_path(out, "circuit.html", pdf)
    request = Request(names=[CIRCUIT])
    selection = Selection(arm, seed, step, attention_rate=attention_rate, activation=activation)
    if not isinstance(source, Subject):
        if folder_and_runs := find_runs(source, selection):
            folder, _ = folder_and_runs
            request = Request(names=[CIRCUIT], history=partial(history_of, folder, progress))
        elif not is_weights_file(locate(source)):  # Refused before a language model is downloaded.
            raise InputError(
                f"{source} is neither a run folder nor a weights file. `circuit` reads what "
                "`jaxfourier sweep grokking` writes, or a .safetensors, .pt or .pth file."
            )
    return _run(source, loaders_of(source, selection).values(), request, page, pdf, {})[CIRCUIT]


def _split_at_commas(entries: Sequence[str]) -> list[str]:
    return [word.strip() for entry in listed(entries) for word in str(entry).split(",")]


def _steps_in(step: WholeNumbers | None) -> list[int] | str | None:
    """Return the steps in ascending order, ALL_STEPS, or None for the last step."""
    if step is None:
        return None
    entries = step if isinstance(step, list | tuple) else [step]
    is_all = [isinstance(entry, str) and entry.strip().lower() == ALL_STEPS for entry in entries]
    if entries and all(is_all):
        return ALL_STEPS
    try:
        return whole_numbers("step", step)
    except InputError as error:
        raise InputError(f"{error} For every saved step, give {ALL_STEPS} alone.") from None


def _loaders_by_arm(
    source: PathLike | Subject, selection: Selection, steps: list[int] | str | None
) -> dict[str, list[Loader]]:
    """Return a function that loads each model at a source at each of the steps."""
    # Any step will do to make `loaders_of` refuse a source that has no steps.
    loaders = loaders_of(source, selection._replace(step=None if steps is None else 0))
    if not isinstance(source, Subject) and (folder_and_runs := find_runs(source, selection)):
        return checkpoint_loaders(*folder_and_runs, steps)
    return {name: [loader] for name, loader in loaders.items()}


def _page_path(out: PathLike | None, name: str, pdf: bool) -> Path | None:
    """Return the path of the report's page in `out`, or None if nothing is to be written."""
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
    runs, left_out = analyse_each(
        loaders, lambda model: with_extras(analyse_model(model, request), model, extra)
    )
    return _documents(source, runs, left_out, page, pdf, revisions)


def _documents(
    source: PathLike | Subject,
    runs: Sequence[RunAnalysis],
    left_out: Sequence[str],
    page: Path | None,
    pdf: bool,
    revisions: Sequence[str] = (),
) -> dict[str, Any]:
    """Pool the seeds, write the report if there is a `page`, and return the documents by name."""
    title = source.name if isinstance(source, Subject) else os.fspath(source)
    arms = by_arm(runs)
    revision_of = {revision_name(title, revision): revision for revision in revisions}
    by_revision = [Revision.of(revision_of[run.name], run) for run in runs if revision_of]
    comparison = over_revisions(by_revision) if len(by_revision) > 1 else None
    notes = {"notes": {"notes": texts}} if (texts := notes_of(arms)) else {}
    if page is not None:
        analyses = Analyses(arms, left_out, revisions=comparison)
        return write_report(page, title, analyses, pdf=pdf)[0] | notes
    extra_documents = {name: result.document() for name, result in extras_of(arms).items()}
    documents = documents_of(arms) | extra_documents | notes
    return documents | ({REVISIONS: revisions_document(comparison)} if comparison else {})
