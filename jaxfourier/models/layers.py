"""The transformer's linear layers and norms. `Transformer` gives them their initial weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.precision import Precision, widened


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, has_bias: bool = True) -> None:
        self.weight = nnx.Param(jnp.zeros((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if has_bias else None

    def __call__(
        self, state: Float[Array, "rows inputs"], precision: Precision
    ) -> Float[Array, "rows outputs"]:
        product = precision.linear(state, self.weight[...])
        return product if self.bias is None else product + self.bias[...]


def fused_linear(
    layers: Sequence[Linear], state: Float[Array, "rows inputs"], precision: Precision
) -> list[Array]:
    """Return the output of each layer, computed in one matrix multiplication.

    Concatenating the weights costs nothing if they were sliced from one array.
    """
    weights = [layer.weight[...] for layer in layers]
    product = precision.linear(state, jnp.concatenate(weights, axis=1))
    if biases := [layer.bias[...] for layer in layers if layer.bias is not None]:
        product += jnp.concatenate(biases)
    return jnp.split(product, np.cumsum([weight.shape[1] for weight in weights[:-1]]), axis=1)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.gain = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.epsilon = epsilon

    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        centred = state - state.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * self.gain[...] + self.bias[...]

    def share(self, part: Array, state: Array) -> Array:
        """Return what one part of a state adds to the output. The scale is the whole state's."""
        scale = jax.lax.rsqrt(state.var(axis=-1, keepdims=True) + self.epsilon)
        return (part - part.mean(axis=-1, keepdims=True)) * scale * self.gain[...]


class RmsNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, offset: float = 0.0) -> None:
        self.gain = nnx.Param(jnp.ones(width))
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return self.share(state, state)

    def share(self, part: Array, state: Array) -> Array:
        gain = widened(self.gain[...]) + self.offset if self.offset else self.gain[...]
        return part * inverse_rms(state, self.epsilon) * gain


def inverse_rms(state: Float[Array, "*rows width"], epsilon: float) -> Float[Array, "*rows 1"]:
    """Return the factor by which an RMS norm scales each row."""
    return jax.lax.rsqrt(jnp.square(state).mean(axis=-1, keepdims=True) + epsilon)


class NoNorm(nnx.Module):
    def __call__(self, state: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return state

    def share(self, part: Array, state: Array) -> Array:
        return part


Norm = LayerNorm | RmsNorm | NoNorm


def norm_for(config: TransformerConfig) -> Norm:
    if config.norm == "none":
        return NoNorm()
    if config.norm == "layer":
        return LayerNorm(config.width, config.norm_epsilon)
    return RmsNorm(config.width, config.norm_epsilon, config.gain_offset)
