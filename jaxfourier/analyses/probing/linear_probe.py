"""Can n mod T be read linearly from a state? A spike at period T does not promise that."""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float, Int

FOLDS = 5
_RIDGE = 0.1
_SHRINKAGE = 0.1


def modulus_of(size: int, component: int) -> int:
    """After how many numbers a component repeats: 5 for period 2.5."""
    return size // math.gcd(size, component)


def held_out_folds(numbers: Int[np.ndarray, "samples ..."]) -> Bool[np.ndarray, "folds samples"]:
    """Samples of one number stay together, or a probe could learn the numbers by heart."""
    distinct, which = np.unique(numbers, axis=0, return_inverse=True)
    folds = np.random.RandomState(0).permutation(len(distinct))[which.ravel()] % FOLDS
    return folds == np.arange(FOLDS)[:, None]


def kappas(
    states: Float[np.ndarray, "samples width"],
    numbers: Int[np.ndarray, " samples"],
    moduli: Iterable[int],
) -> dict[int, float | None]:
    """Cohen's κ of a linear probe, on numbers that it was not fitted on. None with too few."""
    # scikit-learn takes a second to import.
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    distinct = np.unique(numbers)
    found: dict[int, float | None] = dict.fromkeys(sorted(set(moduli)))
    if not (probed := [modulus for modulus in found if FOLDS * modulus <= len(distinct)]):
        return found
    residues = numbers % np.array(probed)[:, None]
    guesses = np.zeros_like(residues)
    classes = np.hstack([np.eye(size, dtype=states.dtype)[numbers % size] for size in probed])
    for is_held_out in held_out_folds(numbers):
        # One regression narrows the states down for all moduli. Its largest score alone would
        # confuse neighbours on a circle, which a discriminant on the scores tells apart.
        ridge = make_pipeline(StandardScaler(), Ridge(_RIDGE * len(states), solver="cholesky"))
        scores = ridge.fit(states[~is_held_out], classes[~is_held_out]).predict(states)
        for row, own in enumerate(np.split(scores.astype(float), np.cumsum(probed)[:-1], axis=1)):
            guesses[row, is_held_out] = _discriminate(own, residues[row], is_held_out)
    return found | dict(zip(probed, map(_kappa, residues, guesses), strict=True))


def _discriminate(scores: np.ndarray, residues: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """The class with the nearest mean, by Mahalanobis's distance."""
    known = scores[~is_held_out]
    seen, which = np.unique(residues[~is_held_out], return_inverse=True)
    means = np.array([known[which == label].mean(axis=0) for label in range(len(seen))])
    scatter = (known - means[which]).T @ (known - means[which]) / len(known)
    floor = _SHRINKAGE * known.var(axis=0).mean() + np.finfo(np.float32).tiny
    gaps = scores[is_held_out, None] - means
    distances = (gaps @ np.linalg.inv(scatter + floor * np.eye(len(scatter))) * gaps).sum(axis=-1)
    return seen[distances.argmin(axis=1)]


def _kappa(truths: np.ndarray, guesses: np.ndarray) -> float | None:
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(truths, guesses)) if np.ptp([truths, guesses]) else None
