"""The collection of answers from a local model or an API endpoint, into a resumable file."""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, is_dataclass
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import jax
import numpy as np

from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.task_choice import TaskChoice
from jaxfourier.answers.credentials import Credentials
from jaxfourier.answers.dispatch import dispatch
from jaxfourier.answers.endpoint import Endpoint
from jaxfourier.answers.journal import Journal, journal_path, open_journal
from jaxfourier.answers.migrations import check_lines_without_fingerprint
from jaxfourier.answers.reasoning import ThinkingTally, unclosed_tag
from jaxfourier.api.answer_files import file_errors
from jaxfourier.api.loading import load, loaders_of
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, require_count
from jaxfourier.inference.generation import generate, generation_rules
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject, model_of
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.hf.resolving import chat_prompts, require_template_options
from jaxfourier.models.weights import EMBEDDING
from jaxfourier.runs.sources import Selection, find_runs
from jaxfourier.storage import PathLike, exists, locate
from jaxfourier.tasks.files.sources import ProblemSource
from jaxfourier.tasks.quiz import Question, Quiz, as_chat
from jaxfourier.tasks.table import TASKS

MAX_TOKENS = 16
CHAT_MAX_TOKENS = 256
CONCURRENCY = 8
MAX_CONCURRENCY = 256
_DIGEST_LENGTH = 12
_REASONING_SETTINGS = ("reasoning_effort", "enable_thinking")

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
    reasoning_effort: str | None = None,
    enable_thinking: bool | None = None,
    problems: ProblemSource = None,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Ask a model a task's questions, save its replies in a file, and analyse their errors.

    Only the questions that the file lacks are asked, so the same call resumes after a failure.

    Args:
        model: A `Subject`, or anything that `load` takes. With `endpoint`, the model's name there.
        out: The JSON Lines file that the replies are appended to.
        shots, task, split, limit, problems, columns, classes: As in `analyze`.
        max_tokens: The greatest number of tokens in a reply. By default, 256 in a chat and 16
            otherwise.
        endpoint: The URL of an OpenAI-compatible API. By default, the model runs locally.
        completions: Whether to send plain text to the endpoint instead of a chat, as a base model
            needs.
        concurrency: The number of requests that are sent to the endpoint at once. By default, 8.
        arm, seed, step, revision, dtype: As in `load`, for a local model.
        chat: Whether to put a local model's questions into its chat template.
        reasoning_effort, enable_thinking: A word such as "low", and True or False. They are passed
            to the endpoint or to the chat template.

    Returns:
        The error analysis of the whole file, as `file_errors` returns it.

    Raises:
        InputError: If an argument is invalid, or the file holds replies that were collected with
            other settings. Also if nearly all of the first replies spend `max_tokens` on reasoning.
            Those replies are saved, and no more questions are asked.
        ConnectionError: If the endpoint fails. The replies so far are saved.

    >>> ask(subject, "answers.jsonl", limit=5)["total"]
    5
    """
    prompts = PromptRequest(
        task=task,
        split=split,
        limit=limit,
        shots=shots,
        problems=problems,
        columns=columns,
        classes=classes,
    )
    credentials = None if endpoint is None else Credentials(endpoint)
    route = _route(credentials, completions)
    if max_tokens is None:
        max_tokens = CHAT_MAX_TOKENS if chat or route == "chat" else MAX_TOKENS
    require_count("max_tokens", max_tokens, 1)
    setup: dict[str, Any] = {"split": split, "shots": int(shots), "max_tokens": int(max_tokens)}
    _check_reasoning_settings(reasoning_effort, enable_thinking, chat or route == "chat")
    setup |= {"reasoning_effort": reasoning_effort, "enable_thinking": enable_thinking}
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
    if truncated_count := document["truncated"]:
        logger.warning("%d replies were cut off at --max-tokens %d.", truncated_count, max_tokens)
    return document


def _route(credentials: Credentials | None, completions: bool) -> str | None:
    """Return the endpoint's route, "chat" or "completions", or None for a local model."""
    if credentials is None:
        if completions:
            raise InputError("--completions is for --endpoint. Leave it out for a local model.")
        return None
    if completions and credentials.route == "chat":
        raise InputError("--completions contradicts a URL that ends in /chat/completions.")
    return "completions" if completions else credentials.route or "chat"


def _check_reasoning_settings(effort: object, enable_thinking: object, is_chat: bool) -> None:
    if effort is not None and not (isinstance(effort, str) and effort.strip()):
        raise InputError(f'reasoning_effort is a word such as "low"; got {effort!r:.80}.')
    if not isinstance(enable_thinking, bool | None):
        raise InputError(f"enable_thinking is True or False; got {enable_thinking!r:.80}.")
    if not is_chat and (effort, enable_thinking) != (None, None):
        raise InputError(
            "reasoning_effort and enable_thinking have no effect on plain text. Add --chat for a "
            "local model, or leave out --completions for an endpoint."
        )


def _reasoning_settings(setup: Mapping[str, Any]) -> dict[str, Any]:
    return {key: setup[key] for key in _REASONING_SETTINGS if setup[key] is not None}


def _thinking_error(
    name: str, tally: ThinkingTally, max_tokens: int, journal: Journal
) -> InputError:
    return InputError(
        f"{name} spent all {max_tokens:,} tokens on reasoning in {tally.unfinished:,} of its "
        f"{tally.unfinished + tally.finished:,} replies, so no more questions were asked. The "
        f"replies are saved in {journal.path}. Choose another --out, and raise --max-tokens, or "
        "give --reasoning-effort low or --no-enable-thinking."
    )


@outside_users_mesh()
def _ask_local(
    source: PathLike | Subject,
    selection: Selection,
    prompts: PromptRequest,
    setup: dict[str, Any],
    journal: Journal,
) -> None:
    model: Model | None = None
    step, revision, dtype = selection.step, selection.revision, selection.dtype
    if isinstance(source, Subject):
        model = loaders_of(source, selection)[source.name]()
        dtype = str(model.weights[EMBEDDING].dtype)
    elif find_runs(source, selection):  # Load a run first, since it decides the questions.
        model = model_of(load(source, **selection._asdict()))
    name = source.name if isinstance(source, Subject) else os.fspath(source)
    if model and model.training:
        if setup["chat"]:
            raise InputError(f"{model.name} was trained on plain prompts. Leave out --chat.")
        name, step = model.name, model.training.step
    elif exists(locate(name)):
        name = str(locate(name).resolve())
    quiz = prompts.quiz(model)
    setup = _resume_settings(name, "local", quiz, setup | {"step": step, "revision": revision})
    setup["dtype"] = dtype
    journal.require_same(setup)  # Check this before reading gigabytes of weights.
    model = model or _load_pretrained(name, revision, dtype)
    check_lines_without_fingerprint(journal.path, journal.records, model.weights)
    setup |= {"fingerprint": _fingerprint(model), "decoding": _decoding_digest(model)}
    remaining = _unanswered(journal, quiz, setup)
    if not remaining:
        return
    model.warn_unless_finished()
    options = _reasoning_settings(setup)
    opening_tag = ""
    if setup["chat"]:
        conversation = as_chat(quiz.shots, remaining[0])
        require_template_options(model.tokenizer, conversation, options)
        [prompt] = chat_prompts(model.tokenizer, [conversation], options)
        # A template may end with the tag that opens the reasoning. The reply needs that tag, or
        # its reasoning would be read as the answer.
        opening_tag = unclosed_tag(prompt.rpartition(remaining[0].text.strip())[2])
    progress = Progress(model.name, len(remaining))
    tally = ThinkingTally()
    for batch in generate(
        model, quiz.shots, remaining, setup["max_tokens"], setup["chat"], options
    ):
        for reply in batch:
            text = opening_tag + reply.text
            _save(journal, quiz, remaining[reply.index], text, reply.truncated, setup)
            tally.add(reply.truncated and bool(unclosed_tag(text)))
        progress.advance(len(batch))
        if tally.should_stop and tally.finished + tally.unfinished < len(remaining):
            raise _thinking_error(model.name, tally, setup["max_tokens"], journal)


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
    setup = _resume_settings(name, "endpoint", quiz, setup)
    if not (remaining := _unanswered(journal, quiz, setup)):
        return
    # This is only a warning, since a restarted server often has another port.
    if (
        journal.records
        and (last_url := journal.records[-1].get("endpoint")) != credentials.public_url
    ):
        logger.warning("The earlier answers came from another address, %s.", last_url)
    reasoning = _reasoning_settings(setup)
    endpoint = Endpoint(credentials, name, setup["max_tokens"], setup["route"], reasoning)
    progress = Progress(name, len(remaining))
    earlier_count = len(journal.records)
    tally = ThinkingTally()
    turned_off = [key for key, value in reasoning.items() if value in (False, "none")]

    def answer(question: Question) -> None:
        reply = endpoint.ask(quiz.shots, question)
        # Servers ignore settings that they do not know. The first reply shows whether this one did.
        if turned_off and reply.has_reasoning and not journal.records:
            raise InputError(
                f"{name} reasoned although {turned_off[0]} is {setup[turned_off[0]]}, so "
                f"{endpoint.url} or the model ignores that setting. Leave it out, and raise "
                "--max-tokens to make room for the reasoning."
            )
        details = setup | {"endpoint": endpoint.url, "temperature": reply.temperature}
        _save(journal, quiz, question, reply.text, reply.truncated, details)
        tally.add(reply.ends_in_reasoning)
        progress.advance(1)

    try:
        with closing(endpoint):
            dispatch(remaining, answer, concurrency, endpoint.stopping, tally)
    except ConnectionError as error:
        missing = len(remaining) - (len(journal.records) - earlier_count)
        raise ConnectionError(
            f"{error} {missing:,} of {len(quiz.questions):,} questions have no answer yet; "
            "the same command asks only those."
        ) from None
    if tally.should_stop and len(journal.records) - earlier_count < len(remaining):
        raise _thinking_error(name, tally, setup["max_tokens"], journal)


def _resume_settings(name: str, via: str, quiz: Quiz, setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that must match for a file to be resumed. The limit may differ."""
    digest = _digest(quiz.identity.encode())
    task = quiz.task.name if quiz.task else "problems"
    return {"model": name, "via": via, "task": task, **setup, "questions": digest}


def _fingerprint(model: Model) -> str:
    """Return a digest of the config, tokenizer and weights, which together decide the answers."""
    head = model.training.head if model.training else None
    tokenizer = model.tokenizer
    source = None if model.training else tokenizer.source
    chat_settings = source and (source.tokenizer.get("chat_template"), sorted(tokenizer.end_ids))
    config = _non_default_fields(model.config)
    digest = hashlib.sha256(f"{config}{head}{tokenizer.to_json()}{chat_settings or ''}".encode())
    for name, weight in sorted(model.weights.items()):
        # Read a copy, or else an accelerator's array would keep its values cached on the host.
        values = np.ascontiguousarray(jax.device_put(weight.addressable_data(0), may_alias=False))
        digest.update(f"{name}{values.dtype}{values.shape}".encode())
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _decoding_digest(model: Model) -> str | None:
    """Return a digest of the generation settings that apply, or None if there are none.

    It is separate from the fingerprint, since the fingerprints in older files do not cover them.
    """
    rules = generation_rules(model)
    return _digest(str(tuple(rules)).encode()) if any(rules) else None


def _non_default_fields(config: Any) -> Any:
    """Return the fields that are not at their defaults, so a new field changes no fingerprint."""
    if not is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in fields(config))
    changed = {
        field.name: _non_default_fields(value) for field, value in values if value != field.default
    }
    if changed.get("positions") != "none":  # The other values follow from `rotary`.
        changed.pop("positions", None)
    return sorted(changed.items())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _unanswered(journal: Journal, quiz: Quiz, setup: Mapping[str, Any]) -> list[Question]:
    journal.require_same(setup)
    keys = ("a", "b") if quiz.is_of_pairs else ("row",)
    answered = set(map(itemgetter(*keys), journal.records))
    is_missing = [attrgetter(*keys)(question) not in answered for question in quiz.questions]
    # Questions that were skipped earlier go last. They may fail again, and a few failures in a row
    # would stop the others.
    resume_index = max(
        (index + 1 for index, missing in enumerate(is_missing) if not missing), default=0
    )
    remaining = [
        *quiz.questions[resume_index:],
        *itertools.compress(quiz.questions[:resume_index], is_missing),
    ]
    logger.info("Questions to ask: %d of %d.", len(remaining), len(quiz.questions))
    return remaining


def _save(
    journal: Journal,
    quiz: Quiz,
    question: Question,
    text: str,
    truncated: bool,
    details: Mapping[str, Any],
) -> None:
    columns: dict[str, Any] = {"prompt": question.text}
    if not quiz.is_of_pairs:
        expected = None if question.answer is None else str(question.answer)
        columns |= {"row": question.row, "expected": expected, "classes": quiz.problems.classes}
    elif not TASKS[details["task"]].templates:  # Nothing else in the file gives the right answer.
        columns["expected"] = question.answer
    journal.append(question.a, question.b, text, truncated, columns | dict(details))
