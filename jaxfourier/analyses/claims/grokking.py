"""The claims of Nanda, Chan, Lieberum, Smith and Steinhardt."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxfourier.analyses.bars import MASTERED
from jaxfourier.analyses.circuit.circuits import Circuit
from jaxfourier.analyses.claims.verdicts import Claim, Rule, judge

SOURCE = "Nanda et al."
_MEMORISED_LOSS = 0.1
_RUN = "a run on modular addition"
_GROKKED = "a model that answers 99% of all sums modulo P"
_CIRCUIT = f"{_GROKKED}, with key frequencies"

Measure = Callable[[Circuit], float | None]


def grokking_claims(circuits: Sequence[Circuit]) -> list[Claim]:
    sums = (at for at in circuits if at.operation == "addition" and at.is_final)
    arms = [
        (name, list(seeds)) for name, seeds in itertools.groupby(sums, lambda at: at.arm or at.name)
    ]
    return [
        claim
        for rule, measure in RULES.items()
        for claim in judge(
            rule, SOURCE, ((name, list(map(measure, seeds))) for name, seeds in arms)
        )
    ]


def _with_circuit(measure: Callable[[Any], float | None]) -> Measure:
    return lambda circuit: (
        measure(circuit) if circuit.mechanism and circuit.accuracy >= MASTERED else None
    )


def _delay(circuit: Circuit) -> float | None:
    if not (curve := circuit.curve) or not curve.grokked_at:
        return None
    losses = zip(curve.steps, curve.train_loss, strict=True)
    fitted = (step for step, loss in losses if loss is not None and loss < _MEMORISED_LOSS)
    return curve.grokked_at / min(next(fitted, curve.grokked_at), curve.grokked_at)


def _hidden_progress(circuit: Circuit) -> float | None:
    """At the last checkpoint that knows its training pairs, and under half of the others."""
    for moment in reversed(circuit.progress):
        has_memorised = (moment.train_accuracy or 0) >= MASTERED and (
            moment.test_accuracy or 0
        ) < 0.5
        if has_memorised and moment.restricted_loss and moment.test_loss:
            return moment.test_loss / moment.restricted_loss
    return None


def _map_fit(circuit: Any) -> float:
    fits = [
        fit for at in circuit.mechanism.readout.maps for fit in (at.cos_explained, at.sin_explained)
    ]
    known = [fit for fit in fits if fit is not None]
    return sum(known) / len(known)


RULES: dict[Rule, Measure] = {
    Rule(
        "groks", "The model generalises", "test accuracy", "100%", _RUN, low=0.99
    ): lambda circuit: circuit.test_accuracy,
    Rule(
        "delay",
        "It does so long after it has memorised",
        "steps to grok, over steps to a training loss of 0.1",
        "about 10",
        f"{_RUN} that groks",
        low=3,
        is_share=False,
    ): _delay,
    Rule(
        "key-frequencies",
        "A few key frequencies carry the model",
        "key frequencies",
        "5",
        _GROKKED,
        1,
        10,
        False,
    ): lambda circuit: len(circuit.key_frequencies) if circuit.accuracy >= MASTERED else None,
    Rule(
        "neurons",
        "Most neurons have a single frequency",
        "neurons that one frequency fits to 85%",
        "85%",
        _CIRCUIT,
        low=0.75,
    ): _with_circuit(lambda circuit: circuit.neurons.well_fitted / len(circuit.neurons.fit)),
    Rule(
        "maps",
        "The MLP computes the cosine and sine of w(a + b)",
        "the maps' mean variance explained",
        "93% to 98%",
        _CIRCUIT,
        low=0.9,
    ): _with_circuit(_map_fit),
    Rule(
        "logits",
        "The logits are a sum of cos w(a + b − c)",
        "variance explained",
        "95%",
        _CIRCUIT,
        low=0.9,
    ): _with_circuit(lambda circuit: circuit.mechanism.logit_fit.explained),
    Rule(
        "restricted",
        "The key frequencies are enough",
        "accuracy with them alone",
        "no loss",
        _CIRCUIT,
        low=0.99,
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["keep_key"].accuracy),
    Rule(
        "excluded",
        "The key frequencies are needed",
        "accuracy without them",
        "chance",
        _CIRCUIT,
        high=0.1,
    ): _with_circuit(lambda circuit: circuit.mechanism.ablations["drop_key"].accuracy),
    Rule(
        "hidden-progress",
        "The circuit forms before test accuracy shows it",
        "test loss over restricted loss, just before",
        "steps 1,400 to 9,400",
        f"{_CIRCUIT}, and a checkpoint from when it had only memorised",
        low=2,
        is_share=False,
    ): _with_circuit(_hidden_progress),
}
