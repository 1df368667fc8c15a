"""The decoder's small parts. Their parameters start as placeholders: see weights.py."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.dropout import Dropout


@dataclass
class Numerics:
    """How one forward pass computes: its product precision and its dropout."""

    bfloat16_products: bool = False
    dropout: Dropout = field(default_factory=Dropout)

    def product(
        self, left: Float[Array, "rows inputs"], right: Float[Array, "inputs outputs"]
    ) -> Float[Array, "rows outputs"]:
        if self.bfloat16_products:
            return (left.astype(jnp.bfloat16) @ right.astype(jnp.bfloat16)).astype(left.dtype)
        # Without this, TPUs and recent GPUs round float32 products to fewer bits.
        return jnp.matmul(left, right, precision="highest")


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, has_bias: bool = True) -> None:
        self.weight = nnx.Param(jnp.zeros((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if has_bias else None

    def __call__(
        self, state: Float[Array, "rows inputs"], numerics: Numerics
    ) -> Float[Array, "rows outputs"]:
        product = numerics.product(state, self.weight[...])
        return product if self.bias is None else product + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.gain = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.epsilon = epsilon

    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        centred = state - state.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * self.gain[...] + self.bias[...]


class NoNorm(nnx.Module):
    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return state


def norm_for(config: DecoderConfig) -> LayerNorm | NoNorm:
    return LayerNorm(config.width, config.norm_epsilon) if config.norm == "layer" else NoNorm()
