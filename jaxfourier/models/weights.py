"""A transformer's weights as a flat dictionary, the form that is converted, trained and saved."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.initial import random_embedding
from jaxfourier.models.initialisation import (
    initial_constant,
    initial_std,
    key_for_weight,
    weight_name,
)
from jaxfourier.models.transformer import Block, Transformer

EMBEDDING = "embedding"
HEAD = "head"
HEAD_BIAS = "head_bias"

Weights = dict[str, np.ndarray]


def weight_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    return dict(_shapes(Transformer, config))


def count_parameters(config: TransformerConfig) -> int:
    return sum(math.prod(shape) for shape in weight_shapes(config).values())


def bind(config: TransformerConfig, weights: Mapping[str, Any]) -> Transformer:
    """Return a transformer with these weights. Call it inside jit, so that they stay arguments."""
    return _bind(Transformer, config, weights)


def bind_block(config: TransformerConfig, weights: Mapping[str, Array]) -> Block:
    """Return one block, from weights that are named without their `blocks.N.` prefix."""
    return _bind(Block, config, weights)


def block_weights(
    config: TransformerConfig, weights: Mapping[str, Any], layer: int
) -> dict[str, Any]:
    """Return the weights of one layer, named as `bind_block` takes them."""
    return {name: weights[f"blocks.{layer}.{name}"] for name in _shapes(Block, config)}


def outer_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights outside the blocks, which are all that a model without layers needs."""
    return {name: weight for name, weight in weights.items() if not name.startswith("blocks.")}


def _bind(module: type, config: TransformerConfig, weights: Mapping[str, Any]) -> Any:
    graph, state = _abstract(module, config)
    slots = nnx.to_flat_state(state)
    filled = [(path, slot.replace(jnp.asarray(weights[weight_name(path)]))) for path, slot in slots]
    return nnx.merge(graph, nnx.from_flat_state(filled))


def random_weights(
    config: TransformerConfig, seed: int, std: float, is_modular: bool = False
) -> Weights:
    """Draw every weight but the token embedding: as in GPT-2, or if modular as in Nanda et al."""
    weights = {} if is_modular else random_head(config, seed, std)
    for name, shape in weight_shapes(config).items():
        if name == EMBEDDING or name in weights:
            continue
        if (constant := initial_constant(config, name)) is not None:
            weights[name] = np.full(shape, constant, np.float32)
            continue
        if not is_modular:
            scale = initial_std(config, name, std)
        else:
            scale = std * math.sqrt(config.width / config.vocabulary) if name == HEAD else std
        key = key_for_weight(jax.random.key(seed), name)
        weights[name] = np.asarray(jax.random.normal(key, shape, np.float32)) * np.float32(scale)
    return weights


def random_head(config: TransformerConfig, seed: int, std: float) -> Weights:
    """Draw the weights that the output layer does not share with the token embedding.

    Like the embedding, they are drawn again when a run is loaded.
    """
    weights = {HEAD_BIAS: np.zeros(config.vocabulary, np.float32)} if config.head_bias else {}
    if not config.tied_head:
        weights[HEAD] = random_embedding(config.vocabulary, config.width, seed, std, for_head=True)
    return weights


@cache
def _abstract(module: type, config: TransformerConfig) -> tuple[nnx.GraphDef, nnx.State]:
    def build() -> nnx.Module:
        return Block(config) if module is Block else Transformer(config, rngs=nnx.Rngs(0))

    return nnx.split(nnx.eval_shape(build))


@cache
def _shapes(module: type, config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    weights = nnx.to_flat_state(_abstract(module, config)[1])
    return {weight_name(path): weight.shape for path, weight in weights}
