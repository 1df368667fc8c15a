"""Rotates the phases in the residual stream, and tests whether the answer's last digit follows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfourier.analyses.causal.counterfactuals import NO_PATCH, Counterfactuals, States
from jaxfourier.analyses.causal.helix import helix_terms
from jaxfourier.analyses.causal.operands import from_place
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import Unanalysable
from jaxfourier.models.context import Site
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.sampling import lengths_of
from jaxfourier.tasks.tokenizer import PADDING, Prompts, last_positions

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

    The first axis is the position: the first operand, or the prompt's last token. The second is the
    set of rotated periods: 10 and 5, or also 3.33 and 2.5. The third is the depth: the embedding,
    and then the residual stream after each layer.

    In an answer of several tokens, the digit is the last one of the token at the chosen place, or
    by default at place 0. It is read after the right tokens before it.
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
    score: str
    """What is measured of an answer, as in the result of `patching`."""
    log_probability: Float[np.ndarray, "places turns depths"] | None = None
    """For answers of several tokens, the mean `score` of the answer that the rotation should give.
    It comes near 0 where steering works."""
    unsteered: Float[np.ndarray, "places 1 1"] | None = None
    """The mean `score` of those same answers without a rotation."""

    def columns(self) -> dict[str, str]:
        return {name: name for name in self.averaged()}

    def averaged(self) -> Sequence[str]:
        has_long_answers = self.log_probability is not None
        return [*self.AVERAGED, *(("log_probability", "unsteered") if has_long_answers else ())]


class PhasePlanes:
    """For each period, the plane in which the states move round a circle as their number grows.

    It also holds the linear maps that read a state's phase in each plane.
    """

    def __init__(
        self, states: Float[np.ndarray, "samples width"], numbers: Shaped[np.ndarray, " samples"]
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


class _Target(NamedTuple):
    """Where the clean prompts are steered, and the samples that the planes there are fitted on."""

    positions: Int[np.ndarray, " pairs"]
    """A position is PADDING if the prompt's operand has no token at the place."""
    numbers: Shaped[np.ndarray, " pairs"]
    """The number whose phases are turned in each prompt."""
    sample_states: States
    sample_numbers: Shaped[np.ndarray, " samples"]


Turned = list[tuple[Site, Float[np.ndarray, "pairs width"]]]
"""A site and its rotated states, for each depth, and within that for each of `TURNS`."""


def steer(pairs: Counterfactuals) -> Steering:
    """Steer the residual stream at each depth, at the first operand and at the prompt's end."""
    if not pairs.is_sum:
        raise Unanalysable("it predicts the last digit of sums alone.")
    shifts = np.resize(SHIFTS, len(pairs))
    prompts, has_digit = _asking_for_the_digit(pairs)
    targets = _at_operand(pairs), _at_answer(pairs)
    turn_count = len(PLACES) * len(TURNS) * len(stream_sites(pairs.model.config))
    progress = Progress(
        f"Steering {pairs.model.name}", turn_count * (2 if pairs.long_format else 1)
    )
    before = pairs.patcher.logits(prompts, *NO_PATCH).argmax(axis=1)
    shares, scores, unsteered = [], [], []
    for target in targets:
        turned = _turned_states(pairs, target, shifts)
        is_counted = has_digit & (target.positions != PADDING)
        for site, states in turned:
            after = pairs.patcher.logits(prompts, site, target.positions, states).argmax(axis=1)
            moved = (after - before) % 10
            is_other_shift = np.isin(moved, SHIFTS) & (moved != shifts)
            shares.append([_mean(hits, is_counted) for hits in (moved == shifts, is_other_shift)])
            progress.advance(1)
        if pairs.long_format:
            without_turn, *with_turns = _log_probabilities(pairs, target, shifts, turned, progress)
            unsteered.append(without_turn)
            scores += with_turns

    def by_axis(values: Sequence[float] | np.ndarray) -> Float[np.ndarray, "places turns depths"]:
        return np.reshape(values, (len(PLACES), -1, len(TURNS))).swapaxes(1, 2)

    predicted, other = map(by_axis, np.transpose(shares))
    return Steering(
        prompts=len(pairs),
        predicted=predicted,
        other=other / (len(SHIFTS) - 1),
        score=pairs.score,
        log_probability=by_axis(scores) if scores else None,
        unsteered=np.reshape(unsteered, (-1, 1, 1)) if scores else None,
    )


def _asking_for_the_digit(pairs: Counterfactuals) -> tuple[Prompts, Bool[np.ndarray, " pairs"]]:
    """Return the clean prompts up to the steered digit, and whether that is in a number token."""
    if not pairs.long_format:
        return pairs.clean, np.ones(len(pairs), bool)
    if pairs.answers.min() < 0:
        raise Unanalysable("it predicts the last digit of sums that are not negative.")
    if pairs.place and not pairs.model.tokenizer.group_digits:
        raise Unanalysable(
            f"its tokens hold varying numbers of digits, so place {pairs.place} is not the same "
            "digit in an operand and in an answer. Steer place 0."
        )
    _, targets = pairs.long_format.encode(pairs.answers)
    assert targets is not None
    prompts, classes = pairs.long_format.at_place(pairs.clean, targets, pairs.place or 0)
    return prompts, classes != PADDING


def _at_operand(pairs: Counterfactuals) -> _Target:
    """Return the target at the operand's token that has the steered digit."""
    index = (pairs.place or 0) if pairs.model.tokenizer.is_autoregressive else 0
    if index >= len(pairs.operand) or not pairs.operand[index].values.any():
        raise Unanalysable(f"the first operand has no digit at place {pairs.place}.")
    token = pairs.operand[index]
    return _Target(token.positions, token.values[token.rows], token.states, token.values)


def _at_answer(pairs: Counterfactuals) -> _Target:
    """Return the target at the prompt's last token, with samples that are not steered."""
    prompts, answers = pairs.other_problems(np.random.RandomState(0))
    if len(answers) < 2:
        raise Unanalysable("too few pairs are left to fit it on.")
    tokenizer, sites = pairs.model.tokenizer, stream_sites(pairs.model.config)
    return _Target(
        positions=last_positions(pairs.clean),
        numbers=from_place(tokenizer, pairs.answers, pairs.place),
        sample_states=pairs.patcher.states(prompts, sites, last_positions(prompts)),
        sample_numbers=from_place(tokenizer, answers, pairs.place),
    )


def _turned_states(
    pairs: Counterfactuals, target: _Target, shifts: Int[np.ndarray, " pairs"]
) -> Turned:
    states = pairs.patcher.states(pairs.clean, list(target.sample_states), target.positions.clip(0))
    turned = []
    for site, samples in target.sample_states.items():
        planes = PhasePlanes(samples, target.sample_numbers)
        turned += [(site, planes.turned(states[site], shifts, count)) for count in TURNS.values()]
    return turned


def _log_probabilities(
    pairs: Counterfactuals,
    target: _Target,
    shifts: Int[np.ndarray, " pairs"],
    turned: Turned,
    progress: Progress,
) -> list[float]:
    """Return the mean score of the predicted answers without a turn, and then with each turn."""
    # These periods know a number only modulo 10, so its digit goes round without a carry.
    digits = (target.numbers % 10).astype(int)
    unit = 10 ** ((pairs.model.tokenizer.group_digits or 0) * (pairs.place or 0))
    predicted = pairs.answers + ((digits + shifts) % 10 - digits).astype(object) * unit
    # With more digits, it might not fit the model. With fewer, it might lack the place.
    is_counted = (lengths_of(predicted) == lengths_of(pairs.answers)) & (predicted >= 0)
    answers = pairs.scored(np.where(is_counted, predicted, pairs.answers).tolist())
    is_counted &= answers.is_scored & (target.positions != PADDING)
    scores = [pairs.patcher.log_probabilities(pairs.clean, answers, *NO_PATCH)]
    for site, states in turned:
        scores.append(
            pairs.patcher.log_probabilities(pairs.clean, answers, site, target.positions, states)
        )
        progress.advance(1)
    return [_mean(by_prompt, is_counted) for by_prompt in scores]


def _mean(values: Shaped[np.ndarray, " pairs"], is_counted: Bool[np.ndarray, " pairs"]) -> float:
    return float(values[is_counted].mean(dtype=np.float64)) if is_counted.any() else np.nan
