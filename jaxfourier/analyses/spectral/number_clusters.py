"""Do the number embeddings group by size, or by last digit?"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.core.result import Result

CLUSTERS = 10
_PERPLEXITY = 30


class NumberClusters(Result[None]):
    AXES = {"number": 0}
    # Clusters are numbered at random, so only what the seeds' have in common is averaged.
    COLUMNS, AVERAGED = ("clusters",), ("size_agreement", "digit_agreement")

    points: Float[np.ndarray, "numbers 2"]
    clusters: Int[np.ndarray, " numbers"]
    """Found in the embedding itself, so that they are no artefact of t-SNE."""
    size_agreement: float
    digit_agreement: float
    """Adjusted mutual information with the tenth of the range, and with the last digit."""

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(x=self.points[:, 0].tolist(), y=self.points[:, 1].tolist())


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
    kinds = numbers * CLUSTERS // count, numbers % 10
    by_size, by_digit = (float(adjusted_mutual_info_score(kind, clusters)) for kind in kinds)
    return NumberClusters(points, clusters, by_size, by_digit)
