"""The one decoder: pre-norm blocks, learned positions, and a tied or an untied head."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxfourier.models.attention import Attention, LastTokens, answer_rows
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.layers import Linear, Numerics, norm_for
from jaxfourier.models.sites import Edits, Layer, Site, Tap
from jaxfourier.tasks.packing import Rows

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.attention_norm = norm_for(config)
        self.attention = Attention(config)
        self.mlp_norm = norm_for(config)
        self.mlp_input = Linear(config.width, config.mlp_width)
        self.mlp_output = Linear(config.mlp_width, config.width)
        self.activation = config.activation

    def __call__(
        self,
        state: Float[Array, "rows width"],
        rows: Rows | LastTokens,
        layer: Layer,
        answers_only: bool,
        numerics: Numerics,
        tap: Tap,
    ) -> Float[Array, "kept width"]:
        normed = self.attention_norm(state)
        attended = self.attention(normed, rows, layer, answers_only, numerics, tap)
        if answers_only:
            state = state[answer_rows(rows)]
        state += tap("attn_out", layer, numerics.dropout.on_rows(attended, answers_only))

        inputs = tap("neuron_inputs", layer, self.mlp_input(self.mlp_norm(state), numerics))
        neurons = ACTIVATIONS[self.activation](inputs)
        written = self.mlp_output(tap("neurons", layer, neurons), numerics)
        state += tap("mlp_out", layer, numerics.dropout.on_rows(written, answers_only))
        return tap("resid", layer, state)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.embedding = nnx.Param(jnp.zeros((config.vocabulary, config.width)))
        self.positions = nnx.Param(jnp.zeros((config.context, config.width)))
        self.blocks = nnx.List([Block(config) for _ in range(config.layers)])
        self.final_norm = norm_for(config)
        self.head = None if config.tied_head else nnx.Param(jnp.zeros(self.embedding.shape))

    def __call__(
        self,
        rows: Rows | LastTokens,
        *,
        answers_only: bool,
        numerics: Numerics | None = None,
        capture: Collection[str] = (),
        edits: Edits | None = None,
    ) -> tuple[Float[Array, "kept width"], dict[Site, Array]]:
        """The normed final states, and the values at the sites named in `capture`.

        With `answers_only`, the last layer runs at each prompt's last token alone, so its sites
        and the result have one row for each prompt.
        """
        numerics = numerics or Numerics()
        tap = Tap(capture, edits or {})
        state = tap("embed", 0, self.embed(rows, numerics))
        for layer, block in enumerate(self.blocks):
            is_last = block is self.blocks[-1]
            state = block(state, rows, layer, answers_only and is_last, numerics, tap)
        return self.final_norm(state), tap.captured

    def embed(self, rows: Rows | LastTokens, numerics: Numerics) -> Float[Array, "rows width"]:
        state = self.embedding[...][rows.tokens] + self.positions[...][rows.positions]
        return numerics.dropout.on_rows(state, per_prompt=False)

    def logits(
        self,
        final: Float[Array, "rows width"],
        tokens: Int[Array, " classes"] | slice = slice(None),
    ) -> Float[Array, "rows classes"]:
        head = self.embedding if self.head is None else self.head
        return jnp.matmul(final, head[...][tokens].T, precision="highest")
