"""If a state's phases are turned, does the answer's last digit follow?"""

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
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import PADDING

PLACES = ("operand", "answer")
# How many of the periods below are turned. The shifts are even, which leaves period 2 as it is.
TURNS = {"10,5": 2, "10,5,3.33,2.5": 4}
SHIFTS = (2, 4, 6, 8)
_PERIODS = (10, 5, 10 / 3, 2.5, 2, 100)
_FITTED_PROMPTS = 512
_SHRINKAGE = 0.03
# The share of a wave's variance that the states must tell, beyond what noise would.
_PRESENT_FROM = 0.25


class Steering(Result[None]):
    """The axes are operand or answer, two periods or four, and the embedding and each layer."""

    AXES = {"place": PLACES, "periods": list(TURNS), "after_layer": -1}
    COLUMNS = AVERAGED = "predicted", "other"

    prompts: int
    predicted: Float[np.ndarray, "places turns depths"]
    """The share of prompts whose last digit moves by the shift."""
    other: Float[np.ndarray, "places turns depths"]
    """The share that moves by one of the other shifts, on average: what mere damage gives."""


class Dials:
    """The planes in which states circle with their number, and how to read a state's phases."""

    def __init__(
        self, states: Float[np.ndarray, "samples width"], numbers: Int[np.ndarray, " samples"]
    ) -> None:
        terms = np.column_stack([helix_terms(numbers, _PERIODS), np.ones(len(numbers))])
        fit = np.linalg.lstsq(terms, states.astype(np.float64), rcond=1e-9)[0]
        self._planes, self._centre = fit[:-1], states.mean(axis=0, dtype=np.float64)
        # Each plane is read so that all else in the states gets in as little as it can. The
        # inverse covariance goes through the samples' side, the smaller in a wide model.
        spread = (states - self._centre) / np.sqrt(len(states))
        ridge = _SHRINKAGE * np.square(spread).sum() / states.shape[1] + np.finfo(np.float32).tiny
        inverse = np.linalg.inv(spread @ spread.T + ridge * np.eye(len(spread)))
        # What a ridge fit leaves of a wave that the states know nothing of.
        left_of_noise = (np.trace(inverse) - 1 / ridge) / (len(spread) - 1)
        weighted = (self._planes.T - spread.T @ (inverse @ (spread @ self._planes.T))) / ridge
        self._reader = np.zeros_like(weighted)
        for plane in (slice(2 * turn, 2 * turn + 2) for turn in range(max(TURNS.values()))):
            overlap = self._planes[plane] @ weighted[:, plane]
            # A period that the states lack still gets a plane, and turning it would hit others.
            wave = terms[:, plane] - terms[:, plane].mean(axis=0)
            left = np.vdot(wave, inverse @ wave)
            if left < (1 - _PRESENT_FROM) * left_of_noise * np.vdot(wave, wave):
                self._reader[:, plane] = weighted[:, plane] @ np.linalg.pinv(overlap, rcond=1e-6)

    def turned(
        self, states: Float[np.ndarray, "prompts width"], shifts: np.ndarray, periods: int
    ) -> Float[np.ndarray, "prompts width"]:
        """As if each number were larger by its shift, in the first `periods` planes alone."""
        read = (states - self._centre) @ self._reader[:, : 2 * periods]
        phases = read[:, ::2] + 1j * read[:, 1::2]
        change = phases * (np.exp(2j * np.pi * shifts[:, None] / _PERIODS[:periods]) - 1)
        cosines, sines = self._planes[: 2 * periods : 2], self._planes[1 : 2 * periods : 2]
        return states + change.real @ cosines + change.imag @ sines


def steer(pairs: Counterfactuals) -> Steering:
    if not TASKS[pairs.task.name].is_sum:
        raise Unanalysable("it predicts the last digit of sums alone.")
    patcher, sites = pairs.patcher, stream_sites(pairs.model.config)
    shifts = np.resize(SHIFTS, len(pairs))
    before = patcher.logits(pairs.clean, Site("embed"), 0, None).argmax(axis=1)

    # The planes at the answer position are found on other pairs than those that are steered.
    is_steered = np.isin(_keys(pairs.all_pairs), _keys(pairs.pairs))
    others = np.random.RandomState(0).permutation(np.flatnonzero(~is_steered))[:_FITTED_PROMPTS]
    fitted = pairs.encode(pairs.all_pairs[others])
    at_answers = patcher.states(fitted, sites, _last(fitted)), pairs.all_answers[others]
    fits: list[tuple[States, np.ndarray, Positions]] = [
        (pairs.operand_states, pairs.operands, pairs.position),
        (*at_answers, _last(pairs.clean)),
    ]
    predicted, other = np.zeros((2, len(PLACES), len(TURNS), len(sites)))
    progress = Progress(f"Steering {pairs.model.name}", predicted.size)
    for place, (samples, numbers, position) in enumerate(fits):
        states = patcher.states(pairs.clean, sites, position)
        for depth, site in enumerate(sites):
            dials = Dials(samples[site], numbers)
            for turn, periods in enumerate(TURNS.values()):
                turned = dials.turned(states[site], shifts, periods)
                after = patcher.logits(pairs.clean, site, position, turned).argmax(axis=1)
                moved = (after - before) % 10
                strayed = np.isin(moved, SHIFTS) & (moved != shifts)
                predicted[place, turn, depth] = (moved == shifts).mean()
                other[place, turn, depth] = strayed.mean() / (len(SHIFTS) - 1)
                progress.advance(1)
    return Steering(len(pairs), predicted, other)


def _last(prompts: np.ndarray) -> np.ndarray:
    return (prompts != PADDING).sum(axis=1) - 1


def _keys(pairs: np.ndarray) -> np.ndarray:
    return pairs.astype(np.int64) @ [2**20, 1]
