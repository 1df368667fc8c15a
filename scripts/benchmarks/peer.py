"""The peer: Hugging Face's GPT-2 in PyTorch, set up as well as we know how.

Fused AdamW, attention and GELU, no mask or cache, and the head at the last position on the number
tokens alone. Batches are ready before the clock starts. This file runs in worker processes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2Model

# Token ids padded on the right, each prompt's last position, and its answer.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Job:
    """One run, with the initial weights and the batches that jaxfourier has."""

    config: dict[str, int]
    weights: dict[str, np.ndarray]
    frozen: bool
    number_ids: np.ndarray
    weight_decay: float
    learning_rates: np.ndarray
    batches: list[Batch]

    def trainer(self, compiled: bool) -> "Trainer":
        return Trainer(self, compiled)


def _logits(
    model: GPT2Model, number_ids: torch.Tensor, ids: torch.Tensor, last: torch.Tensor
) -> torch.Tensor:
    # One look-up for the prompts and the head makes one dense embedding gradient, not two.
    rows = model.wte(torch.cat([number_ids, ids.flatten()]))
    head, embedded = rows[: len(number_ids)], rows[len(number_ids) :].view(*ids.shape, -1)
    states = model(inputs_embeds=embedded).last_hidden_state
    return states[torch.arange(len(ids)), last] @ head.T


class Trainer:
    def __init__(self, job: Job, compiled: bool) -> None:
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        no_specials = {"bos_token_id": None, "eos_token_id": None}
        fast = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
        model = GPT2Model(GPT2Config(**job.config, **no_dropout, **no_specials, **fast))
        model.load_state_dict({key: torch.from_numpy(value) for key, value in job.weights.items()})
        model.wte.requires_grad_(not job.frozen)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, weight_decay=job.weight_decay, fused=True)
        self._job, self._model = job, model
        self._number_ids = torch.from_numpy(job.number_ids).long()
        self._logits = torch.compile(_logits, dynamic=False) if compiled else _logits
        self._step = 0

    def train(self, steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            ids, last, answers = map(torch.from_numpy, self._job.batches[self._step])
            self._optimizer.param_groups[0]["lr"] = float(self._job.learning_rates[self._step])
            logits = self._logits(self._model, self._number_ids, ids, last)
            loss = torch.nn.functional.cross_entropy(logits, answers)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())
            self._step += 1
        return losses


_trainers: list[Trainer] = []


def set_threads(threads: int) -> None:
    torch.set_num_threads(threads)


def start(job: Any, compiled: bool) -> None:
    """Of this peer or another."""
    _trainers.append(job.trainer(compiled))


def advance(index: int, steps: int) -> list[float]:
    return _trainers[index].train(steps)
