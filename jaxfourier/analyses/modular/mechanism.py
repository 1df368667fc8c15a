"""Describes the parts of the circuit, for a model that has key frequencies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular import identity
from jaxfourier.analyses.modular.algorithm import Algorithm, identify_algorithm
from jaxfourier.analyses.modular.identity import Cancellation, StageTerms
from jaxfourier.analyses.modular.logits import LogitFit, LogitWaves
from jaxfourier.analyses.modular.neurons import Neurons
from jaxfourier.analyses.modular.passes import CircleModel, Score, States, score
from jaxfourier.analyses.modular.readout import Readout, describe_readout, read_maps
from jaxfourier.analyses.modular.replacements import Replacement, replace_parts
from jaxfourier.fourier.circle import Terms, circle_waves, keep_frequencies


@dataclass(frozen=True)
class Mechanism:
    """How a model computes its answer with its key frequencies."""

    readout: Readout
    """What W_L, the map from the MLP neurons to the logits, reads from the neurons."""
    logit_fit: LogitFit
    """How well the key frequencies' cosines fit the logits."""
    ablations: dict[str, Score]
    """The score under each ablation. "none" is the intact model. "keep_key" and "drop_key" keep or
    remove the key frequencies' waves in the logits, and "low_rank_readout" keeps only the key
    frequencies of W_L. "drop_skip" removes the skip connection around the MLP, and "mean_skip"
    replaces it by its mean."""
    stages: list[StageTerms]
    """The share of each trigonometric term, for each key frequency and each stage of the model."""
    cancellations: list[Cancellation]
    """How the neurons' contributions to each wave of the logits add up or cancel."""
    replacements: list[Replacement]
    """The scores with constant attention, and with a polynomial in place of the ReLU."""
    algorithm: Algorithm
    """Whether the model uses the Clock or the Pizza algorithm."""


def describe_mechanism(
    model: CircleModel,
    states: States,
    stages: Mapping[str, Terms],
    neurons: Neurons,
    waves: LogitWaves,
    key: list[int],
) -> tuple[Mechanism, dict[str, np.ndarray]]:
    """Return the mechanism, and the arrays that only its figures need."""
    maps = read_maps(model.neuron_logit_map, states.neurons, key)
    readout = circle_waves(model.neuron_logit_map)
    by_term = identity.neuron_contributions(stages["after_relu"], readout)
    mechanism = Mechanism(
        readout=describe_readout(model.neuron_logit_map, maps, key),
        logit_fit=waves.fit(key),
        ablations=_ablations(model, states, waves, key),
        stages=identity.stage_terms(stages, key),
        cancellations=identity.cancellations(by_term, key),
        replacements=replace_parts(model, states, key),
        algorithm=identify_algorithm(model, states.logits),
    )
    examples = [_typical_neuron(neurons, k) for k in key]
    return mechanism, {
        "readout_maps": maps,
        "example_neurons": np.array(examples),
        "neuron_maps": np.moveaxis(states.neurons[..., examples], -1, 0),
        "sum_contributions": by_term["a+b-c"][key],
        "difference_contributions": by_term["a-b-c"][key],
    }


def _ablations(
    model: CircleModel, states: States, waves: LogitWaves, key: list[int]
) -> dict[str, Score]:
    skip = states.residual @ model.head.T.astype(np.float32)
    from_neurons = model.neuron_logits(states.neurons)
    from_key = from_neurons @ keep_frequencies(np.eye(model.size), key).astype(np.float32)
    return {
        "none": score(states.logits),
        "keep_key": waves.kept(key),
        "drop_key": score(waves.without(key)),
        "low_rank_readout": score(states.logits - from_neurons + from_key),
        "drop_skip": score(states.logits - skip),
        "mean_skip": score(states.logits - skip + skip.mean(axis=(0, 1))),
    }


def _typical_neuron(neurons: Neurons, k: int) -> int:
    """Return the neuron of frequency k with the median fit, since the best one is not typical."""
    candidates = np.flatnonzero(neurons.frequency == k)
    return int(candidates[np.argsort(neurons.fit[candidates])[len(candidates) // 2]])
