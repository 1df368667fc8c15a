"""GPT-2 in plain PyTorch. Unlike Hugging Face's, nothing in it reads a value back from a GPU.

It has fused attention and GELU, one product for queries, keys and values, a vocabulary that is
padded to whole tiles, and the head only at the positions that answer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from scripts.benchmarks.torch_training import Forward, Inputs, Parts, Step, Weights, of_step

Hook = Callable[[int, int, torch.Tensor], None]
"""Gets a module (0 for attention, 1 for the MLP), its layer, and its output."""

_TILE = 128


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    dropout: float = 0.0


@dataclass(frozen=True)
class PlainGpt2:
    """Its embedding trains, and the classes are that one's leading rows."""

    shape: Shape
    weights: dict[str, np.ndarray]
    classes: int
    ids: np.ndarray
    """(steps, prompts, length), padded on the right."""
    last: np.ndarray
    """(steps, prompts, targets): the positions that answer."""
    answers: np.ndarray
    """(steps, prompts * targets), with PyTorch's -100 past an answer's end."""

    def build(self, compiled: bool, device: str) -> tuple[list[torch.Tensor], Forward]:
        return self.parts(device).build(compiled)

    def parts(self, device: str) -> Parts:
        shape, classes = self.shape, self.classes
        data = [
            torch.tensor(at, device=device).long() for at in (self.ids, self.last, self.answers)
        ]

        def logits(weights: Weights, inputs: Inputs) -> torch.Tensor:
            return _logits(shape, weights, classes, *inputs)

        def batch_of(step: Step) -> tuple[Inputs, torch.Tensor]:
            ids, last, answers = (of_step(at, step) for at in data)
            return (ids, last), answers

        return Parts(on_device(self.weights, device), logits, batch_of)


def on_device(weights: Mapping[str, np.ndarray], device: str) -> Weights:
    """From jaxfourier's names."""
    own = {name: torch.tensor(weight, device=device) for name, weight in weights.items()}
    for name in [at for at in own if ".query." in at]:
        parts = [own.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        own[name.replace("query", "input")] = torch.cat(parts, dim=-1)
    own["embedding"] = functional.pad(own["embedding"], (0, 0, 0, -len(own["embedding"]) % _TILE))
    return own


def states(
    shape: Shape, weights: Weights, ids: torch.Tensor, hook: Hook | None = None
) -> torch.Tensor:
    def linear(name: str, state: torch.Tensor) -> torch.Tensor:
        return functional.linear(state, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def written(module: int, layer: int, output: torch.Tensor) -> torch.Tensor:
        if hook:
            hook(module, layer, output)
        return functional.dropout(output, shape.dropout)

    state = functional.embedding(ids, weights["embedding"]) + weights["positions"][: ids.shape[1]]
    state = functional.dropout(state, shape.dropout)
    for layer in range(shape.layers):
        block = f"blocks.{layer}"
        joined = linear(
            f"{block}.attention.input", normed(weights, f"{block}.attention_norm", state)
        )
        by_head = joined.unflatten(-1, (3, shape.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = functional.scaled_dot_product_attention(
            *by_head, dropout_p=shape.dropout, is_causal=True
        )
        attended = linear(f"{block}.attention.output", heads.transpose(1, 2).flatten(2))
        state = state + written(0, layer, attended)
        inputs = linear(f"{block}.mlp_input", normed(weights, f"{block}.mlp_norm", state))
        neurons = functional.gelu(inputs, approximate="tanh")
        state = state + written(1, layer, linear(f"{block}.mlp_output", neurons))
    return state


def _logits(
    shape: Shape, weights: Weights, classes: int, ids: torch.Tensor, last: torch.Tensor
) -> torch.Tensor:
    state = states(shape, weights, ids)
    final = state.gather(1, last[..., None].expand(-1, -1, state.shape[-1])).flatten(0, 1)
    head = weights["embedding"][: classes + -classes % _TILE]
    return functional.linear(normed(weights, "final_norm", final), head)[:, :classes]


def normed(weights: Weights, name: str, state: torch.Tensor) -> torch.Tensor:
    gain, bias = weights[f"{name}.gain"], weights[f"{name}.bias"]
    return functional.layer_norm(state, gain.shape, gain, bias)
