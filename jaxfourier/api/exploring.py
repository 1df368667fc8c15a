"""The function that makes the explorer, an interactive page about the models at a source."""

import os
from collections.abc import Mapping, Sequence

from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.table import Request
from jaxfourier.analyses.core.task_choice import TaskChoice
from jaxfourier.api.loading import loaders_of, revision_loaders, revision_name
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, listed
from jaxfourier.inference.subject import Subject
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.report.explorer.page import PAGE_NAME, Explorer, checked_page_path
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.storage import PathLike
from jaxfourier.studies.exploring.exploration import ANALYSES, explore_each
from jaxfourier.studies.exploring.limits import MAX_OWN_PROMPTS
from jaxfourier.studies.revisions import RevisionChoice, revisions_in
from jaxfourier.tasks.files.sources import ProblemSource


@explaining_lack_of_memory()
@outside_users_mesh()
def explore(
    source: PathLike | Subject,
    out: PathLike | None = None,
    *,
    prompt: str | Sequence[str] | None = None,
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
    place: int | None = None,
    problems: ProblemSource = None,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
) -> Explorer:
    """Make an interactive page about the models at a source.

    The page shows how waves add up to the answer, the spectra of the modules, the attention heads,
    the top neurons, and how a run's features appear in training. It is one file, which needs no
    server and no network. It holds up to 12 models, and says what it leaves out.

    Args:
        source: A `Subject`, or anything that `load` takes.
        out: A file to write the page to, whose name ends in .html. An earlier explorer is replaced,
            but no other file is. By default, nothing is written.
        prompt: A prompt of your own, or a list of up to 12, to put before the example problems.
        unembedding, basis, task, split, limit, head, shots, place: As in `analyze`.
        problems, columns, classes: As in `analyze`.
        arm, seed, dtype: As in `load`, but several runs may match.
        step: In a run folder, the step of a saved checkpoint. By default, the last. The training
            view ends at this step.
        revision: As in `load`, or a list of revisions, each of which becomes a model on the page.

    Returns:
        The page as an `Explorer`. A notebook shows it, and its `save` method writes it to a file.

    Raises:
        InputError: If an argument is invalid, no model at `source` can be analysed, or `out` holds
            anything other than an explorer. For models of modular arithmetic, use `circuit`.
        StorageError: If writing the file fails.

    >>> explore(subject, prompt="Calculate 2 + 3.", limit=32).models
    ['scratch/seed-0']
    """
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
    # The explorer makes smaller maps of its own.
    request = Request(ANALYSES, prompts, unembedding=unembedding, basis=basis, neuron_maps=False)
    own_prompts = [] if prompt is None else listed(prompt)
    if len(own_prompts) > MAX_OWN_PROMPTS:
        raise InputError(
            f"There are {len(own_prompts):,} prompts; the limit is {MAX_OWN_PROMPTS}. To analyse "
            "more, give them as --problems."
        )
    if out is not None:
        checked_page_path(out)

    revisions = revisions_in(revision)
    selection = Selection(arm, seed, step, next(iter(revisions), None), dtype)
    title = source.name if isinstance(source, Subject) else os.fspath(source)
    if len(revisions) > 1:
        names = [revision_name(title, name) for name in revisions]
        loaders = dict(zip(names, revision_loaders(source, selection, revisions), strict=True))
    else:
        loaders = loaders_of(source, selection)
    folder_and_runs = None if isinstance(source, Subject) else find_runs(source, selection)
    folder = folder_and_runs[0] if folder_and_runs else None

    is_as_in_report = all(option is None for option in (task, limit, head, place, problems))
    is_as_in_report &= (split, shots, unembedding, basis) == ("test", 0, "raw", "default")
    exploration = explore_each(loaders, request, own_prompts, folder, is_as_in_report)
    explorer = Explorer(title, exploration)
    if out is not None:
        explorer.save(out)
    return explorer


def default_page(source: str) -> str:
    """Return the file that the command writes without --out: in a run folder, or else here."""
    return os.path.join(source, PAGE_NAME) if RunFolder(source).exists else PAGE_NAME
