"""Tests whether a helix can replace the state of an operand or of the answer.

The method follows Kantamneni and Tegmark.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Float, Shaped

from jaxfourier.analyses.causal.counterfactuals import MIN_OPERANDS, Counterfactuals
from jaxfourier.analyses.causal.operands import from_place
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import Unanalysable
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.tokenizer import PADDING, last_positions, padded

PERIODS = (2, 5, 10, 100)
PRINCIPAL_COMPONENTS = 100

States = Float[np.ndarray, "numbers width"]


class Helix(Result[None]):
    """How well a helix in the first operand replaces the residual stream at that operand.

    Entry 0 of each array is for the embedding, and entry i + 1 for the residual stream after layer
    i. A rise is how much a patch lifts the clean answer's `score` in the corrupt prompt.

    If the operand has several tokens, all are patched together. Each has a helix of its own, in the
    number that has been read up to that token. `rank`, `explained` and `chance` are then those of
    the last token, which is the first to have seen the whole operand.
    """

    AXES = {"after_layer": -1}
    COLUMNS = AVERAGED = "explained", "full", "helix", "pca"

    pairs: int
    """The number of pairs of a clean and a corrupt prompt."""
    rank: int
    """The rank of the helix, which is also the number of principal components in `pca`."""
    explained: Float[np.ndarray, " depths"]
    """The share of the states' variance over the operands that the helix explains."""
    chance: float
    """The share that it would explain if the states were noise."""
    full: Float[np.ndarray, " depths"]
    """The rise when the full clean state is patched in."""
    helix: Float[np.ndarray, " depths"]
    """The rise when the fitted helix is patched in."""
    pca: Float[np.ndarray, " depths"]
    """The rise when the first `rank` principal components are patched in."""
    score: str
    """What is measured of an answer, as in the result of `patching`."""


class AnswerHelix(Result[None]):
    """How well a helix in the answer replaces the residual stream at the prompt's last token.

    The helix is scored on prompts that it was not fitted on. The entries of the arrays and the
    meaning of a rise are the same as in `Helix`.
    """

    AXES = {"after_layer": -1}
    COLUMNS = AVERAGED = "explained", "full", "helix", "pca", "shuffled"

    pairs: int
    """The number of pairs of a clean and a corrupt prompt."""
    rank: int
    """The rank of the helix, which is also the number of principal components in `pca`."""
    explained: Float[np.ndarray, " depths"]
    """The share of the held-out states' variance that the helix explains."""
    full: Float[np.ndarray, " depths"]
    """The rise when the full clean state is patched in."""
    helix: Float[np.ndarray, " depths"]
    """The rise when the fitted helix is patched in."""
    pca: Float[np.ndarray, " depths"]
    """The rise when the first `rank` principal components are patched in."""
    shuffled: Float[np.ndarray, " depths"]
    """The rise for the control: a helix fitted to answers that were shuffled among the prompts."""
    score: str
    """What is measured of an answer, as in the result of `patching`."""


def fit_answer_helix(pairs: Counterfactuals) -> AnswerHelix:
    """Fit a helix in the answer on other prompts, and patch it in at the last token."""
    random = np.random.RandomState(0)
    sites = stream_sites(pairs.model.config)
    other_prompts, other_answers = pairs.other_problems(random)
    if (fit_count := len(other_answers)) < MIN_OPERANDS:
        raise Unanalysable("too few pairs are left to fit it on.")
    prompts = padded([row[row != PADDING].tolist() for row in (*other_prompts, *pairs.clean)])
    states = pairs.patcher.states(prompts, sites, last_positions(prompts))
    answers = np.concatenate([other_answers, pairs.answers])
    answers = from_place(pairs.model.tokenizer, answers, pairs.place)
    shuffled = np.concatenate([random.permutation(answers[:fit_count]), answers[fit_count:]])
    progress = Progress(f"Helix of the answer in {pairs.model.name}", 4 * len(sites))
    explained, rises = [], []
    for site in sites:
        full = states[site].astype(np.float64)
        helix, pca, rank = helix_and_pca(full, answers, fit_count)
        control = helix_and_pca(full, shuffled, fit_count)[0]
        patches = [patch[fit_count:] for patch in (full, helix, pca, control)]
        variance = patches[0].var(axis=0).sum()
        unexplained = np.square(patches[0] - patches[1]).mean(axis=0).sum()
        explained.append(max(0.0, 1 - unexplained / variance) if variance > 1e-12 else 0.0)
        rises.append(
            [pairs.rise(site, last_positions(pairs.corrupt), patch, progress) for patch in patches]
        )
    full_rise, helix_rise, pca_rise, shuffled_rise = np.array(rises).T
    return AnswerHelix(
        pairs=len(pairs),
        rank=rank,
        explained=np.array(explained),
        full=full_rise,
        helix=helix_rise,
        pca=pca_rise,
        shuffled=shuffled_rise,
        score=pairs.score,
    )


def fit_helix(pairs: Counterfactuals) -> Helix:
    """Fit a helix in the first operand at each depth, and patch it into the corrupt prompts."""
    sites = stream_sites(pairs.model.config)
    progress = Progress(f"Helix of {pairs.model.name}", 3 * len(sites))
    explained, rises = [], []
    positions = np.stack([token.positions for token in pairs.operand], axis=1)
    for site in sites:
        by_token = []
        for token in pairs.operand:
            full = token.states[site].astype(np.float64)
            helix, pca, token_rank = helix_and_pca(full, token.values)
            by_token.append([patch[token.rows] for patch in (full, helix, pca)])
            if token is pairs.operand[0]:
                rank = token_rank
                explained.append(helix.var(axis=0).sum() / (full.var(axis=0).sum() or 1))
        patches = np.stack(by_token, axis=2)
        rises.append([pairs.rise(site, positions, patch, progress) for patch in patches])
    chance = rank / max(1, len(np.unique(pairs.operand[0].values)) - 1)
    full_rise, helix_rise, pca_rise = np.array(rises).T
    return Helix(
        pairs=len(pairs),
        rank=rank,
        explained=np.array(explained),
        chance=chance,
        full=full_rise,
        helix=helix_rise,
        pca=pca_rise,
        score=pairs.score,
    )


def helix_and_pca(
    states: States, numbers: Shaped[np.ndarray, " numbers"], fitted: int | None = None
) -> tuple[States, States, int]:
    """Return the helix approximation of the states, their PCA approximation, and their rank.

    Both have the same rank. They are fitted on the first `fitted` states, or by default on all.
    """
    mean = states[:fitted].mean(axis=0)
    terms = helix_terms(numbers, PERIODS)
    axes = np.linalg.svd(states[:fitted] - mean, full_matrices=False).Vh[:PRINCIPAL_COMPONENTS]
    scores = (states - mean) @ axes.T
    terms -= terms[:fitted].mean(axis=0)
    weights, _, rank, _ = np.linalg.lstsq(terms[:fitted], scores[:fitted], rcond=1e-9)
    return mean + terms @ weights @ axes, mean + scores[:, :rank] @ axes[:rank], int(rank)


def helix_terms(
    numbers: Shaped[np.ndarray, " numbers"], periods: Sequence[float]
) -> Float[np.ndarray, "numbers terms"]:
    """Return the cosine and sine of each period, and then the number divided by the largest."""
    # A float cannot hold a long number, so whole cycles are taken off first.
    moduli = np.array([Fraction(period).limit_denominator().numerator for period in periods])
    angles = 2 * np.pi * (numbers[:, None] % moduli).astype(float) / np.array(periods)
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(len(numbers), -1)
    return np.column_stack([waves, (numbers / (np.abs(numbers).max() or 1)).astype(float)])
