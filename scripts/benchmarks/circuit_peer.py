"""The peer of the circuit cases: head patching and EAP-IG, as one writes them with hooks.

Prompts are grouped by length, only the answers' logits are computed, and no weight has a gradient.
EAP-IG sums its gradients over the steps before it multiplies them by the senders' differences.
The network is TransformerLens or, on a GPU, a plain GPT-2 with the same hooks.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional

from scripts.benchmarks import plain_gpt2
from scripts.benchmarks.own_circuits import edge_evidence, patching_evidence
from scripts.benchmarks.race import Turn

Site = tuple[str, int]
Hooks = Mapping[Site, Callable[[torch.Tensor], torch.Tensor]]
_HEAD_INPUTS = "query_in", "key_in", "value_in"
_LENS_NAMES = {
    "embed": "hook_in",
    "query_in": "attn.hook_q_input",
    "key_in": "attn.hook_k_input",
    "value_in": "attn.hook_v_input",
    "heads": "attn.o.hook_in",
    "mlp_in": "hook_mlp_in",
    "mlp_out": "mlp.hook_out",
    "resid": "hook_out",
}


class Pairs(NamedTuple):
    """Token ids, padded on the right with -1, and the token of each answer."""

    clean: np.ndarray
    corrupt: np.ndarray
    answers: np.ndarray
    corrupt_answers: np.ndarray


class Network(Protocol):
    head: torch.Tensor
    """(vocabulary, width)."""
    outputs: list[torch.Tensor]
    """Each layer's output matrix of attention, as (heads, head width, width)."""

    def __call__(self, tokens: torch.Tensor, hooks: Hooks) -> torch.Tensor:
        """Return the last position's state after the final norm."""


class Lens:
    def __init__(self, name: str) -> None:
        from scripts.benchmarks import lens_peer  # It takes long to import.

        self._model = model = lens_peer.load(name).requires_grad_(False)
        self.head, self.outputs = model.W_U.T, list(model.W_O)

    def __call__(self, tokens: torch.Tensor, hooks: Hooks) -> torch.Tensor:
        model = self._model
        # Giving each head its own inputs is slow, so only the passes that need them do that.
        needs_inputs = ("mlp_in", 0) in hooks
        if model.cfg.use_split_qkv_input != needs_inputs:
            model.set_use_split_qkv_input(needs_inputs)
            model.set_use_hook_mlp_in(needs_inputs)
        named = [
            (f"blocks.{layer}.{_LENS_NAMES[name]}", lambda value, hook, edit=edit: edit(value))
            for (name, layer), edit in hooks.items()
        ]
        with model.hooks(fwd_hooks=named):
            return model.ln_final(model(tokens, stop_at_layer=model.cfg.n_layers)[:, -1:])[:, 0]


class PlainGpt2:
    def __init__(self, weights: Mapping[str, np.ndarray], shape: plain_gpt2.Shape, device: str):
        self._weights, self._shape = plain_gpt2.on_device(weights, device), shape
        self.head = self._weights["embedding"]
        self.outputs = [
            self._weights[f"blocks.{layer}.attention.output.weight"].unflatten(0, (shape.heads, -1))
            for layer in range(shape.layers)
        ]

    def __call__(self, tokens: torch.Tensor, hooks: Hooks) -> torch.Tensor:
        weights, normed = self._weights, partial(plain_gpt2.normed, self._weights)

        def hooked(name: str, layer: int, value: torch.Tensor) -> torch.Tensor:
            return hooks[name, layer](value) if (name, layer) in hooks else value

        def linear(name: str, state: torch.Tensor) -> torch.Tensor:
            return functional.linear(state, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

        state = hooked("embed", 0, self.head[tokens] + weights["positions"][: tokens.shape[1]])
        for layer in range(self._shape.layers):
            block, split = f"blocks.{layer}", (3, self._shape.heads, -1)
            if ("query_in", layer) in hooks:
                copies = state[:, :, None].expand(-1, -1, self._shape.heads, -1)
                inputs = torch.stack(
                    [hooks[name, layer](copies.clone()) for name in _HEAD_INPUTS], 2
                )
                matrix = weights[f"{block}.attention.input.weight"].unflatten(-1, split)
                inputs = normed(f"{block}.attention_norm", inputs)
                joined = torch.einsum("plihw,wihd->plihd", inputs, matrix)
                joined = joined + weights[f"{block}.attention.input.bias"].unflatten(-1, split)
            else:
                inputs = normed(f"{block}.attention_norm", state)
                joined = linear(f"{block}.attention.input", inputs).unflatten(-1, split)
            by_head = joined.permute(2, 0, 3, 1, 4).unbind()
            heads = functional.scaled_dot_product_attention(*by_head, is_causal=True)
            heads = hooked("heads", layer, heads.transpose(1, 2))
            state = state + linear(f"{block}.attention.output", heads.flatten(2))
            inputs = normed(f"{block}.mlp_norm", hooked("mlp_in", layer, state))
            neurons = functional.gelu(linear(f"{block}.mlp_input", inputs), approximate="tanh")
            state = state + hooked("mlp_out", layer, linear(f"{block}.mlp_output", neurons))
            state = hooked("resid", layer, state)
        return normed("final_norm", state[:, -1])


def head_patching(make: Callable[[], Network], pairs: Pairs, size: int) -> Callable[[], Turn]:
    """The mean logit difference of the corrupt prompts, with each head's clean output in turn."""
    network = make()
    batches, layers, heads = (
        _batches(network, pairs, size),
        len(network.outputs),
        len(network.outputs[0]),
    )
    sites = [("heads", layer) for layer in range(layers)]

    def patch(source: torch.Tensor, head: int, value: torch.Tensor) -> torch.Tensor:
        value[:, :, head] = source[:, :, head]
        return value

    @torch.inference_mode()
    def turn() -> Turn:
        totals = torch.zeros(layers, heads, device=network.head.device)
        for clean, corrupt, direction in batches:
            cache = _cached(network, clean, sites)
            for layer, head in np.ndindex(layers, heads):
                hooks = {sites[layer]: partial(patch, cache[sites[layer]], head)}
                totals[layer, head] += (network(corrupt, hooks) * direction).sum()
        return Turn(1, patching_evidence((totals / len(pairs.clean)).cpu().numpy()))

    return turn


def edge_attribution(
    make: Callable[[], Network], pairs: Pairs, size: int, steps: int
) -> Callable[[], Turn]:
    network = make()
    batches, layers = _batches(network, pairs, size), range(len(network.outputs))
    sending = [("embed", 0), *((name, layer) for layer in layers for name in ("heads", "mlp_out"))]
    receiving = [(name, layer) for layer in layers for name in (*_HEAD_INPUTS, "mlp_in")]
    receiving.append(("resid", layers[-1]))

    def by_node(value: torch.Tensor) -> torch.Tensor:
        return (value[None] if value.ndim == 3 else value.movedim(2, 0)).flatten(1)

    def gradients(tokens: torch.Tensor, embedding: torch.Tensor, direction: torch.Tensor) -> tuple:
        kept: dict[Site, torch.Tensor] = {}
        hooks = {site: partial(_keep, kept, site) for site in receiving}
        hooks["embed", 0] = lambda _: embedding.requires_grad_()
        metric = (network(tokens, hooks) * direction).sum()
        return torch.autograd.grad(metric, [kept[site] for site in receiving])

    def of_batch(
        clean: torch.Tensor, corrupt: torch.Tensor, direction: torch.Tensor
    ) -> torch.Tensor:
        with torch.no_grad():
            first, second = (_cached(network, tokens, sending) for tokens in (clean, corrupt))
        differences = []
        for name, layer in sending:
            change = first[name, layer] - second[name, layer]
            if name == "heads":
                change = torch.einsum("plhd,hdw->plhw", change, network.outputs[layer])
            differences.append(by_node(change))
        senders, totals = torch.cat(differences), []
        for step in range(steps):
            embedding = second["embed", 0].lerp(first["embed", 0], step / steps)
            found = gradients(clean, embedding, direction)
            totals = list(map(torch.Tensor.add_, totals, found)) if totals else list(found)
        scores = []
        for (name, layer), total in zip(receiving, totals, strict=True):
            earlier = 1 + 2 * layer + {"mlp_in": 1, "resid": 2}.get(name, 0)
            count = sum(map(len, differences[:earlier]))
            scores.append((senders[:count] @ by_node(total).T).ravel())
        return torch.cat(scores)

    def turn() -> Turn:
        scores = sum(of_batch(*batch) for batch in batches) / (steps * len(pairs.clean))
        return Turn(1, edge_evidence(scores.cpu().numpy()))

    return turn


def _keep(cache: dict[Site, torch.Tensor], site: Site, value: torch.Tensor) -> torch.Tensor:
    cache[site] = value.view_as(value)  # A view has its own gradient, apart from other readers'.
    return cache[site]


def _cached(network: Network, tokens: torch.Tensor, sites: list[Site]) -> dict[Site, torch.Tensor]:
    cache: dict[Site, torch.Tensor] = {}
    network(tokens, {site: partial(_keep, cache, site) for site in sites})
    return cache


def _batches(network: Network, pairs: Pairs, size: int) -> list[tuple[torch.Tensor, ...]]:
    """Each batch's clean and corrupt tokens, and the directions of its logit differences."""
    lengths = (pairs.clean >= 0).sum(axis=1)
    clean, corrupt, right, wrong = (
        torch.tensor(a, device=network.head.device).long() for a in pairs
    )
    directions = (network.head[right] - network.head[wrong]).detach()
    return [
        (clean[chosen, :length], corrupt[chosen, :length], directions[chosen])
        for length in np.unique(lengths)
        for chosen in torch.from_numpy(np.flatnonzero(lengths == length)).split(size)
    ]
