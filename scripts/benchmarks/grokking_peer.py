"""The grokking peer: the one-layer model in PyTorch, with fused attention.

The plain model runs every position through every layer, as a transformer does. The trimmed one
runs the query and all that follows at the last position alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from scripts.benchmarks.torch_training import Forward, Inputs, Parts, Weights


@dataclass(frozen=True)
class OneLayer:
    weights: dict[str, np.ndarray]
    heads: int
    prompts: np.ndarray
    answers: np.ndarray
    trimmed: bool

    def build(self, compiled: bool, device: str) -> tuple[list[torch.Tensor], Forward]:
        return self.parts(device).build(compiled)

    def parts(self, device: str) -> Parts:
        heads, trimmed = self.heads, self.trimmed
        weights = {name: torch.tensor(at, device=device) for name, at in self.weights.items()}
        prompts, answers = (
            torch.tensor(at, device=device).long() for at in (self.prompts, self.answers)
        )

        def logits(weights: Weights, inputs: Inputs) -> torch.Tensor:
            return _logits(weights, heads, *inputs, trimmed)

        return Parts(weights, logits, lambda _: ((prompts,), answers))


def _logits(
    weights: dict[str, torch.Tensor], heads: int, prompts: torch.Tensor, trimmed: bool
) -> torch.Tensor:
    def layer(name: str, state: torch.Tensor) -> torch.Tensor:
        weight, bias = (weights.get(f"blocks.0.{name}.{part}") for part in ("weight", "bias"))
        return functional.linear(state, weight.T, bias)

    context = functional.embedding(prompts, weights["embedding"]) + weights["positions"]
    # Under vmap, multiplying a strided slice would copy the matrix for every prompt.
    state = context[:, -1:].contiguous() if trimmed else context
    queries, keys, values = (
        layer(f"attention.{name}", source).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, source in (("query", state), ("key", context), ("value", context))
    )
    mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=not trimmed)
    state = state + layer("attention.output", mixed.transpose(1, 2).flatten(2))
    state = state + layer("mlp_output", functional.relu(layer("mlp_input", state)))
    return functional.linear(state, weights["head"])[:, -1]
