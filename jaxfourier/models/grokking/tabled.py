"""The grokking model's logits, from tables over the tokens. The decoder is their reference.

In one layer, a query, key or value depends on its token and position alone, so each is computed
once and looked up. With no norm between them, matrices that follow each other are multiplied once.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.precision import EXACT, Precision
from jaxfourier.models.transformer import ACTIVATIONS
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS
from jaxfourier.tasks.modular import Form

_FREE_FIELDS = (
    *("activation", "attention_rate", "attention_bias", "output_bias", "head_bias", "head_rows"),
    *("inner_width", "norm_epsilon", "scale_by_head_width"),
)


def has_tabled_shape(config: TransformerConfig) -> bool:
    """Return whether `tabled_logits` computes a model with this config."""
    plain = TransformerConfig(
        vocabulary=config.vocabulary,
        context=config.context,
        width=config.width,
        layers=1,
        heads=config.heads,
        mlp_width=config.mlp_width,
        norm="none",
        tied_head=False,
    )
    return config == replace(plain, **{name: getattr(config, name) for name in _FREE_FIELDS})


def tabled_logits(
    config: TransformerConfig,
    form: Form,
    weights: Mapping[str, Array],
    tokens: Int[Array, "prompts length"],
    precision: Precision = EXACT,
) -> Float[Array, "prompts classes"]:
    times = precision.linear
    block = {name.removeprefix("blocks.0."): weight for name, weight in weights.items()}
    # For each position: the states that it can have, and which one each prompt has.
    states, picks = [], []
    for position, word in enumerate(form):
        embedded = weights[EMBEDDING][-1:] if word == "=" else weights[EMBEDDING]
        states.append(embedded + weights["positions"][position])
        picks.append(jnp.zeros(1, tokens.dtype) if word == "=" else tokens[:, position])

    def plus(value: Array, bias: str) -> Array:
        return value + block[bias] if bias in block else value

    def by_head(name: str, state: Array) -> Float[Array, "tokens heads head_width"]:
        product = times(state, block[f"attention.{name}.weight"])
        return plus(product, f"attention.{name}.bias").reshape(len(state), config.heads, -1)

    queries, scores = by_head("query", states[-1]) * config.attention_scale(0), []
    for state, pick in zip(states, picks, strict=True):
        table = precision.einsum("qhd,khd->qkh", queries, by_head("key", state))
        looked_up = table.reshape(-1, config.heads)[picks[-1] * len(state) + pick]
        scores.append(jnp.broadcast_to(looked_up, (len(tokens), config.heads)))
    rate = config.attention_rate
    pattern = rate * jax.nn.softmax(jnp.stack(scores), axis=0) + (1 - rate)
    mixed = sum(
        share[..., None] * by_head("value", state)[pick]
        for share, state, pick in zip(pattern, states, picks, strict=True)
    )
    heads = jnp.reshape(mixed, (len(tokens), -1))

    def read(matrix: Array, bias: Array) -> Array:
        """The residual stream after attention, times the matrix."""
        own = (times(plus(states[-1], "attention.output.bias"), matrix) + bias)[picks[-1]]
        return times(heads, times(block["attention.output.weight"], matrix)) + own

    head = weights[HEAD].T
    inputs = read(block["mlp_input.weight"], block["mlp_input.bias"])
    written = times(ACTIVATIONS[config.activation](inputs), times(block["mlp_output.weight"], head))
    return written + read(head, plus(times(block["mlp_output.bias"][None], head)[0], HEAD_BIAS))


compiled_logits = jax.jit(tabled_logits, static_argnums=(0, 1))


def tabled_products(config: TransformerConfig, form: Form, prompts: int) -> int:
    """The multiplications in the forward pass's matrix products."""
    width, neurons, tokens = config.width, config.mlp_width, config.vocabulary
    each_prompt = width * (neurons + tokens) + neurons * tokens
    tables = 2 * width**2 * sum(1 if word == "=" else tokens for word in form)
    return (prompts + width) * each_prompt + tables
