"""Describes a model family: how to read its config.json, and which weights each tensor holds."""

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
    """One tensor of a checkpoint. It holds one of our weights, or several side by side."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    is_transposed: bool = False
    groups: int = 1
    """The number of groups along the output axis. Each group has a slice of every weight."""
    widths: tuple[int, ...] = ()
    """The width of each weight's slice within one group, if there are several weights."""

    def split(self, tensor: np.ndarray) -> Weights:
        """Split the stored tensor into our weights."""
        tensor = tensor.T if self.is_transposed else tensor
        leading = tensor.shape[:-1]
        grouped = tensor.reshape(*leading, self.groups, -1)
        pieces = np.split(grouped, np.cumsum(self.widths[:-1], dtype=int), axis=-1)
        return {
            name: _contiguous(piece.reshape(*leading, -1))
            for name, piece in zip(self.names, pieces, strict=True)
        }

    def join(self, weights: Mapping[str, Any]) -> np.ndarray:
        """Join our weights into the stored tensor. This is the inverse of `split`."""
        arrays = [np.asarray(weights[name]) for name in self.names]
        leading = arrays[0].shape[:-1]
        grouped = [array.reshape(*leading, self.groups, -1) for array in arrays]
        tensor = np.concatenate(grouped, axis=-1).reshape(*leading, -1)
        return _contiguous(tensor.T if self.is_transposed else tensor)


@dataclass(frozen=True)
class Family:
    """The config class and the checkpoint keys of one family of Hugging Face models."""

    model_type: str
    architecture: str
    example: str
    config: type[StoredConfig]
    prefix: str
    """The prefix of every key except the output layer's. A checkpoint may leave it out."""
    outer: dict[str, str]
    layers: str
    block: dict[str, str]
    """Maps each stored module of a layer to our name for it, or to several separated by spaces."""
    buffers: tuple[str, ...] = ()
    """The keys of the constants that older checkpoints store for each layer."""
    dropouts: tuple[str, ...] = ("attention_dropout",)
    """The config keys that hold a dropout rate. The rate of the residual stream comes last."""
    head: str = HEAD_MODULE
    is_transposed: bool = True
    """Whether matrices are stored as (out, in), like PyTorch's Linear. Ours are (in, out)."""
    fuses_by_head: bool = False

    def key_table(self, config: TransformerConfig) -> dict[str, Stored]:
        """Return the tensors that a checkpoint holds, by the keys that transformers writes."""
        shapes = weight_shapes(config)
        modules = {
            self.prefix + key: module_names.split() for key, module_names in self.outer.items()
        }
        for layer in range(config.layers):
            for key, module_names in self.block.items():
                names = [f"blocks.{layer}.{name}" for name in module_names.split()]
                modules[f"{self.prefix}{self.layers}.{layer}.{key}"] = names
        table = {
            f"{self.head}.{parameter}": Stored((name,), shapes[name])
            for parameter, name in (("weight", HEAD), ("bias", HEAD_BIAS))
            if name in shapes
        }
        for key, names in modules.items():
            groups = config.heads if self.fuses_by_head and len(names) > 1 else 1
            for parameter, suffix in _PARAMETER_SUFFIXES:
                weight_names = tuple(name + suffix for name in names)
                if weight_names[0] in shapes:
                    widths = tuple(shapes[name][-1] // groups for name in weight_names)
                    is_transposed = self.is_transposed and suffix == ".weight"
                    shape = (*shapes[weight_names[0]][:-1], groups * sum(widths))
                    table[f"{key}.{parameter}"] = Stored(
                        names=weight_names,
                        shape=shape[::-1] if is_transposed else shape,
                        is_transposed=is_transposed,
                        groups=groups,
                        widths=widths,
                    )
        return table

    def short_key(self, key: str) -> str:
        """Return the normalised form of a key, which is the same for all its spellings."""
        return key.removeprefix(self.prefix).replace(f"{self.head}.", f"{HEAD_MODULE}.")

    def buffer_keys(self, config: TransformerConfig) -> set[str]:
        return {
            f"{self.layers}.{layer}.{key}" for layer in range(config.layers) for key in self.buffers
        }


# Each parameter of a stored module, with the suffix of our name for it. The three kinds of
# "weight" belong to an embedding table, a Linear and a norm.
_PARAMETER_SUFFIXES = (
    ("weight", ""),
    ("weight", ".weight"),
    ("weight", ".gain"),
    ("bias", ".bias"),
)
_STRIP_COLUMNS = 64


def _contiguous(array: np.ndarray) -> np.ndarray:
    """Return the array in C order.

    It is copied in strips that fit the CPU cache, which transposes a large matrix several times
    faster.
    """
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIP_COLUMNS):
        copy[..., start : start + _STRIP_COLUMNS] = array[..., start : start + _STRIP_COLUMNS]
    return copy
