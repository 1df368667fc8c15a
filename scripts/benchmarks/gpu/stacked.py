"""The peer that trains all runs as one stacked model, with `torch.vmap`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from scripts.benchmarks import torch_training
from scripts.benchmarks.gpu import graphs
from scripts.benchmarks.grokking_peer import OneLayer
from scripts.benchmarks.plain_gpt2 import PlainGpt2
from scripts.benchmarks.race import Turn
from scripts.benchmarks.torch_training import Forward, Job, Step


@dataclass(frozen=True)
class Stacked:
    """Copies of a network, each with its own weights. Their logits come one after another."""

    network: PlainGpt2 | OneLayer
    copies: int

    def build(self, compiled: bool, device: str) -> tuple[list[torch.Tensor], Forward]:
        weights, logits, batch_of = self.network.parts(device)
        stacked = {name: self._stack(weight).requires_grad_() for name, weight in weights.items()}
        # Seeds share a full batch. Otherwise each has its own order, and so its own inputs.
        is_shared = isinstance(self.network, OneLayer)
        in_dims = 0, None if is_shared else 0
        mapped = torch.vmap(logits, in_dims, randomness="different")
        mapped = torch.compile(mapped, dynamic=False) if compiled else mapped

        def forward(step: Step) -> tuple[torch.Tensor, torch.Tensor]:
            inputs, answers = batch_of(step)
            inputs = inputs if is_shared else tuple(map(self._stack, inputs))
            # vmap may loop over a fused kernel, and for so few tokens that kernel gains little.
            with sdpa_kernel(SDPBackend.MATH):
                return mapped(stacked, inputs).flatten(0, 1), answers.repeat(self.copies)

        return list(stacked.values()), forward

    def _stack(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().expand(self.copies, *tensor.shape).clone()


def trainer(
    job: Job, runs: int, steps: int, compiled: bool, autocast: bool, device: str
) -> Callable[[], Turn]:
    """Each turn takes `steps` more steps of all runs: compiled, or else as one CUDA graph."""
    # The loss is a mean over the runs too. Scaling epsilon like the gradients cancels that.
    adamw = job.adamw | {"eps": job.adamw["eps"] / runs}
    job = replace(job, network=Stacked(job.network, runs), adamw=adamw)
    if compiled:
        turn = torch_training.trainer([job], steps, None, True, autocast, device)
    else:
        turn = graphs.trainer(job, 1, steps, autocast, device)
    return lambda: turn()._replace(units=steps * runs)
