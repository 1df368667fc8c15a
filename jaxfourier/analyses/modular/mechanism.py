"""Takes apart the circuit of a model that has key frequencies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular import identity
from jaxfourier.analyses.modular.algorithm import Algorithm, tell_algorithm
from jaxfourier.analyses.modular.identity import Cancellation, StageTerms
from jaxfourier.analyses.modular.logits import LogitFit, LogitWaves
from jaxfourier.analyses.modular.neurons import Neurons
from jaxfourier.analyses.modular.passes import CircleModel, Score, States, score
from jaxfourier.analyses.modular.readout import Readout, describe_readout, read_maps
from jaxfourier.analyses.modular.replacements import Replacement, replace_parts
from jaxfourier.fourier.circle import Terms, circle_waves, keep_frequencies


@dataclass(frozen=True)
class Mechanism:
    readout: Readout
    logit_fit: LogitFit
    ablations: dict[str, Score]
    stages: list[StageTerms]
    cancellations: list[Cancellation]
    replacements: list[Replacement]
    algorithm: Algorithm


def take_apart(
    model: CircleModel,
    states: States,
    stages: Mapping[str, Terms],
    neurons: Neurons,
    waves: LogitWaves,
    key: list[int],
) -> tuple[Mechanism, dict[str, np.ndarray]]:
    """The mechanism, and the arrays that only its figures need."""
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
        algorithm=tell_algorithm(model, states.logits),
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
    written = model.written(states.neurons)
    on_key = written @ keep_frequencies(np.eye(model.size), key).astype(np.float32)
    return {
        "none": score(states.logits),
        "keep_key": waves.kept(key),
        "drop_key": score(waves.without(key)),
        "low_rank_readout": score(states.logits - written + on_key),
        "drop_skip": score(states.logits - skip),
        "mean_skip": score(states.logits - skip + skip.mean(axis=(0, 1))),
    }


def _typical_neuron(neurons: Neurons, k: int) -> int:
    """The one with the median fit, since the best would flatter the model."""
    own = np.flatnonzero(neurons.frequency == k)
    return int(own[np.argsort(neurons.fit[own])[len(own) // 2]])
