"""Linear probes that read n mod T from a state.

A spike at period T in a spectrum does not guarantee that n mod T can be read, so this tests it.
"""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float, Int

FOLDS = 5
_RIDGE = 0.1
_SHRINKAGE = 0.1


def modulus_of(size: int, component: int) -> int:
    """Return the smallest whole number after which a component repeats: 5 for period 2.5."""
    return size // math.gcd(size, component)


def held_out_folds(numbers: Int[np.ndarray, "samples ..."]) -> Bool[np.ndarray, "folds samples"]:
    """Return a mask of the held-out samples for each cross-validation fold.

    All samples of one number are in the same fold. Otherwise a probe could memorise the numbers.
    """
    distinct, inverse = np.unique(numbers, axis=0, return_inverse=True)
    folds = np.random.RandomState(0).permutation(len(distinct))[inverse.ravel()] % FOLDS
    return folds == np.arange(FOLDS)[:, None]


def kappas(
    states: Float[np.ndarray, "samples width"],
    numbers: Int[np.ndarray, " samples"],
    moduli: Iterable[int],
    groups: Int[np.ndarray, " samples"] | None = None,
) -> dict[int, float | None]:
    """Return the cross-validated Cohen's κ of a linear probe for each modulus.

    The probe is scored on numbers that it was not fitted on. κ is None if there are too few
    distinct numbers for the modulus. With `groups`, those are held out in place of the numbers.
    """
    # scikit-learn takes a second to import.
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    groups = numbers if groups is None else groups
    distinct = np.unique(groups)
    results: dict[int, float | None] = dict.fromkeys(sorted(set(moduli)))
    if not (probed := [modulus for modulus in results if FOLDS * modulus <= len(distinct)]):
        return results
    residues = numbers % np.array(probed)[:, None]
    predictions = np.zeros_like(residues)
    classes = np.hstack([np.eye(size, dtype=states.dtype)[numbers % size] for size in probed])
    for is_held_out in held_out_folds(groups):
        # One regression reduces the states to class scores for all moduli. Taking the largest
        # score would confuse neighbours on a circle, so a discriminant classifies the scores.
        ridge = make_pipeline(StandardScaler(), Ridge(_RIDGE * len(states), solver="cholesky"))
        scores = ridge.fit(states[~is_held_out], classes[~is_held_out]).predict(states)
        by_modulus = np.split(scores.astype(float), np.cumsum(probed)[:-1], axis=1)
        for row, class_scores in enumerate(by_modulus):
            predictions[row, is_held_out] = _discriminate(class_scores, residues[row], is_held_out)
    return results | dict(zip(probed, map(_kappa, residues, predictions), strict=True))


def _discriminate(scores: np.ndarray, residues: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Assign each held-out sample to the class with the nearest mean, by Mahalanobis distance."""
    training = scores[~is_held_out]
    classes, labels = np.unique(residues[~is_held_out], return_inverse=True)
    means = np.array([training[labels == label].mean(axis=0) for label in range(len(classes))])
    scatter = (training - means[labels]).T @ (training - means[labels]) / len(training)
    floor = _SHRINKAGE * training.var(axis=0).mean() + np.finfo(np.float32).tiny
    gaps = scores[is_held_out, None] - means
    distances = (gaps @ np.linalg.inv(scatter + floor * np.eye(len(scatter))) * gaps).sum(axis=-1)
    return classes[distances.argmin(axis=1)]


def _kappa(truths: np.ndarray, predictions: np.ndarray) -> float | None:
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(truths, predictions)) if np.ptp([truths, predictions]) else None
