"""Provides a task's splits as arrays, the order of its training examples, and its batch sizes."""

import math
from functools import lru_cache
from operator import itemgetter
from typing import Literal

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxfourier.config.settings import LossOn
from jaxfourier.tasks import packing
from jaxfourier.tasks.dataset import Dataset, Examples
from jaxfourier.tasks.tokenizer import PADDING, followed_by, indices_in
from jaxfourier.training.step.batches import (
    NO_EXAMPLE,
    Batch,
    BatchShape,
    Sequences,
    build_batches,
    group_microbatches,
)

EVALUATION_BATCH = 256
TRAINING_SAMPLE = 512
"""The most training prompts that a validation scores too."""
# Enough to keep the current epoch of 1,000 seeds of the paper's task.
_MAX_CACHED_EPOCHS, _MAX_CACHED_EXAMPLES = 2_048, 2**25


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else math.ceil(examples / batch_size)


class DataLoader:
    def __init__(
        self,
        dataset: Dataset,
        trained_tokens: Int[np.ndarray, " rows"],
        head_tokens: Int[np.ndarray, " head_rows"],
        batch_size: int | Literal["full"],
        pack: bool,
        leaked: Bool[np.ndarray, " test_prompts"],
        loss_on: LossOn,
    ) -> None:
        self.dataset, self.leaked = dataset, leaked
        self.has_clean_part = bool(leaked.any() and not leaked.all())
        self.trained_tokens, self.head_tokens = trained_tokens, head_tokens
        self.is_full_batch = batch_size == "full"
        self.batch_size = (
            len(dataset.train) if batch_size == "full" else min(batch_size, len(dataset.train))
        )
        self.steps_per_epoch = steps_per_epoch(len(dataset.train), batch_size)
        self._pack = pack
        table = dataset.table
        all_inputs = dataset.joined().teacher_forced(dataset.tokenizer)
        self.prompt_length = all_inputs.shape[1]
        tokens = np.arange(all_inputs.max() + 1) if table is None else table.rows
        self._features = None if table is None else table.features
        # An unused row of a packed batch may hold a token that does not train.
        self._embedding_rows = indices_in(trained_tokens, tokens).clip(0)
        self.sequences = self._sequences(dataset.train)
        self.queries = self.sequences.classes.shape[1] if dataset.tokenizer.is_autoregressive else 1
        """The number of positions at which a prompt predicts its answer."""
        self._is_loss_on_sequence = loss_on == "sequence"
        if self._is_loss_on_sequence:
            prompt_classes = indices_in(head_tokens, dataset.train.prompts[:, 1:])
            classes = followed_by(prompt_classes, np.asarray(self.sequences.classes))
            self.sequences = self.sequences._replace(classes=classes)
        self._lengths = (self.sequences.inputs != PADDING).sum(axis=1)
        # Long problems share few prefixes. With the same mix of lengths, batches need fewer rows.
        self._ranks = (
            _stratified_ranks(len(dataset.train), self.batch_size) if self.queries > 1 else None
        )
        # A long epoch takes many dispatches. Shuffling it for each would cost a tenth of a step.
        cached_epochs = min(_MAX_CACHED_EPOCHS, _MAX_CACHED_EXAMPLES // len(dataset.train))
        self._epoch = lru_cache(cached_epochs)(self._shuffled)
        self._packed_rows: dict[int, int] = {}
        self._evaluation: dict[int, dict[str, list[Batch]]] = {}

    def prompts(self, microbatches: int) -> int:
        """Return the number of prompts in one microbatch of a training batch."""
        return math.ceil(self.batch_size / microbatches)

    def rows(self, microbatches: int) -> int:
        """Return the most rows that one microbatch of a training batch can need."""
        prompts = self.prompts(microbatches)
        if not self._pack:
            return prompts * self.prompt_length
        if prompts not in self._packed_rows:
            inputs = np.asarray(self.sequences.inputs)
            self._packed_rows[prompts] = packing.worst_case_rows(inputs, prompts)
            if self._ranks is not None and microbatches == 1:
                unshared = np.append(np.sort(self._lengths), 0)[self._ranks].sum(axis=1).max()
                self._packed_rows[prompts] = min(self._packed_rows[prompts], int(unshared))
        return self._packed_rows[prompts]

    def order(self, seed: int, first_step: int, count: int) -> Int[np.ndarray, "count prompts"]:
        """Return the indices of each step's training examples. A short batch ends in NO_EXAMPLE."""
        first_epoch, offset = divmod(first_step, self.steps_per_epoch)
        epochs = math.ceil((offset + count) / self.steps_per_epoch)
        order = [self._epoch(seed, epoch) for epoch in range(first_epoch, first_epoch + epochs)]
        batches = order[0] if epochs == 1 else np.concatenate(order)
        return batches[offset : offset + count]

    def _shuffled(self, seed: int, epoch: int) -> Int[np.ndarray, "steps prompts"]:
        size = len(self.dataset.train)
        random = np.random.RandomState([seed, 1, epoch])
        shuffled = random.permutation(size).astype(np.int32)
        if self._ranks is None:
            filled = np.pad(shuffled, (0, -size % self.batch_size), constant_values=NO_EXAMPLE)
            return filled.reshape(-1, self.batch_size)
        by_length = shuffled[np.argsort(self._lengths[shuffled], kind="stable")]
        batches = np.append(by_length, np.int32(NO_EXAMPLE))[self._ranks]
        random.shuffle(batches[: size // self.batch_size])
        return batches

    def batch_shape(self, microbatches: int, has_dropout: bool) -> BatchShape:
        has_origins = has_dropout and microbatches > 1
        return BatchShape(
            microbatch_prompts=self.prompts(microbatches),
            microbatch_rows=self.rows(microbatches) if self._pack else None,
            whole_rows=self.rows(1) if self._pack and has_origins else None,
            has_queries=self.queries > 1 or self._is_loss_on_sequence,
            has_origins=has_origins,
        )

    def evaluation_prompts(self, microbatches: int) -> int:
        largest = max(len(self.dataset.validation), len(self.dataset.test))
        return min(EVALUATION_BATCH, math.ceil(largest / microbatches))

    def evaluation_batches(self, microbatches: int) -> dict[str, list[Batch]]:
        """Return the batches of each split, all with the same shape.

        Evaluation has no dropout, so its batches are always packed.
        """
        if microbatches in self._evaluation:
            return self._evaluation[microbatches]
        splits = {"validation": self.dataset.validation, "test": self.dataset.test}
        # The split is shuffled, so these are a fair sample. They never cost more than the others.
        sample = min(TRAINING_SAMPLE, max(map(len, splits.values())))
        splits["train"] = self.dataset.train.take(slice(sample))
        if self.has_clean_part:
            splits["clean"] = self.dataset.test.take(np.flatnonzero(~self.leaked))
        size = self.evaluation_prompts(microbatches)
        sequences = {name: self._sequences(split) for name, split in splits.items()}
        orders = {
            name: packing.sorted_batches(np.asarray(split.inputs), size * microbatches)
            for name, split in sequences.items()
        }
        orders = {name: order.reshape(-1, size) for name, order in orders.items()}
        capacity = max(
            int(packing.count_nodes(sequences[name].inputs[order]).max())
            for name, order in orders.items()
        )
        batches = {}
        for name, order in orders.items():
            counted = np.arange(order.size).reshape(order.shape) < len(splits[name])
            stack = build_batches(sequences[name], order, counted, capacity, self.queries > 1)
            stack = group_microbatches(stack, microbatches)
            count = len(order) // microbatches
            batches[name] = [jax.tree.map(itemgetter(index), stack) for index in range(count)]
        self._evaluation[microbatches] = batches
        return batches

    def _sequences(self, examples: Examples) -> Sequences:
        inputs = examples.teacher_forced(self.dataset.tokenizer)
        classes = examples.targets
        if classes is None:
            # The numbers are the first rows of the output layer, so an answer is its own class.
            classes = examples.answers[:, None]
        else:
            classes = self.dataset.tokenizer.target_classes(classes, self.head_tokens)
        padding = (0, 0), (0, self.prompt_length - inputs.shape[1])
        inputs = np.pad(inputs, padding, constant_values=PADDING)
        ranks = packing.lexicographic_ranks(inputs)
        return Sequences(inputs, classes, ranks, self._embedding_rows, self._features)


def _stratified_ranks(count: int, size: int) -> Int[np.ndarray, "batches size"]:
    """Return the ranks below `count`, spread evenly over batches. The last batch may be short."""
    last_batch = np.linspace(0, count, count % size, endpoint=False).astype(int)
    full_batches = np.delete(np.arange(count), last_batch).reshape(size, -1).T
    return (
        np.append(full_batches, [*last_batch, *[NO_EXAMPLE] * (-count % size)])
        .astype(int)
        .reshape(-1, size)
    )
