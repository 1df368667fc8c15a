"""GPT-2's initial weights. `Transformer` and the sweep both follow these rules."""

import math
import zlib

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxfourier.models.config import TransformerConfig


def initialise(model: nnx.Module, config: TransformerConfig, key: Array, std: float) -> None:
    """Give every parameter of the model its initial value."""
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name, shape = weight_name(path), parameter.shape
        if (constant := initial_constant(config, name)) is not None:
            parameter.set_value(jnp.full(shape, constant))
        else:
            noise = jax.random.normal(key_for_weight(key, name), shape)
            parameter.set_value(noise * initial_std(config, name, std))


def initial_constant(config: TransformerConfig, name: str) -> float | None:
    """Return the value at which a bias or a gain starts, and None for any other weight."""
    if name.endswith("bias"):
        return 0.0
    return 1.0 - config.gain_offset if name.endswith(".gain") else None


def initial_std(config: TransformerConfig, name: str, std: float) -> float:
    # Matrices that write to the residual stream start smaller in a deeper model.
    return std / math.sqrt(2 * config.layers) if name.endswith("output.weight") else std


def key_for_weight(key: Array, name: str) -> Array:
    """Return a weight's random key, which depends on its name and not on the other weights."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def weight_name(path: tuple[object, ...]) -> str:
    """Return the name of the parameter at a path of the module, as in "blocks.0.mlp_input.bias"."""
    return ".".join(map(str, path))
