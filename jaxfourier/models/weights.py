"""A decoder's weights as one flat table by name: the form that is converted, trained and saved."""

import math
import zlib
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
from jaxfourier.models.transformer import Block, Transformer

EMBEDDING = "embedding"
HEAD = "head"
HEAD_BIAS = "head_bias"

Weights = dict[str, np.ndarray]


def weight_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    return dict(_shapes(Transformer, config))


def count_parameters(config: TransformerConfig) -> int:
    return sum(math.prod(shape) for shape in weight_shapes(config).values())


def bind(config: TransformerConfig, weights: Mapping[str, Array]) -> Transformer:
    """The decoder with these weights. Call it inside jit, so that the weights stay arguments."""
    return _bind(Transformer, config, weights)


def bind_block(config: TransformerConfig, weights: Mapping[str, Array]) -> Block:
    """One block, from weights that are named without their `blocks.N.`."""
    return _bind(Block, config, weights)


def block_weights(
    config: TransformerConfig, weights: Mapping[str, Any], layer: int
) -> dict[str, Any]:
    """One layer's, as `bind_block` takes them."""
    return {name: weights[f"blocks.{layer}.{name}"] for name in _shapes(Block, config)}


def outer_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Those of no block: all that a decoder without layers needs."""
    return {name: weight for name, weight in weights.items() if not name.startswith("blocks.")}


def _bind(module: type, config: TransformerConfig, weights: Mapping[str, Array]) -> Any:
    graph, state = _abstract(module, config)
    slots = nnx.to_flat_state(state)
    filled = [(path, slot.replace(jnp.asarray(weights[_name(path)]))) for path, slot in slots]
    return nnx.merge(graph, nnx.from_flat_state(filled))


def random_weights(config: TransformerConfig, seed: int, std: float) -> Weights:
    """Everything but the token embedding: as in GPT-2, or without norms as in Nanda et al."""
    weights = {} if config.norm == "none" else random_head(config, seed, std)
    for name, shape in weight_shapes(config).items():
        if name == EMBEDDING or name in weights:
            continue
        if name.endswith((".bias", ".gain")):
            weights[name] = np.full(
                shape, name.endswith(".gain") * (1 - config.gain_offset), np.float32
            )
            continue
        scale = std
        if name == HEAD:
            scale *= math.sqrt(config.width / config.vocabulary)
        elif name.endswith("output.weight") and config.norm != "none":
            # Matrices that write to the residual stream start smaller in a deeper model.
            scale /= math.sqrt(2 * config.layers)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        weights[name] = np.asarray(jax.random.normal(key, shape, np.float32)) * np.float32(scale)
    return weights


def random_head(config: TransformerConfig, seed: int, std: float) -> Weights:
    """What a language model's head has of its own. As the embedding, it is drawn again on load."""
    weights = {HEAD_BIAS: np.zeros(config.vocabulary, np.float32)} if config.head_bias else {}
    if not config.tied_head:
        weights[HEAD] = random_embedding(config.vocabulary, config.width, seed, std, for_head=True)
    return weights


@cache
def _abstract(module: type, config: TransformerConfig) -> tuple[nnx.GraphDef, nnx.State]:
    return nnx.split(nnx.eval_shape(lambda: module(config)))


@cache
def _shapes(module: type, config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    weights = nnx.to_flat_state(_abstract(module, config)[1])
    return {_name(path): weight.shape for path, weight in weights}


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
