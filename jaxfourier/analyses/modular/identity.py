"""Where do the products of the trigonometric identity arise, and do they add up to a + b?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxfourier.analyses.modular.neurons import contributions
from jaxfourier.analyses.modular.passes import States
from jaxfourier.fourier.circle import COS, SIN, Terms, Waves, plane_terms
from jaxfourier.fourier.moments import share


@dataclass(frozen=True)
class StageTerms:
    """Shares of a stage's whole variance. The four products add up to `sum` + `difference`."""

    stage: str
    frequency: int
    lone: float
    """The waves of a alone and of b alone."""
    cos_cos: float
    sin_sin: float
    cos_sin: float
    sin_cos: float
    sum: float
    difference: float


@dataclass(frozen=True)
class Cancellation:
    """How the neurons' contributions to one wave of the logits add up."""

    frequency: int
    term: str
    gross: float
    """The sum of their amplitudes."""
    net: float
    """The amplitude of their sum."""
    chance: float
    """What `net` would be with random phases."""


def terms_by_stage(states: States) -> dict[str, Terms]:
    stages = {
        "embedding": states.embedded,
        "attention": states.residual,
        "before_relu": states.inputs,
        "after_relu": states.neurons,
        "logits": states.logits - states.logits.mean(axis=-1, keepdims=True),
    }
    return {name: plane_terms(maps) for name, maps in stages.items()}


def stage_terms(stages: Mapping[str, Terms], key: list[int]) -> list[StageTerms]:
    return [_shares(name, terms, k) for k in key for name, terms in stages.items()]


def neuron_contributions(terms: Terms, readout: Waves) -> dict[str, Waves]:
    """By the logits' wave. Each wave of a neuron reaches the logits both less c and plus c."""
    of_a, of_b = terms.lone_waves
    waves = {"a+b": terms.sum_waves, "a-b": terms.difference_waves, "a": of_a, "b": of_b}
    return {
        f"{name}{sign}": contributions(wave, read, terms.size)
        for name, wave in waves.items()
        for sign, read in (("-c", readout), ("+c", readout.conj()))
    }


def cancellations(by_term: Mapping[str, Waves], key: list[int]) -> list[Cancellation]:
    def row(k: int, term: str, waves: np.ndarray) -> Cancellation:
        sizes = np.abs(waves).sum(), np.abs(waves.sum()), np.linalg.norm(waves)
        return Cancellation(k, term, *map(float, sizes))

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
