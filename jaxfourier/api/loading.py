"""Load models from any source."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from jaxfourier.devices import prepare_jax
from jaxfourier.errors import InputError, Unanalysable, require_choice
from jaxfourier.files import PathLike, locate
from jaxfourier.models.grokking import is_weights_file, read_weights_file
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.model import Model
from jaxfourier.models.subject import Subject, model_of
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Run
from jaxfourier.runs.sources import find_runs
from jaxfourier.tasks.tokenizer import Tokenizer

DTYPES = ("float32", "bfloat16", "float16")
_REASONS_SHOWN = 10

Loader = Callable[[], Model]

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


def load(
    source: PathLike,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    *,
    revision: str | None = None,
    dtype: str = "float32",
) -> Subject:
    """Load one model from a run folder, an ARM/seed-N, the hub, a model folder or a weights file.

    `arm` and `seed` must leave one run. `step` is a saved step, and the last by default.
    """
    found = _find(source, arm, seed, step, revision, dtype)
    if found is None:
        return Subject(_pretrained(source, revision, dtype))
    folder, runs = found
    if len(runs) > 1:
        names = ", ".join(run.name for run in runs)
        raise InputError(f"Several runs match in {source}: {names}. Choose one by arm and seed.")
    return Subject(load_model(folder, runs[0], step))


def loaders_of(
    source: PathLike | Subject,
    arm: str | None,
    seed: int | None,
    step: int | None,
    revision: str | None,
    dtype: str,
) -> Iterator[Loader]:
    """One for every model that a source names, so that only one need be in memory."""
    if isinstance(source, Subject):
        if (arm, seed, step, revision, dtype) != (None, None, None, None, "float32"):
            raise InputError(
                "A Subject is loaded already. Give arm, seed, step and the like to load."
            )
        yield partial(model_of, source)
    elif found := _find(source, arm, seed, step, revision, dtype):
        folder, runs = found
        yield from (partial(load_model, folder, run, step) for run in runs)
    else:
        yield partial(_pretrained, source, revision, dtype, needs_numbers=True)


def is_hugging_face(source: PathLike, step: int | None, revision: str | None) -> bool:
    is_run = find_runs(source, step=step, revision=revision) is not None
    return not is_run and not is_weights_file(locate(source))


def analyse_each(
    loaders: Iterable[Loader], analyse: Callable[[Model], _Result]
) -> tuple[list[_Result], list[str]]:
    """The results, and why any model was left out. That is an error only if all were."""
    results, reasons = [], []
    for load_one in loaders:
        model = None  # Freed before the next one is loaded.
        try:
            model = load_one()
            results.append(analyse(model))
        except InputError as error:
            if model is not None and not isinstance(error, Unanalysable):
                raise  # The request is at fault, and would be for every model.
            reasons.append(str(error))
    if not results:
        raise InputError("\n".join(list(dict.fromkeys(reasons))[:_REASONS_SHOWN]))
    for reason in reasons:
        logger.warning("Left out: %s", reason)
    return results, reasons


def _find(
    source: PathLike,
    arm: str | None,
    seed: int | None,
    step: int | None,
    revision: str | None,
    dtype: str,
) -> tuple[RunFolder, list[Run]] | None:
    prepare_jax()
    require_choice("dtype", dtype, DTYPES)
    found = find_runs(source, arm, seed, step, revision)
    if found and dtype != "float32":
        raise InputError(f"{source} is a run folder, and only Hugging Face models take a dtype.")
    return found


def _pretrained(
    source: PathLike, revision: str | None, dtype: str, needs_numbers: bool = False
) -> Model:
    if is_weights_file(locate(source)):
        if (revision, dtype) != (None, "float32"):
            raise InputError(f"{source} is a weights file, so it takes no revision or dtype.")
        config, weights = read_weights_file(locate(source))
        name, modulus = os.fspath(source), config.vocabulary - 1
        return Model(
            name, config, weights, partial(Tokenizer.modular, name, modulus), modulus=modulus
        )
    stored = Pretrained(os.fspath(source), revision)
    if needs_numbers:
        _ = stored.tokenizer.number_ids  # Refused before gigabytes are downloaded.
    return Model(
        stored.name,
        stored.config,
        stored.stream(dtype),
        lambda: stored.tokenizer,
        start=stored.start,
    )
