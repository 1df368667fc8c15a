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
        return exact_product(left, right)


def widened(array: Array) -> Array:
    """Weights may be held in 16 bits, but the arithmetic never is."""
    return jnp.astype(array, jnp.result_type(array, jnp.float32))


def exact_product(
    state: Float[Array, "rows inputs"], weight: Float[Array, "_ _"], transposed: bool = False
) -> Float[Array, "rows outputs"]:
    def multiply() -> Array:
        # Without the precision, TPUs and recent GPUs round float32 products to fewer bits.
        return jnp.matmul(state, widened(weight.T if transposed else weight), precision="highest")

    if weight.dtype.itemsize >= 4:
        return multiply()
    # The branch makes the widening wait for the state. Left alone, the compiler widens every
    # matrix first, which triples the memory of a 16-bit model.
    shape = len(state), weight.shape[0 if transposed else 1]
    return jax.lax.cond(jnp.isnan(state).all(), lambda: jnp.full(shape, state[0, 0]), multiply)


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


class RmsNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.gain = nnx.Param(jnp.ones(width))
        self.epsilon = epsilon

    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        mean_square = jnp.square(state).mean(axis=-1, keepdims=True)
        return state * jax.lax.rsqrt(mean_square + self.epsilon) * self.gain[...]


class NoNorm(nnx.Module):
    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return state


def norm_for(config: DecoderConfig) -> LayerNorm | RmsNorm | NoNorm:
    if config.norm == "none":
        return NoNorm()
    return (LayerNorm if config.norm == "layer" else RmsNorm)(config.width, config.norm_epsilon)
