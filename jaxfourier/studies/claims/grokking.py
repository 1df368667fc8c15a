"""Tests the claims of Nanda, Chan, Lieberum, Smith and Steinhardt about grokking."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.studies.claims.verdicts import Claim, Measured, Measurement, Rule, Threshold, judge
from jaxfourier.tasks.table import TASKS

SOURCE = "Nanda et al."
_MEMORISED_LOSS = 0.1
_NEEDS_RUN = "a run on modular addition"
_NEEDS_GROKKED = "a model that gets at least 99% of all sums modulo P right"
_NEEDS_CIRCUIT = f"{_NEEDS_GROKKED} and has key frequencies"
_PAPERS_MODEL = "the one-layer model for sums modulo 113"
_MIN_MAP_FIT = 0.9

Measure = Callable[[Circuit], Measured]


def grokking_claims(circuits: Sequence[Circuit]) -> list[Claim]:
    """Judge every claim on the runs of modular addition that are at their final step."""
    addition_runs = (run for run in circuits if TASKS[run.operation].is_sum and run.is_final)
    groups = itertools.groupby(addition_runs, lambda run: run.arm or run.name)
    arms = {name: list(seeds) for name, seeds in groups}
    claims = []
    for rule, measure in RULES.items():
        claims += judge(rule, SOURCE, ((name, list(map(measure, arms[name]))) for name in arms))
    return claims


def _with_circuit(measure: Callable[[Any], Measured]) -> Measure:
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


def _mean_map_fit(circuit: Any) -> Measurement:
    """Return the mean fit of the cosine and sine maps, and name the maps that fit badly."""
    fits = {
        f"the {wave} of frequency {fit.frequency}": explained
        for fit in circuit.mechanism.readout.maps
        for wave, explained in (("cosine", fit.cos_explained), ("sine", fit.sin_explained))
        if explained is not None
    }
    poor_fits = [name for name, explained in fits.items() if explained < _MIN_MAP_FIT]
    return Measurement(statistics.fmean(fits.values()), poor_fits)


RULES: dict[Rule, Measure] = {
    Rule(
        key="groks",
        claim="The model generalises to sums that it was not trained on",
        measure="test accuracy",
        result="The test accuracy is {}.",
        paper=f"The test accuracy of {_PAPERS_MODEL} is 100%.",
        needs=_NEEDS_RUN,
        threshold=Threshold(0.99),
    ): lambda circuit: circuit.test_accuracy,
    Rule(
        key="delay",
        claim="The model generalises long after it has memorised its training set",
        measure="the steps to grok, divided by the steps to a training loss of 0.1",
        result="Passing 99% validation accuracy takes {} times as many steps as reaching a "
        "training loss of 0.1.",
        paper=f"In {_PAPERS_MODEL}, it takes about 10 times as many steps: memorising ends at "
        "step 1,400, and grokking at step 14,000.",
        needs=f"{_NEEDS_RUN} that passes 99% validation accuracy",
        threshold=Threshold(3, is_share=False, unit="times as many steps"),
    ): _grokking_delay,
    Rule(
        key="key-frequencies",
        claim="The model computes its answer with only a few key frequencies",
        measure="the number of key frequencies",
        result="The number of key frequencies is {}.",
        paper=f"There are 5 key frequencies in {_PAPERS_MODEL}.",
        needs=_NEEDS_GROKKED,
        threshold=Threshold(1, 10, is_share=False, unit="frequencies"),
    ): lambda circuit: len(circuit.key_frequencies) if circuit.accuracy >= MASTERED else None,
    Rule(
        key="neurons",
        claim="Most MLP neurons compute a single frequency",
        measure="the share of neurons in which one frequency explains over 85% of the variance",
        result="In {} of the neurons, one frequency explains over 85% of the variance.",
        paper=f"This is so for 433 of the 512 neurons (85%) of {_PAPERS_MODEL}.",
        needs=_NEEDS_CIRCUIT,
        threshold=Threshold(0.75),
    ): _with_circuit(lambda circuit: circuit.neurons.well_fitted / len(circuit.neurons.fit)),
    Rule(
        key="maps",
        claim="The MLP computes cos w(a + b) and sin w(a + b) for each key frequency w",
        measure="the mean share of the variance that these waves explain",
        result="On average, these waves explain {} of the variance of what the logits read from "
        "the MLP.",
        paper=f"They explain 93% to 98% of that variance in {_PAPERS_MODEL}.",
        needs=_NEEDS_CIRCUIT,
        threshold=Threshold(_MIN_MAP_FIT),
        failure=f"The share is below {_MIN_MAP_FIT:.0%} for {{}}.",
    ): _with_circuit(_mean_map_fit),
    Rule(
        key="logits",
        claim="The logit of answer c is a sum of cos w(a + b − c) over the key frequencies w",
        measure="the share of the logits' variance that these cosines explain",
        result="These cosines explain {} of the variance of the logits.",
        paper=f"They explain 95% of that variance in {_PAPERS_MODEL}.",
        needs=_NEEDS_CIRCUIT,
        threshold=Threshold(0.9),
    ): _with_circuit(lambda circuit: circuit.mechanism.logit_fit.explained),
    Rule(
        key="restricted",
        claim="The key frequencies are enough to give the right answer",
        measure="the accuracy with only the key frequencies",
        result="With only the key frequencies in the logits, the accuracy is {}.",
        paper=f"Keeping only the key frequencies does no harm to {_PAPERS_MODEL}.",
        needs=_NEEDS_CIRCUIT,
        threshold=Threshold(0.99),
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["keep_key"].accuracy),
    Rule(
        key="excluded",
        claim="The model needs its key frequencies",
        measure="the accuracy without the key frequencies",
        result="Without the key frequencies in the logits, the accuracy is {}.",
        paper=f"Without them, {_PAPERS_MODEL} does no better than chance.",
        needs=_NEEDS_CIRCUIT,
        threshold=Threshold(high=0.1),
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["drop_key"].accuracy),
    Rule(
        key="hidden-progress",
        claim="The circuit forms before the test accuracy shows it",
        measure="the test loss divided by the restricted loss, just before the model generalises",
        result="Just before the model generalises, its test loss is {} times as high as its loss "
        "with only the key frequencies.",
        paper=f"The circuit of {_PAPERS_MODEL} forms between steps 1,400 and 9,400, before the "
        "model generalises.",
        needs=f"{_NEEDS_CIRCUIT}, and a checkpoint from when it had only memorised",
        threshold=Threshold(2, is_share=False, unit="times that loss"),
    ): _with_circuit(_hidden_progress),
}
