"""Clock or Pizza? The measures of Zhong et al."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.modular.passes import CircleModel, Maps, sums
from jaxfourier.fourier.circle import circle_waves
from jaxfourier.fourier.moments import share
from jaxfourier.inference.batching import one_batch
from jaxfourier.inference.gradients import logit_gradients
from jaxfourier.models.context import Site

PIZZA_IRRELEVANCE = 0.4
PIZZA_SYMMETRICITY = 0.9
CIRCLE_COMPONENTS = 4
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Algorithm:
    gradient_symmetricity: float | None
    """None for subtraction, whose operands cannot be treated alike."""
    distance_irrelevance: float
    name: str
    """"clock", "pizza", or "mixed" where the measures disagree."""
    circularity: float
    """Of the embedding. Both algorithms need circles, so it does not tell them apart."""


def correct_logits(logits: Maps) -> Float[np.ndarray, "size size"]:
    return np.take_along_axis(logits, sums(len(logits))[..., None], axis=-1)[..., 0]


def tell_algorithm(model: CircleModel, logits: Maps) -> Algorithm:
    irrelevance = distance_irrelevance(correct_logits(logits))
    symmetricity = None
    if np.array_equal(model.circle.first, model.circle.second):
        classes = np.random.RandomState(0).choice(model.circle.first, model.size**2)
        symmetricity = gradient_symmetricity(model, classes)
    name = name_algorithm(irrelevance, symmetricity)
    return Algorithm(symmetricity, irrelevance, name, circularity(model.embedding))


def circularity(embedding: Float[np.ndarray, "size width"]) -> float:
    """The share of a leading principal component that is one wave, averaged over them."""
    components, spreads, _ = np.linalg.svd(embedding - embedding.mean(axis=0), full_matrices=False)
    leading = components[:, spreads > _ROUNDING * spreads[0]][:, :CIRCLE_COMPONENTS]
    shares = np.square(np.abs(circle_waves(leading))).max(axis=0)
    return float(share(shares.sum(), len(shares)))


def name_algorithm(irrelevance: float, symmetricity: float | None) -> str:
    is_pizza = irrelevance < PIZZA_IRRELEVANCE
    if symmetricity is not None and (symmetricity > PIZZA_SYMMETRICITY) != is_pizza:
        return "mixed"
    return "pizza" if is_pizza else "clock"


def distance_irrelevance(correct: Float[np.ndarray, "size size"]) -> float:
    by_distance = np.take_along_axis(correct.astype(np.float64), sums(len(correct)), axis=1)
    spread = by_distance.std()
    # A logit that is constant, to float32's rounding, does not depend on the distance.
    is_constant = spread <= _ROUNDING * np.abs(by_distance).max()
    return 1.0 if is_constant else float(by_distance.std(axis=0).mean() / spread)


def gradient_symmetricity(model: CircleModel, classes: Int[np.ndarray, " pairs"]) -> float:
    batch, site = one_batch(model.model, model.prompts), Site("embed")
    filled = np.resize(classes, len(batch.tokens))
    gradients, _ = logit_gradients(model.model, batch, filled, [site], answers_only=True)
    by_position = np.asarray(gradients[site])[: len(classes)]
    a, b = (by_position[:, model.form.index(word)].astype(np.float64) for word in ("{a}", "{b}"))
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return float(share(share((a * b).sum(axis=1), norms).sum(), np.count_nonzero(norms)))
