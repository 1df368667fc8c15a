"""Divides a logit among the embedding, the attention heads, the MLPs and the biases."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxfourier.analyses.circuits.graph import EMBED
from jaxfourier.analyses.circuits.passes import ScoredPrompts
from jaxfourier.analyses.core.result import Result, frame_of
from jaxfourier.devices import to_host
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import Site
from jaxfourier.models.precision import widened
from jaxfourier.models.weights import bind, outer_weights

_LAYER_SITES = "head_out", "attn_out", "mlp_out"


class LogitAttribution(Result[None]):
    """What each part of the model adds directly to a logit, as a mean over the prompts.

    Attributes:
        logit: The model's own value. All the other parts add up to it.
        embedding: The part of the last token's embedding.
        heads: (layers, heads): the part of each attention head.
        attention_biases: (layers,): the part of the bias of attention's output.
        mlps: (layers,): the part of each MLP.
        output_bias: The part of the final norm's bias and of the output layer's.
        prompts: The number of prompts.
        metric_name: What was divided: a logit, a difference of two, or a period's part of one.
    """

    logit: float
    embedding: float
    heads: Float[np.ndarray, "layers heads"]
    attention_biases: Float[np.ndarray, " layers"]
    mlps: Float[np.ndarray, " layers"]
    output_bias: float
    prompts: int
    metric_name: str

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each part, with its layer, component, head and contribution."""
        rows: list[tuple[Any, ...]] = [(None, EMBED, None, self.embedding)]
        for layer, heads in enumerate(self.heads.tolist()):
            rows += [(layer, "head", head, value) for head, value in enumerate(heads)]
            rows.append((layer, "attn_bias", None, self.attention_biases[layer]))
            rows.append((layer, "mlp", None, self.mlps[layer]))
        rows.append((None, "output_bias", None, self.output_bias))
        columns = "layer", "component", "head", "contribution"
        frame = frame_of([dict(zip(columns, row, strict=True)) for row in rows])
        return frame.astype({"component": object, "contribution": float})


def attribute_logit(prompts: ScoredPrompts) -> LogitAttribution:
    """Read each part through the final norm, with that norm's scale held at its real value."""
    model, metric = prompts.model, prompts.metric
    config = model.config
    assert metric.weights
    logit, totals = 0.0, [np.zeros(1)] * 5
    for batch in prompts.batches("Logit attribution", 1, 2 * len(prompts.graph.senders), length=1):
        total, captured = batch.run(batch.clean, (EMBED, "resid", *_LAYER_SITES))
        parts = _contributions(
            config.without_depth,
            outer_weights(model.weights),
            metric.classes,
            model.shard_batch(metric.weights(batch.rows) * batch.counted[:, None]),
            captured[Site("resid", config.layers - 1)],
            captured[Site(EMBED)],
            *(
                [captured[Site(name, layer)] for layer in range(config.layers)]
                for name in _LAYER_SITES
            ),
        )
        logit += float(total)
        totals = [total + to_host(part) for total, part in zip(totals, parts, strict=True)]
    embedding, heads, attention, mlps, output_bias = map(prompts.mean, totals)
    return LogitAttribution(
        logit=prompts.mean(logit).item(),
        embedding=embedding.item(),
        heads=heads,
        attention_biases=attention[:, 0] - heads.sum(axis=1),
        mlps=mlps[:, 0],
        output_bias=output_bias.item(),
        prompts=len(prompts),
        metric_name=metric.name,
    )


@partial(jax.jit, static_argnums=0)
def _contributions(
    config: TransformerConfig,
    model_weights: dict[str, Array],
    classes: Array,
    weights: Float[Array, "prompts classes"],
    final: Float[Array, "prompts 1 width"],
    embedding: Array,
    *by_layer: list[Array],
) -> list[Array]:
    """Return the contributions, summed over the prompts, in the order of the arguments.

    That of the output's biases comes last.
    """
    transformer = bind(config, model_weights)
    direction = jnp.matmul(weights, widened(transformer.head_rows[classes]), precision="highest")

    def contribution(part: Array) -> Float[Array, " nodes"]:
        shares = transformer.final_norm.share(part.reshape(len(part), -1, config.width), final)
        return (shares * direction[:, None]).sum(axis=(0, 2))

    layers = [jnp.stack(list(map(contribution, parts))) for parts in by_layer]
    biases = transformer.logits(jnp.zeros((1, config.width), final.dtype), classes)
    return [contribution(embedding), *layers, (biases * weights).sum()]
