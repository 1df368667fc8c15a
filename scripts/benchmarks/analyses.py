"""The analyses' cases, against TransformerLens. Both sides get token ids, and work in float32."""

import time
from functools import partial
from typing import Any

import numpy as np

from jaxfourier.analyses.causal.filters import FilterSettings, choose_subspaces, choose_targets
from jaxfourier.fourier.basis import basis_for
from jaxfourier.inference.model import Model
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.gpt2 import SMALLEST
from jaxfourier.tasks.packing import count_nodes
from jaxfourier.training.planning.costs import layer_products
from scripts.benchmarks import own_analyses
from scripts.benchmarks.hosts import Host, note
from scripts.benchmarks.machine import Cost
from scripts.benchmarks.own_analyses import READING, asked
from scripts.benchmarks.race import OURS, Race

PEER = "TransformerLens"
_ABLATED_PROMPTS = _CACHED_PROMPTS = 256


def spectra(rounds: int) -> dict[str, Any]:
    from scripts.benchmarks import lens_peer  # It takes long to import.

    model, questions = asked("test", None)
    prompts = questions.examples.prompts
    reader, cost = spectra_work(model, model.config, prompts)
    with Race(cost, "pass") as race:
        race.enter(OURS, [own_analyses.spectra])
        race.enter(PEER, [partial(lens_peer.spectra, SMALLEST, prompts, reader)])
        race.run(rounds)
        return {"spectra": race.result([OURS], [PEER])}


def spectra_work(
    model: Model, config: TransformerConfig, prompts: np.ndarray
) -> tuple[np.ndarray, Cost]:
    """The rows that read the Fourier coefficients from a state, and the cost of a pass."""
    matrix = model.unembedding(READING[0])
    basis = basis_for(len(matrix))
    reader = basis.coefficients(matrix)
    products = _one_pass(config, prompts) + len(prompts) * 2 * config.layers * reader.size
    return reader, Cost(2.0 * products)


def ablation(rounds: int) -> dict[str, Any]:
    """We make the whole table. The peer leaves out the controls, which cost it as much a pass."""
    from scripts.benchmarks import lens_peer

    (model, questions), settings = asked("test", _ABLATED_PROMPTS), FilterSettings()
    config, examples, head = model.config, questions.examples, model.unembedding(READING[0])
    filtered = [
        (np.array(subspace.projector()), place.modules(config.layers))
        for subspace in choose_subspaces(model, settings, *READING)
        for place in choose_targets(model, settings)
        if not subspace.degenerate
    ]
    filters = [(filtered[0][0], np.zeros_like(filtered[0][1])), *filtered]

    repeats = 1 + settings.controls
    each = config.layers * sum(layer_products(config)) + head.size
    again = sum(each + modules.sum() * config.width**2 for _, modules in filtered)
    products = _one_pass(config, examples.prompts) + len(examples) * repeats * again
    with Race(Cost(2.0 * products / (1 + repeats * len(filtered))), "pass") as race:
        race.enter(OURS, [partial(own_analyses.ablation, _ABLATED_PROMPTS)])
        job = SMALLEST, examples.prompts, examples.answers, head, filters
        race.enter(PEER, [partial(lens_peer.ablation, *job)])
        race.run(rounds)
        return {"ablation": race.result([OURS], [PEER])}


def cached_run(rounds: int) -> dict[str, Any]:
    return {"cached-run": _neurons_race(rounds, with_gradients=False)}


def gradient(rounds: int) -> dict[str, Any]:
    return {"gradient": _neurons_race(rounds, with_gradients=True)}


def _neurons_race(rounds: int, with_gradients: bool) -> dict[str, Any]:
    """Each prompt has gradients of its own, so the backward pass shares no prefix."""
    from scripts.benchmarks import lens_peer

    model, questions = asked("test", _CACHED_PROMPTS)
    config, prompts, numbers = model.config, questions.examples.prompts, model.tokenizer.number_ids
    rows = int(count_nodes(prompts[None])[0]) + with_gradients * int((prompts >= 0).sum())
    job = SMALLEST, prompts, numbers, questions.examples.answers if with_gradients else None
    with Race(Cost(2.0 * rows * config.layers * sum(layer_products(config))), "pass") as race:
        race.enter(OURS, [partial(own_analyses.neurons, _CACHED_PROMPTS, with_gradients)])
        race.enter(PEER, [partial(lens_peer.neurons, *job)])
        race.run(rounds)
        return race.result([OURS], [PEER])


def spectra_scale(_rounds: int) -> dict[str, Any]:
    """Runs once at each size, in a process of its own."""
    passes = []
    for prompts in (2_735, 27_350):
        note(f"{prompts:,} prompts")
        host, started = Host(partial(own_analyses.spectra, "train", prompts)), time.perf_counter()
        host.start().result()
        seconds, peak = time.perf_counter() - started, host.peak_bytes() / 1e9
        passes.append({"prompts": prompts, "seconds": seconds, "peak_gigabytes": peak})
        host.close()
    return {"spectra-scale": {"passes": passes}}


def _one_pass(config: TransformerConfig, prompts: np.ndarray) -> int:
    """Multiplications, if the prompts were one prefix tree."""
    keys_and_values, others = layer_products(config)
    rows = int(count_nodes(prompts[None])[0])
    return rows * (config.layers * (keys_and_values + others) - others) + len(prompts) * others
