"""The grokking model as a GPT-2 with the same logits, since transformers has none without norms.

A layer norm whose epsilon dwarfs every variance only centres its input. So the model is made twice
as wide: the second half holds what makes every state's mean zero, and nothing reads it. The second
half of the heads attend evenly, and give the constant part of an attention rate below 1.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import HEAD, HEAD_BIAS, Weights, weight_shapes

_GAIN = 2.0**30


def with_idle_norms(
    config: TransformerConfig, weights: Mapping[str, Any], prompt_length: int
) -> tuple[TransformerConfig, Weights]:
    """With an attention rate below 1, only the logits at the end of a prompt are the same."""
    rate = config.attention_rate
    if rate != 1 and config.layers > 1:
        raise InputError("transformers cannot express model.attention_rate in several layers.")
    if config.inner_width:
        raise InputError("transformers cannot express heads that are together of another width.")
    wide = replace(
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

    def balanced(writer: np.ndarray) -> np.ndarray:
        return np.concatenate([writer, -writer], axis=-1)

    def deaf(reader: np.ndarray) -> np.ndarray:
        return np.vstack([reader, 0 * reader])

    changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "query.weight": lambda weight: deaf(np.hstack([weight, 0 * weight])),
        "key.weight": lambda weight: deaf(np.hstack([weight, 0 * weight])),
        "value.weight": lambda weight: deaf(np.hstack([weight, weight])),
        "query.bias": lambda bias: np.hstack([bias, 0 * bias]),
        "key.bias": lambda bias: np.hstack([bias, 0 * bias]),
        "value.bias": lambda bias: np.hstack([bias, bias]),
        "output.weight": lambda weight: balanced(
            np.vstack([rate * weight, (1 - rate) * prompt_length * weight])
        ),
        "mlp_input.weight": deaf,
        "mlp_input.bias": lambda bias: bias,
        HEAD: lambda head: deaf(head.T).T,
    }
    changed = {}
    for name, shape in weight_shapes(wide).items():
        if name in weights:
            change = changes.get(".".join(name.split(".")[-2:]), balanced)
            changed[name] = change(np.asarray(weights[name]))
        else:
            changed[name] = np.full(shape, _GAIN if name.endswith(".gain") else 0, np.float32)
    if config.head_bias or config.head_rows:
        # One entry of the final norm's second half is made 1. A token that has no logit never wins.
        lacking = config.vocabulary - len(changed[HEAD])
        bias = weights.get(HEAD_BIAS, np.zeros(len(changed[HEAD])))
        changed[HEAD] = np.pad(changed[HEAD], ((0, lacking), (0, 0)))
        changed[HEAD][:, -1] = np.pad(bias, (0, lacking), constant_values=-_GAIN)
        changed["final_norm.gain"][-1], changed["final_norm.bias"][-1] = 0, 1
    return wide, changed
