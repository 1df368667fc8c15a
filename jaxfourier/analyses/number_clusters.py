"""Do the number embeddings group by size, or by last digit?"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

CLUSTERS = 10
_PERPLEXITY = 30


@dataclass(frozen=True)
class NumberClusters:
    points: Float[np.ndarray, "numbers 2"]
    clusters: Int[np.ndarray, " numbers"]
    """Found in the embedding itself, so that they are no artefact of t-SNE."""
    size_agreement: float
    digit_agreement: float
    """Adjusted mutual information with the tenth of the range, and with the last digit."""


def cluster_numbers(embedding: Float[np.ndarray, "numbers width"]) -> NumberClusters:
    # scikit-learn takes a second to import, and only this analysis needs it.
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.metrics import adjusted_mutual_info_score
    from threadpoolctl import threadpool_limits

    count, width = embedding.shape
    layout = TSNE(
        perplexity=min(_PERPLEXITY, (count - 1) / 3),
        init="pca" if width > 1 else "random",
        max_iter=500,
        random_state=0,
    )
    with threadpool_limits(1):  # Sums across threads come in any order, and t-SNE is chaotic.
        points = layout.fit_transform(embedding)
        clusters = KMeans(CLUSTERS, n_init=10, random_state=0).fit_predict(embedding)
    numbers = np.arange(count)
    return NumberClusters(
        points=points,
        clusters=clusters,
        size_agreement=float(adjusted_mutual_info_score(numbers * CLUSTERS // count, clusters)),
        digit_agreement=float(adjusted_mutual_info_score(numbers % 10, clusters)),
    )
