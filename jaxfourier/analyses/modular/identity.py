"""Finds where the products in the trigonometric identity arise, and whether they form a + b."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular.neurons import contributions
from jaxfourier.analyses.modular.passes import States
from jaxfourier.fourier.circle import COS, SIN, Terms, Waves, plane_terms
from jaxfourier.fourier.moments import share


@dataclass(frozen=True)
class StageTerms:
    """The share of one stage's total variance that each term of one frequency holds.

    The four products add up to `sum` + `difference`.
    """

    stage: str
    """The stage: "embedding", "attention", "before_relu", "after_relu" or "logits"."""
    frequency: int
    """The key frequency k, with w = 2πk / P."""
    lone: float
    """The share in the waves of a alone and of b alone."""
    cos_cos: float
    """The share in cos(wa) cos(wb)."""
    sin_sin: float
    """The share in sin(wa) sin(wb)."""
    cos_sin: float
    """The share in cos(wa) sin(wb)."""
    sin_cos: float
    """The share in sin(wa) cos(wb)."""
    sum: float
    """The share in the waves of a + b."""
    difference: float
    """The share in the waves of a − b."""


@dataclass(frozen=True)
class Cancellation:
    """How the neurons' contributions to one wave of the logits add up."""

    frequency: int
    """The key frequency of the wave."""
    term: str
    """The argument of the wave, such as "a+b-c", where c is a logit's class."""
    gross: float
    """The sum of the amplitudes of the neurons' contributions."""
    net: float
    """The amplitude of the sum of their contributions."""
    chance: float
    """The value that `net` would have if their phases were random."""


def terms_by_stage(states: States) -> dict[str, Terms]:
    """Return the Fourier terms over (a, b) of each stage of the model."""
    stages = {
        "embedding": states.embedded,
        "attention": states.residual,
        "before_relu": states.inputs,
        "after_relu": states.neurons,
        "logits": states.logits - states.logits.mean(axis=-1, keepdims=True),
    }
    return {name: plane_terms(maps) for name, maps in stages.items()}


def stage_terms(stages: Mapping[str, Terms], key: list[int]) -> list[StageTerms]:
    """Return the shares of the terms, for each key frequency and each stage."""
    return [_shares(name, terms, k) for k in key for name, terms in stages.items()]


def neuron_contributions(terms: Terms, readout: Waves) -> dict[str, Waves]:
    """Return each neuron's contribution to each wave of the logits, by the wave's argument.

    A neuron's wave of x contributes to the logits' waves of both x - c and x + c.
    """
    a_waves, b_waves = terms.lone_waves
    waves = {"a+b": terms.sum_waves, "a-b": terms.difference_waves, "a": a_waves, "b": b_waves}
    return {
        f"{name}{sign}": contributions(wave, readout_waves, terms.size)
        for name, wave in waves.items()
        for sign, readout_waves in (("-c", readout), ("+c", readout.conj()))
    }


def cancellations(by_term: Mapping[str, Waves], key: list[int]) -> list[Cancellation]:
    """Return how far the neurons' contributions cancel, for each key frequency and each wave."""

    def row(k: int, term: str, waves: np.ndarray) -> Cancellation:
        return Cancellation(
            frequency=k,
            term=term,
            gross=float(np.abs(waves).sum()),
            net=float(np.abs(waves.sum())),
            chance=float(np.linalg.norm(waves)),
        )

    return [row(k, term, waves[k]) for k in key for term, waves in by_term.items()]


def _shares(stage: str, terms: Terms, k: int) -> StageTerms:
    def share_in(coefficients: np.ndarray) -> float:
        return float(share(np.square(np.abs(coefficients)).sum(), terms.total.sum()))

    block = terms.blocks[k]
    return StageTerms(
        stage=stage,
        frequency=k,
        lone=share_in(terms.lone_waves[:, k]),
        cos_cos=share_in(block[COS, COS]),
        sin_sin=share_in(block[SIN, SIN]),
        cos_sin=share_in(block[COS, SIN]),
        sin_cos=share_in(block[SIN, COS]),
        sum=share_in(terms.sum_waves[k]),
        difference=share_in(terms.difference_waves[k]),
    )
