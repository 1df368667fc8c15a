"""Samples pairs of operands from a range that is too large to list."""

import itertools
import math
from functools import lru_cache

import numpy as np
from jaxtyping import Shaped

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError

DEFAULT_EXAMPLES = 100_000
_DRAWN_AT_ONCE = 65_536
_LIMB_DIGITS = 9

Numbers = Shaped[np.ndarray, "*numbers"]
"""An array of integers. It holds Python's integers where int64 may be too small."""


def sampled_pairs(settings: TaskSettings) -> Shaped[np.ndarray, "pairs 2"]:
    """Return distinct pairs with a <= b, so that no problem's mirror image is in another split."""
    assert settings.digits
    operands = 10**settings.digits
    has_mirrors = settings.order == "both"
    problems = operands**2 if has_mirrors else operands * (operands + 1) // 2
    examples = settings.examples or min(DEFAULT_EXAMPLES, problems)
    if examples > problems:
        raise InputError(
            f"task.examples = {examples:,}, but task.digits = {settings.digits} has only "
            f"{problems:,} problems{'' if has_mirrors else ' apart from their mirror images'}."
        )
    pairs = _sampled(settings.digits, examples, settings.data_seed)
    if not has_mirrors:
        return pairs
    return pairs[: np.searchsorted(np.cumsum(1 + (pairs[:, 0] != pairs[:, 1])), examples) + 1]


def sampled_operands(settings: TaskSettings) -> Shaped[np.ndarray, "problems operands"]:
    """Return distinct problems of three or more operands, each in ascending order."""
    count, digits = settings.operands, settings.digits
    values = range(10**digits) if digits else settings.operand_range
    problems = math.comb(values.stop - values.start + count - 1, count)
    examples = settings.examples or min(DEFAULT_EXAMPLES, problems)
    if examples > problems:
        raise InputError(
            f"task.examples = {examples:,}, but these {count} operands give only {problems:,} "
            "problems apart from their order."
        )
    return _sampled_operands(values, digits, count, examples, settings.data_seed)


@lru_cache(maxsize=2)
def _sampled_operands(
    values: range, digits: int | None, count: int, examples: int, seed: int
) -> Shaped[np.ndarray, "problems operands"]:
    random = np.random.RandomState([seed, 6])
    if math.comb(values.stop - values.start + count - 1, count) <= 4 * examples:
        # Drawing would mostly repeat itself.
        listed = np.array(list(itertools.combinations_with_replacement(values, count)), object)
        return listed[random.permutation(len(listed))[:examples]]
    distinct: dict[tuple[int, ...], None] = {}
    while len(distinct) < examples:
        columns = [
            _operands(digits, random)
            if digits
            else random.randint(values.start, values.stop, _DRAWN_AT_ONCE, np.int32)
            for _ in range(count)
        ]
        distinct |= dict.fromkeys(map(tuple, np.sort(np.column_stack(columns), axis=1).tolist()))
    return np.array(list(distinct)[:examples], object)


def lengths_of(numbers: Numbers) -> np.ndarray:
    return np.array([len(str(abs(n))) for n in numbers.ravel().tolist()]).reshape(numbers.shape)


@lru_cache(maxsize=2)
def _sampled(digits: int, count: int, seed: int) -> Shaped[np.ndarray, "pairs 2"]:
    """Draw `count` distinct pairs.

    An operand's length is drawn uniformly, and then its value among the numbers of that length.
    There are few short pairs, so those may run out.
    """
    random = np.random.RandomState([seed, 4])  # NumPy never changes its stream.
    if 100**digits <= 8 * count:  # Drawing would mostly repeat itself.
        pairs = np.stack(np.triu_indices(10**digits), axis=1)
        sizes = np.bincount(lengths := lengths_of(np.arange(10**digits)))
        rarity = sizes[lengths[pairs]].prod(axis=1)
        order = np.argsort(random.standard_exponential(len(pairs)) * rarity, kind="stable")
        return pairs[order[:count]].astype(object)
    distinct_pairs: dict[tuple[int, int], None] = {}
    while len(distinct_pairs) < count:
        a, b = (_operands(digits, random) for _ in range(2))
        distinct_pairs |= dict.fromkeys(zip(np.minimum(a, b), np.maximum(a, b), strict=True))
    return np.array(list(distinct_pairs)[:count], object)


def _operands(digits: int, random: np.random.RandomState) -> Numbers:
    powers = np.array([10**length for length in range(digits + 1)], object)
    lengths = random.randint(1, digits + 1, _DRAWN_AT_ONCE, np.int32)
    lowest = np.where(lengths > 1, powers[lengths - 1], 0)
    wide = np.zeros(_DRAWN_AT_ONCE, object)
    for _ in range(digits // _LIMB_DIGITS + 2):  # The spare digits make the remainder uniform.
        limb = random.randint(10**_LIMB_DIGITS, size=_DRAWN_AT_ONCE, dtype=np.int32)
        wide = wide * 10**_LIMB_DIGITS + limb.astype(object)
    return lowest + wide % (powers[lengths] - lowest)
