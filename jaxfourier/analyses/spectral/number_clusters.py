"""Clusters the number embeddings, to show whether they group by size or by last digit."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.core.result import Result

CLUSTERS = 10
_PERPLEXITY = 30


class NumberClusters(Result[None]):
    """Ten k-means clusters of the number embeddings, and a two-dimensional layout to draw them."""

    AXES = {"number": 0}
    COLUMNS = ("clusters",)
    # Cluster labels are arbitrary, so only the agreement scores are averaged over seeds.
    AVERAGED = ("size_agreement", "digit_agreement")

    points: Float[np.ndarray, "numbers 2"]
    """The t-SNE coordinates of each number."""
    clusters: Int[np.ndarray, " numbers"]
    """The cluster of each number. The clusters are found in the embedding itself, so they are not
    an artefact of t-SNE."""
    size_agreement: float
    """The adjusted mutual information between a number's cluster and the tenth of the range that
    the number is in."""
    digit_agreement: float
    """The adjusted mutual information between a number's cluster and its last digit."""

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(x=self.points[:, 0].tolist(), y=self.points[:, 1].tolist())


def cluster_numbers(embedding: Float[np.ndarray, "numbers width"]) -> NumberClusters:
    """Cluster the rows of the embedding with k-means, and lay them out with t-SNE."""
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
    by_size = float(adjusted_mutual_info_score(numbers * CLUSTERS // count, clusters))
    by_digit = float(adjusted_mutual_info_score(numbers % 10, clusters))
    return NumberClusters(points, clusters, by_size, by_digit)
