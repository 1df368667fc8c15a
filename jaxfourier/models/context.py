"""The inputs of a block other than the residual stream, and the sites where hooks act."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxfourier.models.dropout import Dropout
from jaxfourier.models.precision import EXACT, Precision
from jaxfourier.tasks.packing import PackedBatch

HEAD_INPUT_SITES = ("query_in", "key_in", "value_in")
"""Each attention head's own copy of the residual stream, before the norm."""
LAYER_SITES = (
    *HEAD_INPUT_SITES,
    *("query", "key", "value", "attn_pattern", "heads", "head_out", "attn_out"),
    *("resid_mid", "mlp_in", "neuron_inputs", "neurons", "mlp_out", "resid"),
)
"""The sites of one layer, in the order in which a block computes them."""
SITES = ("embed", *LAYER_SITES)
# The two modules that write to the residual stream, by the names that analyses give them.
MODULE_SITES = {"attn": "attn_out", "mlp": "mlp_out"}
Layer = int | Int[Array, ""]
"""A layer's index. It is an array where the layers share one compiled program."""


class Site(NamedTuple):
    """A place in the model where activations can be read or changed."""

    name: str
    layer: int = 0


@dataclass(frozen=True)
class Hooks:
    """Changes and records the values at the sites of one layer, by the site's name."""

    capture: Collection[str] = ()
    functions: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    captured: dict[str, Array] = field(default_factory=dict)
    differentiated: Collection[str] = ()
    """The sites whose functions keep the values as they are, and serve only to take gradients."""

    def __call__(self, name: str, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if name in self.functions:
            value = self.functions[name](value)
        if name in self.capture:
            self.captured[name] = value
        return value

    def changes(self, name: str) -> bool:
        return name in self.functions

    def visits(self, name: str) -> bool:
        return name in self.functions or name in self.capture


class KVCache(NamedTuple):
    """One layer's keys and values for the tokens that have been read already."""

    keys: Float[Array, "rows key_width"]
    values: Float[Array, "rows key_width"]


class LastTokens(NamedTuple):
    """Rows for the last tokens of prompts whose earlier tokens have been read already.

    A prompt may have several rows, side by side. They are copies that do not see each other.
    """

    tokens: Int[np.ndarray | Array, " rows"]
    positions: Int[np.ndarray | Array, " rows"]
    paths: Int[np.ndarray | Array, "prompts length"]
    """As in `PackedBatch`, but only for the earlier tokens."""
    features: Float[np.ndarray | Array, "rows features"] | None = None


@dataclass(frozen=True)
class BlockContext:
    """Everything that a block needs besides the residual stream."""

    rows: PackedBatch | LastTokens
    layer: Layer = 0
    answers_only: bool = False
    """Whether the block computes and returns only the rows at which the prompts answer."""
    precision: Precision = EXACT
    dropout: Dropout = field(default_factory=Dropout)
    hooks: Hooks = field(default_factory=Hooks)
    cache: KVCache | None = None
    """The keys and values of the tokens before `LastTokens`, or of those in `cache_paths`."""
    cache_paths: Int[np.ndarray | Array, "prompts earlier"] | None = None
    """For padded prompts that go on from cached tokens, the rows of those tokens in the cache."""
    preamble: KVCache | None = None
    """The keys and values of the tokens that stand before every prompt."""
