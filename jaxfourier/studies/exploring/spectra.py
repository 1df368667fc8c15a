"""Gives the spectra of embeddings, modules and attention heads one form, for one kind of chart."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, Spectrum
from jaxfourier.analyses.spectral.module_spectra import ModuleSpectra, stands_out
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.moments import Spectra, over_layers
from jaxfourier.models.context import MODULE_SITES


@dataclass(frozen=True)
class Curve:
    """One spectrum with its baseline. Component k has period `size` / k."""

    site: str
    """One of "attn", "mlp", "head", "embedding" and "spaced_embedding"."""
    layer: int | None
    """It is None for an embedding, and for the mean over the layers."""
    size: int
    first_high_component: int
    magnitude: Float[np.ndarray, " components"]
    baseline: Float[np.ndarray, " components"]
    explained: Float[np.ndarray, " components"] | None
    """The share of each component's variance that the answer explains. Embeddings have none."""
    features: list[int]
    """The components that stand out, largest first."""


def curves_of(analysis: RunAnalysis) -> list[Curve]:
    """Return the spectrum of each module, their means over the layers, and the embeddings'."""
    curves = []
    if modules := analysis.find(ModuleSpectra):
        means = over_layers(modules)
        for row, site in enumerate(MODULE_SITES):
            for layer in range(modules.magnitude.shape[1]):
                curves.append(logit_curve(site, layer, modules, (row, layer), modules.basis))
            curves.append(logit_curve(site, None, means, (row,), modules.basis))
    if embeddings := analysis.find(EmbeddingSpectra):
        curves.append(_embedding_curve("embedding", embeddings.bare))
        if embeddings.spaced:
            curves.append(_embedding_curve("spaced_embedding", embeddings.spaced))
    return curves


def logit_curve(
    site: str, layer: int | None, spectra: Spectra, index: tuple[int, ...], basis: Basis
) -> Curve:
    """Return the spectrum at one index of the leading axes of `spectra`."""
    magnitude, baseline = spectra.magnitude[index], spectra.baseline[index]
    explained = spectra.explained[index]
    features = [
        k
        for k in np.argsort(-magnitude, kind="stable").tolist()
        if k and baseline[k] > 0 and stands_out(magnitude[k] / baseline[k], explained[k])
    ]
    return Curve(
        site=site,
        layer=layer,
        size=basis.size,
        first_high_component=basis.first_high_component,
        magnitude=magnitude,
        baseline=baseline,
        explained=explained,
        features=features,
    )


def _embedding_curve(site: str, spectrum: Spectrum) -> Curve:
    outliers = [peak for peak in spectrum.outliers if peak.is_outlier]
    return Curve(
        site=site,
        layer=None,
        size=spectrum.size,
        first_high_component=spectrum.basis.first_high_component,
        magnitude=np.array(spectrum.magnitudes),
        baseline=np.full(len(spectrum.magnitudes), spectrum.high_band_median),
        explained=None,
        features=[round(spectrum.size / peak.period) for peak in outliers],
    )
