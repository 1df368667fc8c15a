"""Projectors that remove Fourier components from a state's logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import Basis, basis_for
from jaxfourier.fourier.kernels import AnyArray, component_mask, dft, real_array

# Relative to the unembedding's largest singular value, and just above float32 rounding, so that
# the noise in stored weights is not taken for a direction.
RANK_TOLERANCE = 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProjectionFilter:
    """The paper's filter, as a pytree. Call it on states, or use it as a hook.

    Attributes:
        projector: The (width, width) matrix by which states are multiplied.
    """

    projector: Any

    def __call__(self, states: object) -> Float[Array, "*batch width"]:
        """Return the nearest states whose logits lack the filter's components."""
        array, width = jnp.asarray(real_array("states", states)), self.projector.shape[-1]
        if array.shape[-1:] != (width,):
            raise InputError(
                f"states must have the unembedding's width, {width}, as their last axis; got shape "
                f"{array.shape}."
            )
        return jnp.matmul(array, self.projector, precision="highest")


def projection_filter(unembedding: object, components: object) -> ProjectionFilter:
    """Build the filter that removes Fourier components from the logits of a state.

    The filter moves each state to the nearest one for which `dft(state @ unembedding.T)` is zero at
    those components. If the unembedding is not being traced, the filter is built in float64.

    Args:
        unembedding: (numbers, width). Row n gives the logit of the number n. All rows take part,
            so give a multiple of 10 if periods 2, 5 and 10 should fall on components.
        components: The k to remove. Component k has period numbers / k.

    Returns:
        A pytree that is called on states (..., width), and returns an array of that shape.

    Raises:
        InputError: If the unembedding is not a finite matrix, or a component is out of range.

    >>> apply = fourier.projection_filter(np.eye(4), [2])
    >>> apply(np.array([3.0, 1.0, 3.0, 1.0])).round().tolist()
    [2.0, 2.0, 2.0, 2.0]
    """
    matrix = _checked_unembedding(unembedding)
    mask = component_mask(components, len(matrix))
    if isinstance(matrix, np.ndarray) and isinstance(mask, np.ndarray):
        span = directions(matrix, np.flatnonzero(mask), Basis(len(matrix), len(matrix)))
        return ProjectionFilter(jnp.asarray(projector_without(span)))
    with jax.default_matmul_precision("highest"):
        return ProjectionFilter(_traced_projector(jnp.asarray(matrix), jnp.asarray(mask)))


def projector(
    unembedding: object, components: Iterable[SupportsFloat], *, basis: str = "default"
) -> Float[np.ndarray, "width width"]:
    """Return the matrix of the paper's filter, with components numbered as in `spectrum`.

    For a filter to apply, or one inside a JAX transformation, use `projection_filter`.

    Args:
        unembedding: (numbers, width). Only the first N rows take part, as in `spectrum`.
        components: The k to remove. Component k has period N / k.
        basis: "default" or "paper", as in `spectrum`.

    Returns:
        The orthogonal projector (width, width), as a float64 NumPy array.

    Raises:
        InputError: If the unembedding is not a finite matrix, or a component is out of range.

    >>> fourier.projector(np.eye(20), [2, 4]).trace().round().item()  # Two directions for each k.
    16.0
    """
    matrix = np.asarray(_checked_unembedding(unembedding))
    return projector_without(directions(matrix, components, basis_for(len(matrix), basis)))


def directions(
    unembedding: Float[np.ndarray, "numbers width"],
    components: Iterable[SupportsFloat],
    basis: Basis,
    most: int | None = None,
) -> Float[np.ndarray, "rank width"]:
    """Return orthonormal rows that span what these components of the logits read from a state.

    With `most`, only that many of the components' waves count: the cosines, and then the sines.
    """
    chosen = np.flatnonzero(component_mask(list(components), basis.size))
    matrix = unembedding[: basis.points].astype(np.float64)
    constraints = basis.coefficients(matrix)[:, chosen].reshape(-1, matrix.shape[1])[:most]
    _, singular_values, rows = np.linalg.svd(constraints, full_matrices=False)
    # The Gram matrix gives the largest singular value several times faster than an SVD does.
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return rows[singular_values > RANK_TOLERANCE * np.sqrt(np.linalg.eigvalsh(gram)[-1])]


def random_directions(rank: int, width: int, seed: int) -> Float[np.ndarray, "rank width"]:
    """Return orthonormal rows that span a uniformly random subspace."""
    return np.linalg.qr(np.random.RandomState(seed).standard_normal((rank, width)).T).Q.T


def projector_without(span: Float[np.ndarray, "rank width"]) -> Float[np.ndarray, "width width"]:
    """Return the orthogonal projector that removes the span of these orthonormal rows."""
    return np.eye(span.shape[1]) - span.T @ span


def _checked_unembedding(unembedding: Any) -> Float[AnyArray, "numbers width"]:
    """Check the unembedding, and return it in float64 on the host unless it is being traced."""
    is_traced = isinstance(unembedding, jax.core.Tracer)
    try:
        matrix = (
            real_array("unembedding", unembedding)
            if is_traced
            else np.asarray(unembedding, np.float64)
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"unembedding must be a matrix of numbers; got {unembedding!r:.80}."
        ) from error
    if matrix.ndim != 2 or not matrix.size or not (is_traced or np.isfinite(matrix).all()):
        raise InputError(
            f"The unembedding must be a finite (numbers, width) matrix; got shape {matrix.shape}."
        )
    return matrix


def _traced_projector(
    unembedding: Float[Array, "numbers width"], mask: Float[Array, " components"]
) -> Float[Array, "width width"]:
    constraints = jnp.concatenate(
        [coefficients * mask[:, None] for coefficients in dft(unembedding, axis=0)]
    )
    # The SVD only chooses independent combinations of the constraints. The projector does not
    # depend on that choice, so no gradient needs to pass through the SVD, where it could be NaN.
    fixed, fixed_unembedding = jax.lax.stop_gradient((constraints, unembedding))
    left, singular_values, _ = jnp.linalg.svd(fixed, full_matrices=False)
    tolerance = max(RANK_TOLERANCE, 100 * float(jnp.finfo(constraints.dtype).eps))
    is_kept = singular_values > tolerance * jnp.linalg.norm(fixed_unembedding, 2)
    span = (left * jnp.where(is_kept, 1 / singular_values, 0)).T @ constraints
    gram = span @ span.T + jnp.diag(~is_kept)
    return jnp.eye(span.shape[1], dtype=span.dtype) - span.T @ jnp.linalg.solve(gram, span)
