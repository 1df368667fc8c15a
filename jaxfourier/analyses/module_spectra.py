"""Which periods does each module, or each head, write into the logits over a split?"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.observing import Truth
from jaxfourier.cluster import to_host
from jaxfourier.fourier.basis import basis_for
from jaxfourier.fourier.moments import (
    Moments,
    MomentSums,
    Spectra,
    answer_waves,
    batch_moments,
    wave_sums,
)
from jaxfourier.models.answering import Reply
from jaxfourier.models.model import Model
from jaxfourier.models.sites import Site

MEASURES = ("magnitude", "baseline", "variance", "explained")


class _SpectraObserver:
    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        matrix = model.unembedding(unembedding)
        self._basis = basis_for(len(matrix), basis)
        rows = self._basis.rows() @ matrix[: self._basis.points]
        self._gram = np.einsum("ckd,skd->kcs", rows, rows)
        self._reader = model.on_every_device(rows.reshape(-1, matrix.shape[1]).T.astype(np.float32))
        self._layers = range(model.config.layers)
        self._sums = MomentSums()

    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> Moments:
        raise NotImplementedError

    def add(self, reply: Reply, truth: Truth) -> None:
        waves = answer_waves(self._basis, truth.answers, truth.counted)
        found = self._moments(reply, waves.astype(np.float32), truth.counted)
        self._sums.add(jax.tree.map(to_host, found), wave_sums(waves))

    def result(self) -> Spectra:
        return self._sums.spectra(self._basis, self._gram, len(self._reader))


class ModuleObserver(_SpectraObserver):
    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> Moments:
        states = reply.module_states(len(self._layers))
        return _module_moments(states, self._reader, waves, counted)


class HeadObserver(_SpectraObserver):
    """A head writes its values through its rows of the output matrix. The bias is no head's."""

    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        super().__init__(model, unembedding, basis)
        shape = model.config.heads, model.config.head_width, -1
        outputs = (model.weights[f"blocks.{at}.attention.output.weight"] for at in self._layers)
        self._readers = [_head_readers(output.reshape(shape), self._reader) for output in outputs]

    def _moments(self, reply: Reply, waves: np.ndarray, counted: np.ndarray) -> Moments:
        layers = [
            _head_moments(reply.states[Site("heads", at)], *self._readers[at], waves, counted)
            for at in self._layers
        ]
        return jax.tree.map(lambda *each: np.stack(list(map(to_host, each))), *layers)


@jax.jit
def _module_moments(
    states: list[list[Array]],
    reader: Float[Array, "width coefficients"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> Moments:
    stacked = jnp.stack([jnp.stack(layers) for layers in states])
    coefficients = jnp.matmul(stacked, reader, precision="highest")
    return batch_moments(coefficients, jnp.linalg.norm(stacked, axis=-1), waves, counted)


@jax.jit
def _head_readers(
    output: Float[Array, "heads inner width"], reader: Float[Array, "width coefficients"]
) -> tuple[Float[Array, "heads inner coefficients"], Float[Array, "heads inner inner"]]:
    """Gives a head's coefficients and its norm without forming its full-width output."""
    output = output.astype(reader.dtype)
    gram = jnp.matmul(output, output.mT, precision="highest")
    return jnp.matmul(output, reader, precision="highest"), gram


@jax.jit
def _head_moments(
    heads: Float[Array, "prompts width"],
    reader: Float[Array, "heads inner coefficients"],
    gram: Float[Array, "heads inner inner"],
    waves: Float[Array, "prompts 2 components"],
    counted: Bool[Array, " prompts"],
) -> Moments:
    values = heads.reshape(len(heads), len(reader), -1).swapaxes(0, 1)
    squares = (jnp.matmul(values, gram, precision="highest") * values).sum(axis=-1)
    coefficients = jnp.matmul(values, reader, precision="highest")
    return batch_moments(coefficients, jnp.sqrt(squares.clip(0)), waves, counted)
