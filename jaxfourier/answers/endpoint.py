"""Sends questions to an OpenAI-compatible endpoint. The official client does the retries."""

import logging
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxfourier.answers.columns import CUT_OFF_REASONS
from jaxfourier.answers.credentials import KEY_VARIABLE, Credentials
from jaxfourier.answers.reasoning import has_reasoning, unclosed_tag
from jaxfourier.errors import InputError
from jaxfourier.tasks.quiz import Question, as_chat, shots_as_text

RETRIES = 10
"""With their pauses, the retries take most of a minute, the usual window of a rate limit."""
ATTEMPTS_TO_FIRST_CONNECT = 3
TIMEOUT_SECONDS = 300
_NOTICE_EVERY_SECONDS = 15
_CHARACTERS_SHOWN = 300
# These log each request's whole URL, in a program that turns logging on.
_CLIENT_LOGGERS = ("httpx", "httpx2", "openai", "openai._base_client")
# These match the error messages of vLLM, transformers, OpenAI and Text Generation Inference.
_NEEDS_COMPLETIONS = re.compile(
    r"chat.template|not a chat model|not support\w* .*chat|template not found", re.IGNORECASE
)
_NEEDS_CHAT = re.compile(r"is a chat model", re.IGNORECASE)
_NAMES_REASONING = re.compile(r"reasoning|effort|thinking|chat.template.kwargs", re.IGNORECASE)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_FILTER_REASONS = ("content_filter", "safety")

logger = logging.getLogger(__name__)


class QuestionFailed(ConnectionError):
    """One question got no answer, although other questions may still get one."""


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool
    temperature: int | None
    """The temperature that was sent, or None if the model accepts only its default."""
    has_reasoning: bool
    """Whether the server shows that the model reasoned, in the text or beside it."""
    ends_in_reasoning: bool
    """Whether the token limit was used up before the answer began."""


class Endpoint:
    """A thread-safe client for one model at an endpoint.

    Errors are raised without their cause, since the cause may contain the API key.
    """

    def __init__(
        self,
        credentials: Credentials,
        model: str,
        max_tokens: int,
        route: str,
        reasoning: Mapping[str, Any],
    ) -> None:
        """Create the client. `reasoning` holds reasoning_effort and enable_thinking, if set."""
        try:
            import openai
        except ImportError:
            raise InputError(
                "--endpoint needs the OpenAI client. Install it: pip install 'jaxfourier[openai]'"
            ) from None
        self.url = credentials.public_url
        self.stopping = threading.Event()
        self._credentials = credentials
        self._model = model
        self._is_chat = route == "chat"
        self._options: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
        if "reasoning_effort" in reasoning:
            self._options["reasoning_effort"] = reasoning["reasoning_effort"]
        if "enable_thinking" in reasoning:  # Where vLLM, SGLang and llama.cpp expect it.
            variables = {"enable_thinking": reasoning["enable_thinking"]}
            self._options["extra_body"] = {"chat_template_kwargs": variables}
        self._reasoning_settings = " or ".join(reasoning)
        self._has_responded = False
        self._next_notice = 0.0
        try:
            self._client = openai.OpenAI(
                base_url=credentials.base_url,
                api_key=credentials.key or "none",  # The client requires a key.
                default_query=credentials.query,
                max_retries=RETRIES,
                timeout=openai.Timeout(TIMEOUT_SECONDS, connect=10),
                on_retry=self._before_retry,
            )
        except Exception as error:  # Its HTTP library has errors of its own for a URL or a proxy.
            raise InputError(
                f"Cannot use {self.url}: {self._sanitized(error)}. Check --endpoint and any proxy."
            ) from None
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).addFilter(self._hide_secrets)

    def close(self) -> None:
        self._client.close()
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).removeFilter(self._hide_secrets)

    def _hide_secrets(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._credentials.redact(record.getMessage()), ()
        return True

    def ask(self, shots: Sequence[Question], question: Question) -> Reply:
        """Return the model's reply to one question, which follows the few-shot examples."""
        import openai

        while True:
            options = self._options
            try:
                response = self._send(shots, question, options)
            except openai.APIStatusError as error:
                self._has_responded = True
                message = _message_in(error.body)
                if not (error.status_code in (400, 422) and self._adapt_options(options, message)):
                    raise self._error_for_status(
                        error.status_code, self._sanitized(message)
                    ) from None
            except (openai.OpenAIError, CancelledError) as error:
                cause = "" if isinstance(error, CancelledError) else f" ({self._sanitized(error)})"
                raise ConnectionError(
                    f"Cannot reach {self.url}{cause}. Check --endpoint, and that the server runs."
                ) from None
            else:
                self._has_responded = True
                return self._parse_reply(response, bool(shots), options.get("temperature"))

    def _send(
        self, examples: Sequence[Question], question: Question, options: dict[str, Any]
    ) -> Any:
        if self._is_chat:
            messages: list[Any] = as_chat(examples, question)
            return self._client.chat.completions.with_raw_response.create(
                model=self._model, messages=messages, **options
            ).http_response
        if examples:  # Without them the answer may stand on a later line, as with a local model.
            options = options | {"stop": ["\n"]}
        return self._client.completions.with_raw_response.create(
            model=self._model, prompt=shots_as_text(examples) + question.text, **options
        ).http_response

    def _before_retry(self, event: Any) -> None:
        self._has_responded |= event.status_code is not None
        is_unreachable = not self._has_responded and event.attempt >= ATTEMPTS_TO_FIRST_CONNECT
        if is_unreachable or self.stopping.is_set():
            raise CancelledError  # The only error that the client passes on from this callback.
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_EVERY_SECONDS
            cause = f"Status {event.status_code}" if event.status_code else "No response"
            logger.info("%s from %s. Retrying in %.1f s.", cause, self.url, event.planned_delay)

    def _adapt_options(self, sent_options: dict[str, Any], message: str) -> bool:
        """Change the option that the server rejected, and return whether to send again.

        Reasoning models name the parameter that they reject in their error message.
        """
        options = dict(sent_options)
        may_rename = self._is_chat and "max_tokens" in sent_options
        if may_rename and "max_completion_tokens" in message:
            options["max_completion_tokens"] = options.pop("max_tokens")
        elif "temperature" in sent_options and "temperature" in message.lower():
            del options["temperature"]
            logger.warning("%s rejects temperature 0, so its answers are sampled.", self._model)
        elif may_rename and "max_tokens" in message and "support" in message.lower():
            options["max_completion_tokens"] = options.pop("max_tokens")
        else:
            return False
        self._options = options
        return True

    def _error_for_status(self, status: int, message: str) -> Exception:
        problem = f"{self.url} answered with status {status}: {message}."
        if status in (401, 403):
            verb = "Check" if self._credentials.key else "Set"
            return InputError(f"{problem} {verb} the key in {KEY_VARIABLE}.")
        if self._reasoning_settings and status in (400, 422) and _NAMES_REASONING.search(message):
            return InputError(f"{problem} Change {self._reasoning_settings}, or leave it out.")
        if self._is_chat and _NEEDS_COMPLETIONS.search(message):
            return InputError(f"{problem} If it is a base model, add --completions.")
        if not self._is_chat and _NEEDS_CHAT.search(message):
            return InputError(f"{problem} Leave out --completions, and /completions from the URL.")
        if status in (404, 405):
            return InputError(f"{problem} Check the model's name, and the URL: most end in /v1.")
        if status == 429:
            return ConnectionError(f"{problem} Check the quota, or lower --concurrency.")
        return QuestionFailed(problem)

    def _parse_reply(self, response: Any, has_examples: bool, temperature: int | None) -> Reply:
        try:
            body = response.json()
            choice = body["choices"][0]
            text = _text_of(choice["message"]) if self._is_chat else choice["text"] or ""
            finish_reason = choice.get("finish_reason")
            is_valid = isinstance(text, str) and finish_reason != "error"
        except (ValueError, LookupError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            kind = "chat completion" if self._is_chat else "completion"
            raise QuestionFailed(f"{self.url} sent no {kind}: {self._sanitized(response.text)}.")
        is_cut = str(finish_reason).lower() in CUT_OFF_REASONS
        if not self._is_chat:  # Some servers ignore the stop sequence, or return it.
            line, line_end, _ = (text if has_examples else text.lstrip()).partition("\n")
            text = line.strip()
            is_cut = is_cut and not line_end
        # Many servers hide the reasoning, and then send no text at all.
        is_hidden = (
            self._is_chat and not text.strip() and finish_reason not in _CONTENT_FILTER_REASONS
        )
        return Reply(
            text=self._credentials.redact(text),
            truncated=is_cut,
            temperature=temperature,
            has_reasoning=has_reasoning(text) or _reports_reasoning(body),
            ends_in_reasoning=is_cut and (is_hidden or bool(unclosed_tag(text))),
        )

    def _sanitized(self, message: object) -> str:
        # Secrets are hidden before shortening, which could otherwise leave the start of a key.
        text = " ".join(self._credentials.redact(str(message)).split())[:_CHARACTERS_SHOWN]
        return "".join(filter(str.isprintable, text)).rstrip(".") or "no message"


def _text_of(message: Any) -> Any:
    text = message.get("content") or message.get("refusal") or ""
    if isinstance(text, list):
        return "".join(part["text"] for part in text if part["type"] == "text")
    return text


def _reports_reasoning(body: Any) -> bool:
    """Return whether a response has a separate reasoning field, or counts reasoning tokens."""
    with suppress(LookupError, TypeError):
        if body["usage"]["completion_tokens_details"]["reasoning_tokens"]:
            return True
    message = body["choices"][0].get("message")
    return isinstance(message, dict) and any(
        str(message.get(key) or "").strip() for key in _REASONING_FIELDS
    )


def _message_in(body: object) -> str:
    if isinstance(body, dict):
        body = body.get("message") or body.get("detail") or body
    return str(body or "")
