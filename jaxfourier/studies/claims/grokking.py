"""Tests the claims of Nanda, Chan, Lieberum, Smith and Steinhardt about grokking."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.studies.claims.verdicts import Claim, Rule, Threshold, judge
from jaxfourier.tasks.table import TASKS

SOURCE = "Nanda et al."
_MEMORISED_LOSS = 0.1
_NEEDS_RUN = "a run on modular addition"
_NEEDS_GROKKED = "a model that answers 99% of all sums modulo P"
_NEEDS_CIRCUIT = f"{_NEEDS_GROKKED}, with key frequencies"

Measure = Callable[[Circuit], float | None]


def grokking_claims(circuits: Sequence[Circuit]) -> list[Claim]:
    """Judge every claim on the runs of modular addition that are at their final step."""
    addition_runs = (run for run in circuits if TASKS[run.operation].is_sum and run.is_final)
    groups = itertools.groupby(addition_runs, lambda run: run.arm or run.name)
    arms = {name: list(seeds) for name, seeds in groups}
    claims = []
    for rule, measure in RULES.items():
        claims += judge(rule, SOURCE, ((name, list(map(measure, arms[name]))) for name in arms))
    return claims


def _with_circuit(measure: Callable[[Any], float | None]) -> Measure:
    """Restrict a measure to models that reach 99% accuracy and have key frequencies."""
    return lambda circuit: (
        measure(circuit) if circuit.mechanism and circuit.accuracy >= MASTERED else None
    )


def _grokking_delay(circuit: Circuit) -> float | None:
    """Return the steps to grok, divided by the steps to memorise the training set."""
    if not (curve := circuit.curve) or not curve.grokked_at:
        return None
    losses = zip(curve.steps, curve.train_loss, strict=True)
    memorised_steps = (step for step, loss in losses if loss is not None and loss < _MEMORISED_LOSS)
    return curve.grokked_at / min(next(memorised_steps, curve.grokked_at), curve.grokked_at)


def _hidden_progress(circuit: Circuit) -> float | None:
    """Return the test loss divided by the restricted loss, just before the model generalises.

    It is measured at the last checkpoint that has 99% training accuracy and less than 50% test
    accuracy.
    """
    for moment in reversed(circuit.progress):
        train, test = moment.train_accuracy or 0, moment.test_accuracy or 0
        if train >= MASTERED and test < 0.5 and moment.restricted_loss and moment.test_loss:
            return moment.test_loss / moment.restricted_loss
    return None


def _mean_map_fit(circuit: Any) -> float:
    fits = ((fit.cos_explained, fit.sin_explained) for fit in circuit.mechanism.readout.maps)
    return statistics.fmean(fit for pair in fits for fit in pair if fit is not None)


RULES: dict[Rule, Measure] = {
    Rule(
        "groks", "The model generalises", "test accuracy", "100%", _NEEDS_RUN, Threshold(0.99)
    ): lambda circuit: circuit.test_accuracy,
    Rule(
        "delay",
        "It does so long after it has memorised",
        "steps to grok, over steps to a training loss of 0.1",
        "about 10",
        f"{_NEEDS_RUN} that groks",
        Threshold(3, is_share=False),
    ): _grokking_delay,
    Rule(
        "key-frequencies",
        "A few key frequencies carry the model",
        "key frequencies",
        "5",
        _NEEDS_GROKKED,
        Threshold(1, 10, is_share=False),
    ): lambda circuit: len(circuit.key_frequencies) if circuit.accuracy >= MASTERED else None,
    Rule(
        "neurons",
        "Most neurons have a single frequency",
        "neurons that one frequency fits to 85%",
        "85%",
        _NEEDS_CIRCUIT,
        Threshold(0.75),
    ): _with_circuit(lambda circuit: circuit.neurons.well_fitted / len(circuit.neurons.fit)),
    Rule(
        "maps",
        "The MLP computes the cosine and sine of w(a + b)",
        "the maps' mean variance explained",
        "93% to 98%",
        _NEEDS_CIRCUIT,
        Threshold(0.9),
    ): _with_circuit(_mean_map_fit),
    Rule(
        "logits",
        "The logits are a sum of cos w(a + b − c)",
        "variance explained",
        "95%",
        _NEEDS_CIRCUIT,
        Threshold(0.9),
    ): _with_circuit(lambda circuit: circuit.mechanism.logit_fit.explained),
    Rule(
        "restricted",
        "The key frequencies are enough",
        "accuracy with them alone",
        "no loss",
        _NEEDS_CIRCUIT,
        Threshold(0.99),
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["keep_key"].accuracy),
    Rule(
        "excluded",
        "The key frequencies are needed",
        "accuracy without them",
        "chance",
        _NEEDS_CIRCUIT,
        Threshold(high=0.1),
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["drop_key"].accuracy),
    Rule(
        "hidden-progress",
        "The circuit forms before test accuracy shows it",
        "test loss over restricted loss, just before",
        "steps 1,400 to 9,400",
        f"{_NEEDS_CIRCUIT}, and a checkpoint from when it had only memorised",
        Threshold(2, is_share=False),
    ): _with_circuit(_hidden_progress),
}
