"""The peer of the analyses: TransformerLens, set up as well as we know how.

Only the needed hooks, which touch the last position alone; no unembedding but the number tokens';
prompts grouped by length, so nothing is padded; fused GELU; and the transform folded into W_U.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformer_lens import TransformerBridge

from scripts.benchmarks.race import Turn

BATCH = 128
_MODULES = ("attn", "mlp")

Filter = tuple[np.ndarray, np.ndarray]
"""A projector, and a (module, layer) mask of where it applies."""


def spectra(name: str, prompts: np.ndarray, reader: np.ndarray) -> Callable[[], Turn]:
    """`reader` is (cosine or sine, component, width), and `prompts` is padded with -1."""
    model, batches = load(name), _by_length(prompts)
    matrix = torch.from_numpy(reader.reshape(-1, reader.shape[-1]).T).float()
    layers = model.cfg.n_layers

    def add_to(total: torch.Tensor, output: torch.Tensor, hook: object) -> None:
        total.add_(torch.hypot(*(output[:, -1] @ matrix).chunk(2, dim=-1)).sum(dim=0))

    @torch.inference_mode()
    def turn() -> Turn:
        totals = torch.zeros(len(_MODULES), layers, reader.shape[1])
        places = np.ndindex(len(_MODULES), layers)
        with model.hooks(fwd_hooks=[(_hook(*at), partial(add_to, totals[at])) for at in places]):
            for _, batch in batches:
                model(batch, stop_at_layer=layers)
        return Turn(1, (totals / len(prompts)).numpy())

    return turn


def ablation(
    name: str, prompts: np.ndarray, answers: np.ndarray, head: np.ndarray, filters: Sequence[Filter]
) -> Callable[[], Turn]:
    """The loss under each filter. `head` is the number tokens' rows of the unembedding."""
    model, batches = load(name), _by_length(prompts)
    numbers, truths = torch.from_numpy(head.T).float(), torch.from_numpy(answers).long()

    def project(projector: torch.Tensor, output: torch.Tensor, hook: object) -> torch.Tensor:
        output[:, -1] = output[:, -1] @ projector
        return output

    @torch.inference_mode()
    def loss(projector: np.ndarray, modules: np.ndarray) -> float:
        edit, total = partial(project, torch.from_numpy(projector)), 0.0
        with model.hooks(fwd_hooks=[(_hook(*at), edit) for at in np.argwhere(modules)]):
            for chosen, batch in batches:
                final = model.ln_final(model(batch, stop_at_layer=model.cfg.n_layers)[:, -1:])
                logits = final[:, 0] @ numbers
                total += torch.nn.functional.cross_entropy(logits, truths[chosen], reduction="sum")
        return float(total) / len(prompts)

    return lambda: Turn(len(filters), [loss(*each) for each in filters])


def neurons(
    name: str, prompts: np.ndarray, numbers: np.ndarray, answers: np.ndarray | None
) -> Callable[[], Turn]:
    """Every neuron at every position, or with `answers`, the gradient of their logits there."""
    model, batches = load(name).requires_grad_(False), _by_length(prompts)
    layers, head = model.cfg.n_layers, model.W_U[:, torch.from_numpy(numbers).long()].detach()
    names = [f"blocks.{layer}.mlp.out.hook_in" for layer in range(layers)]

    def of_batch(chosen: torch.Tensor, batch: torch.Tensor) -> Sequence[torch.Tensor]:
        kept: list[torch.Tensor] = []

        def keep(value: torch.Tensor, hook: object) -> torch.Tensor:
            kept.append(value if answers is None else value.requires_grad_())
            return value

        with model.hooks(fwd_hooks=[(name, keep) for name in names]):
            logits = model.ln_final(model(batch, stop_at_layer=layers)[:, -1:])[:, 0] @ head
        if answers is None:
            return kept
        right = logits.gather(1, torch.from_numpy(answers).long()[chosen, None])
        return torch.autograd.grad(right.sum(), kept)

    def turn() -> Turn:
        with torch.inference_mode(answers is None):
            found = [of_batch(*each) for each in batches]
        sizes = [[float(layer[:, -1].abs().sum()) for layer in batch] for batch in found]
        return Turn(1, np.sum(sizes, axis=0))

    return turn


def load(name: str) -> Any:
    fast = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    return TransformerBridge.boot_transformers(name, fast, device="cpu").eval()


def _hook(module: int, layer: int) -> str:
    return f"blocks.{layer}.{_MODULES[module]}.hook_out"


def _by_length(prompts: np.ndarray) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each batch's places among the prompts, and its tokens."""
    lengths, tokens = (prompts >= 0).sum(axis=1), torch.from_numpy(prompts).long()
    return [
        (chosen, tokens[chosen, :length])
        for length in np.unique(lengths)
        for chosen in torch.from_numpy(np.flatnonzero(lengths == length)).split(BATCH)
    ]
