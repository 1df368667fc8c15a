"""The export of a model as a Hugging Face folder."""

import logging
import os
from typing import Any

from jaxfourier import storage
from jaxfourier.api.loading import DTYPES, is_hugging_face, load, loaders_of
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, require_choice
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.resolving import tokenizer_files
from jaxfourier.runs.exporting import exported_files
from jaxfourier.runs.sources import Selection
from jaxfourier.storage import PathLike

logger = logging.getLogger(__name__)


@explaining_lack_of_memory()
@outside_users_mesh()
def export(
    source: PathLike | Subject,
    out: PathLike,
    *,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
) -> dict[str, Any]:
    """Write one model as a Hugging Face folder.

    Args:
        source: A `Subject`, or anything that `load` takes.
        out: The folder to write. It must be new or empty.
        arm, seed, step, revision: As in `load`.
        dtype: The type of the written weights: "float32", "bfloat16" or "float16".

    Returns:
        A dictionary with the model's "name", the folder as "out", and the sorted names of the
        written "files". Its "step" and "head" are those of the model's training, or None if they
        are not known.

    Raises:
        InputError: If `out` is not empty, an argument is invalid, or the model cannot be loaded or
            has no Hugging Face form.

    >>> export("runs/smoke/scratch/seed-0", "my-model")["files"][0]
    'config.json'
    """
    require_choice("dtype", dtype, DTYPES)
    folder = storage.locate(out)
    if storage.names_in(folder) or (not storage.is_remote(folder) and folder.is_file()):
        raise InputError(f"{out} is not empty. Choose a new or empty folder with --out.")
    storage.require_writable(folder)

    copied_files = {}
    load_dtype = "float32"
    if is_hugging_face(source, step, revision):
        repository = Repository(os.fspath(source), revision)
        load_dtype = dtype
        repository.config()
        files = tokenizer_files(repository).items()  # These are copied unchanged.
        copied_files = {name: storage.read_bytes(path) for name, path in files}
    if isinstance(source, Subject):
        model = loaders_of(source, Selection(arm, seed, step, revision))[source.name]()
    else:
        model = model_of(load(source, arm, seed, step, revision=revision, dtype=load_dtype))

    written: list[str] = []
    try:
        for name, content in exported_files(model, dtype, copied_files):
            logger.info("Writing %s.", name)
            written.append(name)
            storage.write_file(folder / name, content)
    except BaseException:  # Clean up, or the same command would refuse the folder next time.
        for name in written:
            storage.remove(folder / name)
        raise
    if not storage.is_remote(folder):
        _check_tokenizer(model, str(folder))
    if model.config.attention_rate != 1:
        logger.warning("With model.attention_rate, only the answer position's logits carry over.")
    run = model.training
    if run and run.task.reverse_answer:
        logger.warning("%s gives the pieces of an answer from the lowest.", model.name)
    if run and run.head == "numbers" and not model.modulus:
        logger.info(
            '%s was trained with train.head = "numbers". `generate` suppresses the other tokens. '
            "If you read the logits yourself, take the largest among the number tokens.",
            model.name,
        )
    return {
        "name": model.name,
        "step": run.step if run else None,
        "head": run.head if run else None,
        "out": str(folder),
        "files": sorted(written),
    }


def _check_tokenizer(model: Model, folder: str) -> None:
    """Warn if transformers would tokenize the exported model's prompts differently.

    For some families, such as Qwen2, transformers rebuilds any tokenizer by that family's rules.
    """
    prompt = "1 2" if model.modulus else "Total of 15 and 93, or 7+2="
    tokenizers = model.tokenizer, Pretrained(folder).tokenizer
    if len({tuple(tokenizer.encode_piece(prompt)) for tokenizer in tokenizers}) > 1:
        logger.warning(
            "AutoTokenizer reads %s otherwise than %s did. Load its tokenizer.json with "
            "transformers.PreTrainedTokenizerFast.",
            folder,
            model.name,
        )
