"""Which periods of each layer are outliers, and can the answer modulo that be read there?"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.probing.linear_probe import kappas, modulus_of
from jaxfourier.devices import to_host
from jaxfourier.fourier.bands import OUTLIERS
from jaxfourier.fourier.basis import basis_for, high_band_start
from jaxfourier.fourier.significance import LEVEL, rotation_test
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES, Site
from jaxfourier.runs.run import DIGIT_MODULI

MAX_PROMPTS = 1_024
PROBED_SITES = MODULE_SITES | {"resid": "resid"}


@dataclass(frozen=True)
class Spike:
    site: str
    layer: int
    period: float
    height: float
    p_value: float
    explained: float
    """The share of its variance that the answer explains. A copied operand is an outlier too."""
    modulus: int
    kappa: float | None


class Probes(Result[None]):
    AXES = {"site": list(PROBED_SITES), "layer": 0, "modulus": DIGIT_MODULI}
    COLUMNS = AVERAGED = ("kappa",)

    prompts: int
    moduli: list[int]
    kappa: Float[np.ndarray, "sites layers moduli"]
    """For attention's output, the MLP's, and the residual stream. NaN with too few answers."""
    outliers: list[Spike]
    """At most ten for each module, the highest first."""


class ProbeObserver:
    """It keeps the states of the split's first prompts, since a probe needs more than sums."""

    def __init__(self, model: Model, prompts: int, unembedding: str, basis: str) -> None:
        matrix, config = model.unembedding(unembedding), model.config
        self._basis = basis_for(len(matrix), basis)
        self._high = self._basis.components[high_band_start(self._basis.size) :]
        self._reader = self._basis.coefficients(matrix)[:, self._high]
        self._answers = np.zeros(min(prompts, MAX_PROMPTS), int)
        shape = len(PROBED_SITES), config.layers, len(self._answers), config.width
        self._states = np.zeros(shape, np.float32)

    def add(self, completion: Completion, labels: Labels) -> None:
        [rows] = np.nonzero(labels.indices < len(self._answers))
        self._answers[labels.indices[rows]] = labels.answers[rows]
        for name, layers in zip(PROBED_SITES.values(), self._states, strict=True):
            for layer, kept in enumerate(layers):
                kept[labels.indices[rows]] = to_host(completion.states[Site(name, layer)])[rows]

    def result(self) -> Probes:
        sites, layers, prompts, width = self._states.shape
        modules = self._states[: len(MODULE_SITES)].reshape(-1, prompts, width)
        heights, chances = rotation_test(modules, self._reader)
        kappa, outliers = [], []
        for module, states in enumerate(self._states.reshape(-1, prompts, width)):
            highest = (
                np.argsort(-heights[module])[:OUTLIERS].tolist() if module < len(modules) else []
            )
            peaks = {
                k: modulus_of(self._basis.size, int(self._high[k]))
                for k in highest
                if chances[module, k] <= LEVEL
            }
            found = kappas(states, self._answers, [*DIGIT_MODULI, *peaks.values()])
            kappa.append([found[modulus] for modulus in DIGIT_MODULI])
            site, layer = list(PROBED_SITES)[module // layers], module % layers
            for k, modulus in peaks.items():
                figures = self._basis.periods[self._high[k]], heights[module, k], chances[module, k]
                period, height, chance = map(float, figures)
                peak = period, height, chance, self._explained(states, k)
                outliers.append(Spike(site, layer, *peak, modulus, found[modulus]))
        table = np.array(kappa, float).reshape(sites, layers, -1)
        return Probes(prompts, list(DIGIT_MODULI), table, outliers)

    def _explained(self, states: Float[np.ndarray, "prompts width"], k: int) -> float:
        coefficients = states @ self._reader[:, k].T
        angles = self._basis.angles(self._high[k : k + 1], self._answers)[0]
        waves = np.column_stack([np.cos(angles), np.sin(angles), np.ones(len(angles))])
        fitted = waves @ np.linalg.lstsq(waves, coefficients, rcond=1e-9)[0]
        return float(fitted.var(axis=0).sum() / coefficients.var(axis=0).sum())
