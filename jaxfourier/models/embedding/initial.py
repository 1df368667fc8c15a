"""Creates the initial token embedding, and the fixed Fourier output layer."""

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.errors import InputError

_ROWS_PER_DRAW = 1_024


def random_embedding(
    vocabulary: int, width: int, seed: int, std: float, for_head: bool = False
) -> Float[np.ndarray, "vocabulary width"]:
    """Return a random normal embedding, or a random output layer if `for_head` is true.

    These values are part of the run folder's format, because rows that a run never trains are drawn
    again when the run is loaded.
    """
    generator = np.random.RandomState([seed, 2 if for_head else 0])
    embedding = np.empty((vocabulary, width), np.float32)
    # Drawing all rows at once would take 5 times the memory.
    for first in range(0, vocabulary, _ROWS_PER_DRAW):
        rows = embedding[first : first + _ROWS_PER_DRAW]
        rows[:] = std * generator.standard_normal(rows.shape)
    return embedding


def fourier_head(places: int, width: int) -> Float[np.ndarray, "classes width"]:
    """Return a fixed output layer that has ten logits for each of `places` digits.

    Row 10 i + j has the cosine and sine of 2πj / 10 in entries 2i and 2i + 1.
    """
    angles = 2 * np.pi * np.arange(10) / 10
    head = np.kron(np.eye(places), np.c_[np.cos(angles), np.sin(angles)])
    return np.pad(head, ((0, 0), (0, width - 2 * places))).astype(np.float32)


def require_pca_width(width: int, tokens: int, full_width: int) -> None:
    if width > (available := min(tokens - 1, full_width)):
        raise InputError(
            f'embedding.source = "pca" gives at most {available} components here ({tokens} '
            f"task tokens of width {full_width}). Lower model.width from {width}."
        )


def reduce_by_pca(
    embedding: Float[np.ndarray, "vocabulary full"], fit_on: Int[np.ndarray, " tokens"], width: int
) -> Float[np.ndarray, "vocabulary width"]:
    """Centre all rows and project them on the top principal components of the rows `fit_on`."""
    require_pca_width(width, len(fit_on), embedding.shape[1])
    sample = embedding[fit_on].astype(np.float64)
    mean = sample.mean(axis=0)
    axes = np.linalg.svd(sample - mean, full_matrices=False).Vh[:width]
    # An axis's sign is arbitrary. Fix it, or it would vary with the LAPACK build.
    axes *= np.sign(axes[np.arange(width), np.abs(axes).argmax(axis=1)])[:, None]
    pieces = np.array_split(embedding, 16)  # This limits the size of the float64 copy.
    return np.concatenate([((piece - mean) @ axes.T).astype(np.float32) for piece in pieces])
