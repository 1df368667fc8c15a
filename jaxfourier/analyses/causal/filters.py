"""Chooses the subspaces that an ablation removes, and the modules that it removes them from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.errors import Unanalysable, require_choice, require_count
from jaxfourier.fourier.bands import NAMED_BANDS, Band, off_peak_components, parse_band
from jaxfourier.fourier.basis import Basis, basis_for, high_band_start
from jaxfourier.fourier.projection import directions, projector_without, random_directions
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES, Site
from jaxfourier.models.sites import Hook

FILTER_SITES = (*MODULE_SITES, "both")
_SHORT_NAMES = {site: name for name, site in MODULE_SITES.items()}
POSITIONS = ("answer", "all")
CONTROLS = 5
MAX_BANDS = 64
MAX_CONTROLS = 20
OFF_PEAK, RANDOM = "off-peak", "random"

Layers = str | int | range | None


@dataclass(frozen=True)
class FilterSettings:
    """The user's options for an ablation. docs/analyses.md explains them."""

    bands: Sequence[str] = NAMED_BANDS
    sites: Sequence[str] = FILTER_SITES
    layers: Layers = None
    by_layer: bool = False
    position: str = "answer"
    tau: int | None = None
    controls: int = CONTROLS

    def __post_init__(self) -> None:
        for site in self.sites:
            require_choice("site", site, [*FILTER_SITES, *_SHORT_NAMES])
        object.__setattr__(self, "sites", [_SHORT_NAMES.get(site, site) for site in self.sites])
        require_choice("position", self.position, POSITIONS)
        require_count("The number of sites", len(self.sites), 1)
        require_count("The number of bands", len(self.bands), 1, MAX_BANDS)
        require_count("controls", self.controls, 1, MAX_CONTROLS)

    @property
    def has_default_places(self) -> bool:
        """Whether the layers, the position and `tau` all have their default values."""
        is_default = self.layers is None and self.tau is None and not self.by_layer
        return is_default and self.position == "answer"


@dataclass(frozen=True, eq=False)
class Subspace:
    """The directions of the residual stream that write one band into the number logits."""

    band: str
    tau: int
    span: Float[np.ndarray, "rank width"]
    degenerate: bool
    """Whether the span includes every direction that changes the differences between number logits.
    If so, removing it removes all other components too."""
    off_peak: Sequence[Float[np.ndarray, "rank width"]] = ()
    """The span of each off-peak control, for a set of periods. If empty, the controls are random.
    """

    @property
    def control(self) -> str:
        return OFF_PEAK if self.off_peak else RANDOM

    @property
    def rank(self) -> int:
        return len(self.span)

    def projector(self, control: int | None = None) -> Float[np.ndarray, "width width"]:
        """Return the projector that removes the subspace, or the given draw of its control."""
        if control is None:
            span = self.span
        elif self.off_peak:
            span = self.off_peak[control]
        else:
            span = random_directions(self.rank, self.span.shape[1], control)
        return projector_without(span).astype(np.float32)


@dataclass(frozen=True)
class FilterTarget:
    """The modules that a filter acts on."""

    site: str
    layers: range

    def modules(self, depth: int) -> Bool[np.ndarray, "sites layers"]:
        """Return a mask of these modules, in a model with `depth` layers."""
        sites = [self.site in (name, "both") for name in MODULE_SITES]
        return np.outer(sites, np.isin(np.arange(depth), self.layers))

    def hooks(self, hook: Hook) -> dict[Site, Hook]:
        """Return a mapping that applies the hook to each of these modules."""
        names = [site for name, site in MODULE_SITES.items() if self.site in (name, "both")]
        return {Site(name, layer): hook for name in names for layer in self.layers}


def choose_subspaces(
    model: Model, settings: FilterSettings, unembedding: str, basis_name: str
) -> list[Subspace]:
    """Return the subspace of each distinct band in the settings, with its controls."""
    matrix = model.unembedding(unembedding)
    basis = basis_for(len(matrix), basis_name)
    tau = high_band_start(basis.size) if settings.tau is None else settings.tau
    require_count("tau", tau, 1, basis.size // 2)
    bands = dict.fromkeys(parse_band(str(text), basis.size, tau) for text in settings.bands)
    readable_rank = len(directions(matrix, basis.components[1:], basis))
    subspaces = []
    for band in bands:
        span = directions(matrix, band.removed, basis)
        is_degenerate = len(span) >= readable_rank
        has_off_peak = band.is_set_of_periods and len(span) and not is_degenerate
        draws = settings.controls if has_off_peak else 0
        off_peak = _off_peak_spans(matrix, basis, band, tau, len(span), draws)
        subspaces.append(Subspace(band.name, int(tau), span, is_degenerate, off_peak))
    return subspaces


def _off_peak_spans(
    unembedding: Float[np.ndarray, "numbers width"],
    basis: Basis,
    band: Band,
    tau: int,
    rank: int,
    draws: int,
) -> list[Float[np.ndarray, "rank width"]]:
    """Return the span of each off-peak control, or [] if they cannot reach this rank.

    Any direction that the unembedding reads matters more than a random one. So a random control
    would make every set of periods look like a feature.
    """
    if not draws:
        return []
    magnitudes = np.linalg.norm(basis.coefficients(unembedding), axis=(0, 2))
    spans = []
    for seed in range(draws):
        components = off_peak_components(band, magnitudes, tau, seed)
        if not components or len(span := directions(unembedding, components, basis, rank)) < rank:
            return []
        spans.append(span)
    return spans


def choose_targets(model: Model, settings: FilterSettings) -> list[FilterTarget]:
    """Return the sets of modules to filter: one per site, or with `by_layer` per site and layer."""
    layers = _layer_range(settings.layers, model)
    ranges = [range(layer, layer + 1) for layer in layers] if settings.by_layer else [layers]
    return [
        FilterTarget(site, layer_range)
        for site in dict.fromkeys(settings.sites)
        for layer_range in ranges
    ]


def _layer_range(requested: Layers, model: Model) -> range:
    depth = model.config.layers
    if requested is None:
        return range(depth)
    ends = [depth, 0]
    if isinstance(requested, range) and requested and requested.step == 1:
        ends = [requested[0], requested[-1]]
    elif match := re.fullmatch(r"\s*(-?\d{1,9})\s*(?:-\s*(-?\d{1,9})\s*)?", str(requested)):
        ends = [int(match[1]), int(match[2] or match[1])]
    first, last = (end + depth if end < 0 else end for end in ends)
    if not (layers := range(first, last + 1)) or first < 0 or last >= depth:
        raise Unanalysable(
            f"{model.name} has layers 0..{depth - 1}; got {requested!r:.80}. Give one layer, or "
            f"the first and the last, as in 0-{depth - 1}. A negative layer counts from the last."
        )
    return layers
