"""The loading of models from run folders, Hugging Face and weights files."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeGuard

from jaxfourier.devices import outside_users_mesh, prepare_jax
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
@outside_users_mesh()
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
    """Load one model to study.

    Args:
        source: A run folder, one run's ARM/seed-N folder, the name of a model on the Hugging Face
            hub, a model folder, or the weights file of a one-layer model.
        arm, seed: In a run folder, the run to load. Exactly one run must match.
        step: In a run folder, the step of a saved checkpoint. By default, the last.
        revision: The revision of a Hugging Face model. The revisions of a local folder are the
            model folders inside it.
        dtype: The type in which a Hugging Face model's weights are kept in memory: "float32",
            "bfloat16" or "float16".
        attention_rate, activation: The settings of a one-layer model that its weights file does not
            record. By default, 1 and "relu".

    Returns:
        The model as a `Subject`.

    Raises:
        InputError: If the source cannot be read, no run or several runs match, an argument does not
            apply to this kind of source, or the model does not fit in a device's memory.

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
    """Return a function that loads each model at a source, by the model's name.

    The caller loads the models one at a time, so only one has to be in memory.
    """
    if isinstance(source, Subject):
        if selection != Selection():
            raise InputError(
                "A Subject is loaded already. Give arm, seed, step and the like to load."
            )
        return {source.name: partial(model_of, source)}
    prepare_jax()
    require_choice("dtype", selection.dtype, DTYPES)
    sets_architecture = (selection.attention_rate, selection.activation) != (None, None)
    if sets_architecture and not is_weights_file(locate(source)):
        raise InputError(f"{source} is no weights file, so it knows its attention and activation.")
    if not (folder_and_runs := find_runs(source, selection)):
        return {os.fspath(source): partial(_pretrained, source, selection, needs_numbers)}
    if selection.dtype != "float32":
        raise InputError(f"{source} is a run folder, and only Hugging Face models take a dtype.")
    folder, runs = folder_and_runs
    return {run.name: partial(load_model, folder, run, selection.step) for run in runs}


def revision_loaders(
    source: PathLike | Subject, selection: Selection, revisions: Sequence[str]
) -> list[Callable[[], Model]]:
    """Return a function that loads each of these revisions of one model."""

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
    """Check that every revision exists, before any weights are read."""
    for revision in revisions:
        loaders_of(source, selection._replace(revision=revision))
        assert not isinstance(source, Subject)
        Repository(os.fspath(source), revision).config()


def revision_name(model: str, revision: str) -> str:
    return f"{model}@{revision}"


def is_hugging_face(
    source: PathLike | Subject, step: int | None, revision: str | None
) -> TypeGuard[PathLike]:
    """Return whether the source is the name or the folder of a Hugging Face model."""
    if isinstance(source, Subject):
        return False
    is_run = find_runs(source, Selection(step=step, revision=revision)) is not None
    return not is_run and not is_weights_file(locate(source))


def _pretrained(source: PathLike, selection: Selection, needs_numbers: bool) -> Model:
    if is_weights_file(locate(source)):
        if selection.revision or selection.dtype != "float32":
            raise InputError(f"{source} is a weights file, so it takes no revision or dtype.")
        config, weights = read_weights_file(
            locate(source), selection.attention_rate, selection.activation
        )
        name = os.fspath(source)
        modulus = config.vocabulary - 1
        tokenizer = partial(Tokenizer.modular, name, modulus)
        return Model(name, config, weights, tokenizer, modulus=modulus)
    pretrained = Pretrained(os.fspath(source), selection.revision)
    if needs_numbers:
        _ = pretrained.tokenizer.number_ids  # This may raise, so it precedes the large download.
    return Model(
        pretrained.name,
        pretrained.config,
        pretrained.stream(selection.dtype),
        lambda: pretrained.tokenizer,
        start=pretrained.start,
        hub_commit=pretrained.hub_commit,
        ancestors=ancestors_of_export(pretrained),
        dropout=pretrained.dropout,
        dtype=selection.dtype,
    )
