"""Greedy decoding, for answers of any number of tokens.

This module decides which tokens may be written and where an answer ends. `decoders.py` takes the
steps.
"""

import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfourier.errors import InputError, require_count
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches, default_batch_size
from jaxfourier.inference.decoders import CachedDecoder, Decoder, HookedDecoder
from jaxfourier.inference.decoding import Prefill, SiteHooks
from jaxfourier.inference.model import Model
from jaxfourier.models.hf.resolving import GENERATION_CONFIG, chat_prompts
from jaxfourier.tasks.answer_formats import AnyText, SeveralTokens
from jaxfourier.tasks.quiz import Question, as_chat, encode_shots, naming_origins
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Generation:
    """The answer to the question at `index`, and whether it was cut off at the token limit."""

    index: int
    text: str
    truncated: bool


class GenerationRules(NamedTuple):
    """The settings that decoding takes from a Hugging Face model's generation_config.json."""

    suppressed: tuple[int, ...] = ()
    """The tokens that are never written."""
    answer_length: int | None = None
    """For an exported run, the number of tokens after which its answer is complete."""


def generation_rules(model: Model) -> GenerationRules:
    """Return the model's rules. A run has none, because it answers as it was trained to."""
    if model.training or not (source := model.tokenizer.source):
        return GenerationRules()
    suppressed = source.generation.get("suppress_tokens") or []
    if not isinstance(suppressed, list) or not all(isinstance(token, int) for token in suppressed):
        raise InputError(
            f"suppress_tokens in the {GENERATION_CONFIG} of {model.name} must be a list of ids."
        )
    is_exported_run = model.start != "prompted"
    length = source.generation.get("max_new_tokens") if is_exported_run else None
    if length is not None:
        require_count(f"max_new_tokens in the {GENERATION_CONFIG} of {model.name}", length, 1)
    return GenerationRules(tuple(sorted(set(suppressed))), length)


def generate(
    model: Model,
    shots: Sequence[Question],
    questions: Sequence[Question],
    max_tokens: int,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    hooks: SiteHooks | None = None,
) -> Iterator[list[Generation]]:
    """Yield the greedy answers to the questions, one batch at a time.

    An answer ends at an end token or, outside a `chat`, at the end of its line. Without few-shot
    examples, empty lines before the answer are skipped, since nothing tells the model to answer on
    the same line. In a chat, the `template_options` are variables of the chat template.
    A user's `hooks` get all the questions in one batch.
    """
    if not questions:
        return
    config = model.config
    rules = generation_rules(model)
    max_tokens = min(max_tokens, rules.answer_length or max_tokens)
    if chat:
        preamble, prompts = _encode_chats(model, shots, questions, template_options)
    else:
        preamble, prompts = _encode(model, shots, questions)
    if not model.training and len(preamble) + prompts.shape[1] + max_tokens - 1 > config.context:
        raise InputError(
            f"Prompts of {len(preamble) + prompts.shape[1]} tokens and answers of {max_tokens} do "
            f"not fit the context of {model.name}, {config.context}. Lower --shots or --max-tokens."
        )
    run = model.training
    if not run:
        model.note_unapplied_settings()
    own_format = model.answer_format
    if isinstance(own_format, SeveralTokens):
        steps = own_format.most_tokens
    else:
        steps = 1 if own_format else max_tokens
    for indices, decoder in _decoders(model, preamble, prompts, steps, hooks):
        if run and isinstance(own_format, AnyText):
            answers = _decode_texts(model, decoder, own_format, run.head)
        elif run and isinstance(own_format, SeveralTokens):
            answers = [
                (model.tokenizer.decode(ids) if value is None else str(value), is_cut)
                for value, ids, is_cut in _decode_numbers(model, decoder, own_format, run.head)
            ]
        elif run and own_format:  # It was never trained to stop after its one token.
            chosen = decoder.next_tokens(own_format.tokens if run.head == "numbers" else None)
            answers = [(model.tokenizer.decode([token]), False) for token in chosen]
        else:
            skipped = "" if shots else string.whitespace
            answers = _decode(model, decoder, max_tokens, skipped, chat, rules)
        yield [Generation(int(index), *answers[row]) for row, index in enumerate(indices)]


def whole_answers(
    model: Model, preamble: Sequence[int], prompts: Prompts, answer_format: SeveralTokens, head: str
) -> Iterator[tuple[Int[np.ndarray, " batch"], Sequence[int | str | None]]]:
    """Yield the indices of each batch's prompts, and their greedy answers as numbers or as text.

    Where a number is wanted, an answer that is not one is None.
    """
    for indices, decoder in _decoders(model, preamble, prompts, answer_format.most_tokens):
        if isinstance(answer_format, AnyText):
            texts = _decode_texts(model, decoder, answer_format, head)
            yield indices, [text for text, _ in texts[: len(indices)]]
        else:
            numbers = _decode_numbers(model, decoder, answer_format, head)
            yield indices, [value for value, _, _ in numbers[: len(indices)]]


def _decoders(
    model: Model,
    preamble: Sequence[int],
    prompts: Prompts,
    steps: int,
    hooks: SiteHooks | None = None,
) -> Iterator[tuple[Int[np.ndarray, " batch"], Decoder]]:
    """Yield the indices of each batch's prompts, and a decoder that can take this many steps."""
    if hooks:
        assert not preamble, "A hook must see every token."
        yield np.arange(len(prompts)), HookedDecoder(model, prompts, hooks)
        return
    for indices, prefilled in _prefilled(model, preamble, prompts, steps):
        yield indices, CachedDecoder(model, prefilled, steps)


def _prefilled(
    model: Model, tokens: Sequence[int], prompts: Prompts, room: int
) -> Iterator[tuple[Int[np.ndarray, " batch"], Prefill]]:
    """Yield each batch's indices and prefill. Batches are sized for `room` more tokens a prompt."""
    bytes_per_prompt = 8 * model.config.layers * model.config.key_width * (prompts.shape[1] + room)
    preamble = decoding.read_preamble(model, tokens)
    size = min(default_batch_size(model.config, prompts.shape[1]), _CACHE_BYTES // bytes_per_prompt)
    for batch in batches(model, prompts, "prefill", max(1, size)):
        yield batch.indices, decoding.prefill(model, batch, preamble=preamble)


def _decode_texts(
    model: Model, decoder: Decoder, answer_format: AnyText, head: str
) -> list[tuple[str, bool]]:
    """Return the text of each answer up to the end mark, and whether it lacks that mark."""
    steps, end_id = answer_format.most_tokens, answer_format.end_id
    free_context = decoder.free_context
    is_restricted = head == "numbers" and len(answer_format.tokens) < model.config.vocabulary
    written = np.zeros((len(free_context), 0), int)
    for step in range(steps):
        among = answer_format.tokens if is_restricted else None
        written = np.c_[written, decoder.next_tokens(among)]
        if ((written == end_id).any(axis=1) | (free_context <= step + 1)).all():
            break
    answers = []
    for ids in (row[:limit] for row, limit in zip(written.tolist(), free_context, strict=True)):
        before_end = list(itertools.takewhile(lambda token: token != end_id, ids))
        answers.append((answer_format.text_of(before_end), end_id not in ids))
    return answers


def _decode_numbers(
    model: Model, decoder: Decoder, answer_format: SeveralTokens, head: str
) -> list[tuple[int | None, list[int], bool]]:
    """Return each answer's value, its tokens, and whether it was cut off.

    A run must close its answer with the end mark. Any other model may follow its answer with any
    token, so for it, head = "numbers" restricts only the first token.
    """
    tokenizer = model.tokenizer
    if not tokenizer.is_autoregressive:
        logits = decoder.logits()
        digits = logits.reshape(len(logits), -1, len(tokenizer.answer_ids)).argmax(axis=-1).tolist()
        return [(tokenizer.read(answer_digits)[0], [], False) for answer_digits in digits]
    steps = answer_format.most_tokens
    free_context = decoder.free_context
    allowed_ids = tokenizer.answer_ids if head == "numbers" else None
    written = np.zeros((len(free_context), 0), int)
    for step in range(steps):
        if model.training:
            classes = allowed_ids
        else:
            classes = None if step or allowed_ids is None else allowed_ids[:-1]
        written = np.c_[written, decoder.next_tokens(classes)]
        if (~np.isin(written, tokenizer.answer_ids[:-1])).any(axis=1).all():
            break
    answers = []
    for ids in (row[:limit] for row, limit in zip(written.tolist(), free_context, strict=True)):
        value, next_token = tokenizer.read(ids, answer_format.reverse)
        is_closed = next_token == tokenizer.end_id if model.training else next_token is not None
        line = list(itertools.takewhile(lambda token: token != tokenizer.end_id, ids))
        answers.append((value if is_closed else None, line, next_token is None))
    return answers


def _encode(
    model: Model, shots: Sequence[Question], questions: Sequence[Question]
) -> tuple[list[int], Prompts]:
    """Return the tokens of the few-shot preamble, and those of the prompts that follow it."""
    texts = [question.text for question in questions]
    tokenizer = model.tokenizer
    context = model.config.context
    preamble = encode_shots(tokenizer, shots, context, model.answer_format)
    with naming_origins(questions):
        return preamble, tokenizer.encode(texts, context, len(preamble))


def _encode_chats(
    model: Model,
    shots: Sequence[Question],
    questions: Sequence[Question],
    template_options: Mapping[str, Any] | None = None,
) -> tuple[list[int], Prompts]:
    """Return the tokens that all the chats start with, and the rest of each chat.

    No start token is added, since a chat template writes its own.
    """
    conversations = [as_chat(shots, question) for question in questions]
    texts = chat_prompts(model.tokenizer, conversations, template_options)
    with naming_origins(questions):
        prompts = model.tokenizer.encode(texts, model.config.context, with_start=False)
    is_common = (prompts == prompts[0]).all(axis=0)[:-1] & (prompts != PADDING).all(axis=0)[1:]
    common = int(np.logical_and.accumulate(is_common).sum())
    return prompts[0, :common].tolist(), prompts[:, common:]


def _decode(
    model: Model,
    decoder: Decoder,
    max_tokens: int,
    skipped: str,
    is_chat: bool,
    rules: GenerationRules,
) -> list[tuple[str, bool]]:
    tokenizer = model.tokenizer
    # In a chat, a special token may open or close the reasoning, so it stays in the text.
    end_ids = tokenizer.end_ids | set(() if is_chat else tokenizer.special_tokens.values())
    written: list[list[int]] = [[] for _ in decoder.free_context]
    texts = [""] * len(written)
    unfinished = set(range(len(written)))
    is_suppressed = None
    if rules.suppressed:
        is_suppressed = np.isin(np.arange(model.config.vocabulary), rules.suppressed)
    for _ in range(max_tokens):
        chosen = decoder.next_tokens(None, is_suppressed)
        for row in list(unfinished):
            if chosen[row] in end_ids:
                unfinished.remove(row)
                continue
            written[row].append(chosen[row])
            texts[row] = tokenizer.decode(written[row], with_special=is_chat).lstrip(skipped)
            if "\n" in texts[row] and not is_chat:
                texts[row] = texts[row].partition("\n")[0]
                unfinished.remove(row)
        if not unfinished:
            break
    cut_off = set() if max_tokens == rules.answer_length else unfinished
    return [(text.strip(), row in cut_off) for row, text in enumerate(texts)]
