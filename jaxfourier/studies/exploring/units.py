"""Maps attention heads and top neurons over (a, b), and traces each neuron's fitted wave."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.neurons.survey import TopNeuron, problems_to_fit
from jaxfourier.analyses.probing.operand_grid import last_token_values
from jaxfourier.analyses.spectral.module_spectra import HeadSpectra, strongest_heads
from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.forward import forward
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.studies.exploring.limits import MAX_HEADS
from jaxfourier.studies.exploring.planes import Axes, Plane, operand_tokens
from jaxfourier.studies.exploring.spectra import Curve, logit_curve
from jaxfourier.tasks.tokenizer import PADDING

_WAVE_PROBLEMS = 2_048


@dataclass(frozen=True)
class Head:
    """One attention head."""

    layer: int
    head: int
    spectrum: Curve | None


@dataclass(frozen=True)
class Maps:
    """What the attention heads and the neurons do at the last token, over one plane."""

    axes: Axes
    attention_to_a: Float[np.ndarray, "heads a b"] | None
    """It is None if the operands are not found among the tokens."""
    attention_to_b: Float[np.ndarray, "heads a b"] | None
    logit: Float[np.ndarray, "heads a b"]
    """What an attention head adds to the right answer's logit, compared with the mean logit.

    Its mean output over the plane is subtracted first. That part ignores the problem, and would
    only draw the output layer's own pattern over the answers.
    """
    activation: Float[np.ndarray, "neurons a b"]


@dataclass(frozen=True)
class Response:
    """A neuron's activation as a function of one variable."""

    variable: str
    values: Int[np.ndarray, " values"]
    activation: Float[np.ndarray, " values"]
    """The mean activation of the problems with each value."""
    wave: list[float] | None
    """The constant, the cosine and the sine of the best wave with the neuron's period."""


@dataclass(frozen=True)
class Neuron:
    """One of the top neurons."""

    fit: TopNeuron
    response: Response | None
    """It is None if the problems have no variable that is a whole number."""


def choose_heads(model: Model, spectra: HeadSpectra | None) -> list[Head]:
    """Return every attention head, or of too many the strongest, or failing that the last."""
    indices = list(itertools.product(range(model.config.layers), range(model.config.heads)))
    if spectra and len(indices) > MAX_HEADS:
        strongest = [(layer, head) for layer, head in strongest_heads(spectra)]
        indices = strongest[:MAX_HEADS] or indices
    heads = []
    for index in indices[-MAX_HEADS:]:
        curve = logit_curve("head", index[0], spectra, index, spectra.basis) if spectra else None
        heads.append(Head(*index, curve))
    return heads


def maps_over(
    model: Model,
    eval_set: EvalSet,
    plane: Plane,
    heads: Sequence[Head],
    neurons: Sequence[TopNeuron],
    unembedding: str,
) -> Maps:
    """Run the problems of a plane once, and map every attention head and neuron over it."""
    examples, skipped = plane.examples, len(eval_set.preamble)
    matrix = model.unembedding(unembedding)
    matrix -= matrix.mean(axis=0)
    lengths = (examples.prompts != PADDING).sum(axis=1)
    marks = operand_tokens(model, examples)
    sites = {Site(name, head.layer) for head in heads for name in ("attn_pattern", "head_out")}
    sites |= {Site("neurons", neuron.layer) for neuron in neurons}
    attention = np.empty((2, len(examples), len(heads)))
    logit = np.empty((len(examples), len(heads)))
    output_sums = np.zeros((len(heads), model.config.width))
    activation = np.empty((len(examples), len(neurons)))

    progress = Progress(f"Maps of {model.name}", len(examples))
    preamble = decoding.read_preamble(model, eval_set.preamble)
    for batch in batches(model, examples.prompts, "prefill"):
        rows = batch.indices
        last_tokens, cache, _ = decoding.prefill(model, batch, preamble=preamble)
        _, captured = forward(model, last_tokens, sites, cache=cache, preamble=preamble)
        states = {site: to_host(value)[: len(rows)] for site, value in captured.items()}
        readers = matrix[examples.answers[rows]]
        for column, head in enumerate(heads):
            # The keys are the few-shot examples, the prompt's earlier tokens, and its last token.
            pattern = states[Site("attn_pattern", head.layer)][:, head.head, 0, skipped:]
            by_position = pattern[:, :-1].copy()
            by_position[np.arange(len(rows)), lengths[rows] - 1] = pattern[:, -1]
            attention[:, rows, column] = np.einsum("pok,pk->op", marks[rows], by_position)
            output = states[Site("head_out", head.layer)][:, head.head]
            logit[rows, column] = (output * readers).sum(axis=1)
            output_sums[column] += output.sum(axis=0, dtype=np.float64)
        for column, neuron in enumerate(neurons):
            activation[rows, column] = states[Site("neurons", neuron.layer)][:, neuron.neuron]
        progress.advance(len(rows))
    logit -= (matrix @ output_sums.T)[examples.answers] / len(examples)
    attention[:, ~marks.any(axis=(1, 2))] = np.nan
    to_a, to_b = map(plane.maps, attention) if marks.any() else (None, None)
    return Maps(plane.axes, to_a, to_b, plane.maps(logit), plane.maps(activation))


def trace_neurons(model: Model, eval_set: EvalSet, top: Sequence[TopNeuron]) -> list[Neuron]:
    """Return each neuron's response to the variable of its wave, on the problems of its fit."""
    if not top:
        return []
    examples, variables = problems_to_fit(model, eval_set, _WAVE_PROBLEMS)
    if not variables:
        return [Neuron(neuron, None) for neuron in top]
    by_layer = sorted(top, key=lambda neuron: neuron.layer)
    units = {
        Site("neurons", layer): [neuron.neuron for neuron in group]
        for layer, group in itertools.groupby(by_layer, lambda neuron: neuron.layer)
    }
    activations = last_token_values(model, examples.prompts, units, eval_set.preamble)
    traced = []
    for neuron in top:
        # A neuron without a wave is drawn over the last variable, which is usually the answer.
        name = neuron.variable or list(variables)[-1]
        activation = activations[:, by_layer.index(neuron)]
        traced.append(Neuron(neuron, _response(name, variables[name], activation, neuron.period)))
    return traced


def _response(
    name: str,
    variable: Int[np.ndarray, " prompts"],
    activation: Float[np.ndarray, " prompts"],
    period: float | None,
) -> Response:
    values, inverse = np.unique(variable, return_inverse=True)
    means = np.bincount(inverse, activation) / np.bincount(inverse)
    if period is None:
        return Response(name, values, means, None)
    angles = 2 * np.pi * variable / period
    waves = np.column_stack([np.ones(len(angles)), np.cos(angles), np.sin(angles)])
    # At period 2 the sine is only rounding error, which the cut-off leaves out.
    wave = np.linalg.lstsq(waves, activation.astype(np.float64), rcond=1e-8)[0]
    return Response(name, values, means, wave.tolist())
