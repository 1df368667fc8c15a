import numpy as np
import pytest

import jaxfourier
from jaxfourier.analyses.probing.digit_probes import read_digits
from jaxfourier.analyses.probing.linear_probe import kappas
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, embedding_spectra
from tests.analyses.planting import save_embedding

NUMBERS = np.arange(300)


def circle(period):
    return np.stack([np.cos(2 * np.pi * NUMBERS / period), np.sin(2 * np.pi * NUMBERS / period)], 1)


def noise(seed, width=20):
    return np.random.default_rng(seed).normal(size=(len(NUMBERS), width))


def test_a_probe_reads_a_circle_and_finds_nothing_in_noise():
    found = kappas(np.hstack([circle(5), noise(0)]), NUMBERS, [2, 5, 7, 100])
    assert found == {
        2: pytest.approx(0, abs=0.15),
        5: pytest.approx(1, abs=0.02),
        7: pytest.approx(0, abs=0.1),
        100: None,
    }


def test_a_probe_cannot_learn_the_numbers_by_heart():
    repeated = np.repeat(NUMBERS[:60], 10)
    assert kappas(noise(0, 100)[repeated], repeated, [2])[2] < 0.3


def test_a_spike_need_not_be_readable(tmp_path):
    """Each number's offset is shared by all columns, and buries the wave in every one of them."""
    rows = (0.7 * circle(10)[:, :1] + noise(0, 1)) * np.ones(20)
    spike = jaxfourier.embeddings(save_embedding(tmp_path, rows))["models"][0]["outliers"][0]
    assert (spike["period"], spike["is_outlier"], spike["modulus"]) == (10, True, 10)
    assert spike["kappa"] < 0.15


def test_an_arm_has_the_outliers_of_most_of_its_seeds():
    def seed(number, *periods):
        rows = np.hstack([noise(number), *(3 * circle(period) for period in periods)])
        return embedding_spectra("seed", rows, rows[:0])

    pooled = EmbeddingSpectra.pool(
        "arm", [seed(0, 2.5, 4), seed(1, 2.5), seed(2, 2.5)]
    ).bare.outliers
    assert [(at.period, at.modulus) for at in pooled if at.is_outlier] == [(2.5, 5)]
    assert pooled[0].kappa > 0.95


def test_digits_are_read_where_they_lie_on_circles_and_not_from_noise():
    random = np.random.RandomState(0)
    digits = random.randint(10, size=(600, 3))
    planted = np.exp(2j * np.pi * digits[:, :2] / 10).view(float) @ random.randn(4, 20)
    accuracy = read_digits(planted + 0.05 * random.randn(600, 20), digits)
    assert accuracy[:2].min() > 0.99 and accuracy[2] < 0.16
