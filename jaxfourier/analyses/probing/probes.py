"""Finds the outlier periods of each module, and probes for the answer modulo those periods."""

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
    """A high-band component that is a significant outlier in one module's logits."""

    site: str
    """The module: "attn" or "mlp"."""
    layer: int
    period: float
    height: float
    """The component's variance over prompts, divided by that of random states and then by the high
    band's median of that ratio."""
    p_value: float
    """How often randomly rotated states give as high a peak anywhere in the high band."""
    explained: float
    """The share of the component's variance that the answer explains. It is needed because a module
    that only copies an operand has outliers too."""
    modulus: int
    """The smallest whole number after which the component repeats: 5 for period 2.5."""
    kappa: float | None
    """Cohen's κ of a linear probe for the answer modulo `modulus`, or None with too few answers."""


class Probes(Result[None]):
    """How well the answer's residues can be read from each layer, and the modules' outliers."""

    AXES = {"site": list(PROBED_SITES), "layer": 0, "modulus": DIGIT_MODULI}
    COLUMNS = AVERAGED = ("kappa",)

    prompts: int
    """The number of prompts that were probed."""
    moduli: list[int]
    """The moduli along the last axis of `kappa`."""
    kappa: Float[np.ndarray, "sites layers moduli"]
    """Cohen's κ of a linear probe for the answer's residue: 0 is chance and 1 is perfect. The sites
    are the attention output, the MLP output and the residual stream. It is NaN if there are too few
    distinct answers."""
    outliers: list[Spike]
    """The significant components. Each module has at most ten, with the highest first."""


class ProbeObserver:
    """Keeps the states of the split's first prompts, since a probe cannot be fitted from sums."""

    def __init__(self, model: Model, prompts: int, unembedding: str, basis: str) -> None:
        matrix = model.unembedding(unembedding)
        config = model.config
        self._basis = basis_for(len(matrix), basis)
        self._high_band = self._basis.components[high_band_start(self._basis.size) :]
        self._fourier_unembedding = self._basis.coefficients(matrix)[:, self._high_band]
        self._answers = np.zeros(min(prompts, MAX_PROMPTS), int)
        shape = len(PROBED_SITES), config.layers, len(self._answers), config.width
        self._states = np.zeros(shape, np.float32)

    def add(self, completion: Completion, labels: Labels) -> None:
        [rows] = np.nonzero(labels.indices < len(self._answers))
        self._answers[labels.indices[rows]] = labels.answers[rows]
        for name, layers in zip(PROBED_SITES.values(), self._states, strict=True):
            for layer, layer_states in enumerate(layers):
                layer_states[labels.indices[rows]] = to_host(completion.states[Site(name, layer)])[
                    rows
                ]

    def result(self) -> Probes:
        sites, layers, prompts, width = self._states.shape
        modules = self._states[: len(MODULE_SITES)].reshape(-1, prompts, width)
        heights, p_values = rotation_test(modules, self._fourier_unembedding)
        kappa, outliers = [], []
        for module, states in enumerate(self._states.reshape(-1, prompts, width)):
            highest = (
                np.argsort(-heights[module])[:OUTLIERS].tolist() if module < len(modules) else []
            )
            peak_moduli = {
                k: modulus_of(self._basis.size, int(self._high_band[k]))
                for k in highest
                if p_values[module, k] <= LEVEL
            }
            kappa_by_modulus = kappas(states, self._answers, [*DIGIT_MODULI, *peak_moduli.values()])
            kappa.append([kappa_by_modulus[modulus] for modulus in DIGIT_MODULI])
            site, layer = list(PROBED_SITES)[module // layers], module % layers
            for k, modulus in peak_moduli.items():
                spike = Spike(
                    site=site,
                    layer=layer,
                    period=float(self._basis.periods[self._high_band[k]]),
                    height=float(heights[module, k]),
                    p_value=float(p_values[module, k]),
                    explained=self._explained(states, k),
                    modulus=modulus,
                    kappa=kappa_by_modulus[modulus],
                )
                outliers.append(spike)
        table = np.array(kappa, float).reshape(sites, layers, -1)
        return Probes(prompts, list(DIGIT_MODULI), table, outliers)

    def _explained(self, states: Float[np.ndarray, "prompts width"], k: int) -> float:
        """Return the share of high-band component k's variance that the answer explains."""
        coefficients = states @ self._fourier_unembedding[:, k].T
        angles = self._basis.angles(self._high_band[k : k + 1], self._answers)[0]
        waves = np.column_stack([np.cos(angles), np.sin(angles), np.ones(len(angles))])
        fitted = waves @ np.linalg.lstsq(waves, coefficients, rcond=1e-9)[0]
        return float(fitted.var(axis=0).sum() / coefficients.var(axis=0).sum())
