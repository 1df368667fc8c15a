"""Dropout whose masks do not depend on how a batch is divided.

A mask is defined on the whole batch's layout. Each of its entries is drawn from the key and the
entry's index alone, so a microbatch can draw just the entries that it needs.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer, UInt32

from jaxfourier.tasks.packing import Origins

_MANTISSA_BITS = 23
# Odd, and with well-mixed bits: MurmurHash3's two multipliers, and 2³² over the golden ratio.
_FIRST, _SECOND, _GOLDEN = np.array([0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9], np.uint32)


@dataclass
class Dropout:
    """Applies dropout, and advances its key at each use.

    `origins` says where a microbatch lies in the whole batch. Without it, the values are taken to
    be the whole batch.
    """

    rate: float = 0.0
    key: Array | None = None
    """The key from `step_key`, or None for no dropout."""
    origins: Origins | None = None

    def on_rows(self, value: Float[Array, "*shape"], per_prompt: bool) -> Float[Array, "*shape"]:
        """Apply dropout. The first axis is the rows, or with `per_prompt` the prompts."""
        if self.origins is None:
            return self._drop(value, None)
        batch_indices = self.origins.prompts if per_prompt else self.origins.rows
        size = value.size // len(batch_indices)
        return self._drop(
            value, (batch_indices[:, None] * size + jnp.arange(size)).reshape(value.shape)
        )

    def on_blocks(
        self,
        pattern: Float[Array, "blocks heads queries keys"],
        key_rows: Int[Array, "blocks _own_keys"],
        positions: Int[np.ndarray | Array, " rows"],
    ) -> Float[Array, "blocks heads queries keys"]:
        """Apply dropout to an attention pattern that is laid out in blocks of rows."""
        if self.origins is None:
            return self._drop(pattern, None)
        blocks, heads, _, _ = pattern.shape
        rows, size, ancestors = self.origins.rows, self.origins.block_rows, self.origins.ancestors
        block, query = jnp.divmod(rows.reshape(blocks, 1, -1, 1), size)
        key_block, key = jnp.divmod(rows[key_rows][:, None, None], size)
        # A block's keys are its ancestors, by position, and then its own rows.
        key = jnp.where(key_block == block, ancestors + key, positions[key_rows][:, None, None])
        head = block * heads + jnp.arange(heads)[:, None, None]
        return self._drop(pattern, (head * size + query) * (ancestors + size) + key)

    def _drop(self, value: Array, indices: Array | None) -> Array:
        if self.key is None or not self.rate:
            return value
        if self.key.dtype == np.uint32:
            self.key += np.array([_GOLDEN, _FIRST])
            all_indices = jnp.arange(value.size).reshape(value.shape)
            hashed = _hashed(self.key, all_indices if indices is None else indices)
            keep = hashed >= np.uint32(self.rate * 2**32)
        else:
            self.key, key = jax.random.split(self.key)
            keep_probability = np.float32(1 - self.rate)
            if indices is None:
                keep = jax.random.bernoulli(key, keep_probability, value.shape)
            else:
                keep = bernoulli_at(key, keep_probability, indices)
        return jnp.where(keep, value / (1 - self.rate), 0)


def step_key(seed: Integer[ArrayLike, ""], step: Integer[ArrayLike, ""], cheap: bool) -> Array:
    """Return the dropout key of one training step.

    It is a Threefry key or, if `cheap`, two words for a hash that takes a tenth of the operations.
    """
    if cheap:
        pair = jnp.array([seed, step]).astype(np.uint32)
        return _hashed(_hashed(pair, jnp.arange(1, 3)), jnp.arange(3, 5))
    return jax.random.fold_in(
        jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), 0), step
    )


def _hashed(key: UInt32[Array, " 2"], indices: Integer[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Hash the indices in three rounds of multiply and xor-shift. The first two mix in the key."""
    bits = (indices.astype(np.uint32) + key[0]) * _GOLDEN
    bits = (bits ^ (bits >> 16) ^ key[1]) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)


def bernoulli_at(
    key: Array, chance: np.float32, indices: Integer[Array, "*shape"]
) -> Bool[Array, "*shape"]:
    """Return the entries of `jax.random.bernoulli(key, chance, shape).ravel()` at `indices`.

    They are the same for any shape.
    """
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices.ravel().astype(np.uint32))
    first, second = jax.random.key_data(keys).T
    mantissa = ((first ^ second) >> (32 - _MANTISSA_BITS)).astype(np.float32)
    return (mantissa < chance * 2**_MANTISSA_BITS).reshape(indices.shape)
