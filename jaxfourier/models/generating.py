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
from jaxfourier.models.answering import Context
from jaxfourier.models.attention import Earlier, LastTokens
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.layerwise import Stream, by_prompt, run_layers
from jaxfourier.models.model import Model
from jaxfourier.models.weights import bind, outer_weights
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
        context = answering.read_context(model, batch, preamble=preamble)
        if model.training:
            answers = _one_token(model, context, model.training.head)
        else:
            answers = _decode(model, context, max_tokens, "" if shots else string.whitespace)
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


def _one_token(model: Model, context: Context, head: str) -> list[tuple[str, bool]]:
    """Training teaches the answer's one token, and never to stop after it."""
    ids = model.tokenizer.number_ids if head == "numbers" else None
    _, chosen = _next_tokens(model, _with_room(model.mesh, 1, context), 1, ids)
    return [(model.tokenizer.decode([token]), False) for token in chosen]


def _decode(
    model: Model, context: Context, max_tokens: int, skipped: str
) -> list[tuple[str, bool]]:
    tokenizer, context = model.tokenizer, _with_room(model.mesh, max_tokens, context)
    ends = set(tokenizer.special_tokens.values())
    written: list[list[int]] = [[] for _ in range(len(context.last_tokens.tokens))]
    texts, going = [""] * len(written), set(range(len(written)))
    for step in range(max_tokens):
        context, chosen = _next_tokens(model, context, max_tokens - step, None)
        for row in list(going):
            written[row].append(chosen[row])
            texts[row], line_end, _ = tokenizer.decode(written[row]).lstrip(skipped).partition("\n")
            if line_end or chosen[row] in ends:
                going.remove(row)
        if not going:
            break
    return [(text.strip(), row in going) for row, text in enumerate(texts)]


def _next_tokens(
    model: Model, context: Context, steps_left: int, among: Int[np.ndarray, " classes"] | None
) -> tuple[Context, list[int]]:
    """The keys and values of the tokens just read move into the room."""
    last, earlier, preamble = context
    stream, kept = run_layers(model, last, answering.REMEMBERED, earlier=earlier, preamble=preamble)
    rows, share = (len(at) // model.mesh.size for at in (earlier[0].keys, last.tokens))
    start, new = rows - steps_left * share, answering.remembered(kept, model.config.layers)
    earlier = [_written(model.mesh, *pair, start) for pair in zip(earlier, new, strict=True)]
    config, weights = model.config.without_depth, outer_weights(model.weights)
    last, is_finite = _following(config, model.mesh, weights, stream, last, start, among)
    if not to_host(is_finite).all():
        raise InputError(f"{model.name} gives logits that are not finite.")
    return Context(last, earlier, preamble), to_host(last.tokens).tolist()


def _with_room(mesh: Mesh, steps: int, context: Context) -> Context:
    room = steps * len(context.last_tokens.tokens) // mesh.size
    earlier = [_padded(mesh, room, layer) for layer in context.earlier]
    last = context.last_tokens._replace(paths=_longer(mesh, steps, context.last_tokens.paths))
    return Context(last, earlier, context.preamble)


@partial(jax.jit, static_argnums=(0, 1))
def _padded(mesh: Mesh, room: int, earlier: Earlier) -> Earlier:
    pad = partial(jnp.pad, pad_width=((0, room), (0, 0)))
    return by_prompt(partial(jax.tree.map, pad), mesh, earlier)


@partial(jax.jit, static_argnums=(0, 1))
def _longer(mesh: Mesh, steps: int, paths: Int[Array, "prompts _"]) -> Int[Array, "prompts _"]:
    pad = partial(jnp.pad, pad_width=((0, 0), (0, steps)), constant_values=NO_ROW)
    return by_prompt(pad, mesh, paths)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _written(mesh: Mesh, earlier: Earlier, new: Earlier, start: Int[Array, ""]) -> Earlier:
    def on_device(both: tuple[Earlier, Earlier], start: Array) -> Earlier:
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, *both)

    return by_prompt(on_device, mesh, (earlier, new), start)


@partial(jax.jit, static_argnums=(0, 1))
def _following(
    config: DecoderConfig,
    mesh: Mesh,
    weights: dict[str, Array],
    stream: Stream,
    last_tokens: LastTokens,
    start: Int[Array, ""],
    among: Int[Array, " classes"] | None,
) -> tuple[LastTokens, Bool[Array, " prompts"]]:
    def on_device(
        read: tuple[Array, LastTokens],
        weights: dict[str, Array],
        start: Array,
        among: Array | None,
    ) -> tuple[LastTokens, Array]:
        (stream, last), decoder = read, bind(config, weights)
        logits = decoder.logits(decoder.final_norm(stream), slice(None) if among is None else among)
        best, own = logits.argmax(axis=-1).astype(last.tokens.dtype), jnp.arange(len(stream))
        paths = jnp.asarray(last.paths).at[own, last.positions].set(start + own)
        following = LastTokens(best if among is None else among[best], last.positions + 1, paths)
        return following, jnp.isfinite(logits.max(axis=-1))

    return by_prompt(on_device, mesh, (stream, last_tokens), weights, start, among)
