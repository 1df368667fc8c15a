"""Runs prompts and their corrupt partners in batches, with hooks, and scores them by a metric."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfourier.analyses.circuits.graph import Graph
from jaxfourier.analyses.circuits.metrics import Metric
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.devices import to_host
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.batching import PaddedBatch
from jaxfourier.inference.forward import forward
from jaxfourier.inference.model import Model
from jaxfourier.inference.suffixes import SuffixBatch, suffix_batches
from jaxfourier.memory import GB, device_memory_bytes
from jaxfourier.models.context import Site
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PADDING, Prompts

# A CPU gains nothing from larger batches, and its caches hold smaller ones better.
_CPU_BATCH_BYTES = 2**30
_CPU_BATCH_TOKENS = 512
_BATCH_TOKENS = 4_096
_BATCH_SHARE_OF_MEMORY = 0.25

DENOISE, NOISE = DIRECTIONS = "denoise", "noise"

Activations = Mapping[Site, Array]
SenderOutputs = Float[Array, "prompts length senders width"]
Version = TypeVar("Version")


@dataclass(frozen=True)
class ScoredPrompts:
    """The prompts of a circuit analysis, any corrupt partners, and the metric."""

    model: Model
    problems: Problems
    clean: Prompts
    """Each starts with any few-shot examples, and ends with any teacher-forced answer tokens."""
    corrupt: Prompts | None
    metric: Metric
    preamble_length: int = 0

    def __len__(self) -> int:
        return len(self.clean)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.model.config)

    @cached_property
    def suffix_lengths(self) -> np.ndarray:
        """How many of each prompt's last tokens a patch can change.

        With corrupt partners, those from the first difference on. Otherwise, all after the
        few-shot examples.
        """
        lengths = (self.clean != PADDING).sum(axis=1)
        if self.corrupt is None:
            return lengths - self.preamble_length
        return lengths - (self.clean != self.corrupt).argmax(axis=1)

    @property
    def run_length(self) -> int:
        """How many of the last tokens a patch can change or the metric reads, in any prompt."""
        return max(int(self.suffix_lengths.max()), self.metric.positions)

    def batches(
        self, label: str, passes: int, vectors_per_token: int, length: int | None = None
    ) -> Iterator["Passes"]:
        """Yield batches that fit in memory, and log the progress of their passes.

        Args:
            label: What the log calls the work.
            passes: How often each batch will be run.
            vectors_per_token: How many arrays of the model's width the analysis holds for a token.
            length: How many of the last tokens are run. By default, all that a patch can change.
        """
        length = length or self.run_length
        size = self._batch_size(label, vectors_per_token, length)
        progress = Progress(f"{label} in {self.model.name}", passes * len(self))
        versions = [self.clean] if self.corrupt is None else [self.clean, self.corrupt]
        for batch in suffix_batches(self.model, versions, length, size):
            yield Passes(self, batch, progress)

    def mean(self, totals: Any) -> Any:
        """Divide sums over the prompts by their number, and refuse values that are not finite."""
        means = np.asarray(totals, np.float64) / len(self)
        if not np.isfinite(means).all():
            raise Unanalysable(
                f"{self.model.name} gives values that are not finite, with the metric "
                f"{self.metric.name}. Check the metric, or choose an earlier step or float32."
            )
        return means

    def _batch_size(self, label: str, vectors_per_token: int, length: int) -> int:
        config, device = self.model.config, self.model.mesh.local_devices[0]
        whole_length = self.clean.shape[1]
        per_token = vectors_per_token * config.width + 4 * config.mlp_width
        per_token += 3 * config.heads * whole_length  # The attention pattern and its scores.
        cache = 2 * config.layers * config.key_width * whole_length
        classes = config.vocabulary if self.metric.classes is None else len(self.metric.classes)
        needed = 4 * (length * per_token + cache + 4 * classes * self.metric.positions)
        free = device_memory_bytes(device) - sum(w.nbytes for w in self.model.weights.values())
        if needed > free:
            raise InputError(
                f"{label} would take {needed / GB:,.1f} GB for a single prompt, of which "
                f"{length:,} tokens must be run, and {free / GB:,.1f} GB of memory is left beside "
                "the model. Use shorter prompts, or pairs that differ nearer their end."
            )
        budget, tokens = _BATCH_SHARE_OF_MEMORY * free, _BATCH_TOKENS
        if device.platform == "cpu":
            budget, tokens = min(budget, _CPU_BATCH_BYTES), _CPU_BATCH_TOKENS
        return max(1, min(math.floor(budget / needed), tokens // length))


class Passes:
    """One batch, which can be run any number of times.

    A site's array is (prompts, length, ...), with the prompts aligned at their ends. If the metric
    reads only the last position, then the last layer computes little else, and most of its sites
    have a length of 1.
    """

    def __init__(self, prompts: ScoredPrompts, batch: SuffixBatch, progress: Progress) -> None:
        self.model, self.rows = prompts.model, batch.filled_indices
        self.clean, self.corrupt = batch.versions[0], batch.versions[-1]
        self.counted = np.arange(len(self.rows)) < len(batch.indices)
        """Whether each row is a real prompt, and not one of the repeats that fill the batch."""
        self._prompts, self._cache, self._progress = prompts, batch.cache, progress

    def forward(
        self, inputs: PaddedBatch, capture: Collection[str | Site] = (), **options: Any
    ) -> tuple[Array, dict[Site, Array]]:
        """Return the last residual stream and the captured values. See `forward` for options."""
        answers_only = self._prompts.metric.positions == 1
        self.count_pass()
        return forward(
            self.model, inputs, capture, cache=self._cache, answers_only=answers_only, **options
        )

    def count_pass(self) -> None:
        """Add one pass over this batch to the log of progress."""
        self._progress.advance(int(self.counted.sum()))

    def run(
        self, inputs: PaddedBatch, capture: Collection[str | Site] = (), **options: Any
    ) -> tuple[Float[Array, ""], dict[Site, Array]]:
        """Return the metric's sum over the prompts, and the captured values."""
        stream, captured = self.forward(inputs, capture, **options)
        values = self._prompts.metric.of_stream(stream, self.rows)
        return _counted_sum(values, self.counted), captured

    def values(self, stream: Array) -> Float[np.ndarray, " counted"]:
        """Return the metric of each real prompt, from the last residual stream."""
        values = self._prompts.metric.of_stream(stream, self.rows)
        return to_host(values)[self.counted].astype(np.float64)


def swapped_to_denoise(direction: str, first: Version, second: Version) -> tuple[Version, Version]:
    """Turn (clean, corrupt) into (the patched version, the source of the patch), or back."""
    return (second, first) if direction == DENOISE else (first, second)


def aligned(source: Array, value: Array) -> Array:
    """Return the last positions of `source`, as many as `value` has."""
    return source[:, source.shape[1] - value.shape[1] :]


def by_node(value: Array, length: int) -> Float[Array, "prompts length nodes width"]:
    """Return a site's array with an axis for its attention heads, or one of size 1 for a module.

    Positions that the last layer has not computed are filled with zeros.
    """
    nodes = value[:, :, None] if value.ndim == 3 else value
    return jnp.pad(nodes, ((0, 0), (length - value.shape[1], 0), (0, 0), (0, 0)))


@jax.jit
def _counted_sum(values: Array, counted: Array) -> Array:
    return jnp.where(counted, values, 0).sum()
