"""What the training peers share: fused AdamW on jaxfourier's schedule."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from scripts.benchmarks.race import Turn

Step = int | torch.Tensor
"""A tensor has one entry, and is on the device."""
Forward = Callable[[Step], tuple[torch.Tensor, torch.Tensor]]
"""From a step to its logits and its answers."""
Weights = dict[str, torch.Tensor]
Inputs = tuple[torch.Tensor, ...]


class Parts(NamedTuple):
    """A network as a pure function."""

    weights: Weights
    logits: Callable[[Weights, Inputs], torch.Tensor]
    batch_of: Callable[[Step], tuple[Inputs, torch.Tensor]]
    """From a step to its inputs and its answers."""

    def build(self, compiled: bool) -> tuple[list[torch.Tensor], Forward]:
        logits = torch.compile(self.logits, dynamic=False) if compiled else self.logits

        def forward(step: Step) -> tuple[torch.Tensor, torch.Tensor]:
            inputs, answers = self.batch_of(step)
            return logits(self.weights, inputs), answers

        return [weight.requires_grad_() for weight in self.weights.values()], forward


class Network(Protocol):
    def build(self, compiled: bool, device: str) -> tuple[Iterable[torch.Tensor], Forward]: ...


@dataclass(frozen=True)
class Job:
    """One run, with the initial weights, the batches and the rates that jaxfourier has."""

    network: Network
    adamw: dict[str, Any]
    learning_rates: np.ndarray


def of_step(per_step: torch.Tensor, step: Step) -> torch.Tensor:
    return per_step[step] if isinstance(step, int) else per_step.index_select(0, step)[0]


def trainer(
    jobs: Sequence[Job],
    steps: int,
    threads: int | None,
    compiled: bool,
    autocast: bool = False,
    device: str = "cpu",
) -> Callable[[], Turn]:
    """Each turn takes `steps` more steps of every job, and reads their losses at its end."""
    if threads:
        torch.set_num_threads(threads)
    runs = [Run(job, compiled, autocast, device) for job in jobs]

    def turn() -> Turn:
        losses = [torch.stack([run.step() for _ in range(steps)]).tolist() for run in runs]
        return Turn(steps * len(runs), losses[0])

    return turn


class Run:
    def __init__(
        self, job: Job, compiled: bool, autocast: bool = False, device: str = "cpu"
    ) -> None:
        self.weights, self._forward = job.network.build(compiled, device)
        self._optimizer = torch.optim.AdamW(self.weights, **job.adamw, fused=True)
        self._rates = enumerate(job.learning_rates.tolist())
        self._device, self._autocast = device, autocast

    def step(self) -> torch.Tensor:
        step, self._optimizer.param_groups[0]["lr"] = next(self._rates)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._autocast):
            loss = torch.nn.functional.cross_entropy(*self._forward(step))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()
