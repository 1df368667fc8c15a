import numpy as np
import pytest
from scipy import stats

from jaxfourier.fourier.significance import LEVEL, p_values, rotation_test, shuffled_maxima
from tests.support import fourier_rows

SIZE, HIGH = 40, slice(4, None)


def assert_calibrated(smallest):
    """Of each trial's smallest p-value. A test without the correction alarms 17 times as often."""
    for level in (LEVEL, 0.1, 0.5):
        low, high = stats.binom.interval(0.999, len(smallest), level)
        assert low <= np.sum(np.array(smallest) <= level) <= high, level


def embedding_p_values(rows, seed=0):
    magnitudes = np.linalg.norm(fourier_rows(SIZE) @ rows, axis=(0, 2))[HIGH]
    return p_values(magnitudes, shuffled_maxima(rows, seed))


def test_false_alarms_of_an_embedding_come_at_the_stated_level():
    random = np.random.default_rng(0)
    # Heavy tails and unequal columns, which a formula for Gaussian noise would not allow for.
    noise = (random.standard_t(3, (SIZE, 3)) * [1, 2, 5] + 7 for _ in range(400))
    assert_calibrated([embedding_p_values(rows, seed).min() for seed, rows in enumerate(noise)])


def test_false_alarms_of_a_module_come_at_the_stated_level():
    random, smallest = np.random.default_rng(0), []
    reader = fourier_rows(SIZE)[:, HIGH] @ random.normal(size=(SIZE, 6))
    reader[:, 4] *= 5  # W_U's own peak must raise no alarm.
    for seed in range(60):
        turns = stats.ortho_group.rvs(6, 8, random)
        states = random.normal(3, 1, (8, 30, 6)) * [5, 2, 1, 0.1, 0.1, 0] @ turns
        smallest += rotation_test(states, reader, seed)[1].min(axis=1).tolist()
    assert_calibrated(smallest)


def test_a_planted_period_is_the_only_outlier():
    random, wave = np.random.default_rng(0), np.cos(2 * np.pi * np.arange(SIZE) / 5)
    rows = random.normal(size=(SIZE, 24)) + wave[:, None]
    assert np.flatnonzero(embedding_p_values(rows) <= LEVEL).tolist() == [8 - HIGH.start]

    reader = fourier_rows(SIZE)[:, HIGH] @ random.normal(size=(SIZE, 64))
    states = random.normal(size=(50, 64)) + random.normal(size=(50, 2)) @ reader[:, 4]
    _, chances = rotation_test(states[None], reader)
    assert np.flatnonzero(chances <= LEVEL).tolist() == [4]


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constants_have_no_outlier(value):
    reader = fourier_rows(SIZE)[:, HIGH] @ np.random.default_rng(0).normal(size=(SIZE, 6))
    assert (rotation_test(np.full((1, 9, 6), value), reader)[1] > LEVEL).all()
    assert (p_values(np.zeros(3), shuffled_maxima(np.full((SIZE, 6), value))) == 1).all()
