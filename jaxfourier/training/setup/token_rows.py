"""Chooses the rows of the embedding and of the output layer that take part in training."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import CUSTOM, Arm
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.edits import EditScope
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, weight_shapes
from jaxfourier.tasks.dataset import Dataset
from jaxfourier.training.step.optimizers import Optimizer


class TokenRows(NamedTuple):
    """The token rows that take part in training. Both arrays start with the answer tokens."""

    embedding: Int[np.ndarray, " rows"]
    """The token of each row of the embedding that trains."""
    head: Int[np.ndarray, " head_rows"]
    """The token of each row of the output layer that trains."""
    classes: int
    """The number of leading rows of the output layer that the softmax runs over."""
    read_rows: int
    """The number of leading rows of the embedding that prompts can read."""


def choose_token_rows(
    arm: Arm,
    config: TransformerConfig,
    dataset: Dataset,
    scope: EditScope,
    optimizer: Optimizer,
    frozen: frozenset[str],
) -> TokenRows:
    """Return the rows that train.

    Rows that never get a gradient are left out, if the optimiser's effect on such a row is known.
    """
    encoding = dataset.tokenizer
    answers = dataset.answer_format.tokens
    # An edited or a copied row must be in the checkpoints, even if no prompt has it.
    copied = [encoding.spaced_number_ids] if arm.embedding.is_from_a_run else []
    reached = np.concatenate([dataset.token_ids, answers, *scope.tokens.values(), *copied])

    task_tokens = _starting_with(answers, reached)
    # Mixed precision has all of the task's rows first. Stored runs fix the order of the others.
    leading_tokens = task_tokens if arm.train.precision == "mixed" else answers
    all_tokens = _starting_with(leading_tokens, np.arange(config.vocabulary))
    uses_whole_vocabulary = encoding.uses_whole_vocabulary(arm.train.head)
    if not _may_leave_rows_out(arm, config, optimizer, frozen):
        embedding = head = all_tokens
    elif config.tied_head:
        embedding = head = all_tokens if uses_whole_vocabulary else task_tokens
    else:
        embedding, head = task_tokens, all_tokens if uses_whole_vocabulary else answers

    classes = len(head if uses_whole_vocabulary else answers)
    if not encoding.is_autoregressive:  # Each place of the answer has its own logits.
        assert dataset.train.targets is not None
        classes *= dataset.train.targets.shape[1]
    read_rows = int(np.flatnonzero(np.isin(embedding, reached)).max()) + 1
    return TokenRows(embedding=embedding, head=head, classes=classes, read_rows=read_rows)


def _may_leave_rows_out(
    arm: Arm, config: TransformerConfig, optimizer: Optimizer, frozen: frozenset[str]
) -> bool:
    if arm.task.modulus or arm.train.loss == CUSTOM:  # The user's loss may read any row.
        return False
    token_indexed = weight_shapes(config).keys() & {EMBEDDING, HEAD, HEAD_BIAS}
    return optimizer.only_decays_idle_rows or token_indexed <= frozen


def _starting_with(
    first: Int[np.ndarray, " _first"], tokens: Int[np.ndarray, " _tokens"]
) -> Int[np.ndarray, " _all"]:
    return np.concatenate([first, np.setdiff1d(tokens, first)]).astype(np.int32)
