"""A task's batches, in pieces, with tokens renumbered to the rows that are trained."""

import math
from operator import itemgetter
from typing import Literal

import jax
import numpy as np
from jaxtyping import Int

from jaxfourier.tasks import packing
from jaxfourier.tasks.arithmetic import Examples, Task
from jaxfourier.training.step import Batch

EVALUATION_BATCH = 256
_FILLER = -1


class Feed:
    def __init__(
        self,
        task: Task,
        trained_tokens: Int[np.ndarray, " rows"],
        head_tokens: Int[np.ndarray, " head_rows"],
        batch_size: int | Literal["full"],
        pack: bool,
    ) -> None:
        self.task = task
        self.trained_tokens, self.head_tokens = trained_tokens, head_tokens
        self.is_full_batch = batch_size == "full"
        self.batch_size = (
            len(task.train) if batch_size == "full" else min(batch_size, len(task.train))
        )
        self.steps_per_epoch = math.ceil(len(task.train) / self.batch_size)
        self.prompt_length = task.train.prompts.shape[1]
        self._pack = pack
        self._row_of_token = np.zeros(trained_tokens.max() + 1, np.int32)
        self._row_of_token[trained_tokens] = np.arange(len(trained_tokens))
        self._packed_rows: dict[int, int] = {}
        self._full_batches: dict[tuple[int, bool], Batch] = {}
        self._evaluation: dict[int, dict[str, list[Batch]]] = {}

    def prompts(self, pieces: int) -> int:
        """In one piece of a training batch."""
        return math.ceil(self.batch_size / pieces)

    def rows(self, pieces: int) -> int:
        """The most that one piece of a training batch needs."""
        prompts = self.prompts(pieces)
        if not self._pack:
            return prompts * self.prompt_length
        if prompts not in self._packed_rows:
            self._packed_rows[prompts] = packing.worst_case_rows(self.task.train.prompts, prompts)
        return self._packed_rows[prompts]

    def order(self, seed: int, first_step: int, count: int) -> Int[np.ndarray, "count prompts"]:
        """The training examples of each step. A short batch ends in negative entries."""
        first_epoch, offset = divmod(first_step, self.steps_per_epoch)
        epochs = math.ceil((offset + count) / self.steps_per_epoch)
        order = np.full((epochs, self.steps_per_epoch * self.batch_size), _FILLER)
        size = len(self.task.train)
        for epoch, row in enumerate(order, first_epoch):
            row[:size] = np.random.RandomState([seed, 1, epoch]).permutation(size)
        return order.reshape(-1, self.batch_size)[offset : offset + count]

    def training_batches(
        self, seed: int, first_step: int, count: int, pieces: int, has_dropout: bool
    ) -> Batch:
        """One for each step, or the full batch once."""
        if not self.is_full_batch:
            return self._divided(self.order(seed, first_step, count), pieces, has_dropout)
        if (key := (pieces, has_dropout)) not in self._full_batches:
            self._full_batches[key] = self._divided(np.arange(self.batch_size)[None], *key)
        return self._full_batches[key]

    def _divided(
        self, order: Int[np.ndarray, "count prompts"], pieces: int, has_dropout: bool
    ) -> Batch:
        counted = order != _FILLER
        order = np.where(counted, order, order[:, :1])
        places = np.arange(pieces * self.prompts(pieces)).reshape(pieces, -1)
        is_inside = places < self.batch_size
        places = np.where(is_inside, places, 0)
        batches = self._training(order[:, places], counted[:, places] & is_inside, pieces)
        if has_dropout and pieces > 1:
            whole = self._training(order, counted, 1)
            origins = packing.find_origins(whole.rows, batches.rows, places)
            batches = batches._replace(origins=origins)
        return _in_pieces(batches, pieces)

    def evaluation_prompts(self, pieces: int) -> int:
        largest = max(len(self.task.validation), len(self.task.test))
        return min(EVALUATION_BATCH, math.ceil(largest / pieces))

    def evaluation_batches(self, pieces: int) -> dict[str, list[Batch]]:
        """Both splits in one shape. Evaluation has no dropout, so it is always packed."""
        if pieces in self._evaluation:
            return self._evaluation[pieces]
        splits = {"validation": self.task.validation, "test": self.task.test}
        size = self.evaluation_prompts(pieces)
        orders = {
            name: packing.sorted_batches(split.prompts, pieces * size).reshape(-1, size)
            for name, split in splits.items()
        }
        capacity = max(
            int(packing.count_nodes(splits[name].prompts[order]).max())
            for name, order in orders.items()
        )
        batches = {}
        for name, order in orders.items():
            counted = np.arange(order.size) < len(splits[name])
            stack = _in_pieces(self._batches(splits[name], order, counted, capacity), pieces)
            count = len(order) // pieces
            batches[name] = [jax.tree.map(itemgetter(at), stack) for at in range(count)]
        self._evaluation[pieces] = batches
        return batches

    def _training(self, order: np.ndarray, counted: np.ndarray, pieces: int) -> Batch:
        capacity = self.rows(pieces) if self._pack else None
        return self._batches(self.task.train, order.reshape(-1, order.shape[-1]), counted, capacity)

    def _batches(
        self,
        examples: Examples,
        order: Int[np.ndarray, "batches prompts"],
        counted: np.ndarray,
        capacity: int | None,
    ) -> Batch:
        prompts = examples.prompts[order]
        rows = packing.pad(prompts) if capacity is None else packing.pack(prompts, capacity)
        # The numbers are the first trained rows, so an answer is its own class.
        rows = rows._replace(tokens=self._row_of_token[rows.tokens])
        weights = counted.reshape(order.shape).astype(np.float32)
        return Batch(rows, examples.answers[order], weights, None)


def _in_pieces(batches: Batch, pieces: int) -> Batch:
    return jax.tree.map(lambda at: at.reshape(len(at) // pieces, pieces, *at.shape[1:]), batches)
