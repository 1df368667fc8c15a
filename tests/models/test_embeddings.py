import numpy as np
import pytest

from jaxfourier import InputError
from jaxfourier.models.embedding.initial import reduce_by_pca

EMBEDDING = (np.random.default_rng(0).normal(size=(90, 12)) * np.arange(1, 13) + 5).astype("f")


def test_pca_is_fitted_on_the_chosen_rows_centred_and_not_whitened():
    chosen = np.arange(0, 90, 2)
    variances, axes = np.linalg.eigh(np.cov(EMBEDDING[chosen].T))
    expected = (EMBEDDING - EMBEDDING[chosen].mean(axis=0)) @ axes[:, :-5:-1]
    reduced = reduce_by_pca(EMBEDDING, chosen, 4)
    np.testing.assert_allclose(reduced * np.sign(reduced[0] * expected[0]), expected, atol=1e-4)
    np.testing.assert_allclose(reduced[chosen].var(axis=0, ddof=1), variances[:-5:-1], rtol=1e-5)


def test_pca_refuses_more_components_than_exist():
    with pytest.raises(InputError, match="at most 5 components"):
        reduce_by_pca(EMBEDDING, np.arange(6), 8)
