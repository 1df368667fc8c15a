"""Load models from any source."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from jaxfourier.devices import prepare_jax
from jaxfourier.errors import InputError, require_choice
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.grokking.weights_file import is_weights_file, read_weights_file
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.hf.repository import Repository
from jaxfourier.runs.lineage.leaks import ancestors_of_export
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.storage import PathLike, locate
from jaxfourier.tasks.tokenizer import Tokenizer

DTYPES = ("float32", "bfloat16", "float16")


@explaining_lack_of_memory()
def load(
    source: PathLike,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    *,
    revision: str | None = None,
    dtype: str = "float32",
    attention_rate: float | None = None,
    activation: str | None = None,
) -> Subject:
    """Load one model from a run folder, an ARM/seed-N, the hub, a model folder or a weights file.

    In a run folder, `arm` and `seed` must leave one run, and `step` is a saved step, by default
    the last. A Hugging Face `source` takes a `revision`, and is held in `dtype`. A folder's
    revisions are the model folders in it. The weights file of a one-layer model does not tell its
    `attention_rate` and `activation`, which by default are 1 and "relu".

    >>> load("runs/smoke", arm="scratch", seed=0).name
    'scratch/seed-0'
    """
    selection = Selection(arm, seed, step, revision, dtype, attention_rate, activation)
    loaders = loaders_of(source, selection, needs_numbers=False)
    if len(loaders) > 1:
        names = ", ".join(loaders)
        raise InputError(f"Several runs match in {source}: {names}. Choose one by arm and seed.")
    model = loaders.popitem()[1]()
    model.warn_unless_finished()
    return Subject(model)


def loaders_of(
    source: PathLike | Subject, selection: Selection, needs_numbers: bool = True
) -> dict[str, Callable[[], Model]]:
    """One for every model that a source names, so that only one need be in memory."""
    if isinstance(source, Subject):
        if selection != Selection():
            raise InputError(
                "A Subject is loaded already. Give arm, seed, step and the like to load."
            )
        return {source.name: partial(model_of, source)}
    prepare_jax()
    require_choice("dtype", selection.dtype, DTYPES)
    is_shaped = (selection.attention_rate, selection.activation) != (None, None)
    if is_shaped and not is_weights_file(locate(source)):
        raise InputError(f"{source} is no weights file, so it knows its attention and activation.")
    if not (found := find_runs(source, selection)):
        return {os.fspath(source): partial(_pretrained, source, selection, needs_numbers)}
    if selection.dtype != "float32":
        raise InputError(f"{source} is a run folder, and only Hugging Face models take a dtype.")
    return {run.name: partial(load_model, found[0], run, selection.step) for run in found[1]}


def revision_loaders(
    source: PathLike | Subject, selection: Selection, revisions: Sequence[str]
) -> list[Callable[[], Model]]:
    def load_one(revision: str) -> Model:
        [loader] = loaders_of(source, selection._replace(revision=revision)).values()
        model = loader()
        model.name = revision_name(model.name, revision)
        return model

    require_revisions(source, selection, revisions)
    return [partial(load_one, revision) for revision in revisions]


def require_revisions(
    source: PathLike | Subject, selection: Selection, revisions: Sequence[str]
) -> None:
    """A mistyped one is refused before any weights are read."""
    for revision in revisions:
        loaders_of(source, selection._replace(revision=revision))
        assert not isinstance(source, Subject)
        Repository(os.fspath(source), revision).config()


def revision_name(model: str, revision: str) -> str:
    return f"{model}@{revision}"


def is_hugging_face(source: PathLike, step: int | None, revision: str | None) -> bool:
    is_run = find_runs(source, Selection(step=step, revision=revision)) is not None
    return not is_run and not is_weights_file(locate(source))


def _pretrained(source: PathLike, selection: Selection, needs_numbers: bool) -> Model:
    if is_weights_file(locate(source)):
        if selection.revision or selection.dtype != "float32":
            raise InputError(f"{source} is a weights file, so it takes no revision or dtype.")
        config, weights = read_weights_file(
            locate(source), selection.attention_rate, selection.activation
        )
        name, modulus = os.fspath(source), config.vocabulary - 1
        tokenizer = partial(Tokenizer.modular, name, modulus)
        return Model(name, config, weights, tokenizer, modulus=modulus)
    stored = Pretrained(os.fspath(source), selection.revision)
    if needs_numbers:
        _ = stored.tokenizer.number_ids  # Refused before gigabytes are downloaded.
    return Model(
        stored.name,
        stored.config,
        stored.stream(selection.dtype),
        lambda: stored.tokenizer,
        start=stored.start,
        hub_commit=stored.hub_commit,
        ancestors=ancestors_of_export(stored),
        dropout=stored.dropout,
        dtype=selection.dtype,
    )
