"""Which subspaces does an ablation remove, and from which modules?"""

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
        is_default = self.layers is None and self.tau is None and not self.by_layer
        return is_default and self.position == "answer"


@dataclass(frozen=True, eq=False)
class Subspace:
    band: str
    tau: int
    span: Float[np.ndarray, "rank width"]
    degenerate: bool
    """It holds all that can move the number logits apart, so the other components go too."""
    off_peak: Sequence[Float[np.ndarray, "rank width"]] = ()
    """For a set of periods, each control's span. Without these, the controls are random."""

    @property
    def control(self) -> str:
        return OFF_PEAK if self.off_peak else RANDOM

    @property
    def rank(self) -> int:
        return len(self.span)

    def projector(self, control: int | None = None) -> Float[np.ndarray, "width width"]:
        """Return the projector that removes the subspace, or that draw of its control."""
        if control is None:
            span = self.span
        elif self.off_peak:
            span = self.off_peak[control]
        else:
            span = random_directions(self.rank, self.span.shape[1], control)
        return projector_without(span).astype(np.float32)


@dataclass(frozen=True)
class Place:
    """The modules that a filter acts on."""

    site: str
    layers: range

    def modules(self, depth: int) -> Bool[np.ndarray, "sites layers"]:
        sites = [self.site in (name, "both") for name in MODULE_SITES]
        return np.outer(sites, np.isin(np.arange(depth), self.layers))

    def hooks(self, hook: Hook) -> dict[Site, Hook]:
        """Return the hook at each of these modules."""
        names = [site for name, site in MODULE_SITES.items() if self.site in (name, "both")]
        return {Site(name, layer): hook for name in names for layer in self.layers}


def choose_subspaces(
    model: Model, settings: FilterSettings, unembedding: str, basis_name: str
) -> list[Subspace]:
    matrix = model.unembedding(unembedding)
    basis = basis_for(len(matrix), basis_name)
    tau = high_band_start(basis.size) if settings.tau is None else settings.tau
    require_count("tau", tau, 1, basis.size // 2)
    bands = dict.fromkeys(parse_band(str(text), basis.size, tau) for text in settings.bands)
    readable = len(directions(matrix, basis.components[1:], basis))
    subspaces = []
    for band in bands:
        span = directions(matrix, band.removed, basis)
        is_degenerate = len(span) >= readable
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
    """Return the spans of other components, or none if the unembedding has too few of that rank.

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


def choose_places(model: Model, settings: FilterSettings) -> list[Place]:
    layers = _layer_range(settings.layers, model)
    ranges = [range(layer, layer + 1) for layer in layers] if settings.by_layer else [layers]
    return [Place(site, each) for site in dict.fromkeys(settings.sites) for each in ranges]


def _layer_range(given: Layers, model: Model) -> range:
    depth = model.config.layers
    if given is None:
        return range(depth)
    ends = [depth, 0]
    if isinstance(given, range) and given and given.step == 1:
        ends = [given[0], given[-1]]
    elif found := re.fullmatch(r"\s*(-?\d{1,9})\s*(?:-\s*(-?\d{1,9})\s*)?", str(given)):
        ends = [int(found[1]), int(found[2] or found[1])]
    first, last = (end + depth * (end < 0) for end in ends)
    if not (layers := range(first, last + 1)) or first < 0 or last >= depth:
        raise Unanalysable(
            f"{model.name} has layers 0..{depth - 1}; got {given!r:.80}. Give one layer, or the "
            f"first and the last, as in 0-{depth - 1}. A negative layer counts from the last."
        )
    return layers
