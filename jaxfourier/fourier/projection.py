"""Projectors that remove Fourier components from a state's logits."""

from collections.abc import Iterable
from typing import SupportsFloat

import numpy as np
from jaxtyping import Float

from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import Basis, basis_for

# Relative to the unembedding's largest singular value, and just above float32 rounding, so that
# the noise in stored weights is not taken for a direction.
RANK_TOLERANCE = 1e-6


def projector(
    unembedding: object, components: Iterable[SupportsFloat], *, basis: str = "default"
) -> Float[np.ndarray, "width width"]:
    """The matrix that moves a state to the nearest one whose logits lack `components`.

    `unembedding` is (numbers, width), `components` lists the k to remove, and `basis` is as in
    `spectrum`. The result is the orthogonal projector, built on the host in float64.

    >>> fourier.projector(np.eye(20), [2, 4]).trace().round().item()  # Two directions for each k.
    16.0
    """
    matrix = np.asarray(unembedding, np.float64)
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise InputError(
            f"The unembedding must be a finite (numbers, width) matrix; got shape {matrix.shape}."
        )
    return projector_without(directions(matrix, components, basis_for(len(matrix), basis)))


def directions(
    unembedding: Float[np.ndarray, "numbers width"],
    components: Iterable[SupportsFloat],
    basis: Basis,
    most: int | None = None,
) -> Float[np.ndarray, "rank width"]:
    """Orthonormal rows that span all that these components of the logits read from a state.

    With `most`, only that many of the components' waves count: the cosines, and then the sines.
    """
    chosen = np.unique(np.array(list(components)))
    if invalid := chosen[~np.isin(chosen, basis.components)].tolist():
        raise InputError(f"Components are the integers 0..{basis.size // 2}; got {invalid}.")
    matrix = unembedding[: basis.points]
    constraints = basis.rows(chosen.astype(int)).reshape(-1, basis.points)[:most] @ matrix
    _, strengths, rows = np.linalg.svd(constraints, full_matrices=False)
    # Several times faster than the matrix's own singular values.
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return rows[strengths > RANK_TOLERANCE * np.sqrt(np.linalg.eigvalsh(gram)[-1])]


def random_directions(rank: int, width: int, seed: int) -> Float[np.ndarray, "rank width"]:
    """Orthonormal rows that span a uniformly random subspace."""
    return np.linalg.qr(np.random.RandomState(seed).standard_normal((rank, width)).T).Q.T


def projector_without(span: Float[np.ndarray, "rank width"]) -> Float[np.ndarray, "width width"]:
    return np.eye(span.shape[1]) - span.T @ span
