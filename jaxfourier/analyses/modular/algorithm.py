"""The measures of Zhong et al., which tell the Clock algorithm from the Pizza algorithm."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.modular.passes import CircleModel, Maps, sum_table
from jaxfourier.fourier.circle import circle_waves
from jaxfourier.fourier.moments import share
from jaxfourier.inference.batching import one_batch
from jaxfourier.inference.scoring.gradients import logit_gradients
from jaxfourier.models.context import Site

PIZZA_IRRELEVANCE = 0.4
PIZZA_SYMMETRICITY = 0.9
CIRCLE_COMPONENTS = 4
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Algorithm:
    """The measures of Zhong et al., and whether they indicate the Clock or the Pizza algorithm."""

    gradient_symmetricity: float | None
    """The mean cosine similarity between a logit's gradients for the embeddings of a and of b. It
    is near 1 for Pizza. It is None for subtraction, whose operands are not interchangeable."""
    distance_irrelevance: float
    """The standard deviation of the correct logit among pairs with equal a − b, averaged and
    divided by its standard deviation among all pairs. It is below 0.4 for Pizza."""
    name: str
    """The algorithm: "clock", "pizza", or "mixed" if the two measures disagree."""
    circularity: float
    """How close the embedding's first four principal components are to single waves, from 0 to 1.
    Both algorithms need circles, so this does not tell them apart."""


def correct_logits(logits: Maps) -> Float[np.ndarray, "size size"]:
    """Return the logit of the correct answer for each pair (a, b)."""
    return np.take_along_axis(logits, sum_table(len(logits))[..., None], axis=-1)[..., 0]


def identify_algorithm(model: CircleModel, logits: Maps) -> Algorithm:
    """Compute the measures, and name the algorithm that they indicate."""
    irrelevance = distance_irrelevance(correct_logits(logits))
    symmetricity = None
    if np.array_equal(model.circle.first, model.circle.second):
        classes = np.random.RandomState(0).choice(model.circle.first, model.size**2)
        symmetricity = gradient_symmetricity(model, classes)
    name = name_algorithm(irrelevance, symmetricity)
    return Algorithm(symmetricity, irrelevance, name, circularity(model.embedding))


def circularity(embedding: Float[np.ndarray, "size width"]) -> float:
    """Return the mean share of a leading principal component that its largest wave explains."""
    components, singular_values, _ = np.linalg.svd(
        embedding - embedding.mean(axis=0), full_matrices=False
    )
    leading = components[:, singular_values > _ROUNDING * singular_values[0]][:, :CIRCLE_COMPONENTS]
    shares = np.square(np.abs(circle_waves(leading))).max(axis=0)
    return float(share(shares.sum(), len(shares)))


def name_algorithm(irrelevance: float, symmetricity: float | None) -> str:
    is_pizza = irrelevance < PIZZA_IRRELEVANCE
    if symmetricity is not None and (symmetricity > PIZZA_SYMMETRICITY) != is_pizza:
        return "mixed"
    return "pizza" if is_pizza else "clock"


def distance_irrelevance(correct: Float[np.ndarray, "size size"]) -> float:
    """Return how little the correct logit depends on a - b: 0 if entirely, 1 if not at all."""
    by_distance = np.take_along_axis(correct.astype(np.float64), sum_table(len(correct)), axis=1)
    deviation = by_distance.std()
    # A logit that is constant, to float32's rounding, does not depend on the distance.
    is_constant = deviation <= _ROUNDING * np.abs(by_distance).max()
    return 1.0 if is_constant else float(by_distance.std(axis=0).mean() / deviation)


def gradient_symmetricity(model: CircleModel, classes: Int[np.ndarray, " pairs"]) -> float:
    """Return the mean cosine similarity of a logit's gradients for the embeddings of a and b."""
    batch = one_batch(model.model, model.prompts)
    site = Site("embed")
    filled = np.resize(classes, len(batch.tokens))
    gradients, _ = logit_gradients(model.model, batch, filled, [site], answers_only=True)
    by_position = np.asarray(gradients[site])[: len(classes)]
    a, b = (by_position[:, model.form.index(word)].astype(np.float64) for word in ("{a}", "{b}"))
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return float(share(share((a * b).sum(axis=1), norms).sum(), np.count_nonzero(norms)))
