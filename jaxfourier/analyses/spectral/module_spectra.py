"""Measures the periods that each module or attention head writes to the logits over a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import Spread, Spreads, spread, spreads
from jaxfourier.devices import to_host
from jaxfourier.fourier import moments
from jaxfourier.fourier.bands import OUTLIERS, largest_high_components
from jaxfourier.fourier.basis import Basis, basis_over
from jaxfourier.fourier.moments import Moments, Spectra, batch_moments, over_layers
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import MODULE_SITES, Site
from jaxfourier.models.layers import inverse_rms
from jaxfourier.models.precision import EXACT
from jaxfourier.models.weights import bind_block, block_weights

# The share of variance that a fit must explain. It is a rule of thumb, not a significance test.
EXPLAINED = 0.25
_ROUNDING = 1e-6
MEASURES = ("magnitude", "baseline", "variance", "explained")


@dataclass(frozen=True)
class Peak:
    """A large high-band component of the attention or MLP logits, averaged over the layers."""

    site: str
    period: float
    over_median: Spread
    """Its magnitude divided by the high band's median. This is the paper's evidence, but W_U alone
    can produce it."""
    over_baseline: Spread
    """Its magnitude divided by that of random states with the same norms."""
    explained: Spread
    """The share of its variance that the answer explains."""
    stands_out: bool


def stands_out(over_baseline: float, explained: float) -> bool:
    """Return whether a component is a feature.

    The answer must explain a good share of it, and that part alone must exceed the baseline.

    Args:
        over_baseline: Its magnitude, divided by that of random states.
        explained: The share of its variance that the answer explains.
    """
    return bool(explained >= EXPLAINED and over_baseline * explained**0.5 > 1)


def find_peaks(seeds: Sequence[Spectra], basis: Basis) -> list[Peak]:
    """Return the largest high-band components of attention and the MLPs, over layers and seeds."""
    pooled = [over_layers(spectra) for spectra in seeds]
    magnitude, baseline, explained = (
        np.stack([getattr(seed, name) for seed in pooled], axis=1)
        for name in ("magnitude", "baseline", "explained")
    )
    periods = seeds[0].periods
    median = np.median(magnitude[..., basis.first_high_component :], axis=-1)
    # Where W_U lacks a period, as a table of sinusoids does, these are only rounding errors.
    median[median < _ROUNDING * magnitude.max(axis=-1)] = 0
    baseline[baseline < _ROUNDING * baseline.max(axis=-1, keepdims=True)] = 0
    peaks = []
    for row, site in enumerate(MODULE_SITES):
        for k in largest_high_components(magnitude[row].mean(axis=0), basis):
            over_baseline = _ratio(magnitude[row, :, k], baseline[row, :, k])
            share = spread(explained[row, :, k].tolist())
            over_median = _ratio(magnitude[row, :, k], median[row])
            is_feature = stands_out(over_baseline.mean or 0, share.mean or 0)
            peaks.append(
                Peak(site, float(periods[k]), over_median, over_baseline, share, is_feature)
            )
    return peaks


def strongest_heads(heads: Spectra) -> list[list[int]]:
    """Return [layer, head] of the attention heads with the most variance explained by the answer.

    The strongest head comes first.
    """
    explained_variance = (heads.variance * heads.explained).sum(axis=-1)
    order = np.argsort(-explained_variance, axis=None, kind="stable")[
        : min(OUTLIERS, (explained_variance > 0).sum())
    ]
    return np.stack(np.unravel_index(order, explained_variance.shape), axis=1).tolist()


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> Spread:
    return spread((numerator[denominator > 0] / denominator[denominator > 0]).tolist())


@dataclass(frozen=True)
class PooledSpectra:
    """The modules' spectra, averaged over the layers and summarised over an arm's seeds."""

    over_layers: Spreads
    peaks: list[Peak]


@dataclass(frozen=True)
class _LogitSpectra(Spectra):
    classes: list[str] | None = None
    """The ordered classes that take the place of the numbers, or None."""

    @property
    def basis(self) -> Basis:
        return basis_over(int(self.periods[1]), self.classes)


class ModuleSpectra(_LogitSpectra, Result[PooledSpectra]):
    """The spectrum of each module's logits over a split.

    The axes of the arrays are the site (attention, then the MLP), the layer and the component.
    """

    AXES = {"site": list(MODULE_SITES), "layer": 0, "component": 0}
    COLUMNS, AVERAGED = ("periods", *MEASURES), MEASURES

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> PooledSpectra:
        means = spreads(list(map(over_layers, seeds)), MEASURES)
        return PooledSpectra(means, find_peaks(seeds, seeds[0].basis))


class HeadSpectra(_LogitSpectra, Result[dict[str, list[list[int]]]]):
    """The spectrum of each attention head's logits over a split.

    The axes of the arrays are the layer, the attention head and the component.
    """

    AXES = {"layer": 0, "head": 0, "component": 0}
    COLUMNS = "periods", *MEASURES
    AVERAGED = ()  # The order of the attention heads differs between seeds.

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> dict[str, list[list[int]]]:
        return {"strongest": strongest_heads(seeds[0])}


class _SpectraObserver:
    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        matrix = model.unembedding(unembedding)
        self._basis = model.basis(basis)
        self._classes = list(model.classes) if model.classes else None
        rows = self._basis.coefficients(matrix)
        self._gram = np.einsum("ckd,skd->kcs", rows, rows)
        self._reader = model.replicate(rows.reshape(-1, matrix.shape[1]).T.astype(np.float32))
        self._layers = range(model.config.layers)
        self._sums = moments.MomentSums()

    def _moments(self, completion: Completion, waves: np.ndarray, counted: np.ndarray) -> Moments:
        raise NotImplementedError

    def add(self, completion: Completion, labels: Labels) -> None:
        waves = moments.answer_waves(self._basis, labels.answers, labels.counted)
        batch_sums = self._moments(completion, waves.astype(np.float32), labels.counted)
        self._sums.add(jax.tree.map(to_host, batch_sums), moments.wave_sums(waves))

    def _fields(self) -> dict[str, Any]:
        spectra = self._sums.spectra(self._basis, self._gram, len(self._reader))
        return vars(spectra) | {"classes": self._classes}


class ModuleObserver(_SpectraObserver):
    def _moments(self, completion: Completion, waves: np.ndarray, counted: np.ndarray) -> Moments:
        states = completion.module_states(len(self._layers))
        return _module_moments(states, self._reader, waves, counted)

    def result(self) -> ModuleSpectra:
        return ModuleSpectra(**self._fields())


class HeadObserver(_SpectraObserver):
    """Accumulates the spectrum of each attention head.

    A head's output is its values times its rows of the output matrix. The bias belongs to no head.
    If a norm follows attention, it scales all heads by one factor, which depends on their total
    output.
    """

    def __init__(self, model: Model, unembedding: str, basis: str) -> None:
        super().__init__(model, unembedding, basis)
        self._config = config = model.config
        self._blocks = [block_weights(config, model.weights, layer) for layer in self._layers]
        self._readers = [_head_readers(config, block, self._reader) for block in self._blocks]

    def _moments(self, completion: Completion, waves: np.ndarray, counted: np.ndarray) -> Moments:
        layers = []
        for layer, block in enumerate(self._blocks):
            heads = completion.states[Site("heads", layer)]
            if self._config.block == "post_norm":
                heads = _divide_by_output_rms(self._config, block, heads)
            layers.append(_head_moments(heads, *self._readers[layer], waves, counted))
        return jax.tree.map(lambda *arrays: np.stack(list(map(to_host, arrays))), *layers)

    def result(self) -> HeadSpectra:
        return HeadSpectra(**self._fields())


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


@partial(jax.jit, static_argnums=0)
def _divide_by_output_rms(
    config: TransformerConfig, block: dict[str, Array], heads: Float[Array, "prompts width"]
) -> Float[Array, "prompts width"]:
    """Divide the heads' values by the root mean square of the attention output."""
    output = bind_block(config, block).attention.output(heads, EXACT)
    return heads * inverse_rms(output, config.norm_epsilon)


@partial(jax.jit, static_argnums=0)
def _head_readers(
    config: TransformerConfig, block: dict[str, Array], reader: Float[Array, "width coefficients"]
) -> tuple[Float[Array, "heads inner coefficients"], Float[Array, "heads inner inner"]]:
    """Return the matrices that give an attention head's Fourier coefficients and output norm.

    They avoid computing each head's output at the full width of the model.
    """
    output = block["attention.output.weight"].astype(reader.dtype)
    if config.block == "post_norm":
        output *= block["attention_norm.gain"]
    output = output.reshape(config.heads, config.head_width, -1)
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
