"""Converts text to token ids, and finds the numbers that are a single token each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int, Shaped
from tokenizers import decoders, models, pre_tokenizers

from jaxfourier.errors import InputError, listed

PADDING = -1
BUILTIN_NUMBERS = 1_000
_BUILTIN_WORDS = "Total Add Calculate What Put Ġof Ġand Ġtogether Ġ+ Ġis Ġthe Ġsum ĠAnswer"
_ENCODE_BATCH = 8_192
# Texts to encode a piece after. A piece such as a line break may merge with the first one's end.
_ANCHORS = "a\n", "a"

Prompts = Shaped[np.ndarray, "prompts length"]
"""Token ids, padded on the right with PADDING. They are int32 unless an id is too large for it."""


class PromptError(InputError):
    """A prompt cannot be encoded. `index` is its place among the prompts that were given."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def last_positions(prompts: Prompts) -> Int[np.ndarray, " prompts"]:
    return (prompts != PADDING).sum(axis=1) - 1


def padded(encoded: Sequence[Sequence[int]]) -> Prompts:
    lengths = np.array(list(map(len, encoded)), int)
    ids = list(itertools.chain(*encoded))
    highest = max(ids, default=0)
    dtype = np.int32 if highest < 2**31 else np.int64 if highest < 2**63 else object
    prompts = np.full((len(encoded), lengths.max(initial=1)), PADDING, dtype)
    prompts[np.arange(prompts.shape[1]) < lengths[:, None]] = np.array(ids, dtype)
    return prompts


def indices_in(tokens: Int[np.ndarray, " _tokens"], ids: np.ndarray) -> np.ndarray:
    """Return the index of each id in `tokens`, or PADDING for an id that is not among them."""
    places = np.full(max(tokens.max(), ids.max(initial=0)) + 2, PADDING, np.int32)
    places[tokens] = np.arange(len(tokens))
    return places[ids]


def followed_by(
    prompts: Prompts, more: Int[np.ndarray, "prompts _more"]
) -> Shaped[np.ndarray, "prompts _"]:
    """Append the tokens `more` to each prompt. Both inputs and the result are right-padded."""
    joined = np.hstack([prompts, more])
    joined = np.take_along_axis(
        joined, np.argsort(joined == PADDING, axis=1, kind="stable"), axis=1
    )
    return joined[:, : max(1, (joined != PADDING).any(axis=0).sum())]


@dataclass(frozen=True)
class SourceSettings:
    """A Hugging Face model's settings other than its shape and tokens, under their own keys."""

    config: dict[str, Any]
    """The family, the ids of the start, end and pad tokens, and the dropout rates."""
    tokenizer: dict[str, Any]
    """The start, end and pad tokens as text, and the chat template."""
    generation: dict[str, Any]


class Tokenizer:
    def __init__(
        self, name: str, backend: tokenizers.Tokenizer, source: SourceSettings | None = None
    ) -> None:
        self.name, self.source = name, source
        self.doubles_start = False
        """Whether a BOS token is added even to a prompt that has one, as in some older arms."""
        self._backend = backend
        backend.no_padding()
        backend.no_truncation()

    @classmethod
    def from_json(
        cls, name: str, content: bytes, source: SourceSettings | None = None
    ) -> "Tokenizer":
        return cls(name, tokenizers.Tokenizer.from_buffer(content), source)

    @classmethod
    def builtin(cls, name: str) -> "Tokenizer":
        """Return a tokenizer that needs no download.

        Its tokens are the numbers with and without a leading space, the words of the default
        templates, and single bytes.
        """
        numbers = [f"{space}{n}" for space in ("", "Ġ") for n in range(BUILTIN_NUMBERS)]
        pieces = [*numbers, *_BUILTIN_WORDS.split(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
        vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return cls(name, backend)

    @classmethod
    def modular(cls, name: str, modulus: int) -> "Tokenizer":
        """Return the tokenizer of a modular task. Token n is the number n, and the last is "="."""
        words = [*map(str, range(modulus)), "="]
        backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        return cls(name, backend)

    @property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(
        self, texts: Sequence[str], context: int, preamble: int = 0, with_start: bool = True
    ) -> Prompts:
        """Encode prompts verbatim. This is the one place where a tokenizer may add its BOS.

        A prompt that starts with the BOS token's text gets no second one. Prompts that follow
        `preamble` tokens get none, and no space before them.
        """
        start = self.start_ids if with_start and not self.doubles_start else []
        redundant_start = start if preamble else 2 * start
        encoded: list[list[int]] = []
        while (done := len(encoded)) < len(texts):
            # Batches grow, so that prompts that are far too long are refused after a few.
            batch = list(texts[done : done + min(_ENCODE_BATCH, 16 + 3 * done)])
            batch_ids = (
                self._encode_pieces(batch) if preamble else self._encode_batch(batch, with_start)
            )
            for text, raw_ids in zip(batch, batch_ids, strict=True):
                ids = (
                    raw_ids[len(start) :]
                    if raw_ids[: len(redundant_start)] == redundant_start
                    else raw_ids
                )
                if not 0 < len(ids) <= context - preamble:
                    after = f" after {preamble:,} of examples" if preamble else ""
                    advice = " Use fewer shots." if preamble else ""
                    raise PromptError(
                        f"The prompt {text!r:.80} has {len(ids)} tokens{after}, and the "
                        f"model's context takes 1 to {context}.{advice}",
                        index=len(encoded),
                    )
                encoded.append(ids)
        return padded(encoded)

    @cached_property
    def start_ids(self) -> list[int]:
        """The tokens that the tokenizer puts before every prompt, such as BOS."""
        return self._encode_batch([""], True)[0]

    def _encode_batch(self, texts: list[str], with_special: bool) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=with_special)
        except TypeError as error:  # Python keeps undecodable bytes as lone surrogates.
            raise InputError("A prompt holds bytes that are not UTF-8 text.") from error
        except Exception as error:  # The library raises nothing narrower.
            if not self._is_modular:
                raise
            raise InputError(
                f"A prompt has a word that {self.name} lacks. Its tokens are the numbers "
                f'0..{self.size - 2} and =, as in "1 2 =".'
            ) from error
        return [encoding.ids for encoding in encodings]

    def encode_piece(self, text: str) -> list[int]:
        """Encode text for the middle of a prompt, without adding special tokens or a space."""
        return self._encode_pieces([text])[0]

    def _encode_pieces(self, texts: list[str]) -> list[list[int]]:
        if not self._adds_a_space:
            return self._encode_batch(texts, False)
        return list(map(self._after_an_anchor, texts))

    def _after_an_anchor(self, text: str) -> list[int]:
        for anchor in _ANCHORS:
            start, whole = self._encode_batch([anchor, anchor + text], False)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self._encode_batch([text], False)[0]

    @cached_property
    def _adds_a_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece and add_prefix_space do."""
        if self._is_modular:
            return False
        [alone] = self._encode_batch(["7"], False)
        # A tokenizer that did not come from transformers has no source, and is taken as it is.
        return len(alone) > 1 or (self.source is not None and alone != self._after_an_anchor("7"))

    @property
    def alters_prompts(self) -> bool:
        """Whether it encodes a bare number as a spaced one, or adds a token after each prompt."""
        if self._is_modular:
            return False
        is_spaced = self.encode_piece("7") != self._after_an_anchor("7")
        return is_spaced or bool(self._backend.encode("7").special_tokens_mask[-1])

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not with_special)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder().items()
        return {token.content: index for index, token in added if token.special}

    @cached_property
    def end_ids(self) -> set[int]:
        """The tokens that the model's settings name as the end of its turn."""
        if not (source := self.source):
            return set()
        named = listed(source.generation.get("eos_token_id", source.config.get("eos_token_id")))
        named.append(self.special_tokens.get(source.tokenizer.get("eos_token", "")))
        return {token for token in named if isinstance(token, int)}

    @property
    def plain(self) -> "Tokenizer":
        """The tokenizer as a run folder stores it, without a task's number encoding."""
        return self

    @property
    def has_long_numbers(self) -> bool:
        """Whether numbers of several digits are tokens."""
        return len(self._bare_run) > 10

    @cached_property
    def _bare_run(self) -> Int[np.ndarray, " run"]:
        return self._single_token_numbers("")

    @cached_property
    def number_ids(self) -> Int[np.ndarray, " numbers"]:
        """The number space: entry n is the bare token of n, as in "108"."""
        if len(self._bare_run) < 10 and not self._is_modular:
            raise InputError(
                f"The tokenizer of {self.name} has no number space: {len(self._bare_run)} is not "
                "one token. `jaxfourier ask` needs none. For spectra, filters and training, use a "
                "model with a token for each digit."
            )
        return self._bare_run

    @cached_property
    def spaced_number_ids(self) -> Int[np.ndarray, " spaced"]:
        """The tokens of the numbers after a space: entry n is the token of n, as in " 108"."""
        return self._single_token_numbers(" ")

    @property
    def modulus(self) -> int | None:
        """The modulus P if this is the tokenizer of a task modulo P, and otherwise None."""
        return self.size - 1 if self._is_modular else None

    @property
    def _is_modular(self) -> bool:
        backend = self._backend
        return (
            isinstance(backend.model, models.WordLevel)
            and backend.token_to_id("=") == self.size - 1
        )

    def _single_token_numbers(self, prefix: str) -> Int[np.ndarray, " run"]:
        """Return the tokens of 0, 1, 2, … after `prefix`, up to the first that is not one token."""
        if self._is_modular:
            return np.arange(self.size - 1, dtype=np.int32)
        tokens = []
        for number in itertools.count():
            ids = self.encode_piece(f"{prefix}{number}")
            # Decoding tells a number from the unknown token.
            if len(ids) != 1 or self._backend.decode(ids).strip() != str(number):
                break
            tokens.append(ids[0])
        return np.array(tokens, np.int32)
