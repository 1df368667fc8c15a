"""Computes the grokking model's logits from tables over the tokens.

The transformer is the reference for these logits. In a model of one layer, a query, key or value
depends only on its token and position, so each is computed once and then looked up. The model has
no norms, so consecutive matrices are multiplied with each other once for all prompts.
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
    """Return the logits at the last position of each prompt."""
    linear = precision.linear
    block = {name.removeprefix("blocks.0."): weight for name, weight in weights.items()}
    # For each position, list the states that it can have, and the index of each prompt's state.
    states, state_indices = [], []
    for position, word in enumerate(form):
        embedded = weights[EMBEDDING][-1:] if word == "=" else weights[EMBEDDING]
        states.append(embedded + weights["positions"][position])
        state_indices.append(jnp.zeros(1, tokens.dtype) if word == "=" else tokens[:, position])

    def add_bias(value: Array, bias: str) -> Array:
        return value + block[bias] if bias in block else value

    def project_heads(name: str, state: Array) -> Float[Array, "tokens heads head_width"]:
        projected = linear(state, block[f"attention.{name}.weight"])
        return add_bias(projected, f"attention.{name}.bias").reshape(len(state), config.heads, -1)

    queries = project_heads("query", states[-1]) * config.attention_scale(0)
    scores = []
    for state, state_index in zip(states, state_indices, strict=True):
        table = precision.einsum("qhd,khd->qkh", queries, project_heads("key", state))
        looked_up = table.reshape(-1, config.heads)[state_indices[-1] * len(state) + state_index]
        scores.append(jnp.broadcast_to(looked_up, (len(tokens), config.heads)))
    rate = config.attention_rate
    pattern = rate * jax.nn.softmax(jnp.stack(scores), axis=0) + (1 - rate)
    mixed = sum(
        share[..., None] * project_heads("value", state)[state_index]
        for share, state, state_index in zip(pattern, states, state_indices, strict=True)
    )
    attention_values = jnp.reshape(mixed, (len(tokens), -1))

    def project_residual(matrix: Array, bias: Array) -> Array:
        """Return the residual stream after attention, times the matrix, plus the bias."""
        direct_table = linear(add_bias(states[-1], "attention.output.bias"), matrix) + bias
        direct_path = direct_table[state_indices[-1]]
        attention_path = linear(attention_values, linear(block["attention.output.weight"], matrix))
        return attention_path + direct_path

    unembedding = weights[HEAD].T
    preactivations = project_residual(block["mlp_input.weight"], block["mlp_input.bias"])
    mlp_logits = linear(
        ACTIVATIONS[config.activation](preactivations),
        linear(block["mlp_output.weight"], unembedding),
    )
    logit_bias = add_bias(linear(block["mlp_output.bias"][None], unembedding)[0], HEAD_BIAS)
    return mlp_logits + project_residual(unembedding, logit_bias)


compiled_logits = jax.jit(tabled_logits, static_argnums=(0, 1))


def tabled_multiplications(config: TransformerConfig, form: Form, prompts: int) -> int:
    """Return the number of scalar multiplications in the forward pass's matrix multiplications."""
    width, neurons, tokens = config.width, config.mlp_width, config.vocabulary
    per_prompt = width * (neurons + tokens) + neurons * tokens
    tables = 2 * width**2 * sum(1 if word == "=" else tokens for word in form)
    return (prompts + width) * per_prompt + tables
