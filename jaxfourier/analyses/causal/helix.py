"""Does a helix stand in for an operand's state, or the answer's? After Kantamneni and Tegmark."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.causal.counterfactuals import MIN_OPERANDS, Counterfactuals
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import Unanalysable
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.tokenizer import PADDING, Prompts

PERIODS = (2, 5, 10, 100)
PRINCIPAL_COMPONENTS = 100
_FITTED_PROMPTS = 512

States = Float[np.ndarray, "numbers width"]


class Helix(Result[None]):
    """Entry 0 is of the embedding, and entry i + 1 of the stream after layer i."""

    AXES = {"after_layer": -1}
    COLUMNS = AVERAGED = "explained", "full", "helix", "pca"

    pairs: int
    rank: int
    explained: Float[np.ndarray, " depths"]
    """The helix's share of the states' variance over the operands."""
    chance: float
    """That share for states that are noise."""
    full: Float[np.ndarray, " depths"]
    helix: Float[np.ndarray, " depths"]
    pca: Float[np.ndarray, " depths"]
    """The rise of the right answer's logit, with each of these patched in."""


class AnswerHelix(Result[None]):
    """At the last token, on prompts that it was not fitted on. Entries are as in `Helix`."""

    AXES = {"after_layer": -1}
    COLUMNS = AVERAGED = "explained", "full", "helix", "pca", "shuffled"

    pairs: int
    rank: int
    explained: Float[np.ndarray, " depths"]
    full: Float[np.ndarray, " depths"]
    helix: Float[np.ndarray, " depths"]
    pca: Float[np.ndarray, " depths"]
    shuffled: Float[np.ndarray, " depths"]
    """The control: the helix, fitted to answers that were shuffled among the prompts."""


def fit_answer_helix(pairs: Counterfactuals) -> AnswerHelix:
    random, sites = np.random.RandomState(0), stream_sites(pairs.model.config)
    keys = [pairs.all_pairs.max() + 1, 1]
    is_patched = np.isin(pairs.all_pairs @ keys, pairs.pairs @ keys)
    others = random.permutation(np.flatnonzero(~is_patched))[:_FITTED_PROMPTS]
    if len(others) < MIN_OPERANDS:
        raise Unanalysable("too few pairs are left to fit it on.")
    prompts = pairs.encode(np.concatenate([pairs.all_pairs[others], pairs.pairs]))
    states = pairs.patcher.states(prompts, sites, _last(prompts))
    answers, fitted = np.concatenate([pairs.all_answers[others], pairs.answers]), len(others)
    shuffled = np.concatenate([random.permutation(answers[:fitted]), pairs.answers])
    progress = Progress(f"Helix of the answer in {pairs.model.name}", 4 * len(sites))
    explained, rises = [], []
    for site in sites:
        full = states[site].astype(np.float64)
        helix, pca, rank = helix_and_pca(full, answers, fitted)
        control = helix_and_pca(full, shuffled, fitted)[0]
        forms = [form[fitted:] for form in (full, helix, pca, control)]
        variance = forms[0].var(axis=0).sum()
        left = np.square(forms[0] - forms[1]).mean(axis=0).sum()
        explained.append(max(0.0, 1 - left / variance) if variance > 1e-12 else 0.0)
        rises.append([pairs.rise(site, _last(pairs.corrupt), form, progress) for form in forms])
    return AnswerHelix(len(pairs), rank, np.array(explained), *np.array(rises).T)


def _last(prompts: Prompts) -> Int[np.ndarray, " prompts"]:
    return (prompts != PADDING).sum(axis=1) - 1


def fit_helix(pairs: Counterfactuals) -> Helix:
    sites = stream_sites(pairs.model.config)
    progress = Progress(f"Helix of {pairs.model.name}", 3 * len(sites))
    explained, rises = [], []
    for site in sites:
        full = pairs.operand_states[site].astype(np.float64)
        helix, pca, rank = helix_and_pca(full, pairs.operands)
        explained.append(helix.var(axis=0).sum() / (full.var(axis=0).sum() or 1))
        forms = (form[pairs.operand_rows] for form in (full, helix, pca))
        rises.append([pairs.rise(site, pairs.position, form, progress) for form in forms])
    chance = rank / (len(pairs.operands) - 1)
    return Helix(len(pairs), rank, np.array(explained), chance, *np.array(rises).T)


def helix_and_pca(
    states: States, numbers: Int[np.ndarray, " numbers"], fitted: int | None = None
) -> tuple[States, States, int]:
    """The two approximations of the states, from the first `fitted`, and the rank of both."""
    mean, terms = states[:fitted].mean(axis=0), helix_terms(numbers, PERIODS)
    axes = np.linalg.svd(states[:fitted] - mean, full_matrices=False).Vh[:PRINCIPAL_COMPONENTS]
    scores = (states - mean) @ axes.T
    terms -= terms[:fitted].mean(axis=0)
    weights, _, rank, _ = np.linalg.lstsq(terms[:fitted], scores[:fitted], rcond=1e-9)
    return mean + terms @ weights @ axes, mean + scores[:, :rank] @ axes[:rank], int(rank)


def helix_terms(
    numbers: Int[np.ndarray, " numbers"], periods: Sequence[float]
) -> Float[np.ndarray, "numbers terms"]:
    """The cosine and sine of each period in turn, and last the number itself, scaled like them."""
    angles = 2 * np.pi * numbers[:, None] / np.array(periods)
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(len(numbers), -1)
    return np.column_stack([waves, numbers / (numbers.max() or 1)])
