"""The one decoder: its blocks are shaped by a config."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxfourier.models.attention import Attention, answer_rows
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import BlockContext
from jaxfourier.models.embedding.initial import fourier_head
from jaxfourier.models.layers import Linear, norm_for
from jaxfourier.models.precision import EXACT, Precision, widened

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig) -> None:
        self.attention_norm = norm_for(config)
        self.attention = Attention(config)
        self.mlp_norm = None if config.block == "parallel_one_norm" else norm_for(config)
        into_neurons = partial(Linear, config.width, config.mlp_width, config.mlp_bias)
        self.mlp_input = into_neurons()
        self.mlp_factor = into_neurons() if config.gated_mlp else None
        self.mlp_output = Linear(config.mlp_width, config.width, config.mlp_bias)
        self.config = config

    def __call__(
        self, state: Float[Array, "rows width"], context: BlockContext
    ) -> Float[Array, "kept width"]:
        hooks, precision = context.hooks, context.precision
        drop = partial(context.dropout.on_rows, per_prompt=context.answers_only)
        is_post_norm = self.config.block == "post_norm"
        attended = self.attention(state if is_post_norm else self.attention_norm(state), context)
        attended = self.attention_norm(attended) if is_post_norm else attended
        if context.answers_only:
            state = state[answer_rows(context.rows)]
        before = state
        state = hooks("resid_mid", state + hooks("attn_out", drop(attended)))

        norm = self.attention_norm if self.mlp_norm is None else self.mlp_norm
        normed = state if is_post_norm else norm(state if self.config.block == "serial" else before)
        inputs = hooks("neuron_inputs", self.mlp_input(normed, precision))
        neurons = ACTIVATIONS[self.config.activation](inputs)
        if self.mlp_factor is not None:
            neurons *= self.mlp_factor(normed, precision)
        written = self.mlp_output(hooks("neurons", neurons), precision)
        state += hooks("mlp_out", drop(norm(written) if is_post_norm else written))
        return hooks("resid", state)


class Transformer(nnx.Module):
    """The weights of a whole model, and its two ends. Its caller runs the blocks."""

    def __init__(self, config: TransformerConfig) -> None:
        self.embedding = nnx.Param(jnp.zeros((config.vocabulary, config.width)))
        learned = config.context, config.width
        self.positions = None if config.rotary else nnx.Param(jnp.zeros(learned))
        self.blocks = nnx.List([Block(config) for _ in range(config.layers)])
        self.final_norm = norm_for(config)
        classes = config.head_rows or config.vocabulary
        self.head = None if config.tied_head else nnx.Param(jnp.zeros((classes, config.width)))
        self.head_bias = nnx.Param(jnp.zeros(classes)) if config.head_bias else None
        self.config = config

    def embed(self, context: BlockContext) -> Float[Array, "rows width"]:
        state = widened(self.embedding[...][context.rows.tokens])
        if self.config.embedding_scale != 1:
            state *= self.config.embedding_scale
        if (features := context.rows.features) is not None:
            state += jnp.pad(features, ((0, 0), (0, state.shape[1] - features.shape[1])))
        if self.positions is not None:
            state += self.positions[...][context.rows.positions]
        return context.hooks("embed", context.dropout.on_rows(state, per_prompt=False))

    @property
    def head_rows(self) -> Float[Array, "tokens width"]:
        if self.config.fourier_places:
            return jnp.asarray(fourier_head(self.config.fourier_places, self.config.width))
        return (self.embedding if self.head is None else self.head)[...]

    def logits(
        self,
        stream: Float[Array, "rows width"],
        tokens: Int[Array, " classes"] | slice = slice(None),
        precision: Precision = EXACT,
    ) -> Float[Array, "rows classes"]:
        """The final norm and the head."""
        logits = precision.head(self.final_norm(stream), self.head_rows[tokens])
        return logits if self.head_bias is None else logits + self.head_bias[...][tokens]
