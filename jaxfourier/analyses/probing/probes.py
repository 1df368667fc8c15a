"""Finds the outlier periods of each module, and probes for the answer modulo those periods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.probing.linear_probe import kappas, modulus_of
from jaxfourier.devices import to_host
from jaxfourier.errors import InputError
from jaxfourier.fourier.bands import OUTLIERS
from jaxfourier.fourier.significance import LEVEL, rotation_test
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES, Site
from jaxfourier.runs.run import DIGIT_MODULI
from jaxfourier.tasks.problems import column_key, is_whole

MAX_PROMPTS = 1_024
MAX_CATEGORIES = 100
# A column of whole numbers with no more values than this is probed as categories.
_MOST_NUMBERED_CATEGORIES = 12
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
    variable: str = "answer"
    """What the probes read."""
    is_categorical: bool = False
    """Whether they read the value itself, on prompts that they were not fitted on. There is then
    one modulus, which is the number of values."""

    def axes(self) -> Mapping[str, Sequence[object] | int]:
        return {**self.AXES, "modulus": self.moduli}


class ProbeObserver:
    """Keeps the states of the split's first prompts, since a probe cannot be fitted from sums."""

    def __init__(
        self, model: Model, eval_set: EvalSet, variable: str | None, unembedding: str, basis: str
    ) -> None:
        config, scale = model.config, eval_set.answer_format.scale
        self._answers = eval_set.examples.answers[:MAX_PROMPTS].astype(int)
        # A prompt that is repeated must not be both fitted and scored.
        prompts = eval_set.problems.texts(eval_set.examples.rows[:MAX_PROMPTS])
        self._prompt_labels = np.unique(np.array(prompts, object), return_inverse=True)[1]
        self._variable = column_key(variable or "answer")
        self._is_categorical = scale != "numbers"
        self._targets = self._answers
        if self._variable != "answer":
            self._targets, self._is_categorical = _targets_of(eval_set, self._variable)
        if self._is_categorical:
            self._targets = np.unique(self._targets, return_inverse=True)[1]
        self._has_periods = scale != "unordered"
        if self._has_periods:
            self._basis = model.basis(basis)
            self._high_band = self._basis.components[self._basis.first_high_component :]
            coefficients = self._basis.coefficients(model.unembedding(unembedding))
            self._fourier_unembedding = coefficients[:, self._high_band]
        shape = len(PROBED_SITES), config.layers, len(self._answers), config.width
        self._states = np.zeros(shape, np.float32)

    def add(self, completion: Completion, labels: Labels) -> None:
        [rows] = np.nonzero(labels.indices < len(self._answers))
        for name, layers in zip(PROBED_SITES.values(), self._states, strict=True):
            for layer, layer_states in enumerate(layers):
                layer_states[labels.indices[rows]] = to_host(completion.states[Site(name, layer)])[
                    rows
                ]

    def result(self) -> Probes:
        sites, layers, prompts, width = self._states.shape
        modules = self._states[: len(MODULE_SITES)].reshape(-1, prompts, width)
        heights = p_values = np.zeros((len(modules), 0))
        if self._has_periods:
            heights, p_values = rotation_test(modules, self._fourier_unembedding)
        moduli = [int(self._targets.max()) + 1] if self._is_categorical else list(DIGIT_MODULI)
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
            of_targets, kappa_by_modulus = self._kappas(states, moduli, list(peak_moduli.values()))
            kappa.append(of_targets)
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
        return Probes(prompts, moduli, table, outliers, self._variable, self._is_categorical)

    def _kappas(
        self, states: Float[np.ndarray, "prompts width"], moduli: list[int], peak_moduli: list[int]
    ) -> tuple[list[float | None], dict[int, float | None]]:
        """Return κ for the variable at each of `moduli`, and for the answer by `peak_moduli`."""
        if self._targets is self._answers:  # One regression serves both.
            by_modulus = kappas(states, self._answers, [*moduli, *peak_moduli])
            return [by_modulus[modulus] for modulus in moduli], by_modulus
        groups = self._prompt_labels if self._is_categorical else None
        is_possible = 1 < moduli[0] <= MAX_CATEGORIES
        by_modulus = kappas(states, self._targets, moduli, groups) if is_possible else {}
        return list(map(by_modulus.get, moduli)), kappas(states, self._answers, peak_moduli)

    def _explained(self, states: Float[np.ndarray, "prompts width"], k: int) -> float:
        """Return the share of high-band component k's variance that the answer explains."""
        coefficients = states @ self._fourier_unembedding[:, k].T
        angles = self._basis.angles(self._high_band[k : k + 1], self._answers)[0]
        waves = np.column_stack([np.cos(angles), np.sin(angles), np.ones(len(angles))])
        fitted = waves @ np.linalg.lstsq(waves, coefficients, rcond=1e-9)[0]
        return float(fitted.var(axis=0).sum() / coefficients.var(axis=0).sum())


def _targets_of(eval_set: EvalSet, variable: str) -> tuple[np.ndarray, bool]:
    """Return a variable's values for the probed prompts, and whether they are categories."""
    values = eval_set.variable(variable)[:MAX_PROMPTS]
    count = len(np.unique(values))
    if is_whole(values) and count > _MOST_NUMBERED_CATEGORIES:
        return (values % 10**15).astype(int), False  # The last digits decide the residues.
    if count > MAX_CATEGORIES:
        raise InputError(
            f"{variable} has {count:,} values. A probe reads whole numbers, or at most "
            f"{MAX_CATEGORIES} categories."
        )
    return values, True
