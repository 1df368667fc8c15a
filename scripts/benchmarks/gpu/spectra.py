"""Both sides of GPT-2-XL's module spectra, on random weights. Every layer starts as the first."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import Subject
from jaxfourier.models.embedding.initial import random_embedding
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.weights import EMBEDDING, Weights, random_weights
from scripts.benchmarks import own_analyses, plain_gpt2
from scripts.benchmarks.race import Turn

_STD = 0.02
_BATCH = 512


def model_from(base: str, layers: int | None = None) -> Model:
    stored = Pretrained(base)
    config = replace(stored.config, layers=layers or stored.config.layers)
    first = random_weights(replace(config, layers=1), 0, _STD)
    first[EMBEDDING] = random_embedding(config.vocabulary, config.width, 0, _STD)
    return Model(base, config, _repeated(first, config.layers), lambda: stored.tokenizer)


def subject_from(base: str) -> Subject:
    return Subject(model_from(base))


def ours(base: str, limit: int | None) -> Callable[[], Turn]:
    return own_analyses.spectra(limit=limit, model=model_from(base))


def with_hooks(
    shape: plain_gpt2.Shape, first: Weights, prompts: np.ndarray, reader: np.ndarray, device: str
) -> Callable[[], Turn]:
    """As with TransformerLens: whole prompts, grouped by length, and a hook on each module."""
    weights = plain_gpt2.on_device(_repeated(first, shape.layers), device)
    matrix = torch.tensor(
        reader.reshape(-1, reader.shape[-1]).T, dtype=torch.float32, device=device
    )
    lengths, tokens = (prompts >= 0).sum(axis=1), torch.tensor(prompts, device=device).long()
    batches = [
        batch
        for length in np.unique(lengths)
        for batch in tokens[np.flatnonzero(lengths == length), :length].split(_BATCH)
    ]

    @torch.inference_mode()
    def turn() -> Turn:
        totals = torch.zeros(2, shape.layers, reader.shape[1], device=device)

        def add(module: int, layer: int, output: torch.Tensor) -> None:
            totals[module, layer] += torch.hypot(*(output[:, -1] @ matrix).chunk(2, dim=-1)).sum(
                dim=0
            )

        for batch in batches:
            plain_gpt2.states(shape, weights, batch, add)
        return Turn(1, (totals / len(prompts)).cpu().numpy())

    return turn


def _repeated(first: Weights, layers: int) -> Weights:
    return {
        name.replace("blocks.0.", f"blocks.{layer}."): weight
        for layer in range(layers)
        for name, weight in first.items()
    }
