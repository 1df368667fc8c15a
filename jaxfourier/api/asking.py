"""Collect the answers of a local model or an endpoint in a file."""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxfourier.analyses.progress import Progress
from jaxfourier.analyses.questions import PromptRequest, TaskChoice
from jaxfourier.answers.credentials import Credentials
from jaxfourier.answers.dispatch import dispatch
from jaxfourier.answers.endpoint import Endpoint
from jaxfourier.answers.journal import Journal, journal_path, open_journal
from jaxfourier.api.answer_files import file_errors
from jaxfourier.api.loading import load, loaders_of
from jaxfourier.errors import InputError, require_count
from jaxfourier.inference.generation import generate
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.weights import EMBEDDING
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.storage import PathLike, exists, locate
from jaxfourier.tasks.quiz import Question, Quiz
from jaxfourier.tasks.table import TASKS

MAX_TOKENS = 16
CHAT_MAX_TOKENS = 256
CONCURRENCY = 8
MAX_CONCURRENCY = 256
_DIGEST_LENGTH = 12

logger = logging.getLogger(__name__)


@explaining_lack_of_memory()
def ask(
    model: PathLike | Subject,
    out: PathLike,
    *,
    shots: int = 0,
    task: TaskChoice = None,
    split: str = "test",
    limit: int | None = None,
    max_tokens: int | None = None,
    endpoint: str | None = None,
    completions: bool = False,
    concurrency: int | None = None,
    arm: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    revision: str | None = None,
    dtype: str = "float32",
    chat: bool = False,
) -> dict[str, Any]:
    """Append the answers that the JSON Lines file `out` lacks, and return its error analysis.

    `model` is a `Subject` or anything that `load` takes, with `arm`, `seed`, `step`, `revision`
    and `dtype`. `task`, `split`, `limit` and `shots` are as in `analyze`. A reply ends after
    `max_tokens`. With `endpoint`, the URL of an OpenAI-compatible API, `model` is a name there,
    and `concurrency` requests run at once. `completions` asks a base model there, in plain text.
    `chat` puts a local model's questions into its chat template.
    If the endpoint fails, the same call resumes after the `ConnectionError`.

    >>> ask(subject, "answers.jsonl", limit=5)["total"]
    5
    """
    prompts = PromptRequest(task, split, limit, shots=shots)
    credentials = None if endpoint is None else Credentials(endpoint)
    route = _route(credentials, completions)
    if max_tokens is None:
        max_tokens = CHAT_MAX_TOKENS if chat or route == "chat" else MAX_TOKENS
    require_count("max_tokens", max_tokens, 1)
    setup: dict[str, Any] = {"split": split, "shots": int(shots), "max_tokens": int(max_tokens)}
    selection = Selection(arm, seed, step, revision, dtype)
    collect: Callable[[Journal], None]
    if credentials is None:
        if concurrency is not None:
            raise InputError("--concurrency is for --endpoint. Leave it out for a local model.")
        collect = partial(_ask_local, model, selection, prompts, setup | {"chat": bool(chat)})
    else:
        if chat:
            raise InputError("An endpoint applies its own chat template. Leave out --chat.")
        if not isinstance(model, str) or not model.strip():
            raise InputError("With an endpoint, give the model's name there.")
        if selection != Selection():
            raise InputError("An endpoint takes no arm, seed, step, revision or dtype. Drop them.")
        concurrency = CONCURRENCY if concurrency is None else concurrency
        require_count("concurrency", concurrency, 1, MAX_CONCURRENCY)
        setup["route"] = route
        collect = partial(_ask_endpoint, model, credentials, concurrency, prompts, setup)
    with open_journal(journal_path(out)) as journal:
        collect(journal)
        journal.drop_torn_line()
        document = file_errors(journal.path)
    if cut := document["truncated"]:
        logger.warning("%d replies were cut off at --max-tokens %d.", cut, max_tokens)
    return document


def _route(credentials: Credentials | None, completions: bool) -> str | None:
    if credentials is None:
        if completions:
            raise InputError("--completions is for --endpoint. Leave it out for a local model.")
        return None
    if completions and credentials.route == "chat":
        raise InputError("--completions contradicts a URL that ends in /chat/completions.")
    return "completions" if completions else credentials.route or "chat"


def _ask_local(
    source: PathLike | Subject,
    selection: Selection,
    prompts: PromptRequest,
    setup: dict[str, Any],
    journal: Journal,
) -> None:
    model, (_, _, step, revision, dtype, *_) = None, selection
    if isinstance(source, Subject):
        model = loaders_of(source, selection)[source.name]()
        dtype = str(model.weights[EMBEDDING].dtype)
    elif find_runs(source, selection):  # Its questions are those of its training.
        model = model_of(load(source, **selection._asdict()))
    name = source.name if isinstance(source, Subject) else os.fspath(source)
    if model and model.training:
        if setup["chat"]:
            raise InputError(f"{model.name} was trained on plain prompts. Leave out --chat.")
        name, step = model.name, model.training.step
    elif exists(locate(name)):
        name = str(locate(name).resolve())
    quiz = prompts.quiz(model)
    setup = _described(name, "local", quiz, setup | {"step": step, "revision": revision})
    setup["dtype"] = dtype
    journal.require_same(setup)  # Before gigabytes are read.
    model = model or _load_pretrained(name, revision, dtype)
    setup |= {"weights": _vectors_digest(model), "fingerprint": _fingerprint(model)}
    left = _unanswered(journal, quiz, setup)
    if unchecked := sum("fingerprint" not in record for record in journal.records):
        logger.warning(
            "%d answers in %s have no fingerprint, so only the gains and biases could be compared. "
            "If the model has changed since, or its tokenizer adds a space or an end token, "
            "choose another --out.",
            unchecked,
            journal.path,
        )
    if not left:
        return
    model.warn_unless_finished()
    progress = Progress(model.name, len(left))
    for batch in generate(model, quiz.shots, left, setup["max_tokens"], setup["chat"]):
        for reply in batch:
            _save(journal, left[reply.index], reply.text, reply.truncated, setup)
        progress.advance(len(batch))


def _load_pretrained(name: str, revision: str | None, dtype: str) -> Model:
    try:
        return model_of(load(name, revision=revision, dtype=dtype))
    except InputError as error:
        if exists(locate(name)):
            raise
        raise InputError(f"{error} For a model behind an API, add --endpoint URL.") from error


def _ask_endpoint(
    name: str,
    credentials: Credentials,
    concurrency: int,
    prompts: PromptRequest,
    setup: dict[str, Any],
    journal: Journal,
) -> None:
    quiz = prompts.quiz(None)
    setup = _described(name, "endpoint", quiz, setup)
    if not (left := _unanswered(journal, quiz, setup)):
        return
    # No reason to refuse: a server often comes back on another port.
    if journal.records and (last := journal.records[-1].get("endpoint")) != credentials.public_url:
        logger.warning("The earlier answers came from another address, %s.", last)
    endpoint = Endpoint(credentials, name, setup["max_tokens"], setup["route"])
    progress, had = Progress(name, len(left)), len(journal.records)

    def answer(question: Question) -> None:
        reply = endpoint.ask(quiz.shots, question)
        details = setup | {"endpoint": endpoint.url, "temperature": reply.temperature}
        _save(journal, question, reply.text, reply.truncated, details)
        progress.advance(1)

    try:
        with closing(endpoint):
            dispatch(left, answer, concurrency, endpoint.stopping)
    except ConnectionError as error:
        missing = len(left) - (len(journal.records) - had)
        raise ConnectionError(
            f"{error} {missing:,} of {len(quiz.questions):,} questions have no answer yet; "
            "the same command asks only those."
        ) from None


def _described(name: str, via: str, quiz: Quiz, setup: Mapping[str, Any]) -> dict[str, Any]:
    """All that must be the same for a file to be resumed. The limit is not part of it."""
    digest = _digest(quiz.identity.encode())
    return {"model": name, "via": via, "task": quiz.task.name, **setup, "questions": digest}


def _fingerprint(model: Model) -> str:
    """A digest of all that turns a prompt into an answer."""
    head, tokenizer = model.training.head if model.training else None, model.tokenizer
    source = None if model.training else tokenizer.source
    told = source and (source.tokenizer.get("chat_template"), sorted(tokenizer.end_ids))
    digest = hashlib.sha256(
        f"{_stated(model.config)}{head}{tokenizer.to_json()}{told or ''}".encode()
    )
    for name, weight in sorted(model.weights.items()):
        # Through a copy, or else an accelerator's array would keep its values on the host.
        values = np.ascontiguousarray(jax.device_put(weight.addressable_data(0), may_alias=False))
        digest.update(f"{name}{values.dtype}{values.shape}".encode())
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _stated(config: Any) -> Any:
    """Without the defaults, so that a new field of the config changes no fingerprint."""
    if not is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return sorted((field.name, _stated(it)) for field, it in values if it != field.default)


def _vectors_digest(model: Model) -> str:
    """Of the gains and biases, which is all that lines without a fingerprint can be held to."""
    vectors = (weight for _, weight in sorted(model.weights.items()) if weight.ndim == 1)
    return _digest(b"".join(np.asarray(vector).tobytes() for vector in vectors))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _unanswered(journal: Journal, quiz: Quiz, setup: Mapping[str, Any]) -> list[Question]:
    journal.require_same(setup)
    answered = {(record["a"], record["b"]) for record in journal.records}
    is_open = [(each.a, each.b) not in answered for each in quiz.questions]
    # Gaps go last. They may fail again, and a few failures in a row would stop the others.
    past = max((index + 1 for index, open_ in enumerate(is_open) if not open_), default=0)
    left = [*quiz.questions[past:], *itertools.compress(quiz.questions[:past], is_open)]
    logger.info("Questions to ask: %d of %d.", len(left), len(quiz.questions))
    return left


def _save(
    journal: Journal, question: Question, text: str, truncated: bool, details: Mapping[str, Any]
) -> None:
    own: dict[str, Any] = {"prompt": question.text}
    if not TASKS[
        details["task"]
    ].templates:  # Nothing else in the file tells a custom task's answer.
        own["expected"] = question.answer
    journal.append(question.a, question.b, text, truncated, own | dict(details))
