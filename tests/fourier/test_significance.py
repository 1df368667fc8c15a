import numpy as np
import pytest
from scipy import stats

from jaxfourier.fourier.significance import LEVEL, rotation_test, shuffle_test
from tests.support import fourier_rows

SIZE, HIGH = 40, slice(4, None)


def assert_calibrated(smallest):
    """Of each trial's smallest p-value. A test without the correction alarms 17 times as often."""
    for level in (LEVEL, 0.1, 0.5):
        low, high = stats.binom.interval(0.999, len(smallest), level)
        assert low <= np.sum(np.array(smallest) <= level) <= high, level


def test_false_alarms_of_an_embedding_come_at_the_stated_level():
    random = np.random.default_rng(0)
    # Heavy tails and unequal columns, which a formula for Gaussian noise would not allow for.
    noise = (random.standard_t(3, (SIZE, 3)) * [1, 2, 5] + 7 for _ in range(400))
    assert_calibrated([shuffle_test(rows, seed).min() for seed, rows in enumerate(noise)])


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
    assert np.flatnonzero(shuffle_test(rows) <= LEVEL).tolist() == [8]

    reader = fourier_rows(SIZE)[:, HIGH] @ random.normal(size=(SIZE, 64))
    states = random.normal(size=(50, 64)) + random.normal(size=(50, 2)) @ reader[:, 4]
    _, chances = rotation_test(states[None], reader)
    assert np.flatnonzero(chances <= LEVEL).tolist() == [4]


def test_a_strong_low_band_neither_hides_a_spike_nor_passes_for_one():
    random = np.random.default_rng(0)
    smooth = np.cumsum(random.normal(size=(200, 32)), axis=0)  # Its spectrum falls as 1 / k.
    assert (shuffle_test(smooth) > LEVEL).all()
    spiked = smooth + np.cos(2 * np.pi * np.arange(200) / 5)[:, None]
    assert np.flatnonzero(shuffle_test(spiked) <= LEVEL).tolist() == [40]


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constants_have_no_outlier(value):
    reader = fourier_rows(SIZE)[:, HIGH] @ np.random.default_rng(0).normal(size=(SIZE, 6))
    assert (rotation_test(np.full((1, 9, 6), value), reader)[1] > LEVEL).all()
    assert (shuffle_test(np.full((SIZE, 6), value)) == 1).all()
