"""Divides the operand pairs into training, validation and test splits."""

import math

import numpy as np
from jaxtyping import Int, Shaped

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.tasks.sampling import lengths_of


def split_pairs(
    pairs: Shaped[np.ndarray, "pairs operands"],
    settings: TaskSettings,
    random: np.random.RandomState,
) -> dict[str, Int[np.ndarray, " _chosen"]]:
    """Return the indices into `pairs` of each split."""
    if not settings.symmetric:
        return _split(pairs, settings, random)
    unordered, groups = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
    splits = _split(unordered, settings, random)
    # Shuffled, so that the first prompts of a split are a fair sample of it.
    order = random.permutation(len(pairs))
    return {name: order[np.isin(groups.ravel()[order], rows)] for name, rows in splits.items()}


def _split(
    pairs: Shaped[np.ndarray, "pairs operands"],
    settings: TaskSettings,
    random: np.random.RandomState,
) -> dict[str, Int[np.ndarray, " _chosen"]]:
    split = settings.split
    order = random.permutation(len(pairs))
    if split.train is not None:
        # Validation comes from the far end, so that it is the same for every share of training.
        validation_start = len(pairs) - share_of(len(pairs), split.validation)
        train, test, validation = np.split(
            order, [share_of(len(pairs), split.train), validation_start]
        )
    elif split.by == "random":
        train_count = share_of(len(pairs), 1 - split.validation - split.test)
        validation_count = share_of(len(pairs), split.validation)
        train, validation, test = np.split(order, [train_count, train_count + validation_count])
    else:
        if split.by == "length":
            lengths = lengths_of(pairs[order].max(axis=1, keepdims=True))
            is_held_out = np.isin(lengths, split.held_out or settings.digits or 0)
        else:
            is_held_out = np.isin(pairs[order], _held_out_operands(settings, random))
        is_test = is_held_out.any(axis=1)
        test, seen = order[is_test], order[~is_test]
        validation, train = np.split(seen, [share_of(len(seen), split.validation)])
    # The order is random, so a smaller fraction is a subset of a larger one.
    train = train[: share_of(len(train), split.train_fraction)]
    splits = {"train": train, "validation": validation, "test": test}
    for name, indices in splits.items():
        if not len(indices):
            advice = "Raise task.examples" if settings.is_sampled else "Widen the operand range"
            raise InputError(
                f"task.split leaves none of the {len(pairs):,} pairs for the {name} split. "
                f"{'Raise the modulus' if settings.modulus else advice}, or "
                "change task.split."
            )
    return splits


def share_of(count: int, share: float) -> int:
    return math.floor(round(count * share, 6))


def _held_out_operands(
    settings: TaskSettings, random: np.random.RandomState
) -> Int[np.ndarray, " operands"]:
    split = settings.split
    if split.held_out and split.by == "range":
        return np.arange(split.held_out[0], split.held_out[1] + 1)
    if split.held_out:
        return np.array(split.held_out)
    operands = np.array(settings.operand_range)
    if split.by == "operands":
        operands = random.permutation(operands)
    return operands[len(operands) - share_of(len(operands), split.test) :]
