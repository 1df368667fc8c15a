"""The limits that keep the explorer's page small, however large its source is."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jaxfourier.models.config import TransformerConfig

MAX_MODELS = 12
MAX_ARRAY_BYTES = 20_000_000
"""No further model is added once the arrays of the earlier ones take this much."""
EXAMPLES = 12
MAX_OWN_PROMPTS = 12
MAX_HEADS = 16
MAX_PATTERN_TOKENS = 32
MAX_VALIDATIONS = 100
_LARGE_MODEL_WEIGHTS = 20_000_000

Item = TypeVar("Item")


def max_checkpoints(config: TransformerConfig) -> int:
    return 3 if _is_large(config) else 13


def map_side(config: TransformerConfig) -> int:
    """Return how many operands a map over (a, b) has along each side."""
    return 20 if _is_large(config) else 40


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    """Return at most this many of the items, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[index] for index in np.linspace(0, len(items) - 1, most).round().astype(int)]


def _is_large(config: TransformerConfig) -> bool:
    """The embedding does not count, since it costs a forward pass almost nothing."""
    layer_weights = config.width * (4 * config.width + 2 * config.mlp_width)
    return config.layers * layer_weights > _LARGE_MODEL_WEIGHTS
