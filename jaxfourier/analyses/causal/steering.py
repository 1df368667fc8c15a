"""Rotates the phases in the residual stream, and tests whether the answer's last digit follows."""

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.causal.counterfactuals import Counterfactuals, States
from jaxfourier.analyses.causal.helix import helix_terms
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.patching import Positions
from jaxfourier.models.context import Site
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.tokenizer import last_positions

PLACES = ("operand", "answer")
# How many of `_PERIODS` are rotated. The shifts are even, so period 2 does not change.
TURNS = {"10,5": 2, "10,5,3.33,2.5": 4}
SHIFTS = (2, 4, 6, 8)
_PERIODS = (10, 5, 10 / 3, 2.5, 2, 100)
_SHRINKAGE = 0.03
# A plane is rotated only if the states explain this share of its wave's variance, beyond noise.
_MIN_EXPLAINED = 0.25


class Steering(Result[None]):
    """How often rotating the residual stream's phases shifts the answer's last digit as predicted.

    The first axis is the position: the first operand, or the answer position. The second is the set
    of rotated periods: 10 and 5, or also 3.33 and 2.5. The third is the depth: the embedding, and
    then the residual stream after each layer.
    """

    AXES = {"place": PLACES, "periods": list(TURNS), "after_layer": -1}
    COLUMNS = AVERAGED = "predicted", "other"

    prompts: int
    """The number of prompts that were steered."""
    predicted: Float[np.ndarray, "places turns depths"]
    """The share of prompts in which the answer's last digit moves by the intended shift."""
    other: Float[np.ndarray, "places turns depths"]
    """The mean share in which it moves by one of the other shifts. This is the control, since it is
    what mere damage to the state would give."""


class PhasePlanes:
    """For each period, the plane in which the states move round a circle as their number grows.

    It also holds the linear maps that read a state's phase in each plane.
    """

    def __init__(
        self, states: Float[np.ndarray, "samples width"], numbers: Int[np.ndarray, " samples"]
    ) -> None:
        terms = np.column_stack([helix_terms(numbers, _PERIODS), np.ones(len(numbers))])
        fit = np.linalg.lstsq(terms, states.astype(np.float64), rcond=1e-9)[0]
        self._planes = fit[:-1]
        self._centre = states.mean(axis=0, dtype=np.float64)
        # Weighting by the inverse covariance minimises interference from the rest of the state.
        # It is computed from the samples' Gram matrix, which is the smaller one in a wide model.
        centred = (states - self._centre) / np.sqrt(len(states))
        ridge = _SHRINKAGE * np.square(centred).sum() / states.shape[1] + np.finfo(np.float32).tiny
        inverse = np.linalg.inv(centred @ centred.T + ridge * np.eye(len(centred)))
        # The residual of a ridge fit to a wave that is unrelated to the states.
        noise_residual = (np.trace(inverse) - 1 / ridge) / (len(centred) - 1)
        weighted = (self._planes.T - centred.T @ (inverse @ (centred @ self._planes.T))) / ridge
        self._reader = np.zeros_like(weighted)
        for plane in (slice(2 * turn, 2 * turn + 2) for turn in range(max(TURNS.values()))):
            overlap = self._planes[plane] @ weighted[:, plane]
            # A period that the states lack still gets a plane, whose rotation would disturb others.
            wave = terms[:, plane] - terms[:, plane].mean(axis=0)
            residual = np.vdot(wave, inverse @ wave)
            if residual < (1 - _MIN_EXPLAINED) * noise_residual * np.vdot(wave, wave):
                self._reader[:, plane] = weighted[:, plane] @ np.linalg.pinv(overlap, rcond=1e-6)

    def turned(
        self, states: Float[np.ndarray, "prompts width"], shifts: np.ndarray, periods: int
    ) -> Float[np.ndarray, "prompts width"]:
        """Rotate the first `periods` planes of each state, as if its number grew by its shift."""
        coordinates = (states - self._centre) @ self._reader[:, : 2 * periods]
        phases = coordinates[:, ::2] + 1j * coordinates[:, 1::2]
        change = phases * (np.exp(2j * np.pi * shifts[:, None] / _PERIODS[:periods]) - 1)
        cosines, sines = self._planes[: 2 * periods : 2], self._planes[1 : 2 * periods : 2]
        return states + change.real @ cosines + change.imag @ sines


def steer(pairs: Counterfactuals) -> Steering:
    """Steer the residual stream at each depth, at the first operand and at the answer position."""
    if not pairs.is_sum:
        raise Unanalysable("it predicts the last digit of sums alone.")
    patcher = pairs.patcher
    sites = stream_sites(pairs.model.config)
    shifts = np.resize(SHIFTS, len(pairs))
    before = patcher.logits(pairs.clean, Site("embed"), 0, None).argmax(axis=1)

    # The planes at the answer position are fitted on pairs that are not steered.
    fit_prompts, fit_answers = pairs.other_problems(np.random.RandomState(0))
    if len(fit_answers) < 2:
        raise Unanalysable("too few pairs are left to fit it on.")
    answer_states = patcher.states(fit_prompts, sites, last_positions(fit_prompts))
    fits: list[tuple[States, np.ndarray, Positions]] = [
        (pairs.operand.states, pairs.operand.values, pairs.positions),
        (answer_states, fit_answers, last_positions(pairs.clean)),
    ]
    predicted, other = np.zeros((2, len(PLACES), len(TURNS), len(sites)))
    progress = Progress(f"Steering {pairs.model.name}", predicted.size)
    for place, (samples, numbers, position) in enumerate(fits):
        states = patcher.states(pairs.clean, sites, position)
        for depth, site in enumerate(sites):
            dials = PhasePlanes(samples[site], numbers)
            for turn, periods in enumerate(TURNS.values()):
                rotated = dials.turned(states[site], shifts, periods)
                after = patcher.logits(pairs.clean, site, position, rotated).argmax(axis=1)
                moved = (after - before) % 10
                is_other_shift = np.isin(moved, SHIFTS) & (moved != shifts)
                predicted[place, turn, depth] = (moved == shifts).mean()
                other[place, turn, depth] = is_other_shift.mean() / (len(SHIFTS) - 1)
                progress.advance(1)
    return Steering(len(pairs), predicted, other)
