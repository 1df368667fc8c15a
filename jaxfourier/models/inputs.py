"""Checks and prepares the arguments with which a user calls a `Transformer`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.tasks.tokenizer import PADDING


class Inputs(NamedTuple):
    tokens: Int[Array, "batch length"]
    """The token ids, with PADDING wherever the mask is false."""
    features: Float[Array, "batch length features"] | None
    is_valid: Bool[Array, " batch"]
    """False for a sequence with an id out of range, which JAX would silently clamp."""


def checked(config: TransformerConfig, token_ids: Any, mask: Any, features: Any) -> Inputs:
    """Return the arguments as arrays, or raise an InputError that names the one at fault."""
    ids = _as_array("token_ids", token_ids)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            "token_ids must be a (batch, length) array of integers; got shape "
            f"{ids.shape} of {ids.dtype}."
        )
    if ids.shape[1] > config.context:
        raise InputError(
            f"token_ids has length {ids.shape[1]}, and the model's context is {config.context}."
        )
    is_token = np.ones(ids.shape, bool) if mask is None else _checked_mask(mask, ids.shape)
    is_outside = ((ids < 0) | (ids >= config.vocabulary)) & is_token
    if not isinstance(is_outside, jax.core.Tracer) and is_outside.any():
        raise InputError(
            f"token_ids must lie in 0..{config.vocabulary - 1}; got "
            f"{np.asarray(ids)[np.asarray(is_outside)][0]}. Mark any padding with mask=."
        )
    return Inputs(
        tokens=jnp.where(is_token, jnp.asarray(ids, jnp.int32), PADDING),
        features=_checked_features(config, features, ids.shape),
        is_valid=~jnp.any(is_outside, axis=1),
    )


def with_automatic_sharding(
    forward: Callable[..., Any], batch: Inputs, weight: Array
) -> Callable[..., Any]:
    """Return `forward` such that the compiler shards it, even on a mesh with explicit axes.

    On such a mesh, which `jax.make_mesh` gives by default, every gather would have to state the
    sharding of its result. The logits come back sharded like the batch.
    """
    token_sharding, weight_sharding = (
        jax.typeof(array).sharding for array in (batch.tokens, weight)
    )
    mesh = weight_sharding.mesh if token_sharding.mesh.empty else token_sharding.mesh
    if not mesh.explicit_axes:
        return forward
    by_batch = NamedSharding(mesh, PartitionSpec(*token_sharding.spec[:1]))
    replicated = NamedSharding(mesh, PartitionSpec())

    def sharded(*arrays: Any, **static: Any) -> Any:
        automatic = jax.sharding.auto_axes(
            partial(forward, **static), out_sharding=(by_batch, replicated)
        )
        return automatic(*arrays)

    return sharded


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    array = _as_array("mask", mask)
    if array.shape != shape:
        raise InputError(f"mask must have the shape of token_ids, {shape}; got {array.shape}.")
    if not isinstance(array, jax.core.Tracer) and not np.isin(array, (0, 1)).all():
        raise InputError("mask must be true or 1 at tokens, and false or 0 at padding.")
    return array != 0


def _checked_features(config: TransformerConfig, features: Any, shape: tuple[int, ...]) -> Any:
    if (features is not None) != config.takes_features:
        problem = "needs features=, as `dataset` gives" if features is None else "takes no features"
        raise InputError(f"This model's embedding {problem}.")
    if features is None:
        return None
    array = _as_array("features", features)
    if array.shape[:-1] != shape or array.shape[-1] > config.width:
        raise InputError(
            f"features must have shape {shape} and a last axis of at most {config.width}; got "
            f"{array.shape}."
        )
    return jnp.asarray(array, float)


def _as_array(name: str, value: Any) -> Any:
    """Return an array. Values on the host stay there, so they can be checked even under `jit`."""
    if isinstance(value, jax.Array):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array, with rows of equal length.") from error
