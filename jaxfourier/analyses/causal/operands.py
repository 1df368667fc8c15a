"""Finds the numbers in encoded prompts, however many tokens they take."""

import re

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.tokenizer import PADDING, Prompts

_NUMBER_PIECE = re.compile(r"( *)([0-9]+)")
_ANY_NUMBER = PADDING - 1


def layouts(tokenizer: NumberEncoding, prompts: Prompts) -> list[tuple[int, ...]]:
    """Return each prompt's tokens, with one value in place of all tokens of numbers.

    Prompts with the same layout have the same words, and their numbers at the same positions.
    """
    general = np.where(_number_tokens(tokenizer, prompts)[0], _ANY_NUMBER, prompts)
    return [tuple(row[row != PADDING].tolist()) for row in general]


def number_starts(tokenizer: NumberEncoding, prompts: Prompts) -> Int[np.ndarray, "prompts length"]:
    """Return for each token where its number starts, or its own position if it is in no number."""
    is_number, has_space = _number_tokens(tokenizer, prompts)
    continues = np.zeros(prompts.shape, bool)
    continues[:, 1:] = is_number[:, :-1] & is_number[:, 1:] & ~has_space[:, 1:]
    return np.maximum.accumulate(np.where(continues, 0, np.arange(prompts.shape[1])), axis=1)


def differing_number(
    tokenizer: NumberEncoding, clean: Prompts, corrupt: Prompts
) -> Int[np.ndarray, "pairs tokens"] | None:
    """Return the positions of the one number in which each pair differs, from its last token.

    A shorter number is padded with PADDING. The result is None if a pair differs anywhere else.
    """
    starts, differs = number_starts(tokenizer, clean), clean != corrupt
    first = starts[np.arange(len(clean)), differs.argmax(axis=1)]
    is_inside = (starts == first[:, None]) & _number_tokens(tokenizer, clean)[0]
    if (differs & ~is_inside).any():
        return None
    counts = is_inside.sum(axis=1)
    positions = (first + counts - 1)[:, None] - np.arange(counts.max())
    return np.where(positions >= first[:, None], positions, PADDING)


def numbers_so_far(
    tokenizer: NumberEncoding, prompts: Prompts, positions: Int[np.ndarray, "prompts tokens"]
) -> Shaped[np.ndarray, "prompts tokens"]:
    """Return the number that the model has read at each position that `differing_number` gives.

    For the tokens 1, 0 and 8, that is 108, 10 and 1. The result is 0 where a position is PADDING.
    """
    values = np.zeros(positions.shape, object)
    for row, (prompt, span) in enumerate(zip(prompts, positions, strict=True)):
        ids = prompt[span[span != PADDING]].tolist()
        for index in range(len(ids)):
            values[row, index] = int(tokenizer.decode(ids[index:][::-1]).replace(" ", ""))
    return values


def from_place(
    tokenizer: NumberEncoding, numbers: Shaped[np.ndarray, " numbers"], place: int | None
) -> Shaped[np.ndarray, " numbers"]:
    """Drop the digits that are below this place. With a token for each digit, 108 from 1 is 10."""
    if not place:
        return numbers

    def upper_part(number: int) -> int:
        if tokenizer.group_digits:
            digits = tokenizer.group_digits * place
        else:
            digits = len(tokenizer.decode(tokenizer.encode_piece(str(abs(number)))[-place:]))
        return (-1 if number < 0 else 1) * (abs(number) // 10**digits)

    return np.array(list(map(upper_part, numbers.tolist())), object)


def _number_tokens(
    tokenizer: NumberEncoding, prompts: Prompts
) -> tuple[Bool[np.ndarray, "prompts length"], Bool[np.ndarray, "prompts length"]]:
    """Return which tokens are digits, and which of those have a space before them."""
    tokens, inverse = np.unique(prompts, return_inverse=True)
    texts = ("" if token == PADDING else tokenizer.decode([token]) for token in tokens.tolist())
    matches = map(_NUMBER_PIECE.fullmatch, texts)
    kinds = np.array([(bool(match), bool(match and match[1])) for match in matches])
    is_number, has_space = kinds.T[:, inverse.reshape(prompts.shape)]
    return is_number, has_space
