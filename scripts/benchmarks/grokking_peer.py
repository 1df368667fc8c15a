"""The grokking peer: the one-layer model in PyTorch, with fused AdamW and attention.

The plain model runs every position through every layer, as a transformer does. The trimmed one
runs the query and all that follows at the last position alone. This file runs in worker processes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional


@dataclass(frozen=True)
class Job:
    """One run, with the initial weights and the batch that jaxfourier has."""

    weights: dict[str, np.ndarray]
    heads: int
    prompts: np.ndarray
    answers: np.ndarray
    betas: tuple[float, float]
    weight_decay: float
    learning_rates: np.ndarray
    trimmed: bool

    def trainer(self, compiled: bool) -> "Trainer":
        return Trainer(self, compiled)


def logits(
    weights: dict[str, torch.Tensor], heads: int, prompts: torch.Tensor, trimmed: bool
) -> torch.Tensor:
    def layer(name: str, state: torch.Tensor) -> torch.Tensor:
        weight, bias = (weights.get(f"blocks.0.{name}.{part}") for part in ("weight", "bias"))
        return functional.linear(state, weight.T, bias)

    context = functional.embedding(prompts, weights["embedding"]) + weights["positions"]
    state = context[:, -1:] if trimmed else context
    queries, keys, values = (
        layer(f"attention.{name}", source).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, source in (("query", state), ("key", context), ("value", context))
    )
    mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=not trimmed)
    state = state + layer("attention.output", mixed.transpose(1, 2).flatten(2))
    state = state + layer("mlp_output", functional.relu(layer("mlp_input", state)))
    return functional.linear(state, weights["head"])[:, -1]


class Trainer:
    def __init__(self, job: Job, compiled: bool) -> None:
        self.weights = {at: torch.tensor(job.weights[at], requires_grad=True) for at in job.weights}
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=job.betas, weight_decay=job.weight_decay, fused=True
        )
        self._prompts, self._answers = (
            torch.tensor(at).long() for at in (job.prompts, job.answers)
        )
        self._logits = torch.compile(logits, dynamic=False) if compiled else logits
        self._job, self._step = job, 0

    def train(self, steps: int) -> list[float]:
        losses, job = [], self._job
        for _ in range(steps):
            self._optimizer.param_groups[0]["lr"] = float(job.learning_rates[self._step])
            given = self._logits(self.weights, job.heads, self._prompts, job.trimmed)
            loss = functional.cross_entropy(given, self._answers)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())
            self._step += 1
        return losses
