"""Converts the grokking model to a GPT-2 that has the same logits.

The grokking model has no norms, and transformers has no architecture without them. However, a layer
norm whose epsilon is far larger than every variance only centres its input. So the model is made
twice as wide. The second half of the residual stream holds the negative of the first, which makes
the mean zero, and no layer reads it. The added attention heads attend uniformly, and supply the
constant part of the attention pattern when the attention rate is below 1.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import HEAD, HEAD_BIAS, Weights, weight_shapes

_GAIN = 2.0**30


def with_identity_norms(
    config: TransformerConfig, weights: Mapping[str, Any], prompt_length: int
) -> tuple[TransformerConfig, Weights]:
    """Return the config and weights of an equivalent model whose layer norms change nothing.

    If the attention rate is below 1, the two models have the same logits only at the last position
    of a prompt of `prompt_length` tokens.
    """
    rate = config.attention_rate
    if rate != 1 and config.layers > 1:
        raise InputError("transformers cannot express model.attention_rate in several layers.")
    if config.inner_width:
        raise InputError(
            "transformers cannot express attention heads whose total width is not the model's."
        )
    wide_config = replace(
        config,
        width=2 * config.width,
        heads=2 * config.heads,
        norm="layer",
        norm_epsilon=_GAIN**2,
        attention_bias=True,
        head_bias=False,
        head_rows=None,
        attention_rate=1.0,
    )

    def append_negated(output_weight: np.ndarray) -> np.ndarray:
        return np.concatenate([output_weight, -output_weight], axis=-1)

    def append_zero_rows(input_weight: np.ndarray) -> np.ndarray:
        return np.vstack([input_weight, 0 * input_weight])

    converters: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "query.weight": lambda weight: append_zero_rows(np.hstack([weight, 0 * weight])),
        "key.weight": lambda weight: append_zero_rows(np.hstack([weight, 0 * weight])),
        "value.weight": lambda weight: append_zero_rows(np.hstack([weight, weight])),
        "query.bias": lambda bias: np.hstack([bias, 0 * bias]),
        "key.bias": lambda bias: np.hstack([bias, 0 * bias]),
        "value.bias": lambda bias: np.hstack([bias, bias]),
        "output.weight": lambda weight: append_negated(
            np.vstack([rate * weight, (1 - rate) * prompt_length * weight])
        ),
        "mlp_input.weight": append_zero_rows,
        "mlp_input.bias": lambda bias: bias,
        HEAD: lambda head: append_zero_rows(head.T).T,
    }
    wide_weights = {}
    for name, shape in weight_shapes(wide_config).items():
        if name in weights:
            convert = converters.get(".".join(name.split(".")[-2:]), append_negated)
            wide_weights[name] = convert(np.asarray(weights[name]))
        else:
            wide_weights[name] = np.full(shape, _GAIN if name.endswith(".gain") else 0, np.float32)
    if config.head_bias or config.head_rows:
        # The final norm's last output is fixed at 1, so the output layer's last column is a bias.
        # A token that had no logit gets a very negative bias, so it is never predicted.
        missing_rows = config.vocabulary - len(wide_weights[HEAD])
        bias = weights.get(HEAD_BIAS, np.zeros(len(wide_weights[HEAD])))
        wide_weights[HEAD] = np.pad(wide_weights[HEAD], ((0, missing_rows), (0, 0)))
        wide_weights[HEAD][:, -1] = np.pad(bias, (0, missing_rows), constant_values=-_GAIN)
        wide_weights["final_norm.gain"][-1] = 0
        wide_weights["final_norm.bias"][-1] = 1
    return wide_config, wide_weights
