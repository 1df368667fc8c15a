"""Significance tests for the peaks of the high band.

Each test compares a peak with the largest one that its baseline gives anywhere in the band. That
corrects exactly for the number of frequencies, however they are correlated.
"""

import itertools

import numpy as np
from jaxtyping import Float
from scipy import fft, ndimage

from jaxfourier.fourier.basis import high_band_start
from jaxfourier.fourier.moments import share

LEVEL = 0.01
DRAWS = 199
# Few classes have few orders, so a p-value near the level needs all of them, or many draws.
_MOST_CLASSES_FOR_ALL_ORDERS = 8
_MOST_CLASSES_FOR_MANY_DRAWS = 64
_MANY_DRAWS = 9_999
_NEIGHBOURS = 20
# A squared magnitude this far below the largest is rounding error, as when an edit has removed it.
_ROUNDING = 1e-10


def _p_values(
    observed: Float[np.ndarray, "*units peaks"], maxima: Float[np.ndarray, "*units draws"]
) -> Float[np.ndarray, "*units peaks"]:
    # A tie within rounding counts against the peak.
    is_beaten = maxima[..., None, :] >= observed[..., None] * (1 - 1e-5)
    return (1 + is_beaten.sum(axis=-1)) / (1 + maxima.shape[-1])


def shuffle_test(
    rows: Float[np.ndarray, "size width"], seed: int = 0
) -> Float[np.ndarray, " components"]:
    """Return each component's p-value, against the same rows with the numbers shuffled.

    The statistic is a component's power divided by the median of its neighbours. Shuffling spreads
    the low band over all frequencies, so a plain magnitude would have to exceed that too.
    """
    size = len(rows)
    random = np.random.RandomState(seed)
    columns = np.ascontiguousarray((rows - rows.mean(axis=0)).T, np.float32)
    orders = [np.arange(size), *(random.permutation(size) for _ in range(DRAWS))]
    waves = (fft.rfft(np.take(columns, order, axis=1))[:, 1:] for order in orders)
    power = np.array([(wave.real**2 + wave.imag**2).sum(axis=0) for wave in waves])
    local_median = ndimage.median_filter(power, (1, _NEIGHBOURS + 1), mode="mirror")
    heights = share(power, local_median + _ROUNDING * power.max(axis=1, keepdims=True))
    start = high_band_start(size)
    observed, shuffled = heights[0, start - 1 :], heights[1:, start - 1 :]
    return np.concatenate([np.ones(start), _p_values(observed, shuffled.max(axis=1))])


def order_test(
    rows: Float[np.ndarray, "size width"], seed: int = 0
) -> Float[np.ndarray, " components"]:
    """Return each component's p-value, against the same rows in other orders.

    The statistic is the squared magnitude. Unlike `shuffle_test`, this covers every period, so it
    suits a short list such as the weekdays.
    """
    size = len(rows)
    if size <= _MOST_CLASSES_FOR_ALL_ORDERS:  # A rotation changes no magnitude, so fix the first.
        orders = [np.array([0, *rest]) for rest in itertools.permutations(range(1, size))]
    else:
        random = np.random.RandomState(seed)
        draws = _MANY_DRAWS if size <= _MOST_CLASSES_FOR_MANY_DRAWS else DRAWS
        orders = [np.arange(size), *(random.permutation(size) for _ in range(draws))]
    left, scales, _ = np.linalg.svd(rows - rows.mean(axis=0, dtype=float), full_matrices=False)
    columns = left * scales  # The same distances between rows, in at most `size` columns.
    power = np.array(
        [np.square(np.abs(fft.rfft(columns[order], axis=0))).sum(1) for order in orders]
    )
    if size % 2 == 0:  # Period 2 has no sine.
        power[:, -1] /= 2
    return np.concatenate([[1.0], _p_values(power[0, 1:], power[1:, 1:].max(axis=1, initial=0))])


def rotation_test(
    modules: Float[np.ndarray, "modules prompts width"],
    reader: Float[np.ndarray, "2 components width"],
    seed: int = 0,
) -> tuple[Float[np.ndarray, "modules components"], Float[np.ndarray, "modules components"]]:
    """Return each component's height and p-value, against random rotations of the same states.

    The height is a component's variance over prompts, divided by the variance that random states
    would give, and then by the median of this ratio over the components.
    """
    width = reader.shape[-1]
    random = np.random.default_rng(seed)
    lengths = np.square(reader).sum(axis=(0, 2))
    is_read = lengths > _ROUNDING * lengths.max()
    heights = np.zeros((len(modules), len(lengths)))
    if not is_read.any():
        return heights, np.ones(heights.shape)
    flat = reader[:, is_read].reshape(-1, width)

    def height(variances: np.ndarray) -> np.ndarray:
        ratio = variances.reshape(len(modules), 2, -1).sum(axis=1) / lengths[is_read]
        return share(ratio, np.median(ratio, axis=1, keepdims=True))

    variances = np.zeros((len(modules), len(flat)))
    eigenvalues = np.zeros((len(modules), width))
    for module, states in enumerate(modules):
        centred = states - states.mean(axis=0, dtype=np.float64)
        variances[module] = np.square(centred @ flat.T).mean(axis=0)
        gram = centred @ centred.T if len(centred) < width else centred.T @ centred
        eigenvalues[module, : len(gram)] = np.linalg.eigvalsh(gram).clip(0)

    # Rotating the reader is the same as rotating the states, and it has the lower rank.
    left, scales, _ = np.linalg.svd(flat, full_matrices=False)
    compact = (left * scales).astype(np.float32)
    maxima = np.empty((len(modules), DRAWS))
    for draw in range(DRAWS):
        frame = np.linalg.qr(random.standard_normal((width, len(scales)), np.float32))
        rotated = (compact * np.sign(np.diag(frame.R))) @ frame.Q.T
        maxima[:, draw] = height(eigenvalues @ np.square(rotated).T).max(axis=1)
    heights[:, is_read] = height(variances)
    return heights, _p_values(heights, maxima)
