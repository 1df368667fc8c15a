"""What the training peers share: fused AdamW on jaxfourier's schedule."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from scripts.benchmarks.race import Turn

Forward = Callable[[int], tuple[torch.Tensor, torch.Tensor]]
"""From a step to its logits and its answers."""


class Network(Protocol):
    def build(self, compiled: bool) -> tuple[Iterable[torch.Tensor], Forward]: ...


@dataclass(frozen=True)
class Job:
    """One run, with the initial weights, the batches and the rates that jaxfourier has."""

    network: Network
    adamw: dict[str, Any]
    learning_rates: np.ndarray


def trainer(
    jobs: Sequence[Job], steps: int, threads: int, compiled: bool, autocast: bool = False
) -> Callable[[], Turn]:
    """Each turn takes `steps` more steps of every job."""
    torch.set_num_threads(threads)
    runs = [Run(job, compiled, autocast) for job in jobs]

    def turn() -> Turn:
        losses = [[run.step() for _ in range(steps)] for run in runs]
        return Turn(steps * len(runs), losses[0])

    return turn


class Run:
    def __init__(self, job: Job, compiled: bool, autocast: bool = False) -> None:
        self.weights, self._forward = job.network.build(compiled)
        self._optimizer = torch.optim.AdamW(self.weights, **job.adamw, fused=True)
        self._rates, self._autocast = enumerate(job.learning_rates.tolist()), autocast

    def step(self) -> float:
        step, self._optimizer.param_groups[0]["lr"] = next(self._rates)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocast):
            loss = torch.nn.functional.cross_entropy(*self._forward(step))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()
