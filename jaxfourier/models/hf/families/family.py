"""What a model family has to state: how to read its config.json, and where each tensor goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.configs import StoredConfig
from jaxfourier.models.weights import HEAD, HEAD_BIAS, Weights, weight_shapes

HEAD_MODULE = "lm_head"
FUSED_ATTENTION = "attention.query attention.key attention.value"
QUERY_KEY_NORMS = {
    "self_attn.q_norm": "attention.query_norm",
    "self_attn.k_norm": "attention.key_norm",
}


class Stored(NamedTuple):
    """One tensor of a checkpoint. It holds several of our weights side by side, or one."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    is_transposed: bool = False
    groups: int = 1
    """Its weights take turns this many times."""
    widths: tuple[int, ...] = ()
    """Of each weight in one turn, if there are several."""

    def split(self, tensor: np.ndarray) -> Weights:
        tensor = tensor.T if self.is_transposed else tensor
        leading = tensor.shape[:-1]
        turns = tensor.reshape(*leading, self.groups, -1)
        parts = np.split(turns, np.cumsum(self.widths[:-1], dtype=int), axis=-1)
        return {
            name: _contiguous(part.reshape(*leading, -1))
            for name, part in zip(self.names, parts, strict=True)
        }

    def join(self, weights: Mapping[str, Any]) -> np.ndarray:
        parts = [np.asarray(weights[name]) for name in self.names]
        leading = parts[0].shape[:-1]
        turns = [part.reshape(*leading, self.groups, -1) for part in parts]
        tensor = np.concatenate(turns, axis=-1).reshape(*leading, -1)
        return _contiguous(tensor.T if self.is_transposed else tensor)


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    example: str
    config: type[StoredConfig]
    prefix: str
    """Of every key but the head's. Checkpoints come with it and without."""
    outer: dict[str, str]
    layers: str
    block: dict[str, str]
    """From a stored module to ours, or to several with spaces between."""
    buffers: tuple[str, ...] = ()
    """Constants of each layer, which older checkpoints hold."""
    dropouts: tuple[str, ...] = ("attention_dropout",)
    """The keys of its config that hold a rate. That of the residual stream comes last."""
    head: str = HEAD_MODULE
    is_transposed: bool = True
    """PyTorch's Linear is (out, in). Ours is (in, out)."""
    fuses_by_head: bool = False

    def key_table(self, config: TransformerConfig) -> dict[str, Stored]:
        """By the keys that transformers writes."""
        shapes = weight_shapes(config)
        modules = {self.prefix + key: ours.split() for key, ours in self.outer.items()}
        for layer in range(config.layers):
            for key, ours in self.block.items():
                names = [f"blocks.{layer}.{name}" for name in ours.split()]
                modules[f"{self.prefix}{self.layers}.{layer}.{key}"] = names
        table = {
            f"{self.head}.{part}": Stored((name,), shapes[name])
            for part, name in (("weight", HEAD), ("bias", HEAD_BIAS))
            if name in shapes
        }
        for key, names in modules.items():
            groups = config.heads if self.fuses_by_head and len(names) > 1 else 1
            for part, ending in _PARTS:
                if (weights := tuple(name + ending for name in names))[0] in shapes:
                    widths = tuple(shapes[name][-1] // groups for name in weights)
                    order = -1 if self.is_transposed and ending == ".weight" else 1
                    shape = (*shapes[weights[0]][:-1], groups * sum(widths))[::order]
                    table[f"{key}.{part}"] = Stored(weights, shape, order < 0, groups, widths)
        return table

    def short_key(self, key: str) -> str:
        """The same for every spelling of a key."""
        return key.removeprefix(self.prefix).replace(f"{self.head}.", f"{HEAD_MODULE}.")

    def buffer_keys(self, config: TransformerConfig) -> set[str]:
        return {
            f"{self.layers}.{layer}.{key}" for layer in range(config.layers) for key in self.buffers
        }


# A stored module's parts, and the endings of our names for them: a table, a Linear, a norm.
_PARTS = (("weight", ""), ("weight", ".weight"), ("weight", ".gain"), ("bias", ".bias"))
_STRIP_COLUMNS = 64


def _contiguous(array: np.ndarray) -> np.ndarray:
    """In strips that stay in the cache, which transposes a large matrix several times faster."""
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIP_COLUMNS):
        copy[..., start : start + _STRIP_COLUMNS] = array[..., start : start + _STRIP_COLUMNS]
    return copy
