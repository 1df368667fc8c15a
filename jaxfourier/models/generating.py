"""Greedy decoding, for answers of any number of tokens.

It is the second stage of `answering.py` over and over, with room kept for each step's keys and
values.
"""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxfourier.cluster import to_host
from jaxfourier.errors import InputError
from jaxfourier.models import answering
from jaxfourier.models.attention import Earlier, LastTokens
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.model import Model
from jaxfourier.models.weights import bind
from jaxfourier.tasks.packing import NO_ROW
from jaxfourier.tasks.quiz import Question, encode_shots, shots_as_text
from jaxfourier.tasks.tokenizer import PADDING, Prompts, Tokenizer

_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Completion:
    index: int
    text: str
    truncated: bool


def complete(
    model: Model, shots: Sequence[Question], questions: Sequence[Question], max_tokens: int
) -> Iterator[list[Completion]]:
    """Batch by batch. An answer ends at a special token, or with its line.

    Without examples that may be a later line, since nothing tells the model to stay on this one.
    """
    if not questions:
        return
    config = model.config
    tokens, prompts = _encode(model.tokenizer, shots, questions, config.context)
    if not model.training and len(tokens) + prompts.shape[1] + max_tokens - 1 > config.context:
        raise InputError(
            f"Prompts of {len(tokens) + prompts.shape[1]} tokens and answers of {max_tokens} do "
            f"not fit the context of {model.name}, {config.context}. Lower --shots or --max-tokens."
        )
    each_prompt = 8 * config.layers * config.key_width * (prompts.shape[1] + max_tokens)
    preamble = answering.read_preamble(model, tokens)
    for batch in answering.batches(model, prompts, _CACHE_BYTES // each_prompt):
        last_tokens = answering.read_context(model, batch, preamble=preamble)
        if model.training:
            answers = _one_token(model, last_tokens, model.training.head)
        else:
            answers = _decode(model, last_tokens, max_tokens, "" if shots else string.whitespace)
        yield [Completion(int(at), *answers[row]) for row, at in enumerate(batch.indices)]


def _encode(
    tokenizer: Tokenizer, shots: Sequence[Question], questions: Sequence[Question], context: int
) -> tuple[list[int], Prompts]:
    """The preamble, and what follows it."""
    texts = [question.text for question in questions]
    if tokenizer.has_number_space or not shots:
        preamble = encode_shots(tokenizer, shots, context)
        return preamble, tokenizer.encode(texts, context, len(preamble))
    # No answer needs to be one token, and SentencePiece would start each piece with a space.
    examples = shots_as_text(shots)
    prompts = tokenizer.encode([examples + text for text in texts], context)
    is_common = (prompts == prompts[0]).all(axis=0)[:-1] & (prompts != PADDING).all(axis=0)[1:]
    common = int(np.logical_and.accumulate(is_common).sum())
    return prompts[0, :common].tolist(), prompts[:, common:]


def _one_token(model: Model, last_tokens: LastTokens, head: str) -> list[tuple[str, bool]]:
    """Training teaches the answer's one token, and never to stop after it."""
    ids = model.tokenizer.number_ids if head == "numbers" else None
    _, chosen = _next_tokens(model, _with_room(model.mesh, 1, last_tokens), 0, 1, ids)
    return [(model.tokenizer.decode([token]), False) for token in chosen]


def _decode(
    model: Model, last_tokens: LastTokens, max_tokens: int, skipped: str
) -> list[tuple[str, bool]]:
    tokenizer, last_tokens = model.tokenizer, _with_room(model.mesh, max_tokens, last_tokens)
    ends = set(tokenizer.special_tokens.values())
    written: list[list[int]] = [[] for _ in range(len(last_tokens.tokens))]
    texts, going = [""] * len(written), set(range(len(written)))
    for step in range(max_tokens):
        last_tokens, chosen = _next_tokens(model, last_tokens, step, max_tokens, None)
        for row in list(going):
            written[row].append(chosen[row])
            texts[row], line_end, _ = tokenizer.decode(written[row]).lstrip(skipped).partition("\n")
            if line_end or chosen[row] in ends:
                going.remove(row)
        if not going:
            break
    return [(text.strip(), row in going) for row, text in enumerate(texts)]


def _next_tokens(
    model: Model,
    last_tokens: LastTokens,
    step: int,
    room: int,
    among: Int[np.ndarray, " classes"] | None,
) -> tuple[LastTokens, list[int]]:
    earlier, rest = last_tokens.earlier, last_tokens._replace(earlier=Earlier([], []))
    following, is_finite = _step(
        model.config, model.mesh, earlier, rest, model.weights, room - step, among
    )
    if not to_host(is_finite).all():
        raise InputError(f"{model.name} gives logits that are not finite.")
    return following._replace(preamble=rest.preamble), to_host(following.tokens).tolist()


@partial(jax.jit, static_argnums=(0, 1))
def _with_room(mesh: Mesh, steps: int, last_tokens: LastTokens) -> LastTokens:
    def on_device(last: LastTokens) -> LastTokens:
        room = steps * len(last.tokens)
        own = jnp.arange(len(last.tokens))
        paths = jnp.asarray(last.paths).at[own, last.positions].add(room)
        return last._replace(
            paths=jnp.pad(paths, ((0, 0), (0, steps)), constant_values=NO_ROW),
            earlier=jax.tree.map(lambda rows: jnp.pad(rows, ((0, room), (0, 0))), last.earlier),
        )

    return answering.by_prompt(on_device, mesh, last_tokens)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _step(
    config: DecoderConfig,
    mesh: Mesh,
    earlier: Earlier,
    rest: LastTokens,
    weights: dict[str, Array],
    steps_left: Int[Array, ""],
    among: Int[Array, " classes"] | None,
) -> tuple[LastTokens, Bool[Array, " prompts"]]:
    """The tokens that follow. Those just read move into the room, and leave them their rows."""

    def on_device(
        last: LastTokens, weights: dict[str, Array], steps_left: Array, among: Array | None
    ) -> tuple[LastTokens, Array]:
        decoder, own = bind(config, weights), jnp.arange(len(last.tokens))
        final, kept = decoder(last, answers_only=False, capture=answering.REMEMBERED)
        logits = decoder.logits(final, slice(None) if among is None else among)
        best = logits.argmax(axis=-1).astype(last.tokens.dtype)
        rows = len(last.earlier.keys[0])
        start = rows - steps_left * len(own)
        earlier = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0),
            last.earlier,
            answering.remembered(kept, config.layers),
        )
        paths = jnp.asarray(last.paths).at[own, last.positions].set(start + own)
        paths = paths.at[own, last.positions + 1].set(rows + own)
        tokens = best if among is None else among[best]
        following = LastTokens(tokens, last.positions + 1, paths, earlier)
        return following, jnp.isfinite(logits.max(axis=-1))

    last_tokens = rest._replace(earlier=earlier)
    return answering.by_prompt(on_device, mesh, last_tokens, weights, steps_left, among)
