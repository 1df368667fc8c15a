"""Chooses the subspaces that an ablation removes, and the modules that it removes them from."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.errors import InputError, Unanalysable, require_choice, require_count
from jaxfourier.fourier.bands import (
    EACH,
    KEEP,
    NAMED_BANDS,
    Band,
    band_name,
    expand_each,
    off_peak_components,
    parse_band,
    period_name,
)
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.projection import directions, projector_without, random_directions
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES, Site
from jaxfourier.models.sites import Hook

FILTER_SITES = (*MODULE_SITES, "both")
_SHORT_NAMES = {site: name for name, site in MODULE_SITES.items()}
POSITIONS = ("answer", "all")
CONTROLS = 5
# Each row has a histogram of its errors, and all rows are held in memory and written as JSON.
MAX_ROWS = 50_000
MAX_CONTROLS = 20
OFF_PEAK, RANDOM, SHUFFLED = "off-peak", "random", "shuffled"
_DEFAULT_CLASS_PERIODS = 6
_SHUFFLE_ATTEMPTS = 100

Layers = str | int | range | None
WholeNumbers = int | str | Iterable[int | str]
"""One number or several. A text may hold several numbers with commas between."""


def whole_numbers(name: str, given: WholeNumbers) -> list[int]:
    """Return the distinct numbers of an option, in ascending order."""
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    entries = list(itertools.islice(values, MAX_ROWS + 1))  # A range may be too long to list.
    if not 0 < len(entries) <= MAX_ROWS:
        raise InputError(f"{name} must have 1 to {MAX_ROWS:,} values; got {given!r:.80}.")
    numbers = set()
    for entry in entries:
        for value in entry.split(",") if isinstance(entry, str) else [entry]:
            is_digits = isinstance(value, str) and re.fullmatch(r"\s*-?\d{1,18}\s*", value)
            if not is_digits and not isinstance(value, Integral):
                raise InputError(
                    f"{name} must be a whole number, or several such as 25,50; got {entry!r:.80}."
                )
            numbers.add(int(value))
    return sorted(numbers)


@dataclass(frozen=True)
class FilterSettings:
    """The user's options for an ablation. docs/analyses.md explains them."""

    bands: Sequence[str] | None = None
    """By default, the named bands, or with classes each of their longest periods."""
    sites: Sequence[str] = FILTER_SITES
    layers: Layers = None
    by_layer: bool = False
    position: str = "answer"
    tau: WholeNumbers | None = None
    """By default, the first component of the basis's high band."""
    controls: int = CONTROLS

    def __post_init__(self) -> None:
        for site in self.sites:
            require_choice("site", site, [*FILTER_SITES, *_SHORT_NAMES])
        object.__setattr__(self, "sites", [_SHORT_NAMES.get(site, site) for site in self.sites])
        require_choice("position", self.position, POSITIONS)
        require_count("The number of sites", len(self.sites), 1)
        if self.bands is not None:
            require_count("The number of bands", len(self.bands), 1, MAX_ROWS)
        if self.tau is not None:
            object.__setattr__(self, "tau", whole_numbers("tau", self.tau))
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
    span: Float[np.ndarray, "rank width"]
    degenerate: bool
    """Whether the span includes every direction that changes the differences between number logits.
    If so, removing it removes all other components too."""
    control_spans: Sequence[Float[np.ndarray, "rank width"]] = ()
    """The span of each draw of the control. If there are none, the controls are random."""
    control: str = RANDOM
    component: int | None = None
    """See `Band.component`."""

    @property
    def rank(self) -> int:
        return len(self.span)

    def projector(self, control: int | None = None) -> Float[np.ndarray, "width width"]:
        """Return the projector that removes the subspace, or the given draw of its control."""
        if control is None:
            span = self.span
        elif self.control_spans:
            span = self.control_spans[control]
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


class Filter(NamedTuple):
    """One band that is removed from one set of modules. It gives one row of the table."""

    band: str
    tau: int
    target: FilterTarget


class SubspaceBuilder:
    """Builds the subspaces of one model's bands, one at a time."""

    def __init__(self, model: Model, unembedding: str, basis_name: str, controls: int) -> None:
        self._matrix = model.unembedding(unembedding)
        self._basis = model.basis(basis_name)
        self._controls = controls
        self._readable_rank = len(directions(self._matrix, self._basis.components[1:], self._basis))

    def build(self, name: str, tau: int) -> Subspace:
        """Return the subspace of a band, with its controls."""
        matrix, basis = self._matrix, self._basis
        band = parse_band(name, basis.size, tau)
        span = directions(matrix, band.removed, basis)
        is_degenerate = len(span) >= self._readable_rank
        draws = self._controls if len(span) and not is_degenerate else 0
        if basis.is_over_classes:
            control, spans = SHUFFLED, _shuffled_spans(matrix, basis, band, span, draws)
        else:
            draws = draws if band.is_set_of_periods else 0
            control, spans = OFF_PEAK, _off_peak_spans(matrix, basis, band, tau, len(span), draws)
        control = control if spans else RANDOM
        return Subspace(band.name, span, is_degenerate, spans, control, band.component)


def choose_filters(model: Model, settings: FilterSettings, basis_name: str) -> list[Filter]:
    """Return the filters of the table in the order of its rows: by band, tau, site and layer.

    Raises:
        InputError: If a setting is invalid for this model, or the table would be too large.
    """
    targets = choose_targets(model, settings)
    basis = model.basis(basis_name)
    taus, bands = _taus(settings, basis), _band_names(settings, basis)
    require_table_size(
        1 + len(bands) * len(taus) * len(targets),
        f"for {model.name}, bands x values of tau x sets of modules is {len(bands):,} x "
        f"{len(taus):,} x {len(targets):,}",
    )
    for band in bands:  # A bad band must be refused before the rows in front of it are computed.
        parse_band(band, basis.size, taus[0])
    return list(itertools.starmap(Filter, itertools.product(bands, taus, targets)))


def require_table_size(rows: int, origin: str) -> None:
    """Refuse a table of too many rows. `origin` says how their number comes about."""
    if rows > MAX_ROWS:
        raise InputError(
            f"The table would have {rows:,} rows, and the limit is {MAX_ROWS:,}: {origin}. Ask for "
            "fewer bands, values of --tau, sites, layers, steps or runs."
        )


def choose_subspaces(
    model: Model, settings: FilterSettings, unembedding: str, basis_name: str
) -> list[Subspace]:
    """Return the subspace of each distinct band in the settings, which may not ask for a sweep."""
    basis = model.basis(basis_name)
    tau, *other_taus = _taus(settings, basis)
    has_each = any(band_name(band).removeprefix(KEEP) == EACH for band in settings.bands or ())
    if other_taus or has_each:
        raise InputError(
            f"Only `ablate` takes the band {EACH} or several values of tau. Give one band and "
            "one tau."
        )
    builder = SubspaceBuilder(model, unembedding, basis_name, settings.controls)
    return [builder.build(band, tau) for band in _band_names(settings, basis)]


def _taus(settings: FilterSettings, basis: Basis) -> list[int]:
    taus = whole_numbers(
        "tau", basis.first_high_component if settings.tau is None else settings.tau
    )
    for tau in taus:
        require_count("tau", tau, 1, basis.size // 2)
    return taus


def _band_names(settings: FilterSettings, basis: Basis) -> list[str]:
    """Return the names of the distinct bands, with "each" replaced by the periods."""
    names = list(dict.fromkeys(map(band_name, settings.bands or ())))
    if basis.is_over_classes:
        longest = range(1, min(_DEFAULT_CLASS_PERIODS, basis.size // 2) + 1)
        periods = [period_name(component, basis.size) for component in longest]
        refused = NAMED_BANDS if settings.tau is None else ("modular",)
        for band in names:
            if (name := band.removeprefix(KEEP)) in refused:
                raise InputError(
                    f"The band {name} is for the number line. These {basis.size} classes have "
                    f"periods such as {', '.join(periods)}. Name some, or give --tau to divide low "
                    "from high."
                )
        names = names or periods
    expanded = (band for name in names or NAMED_BANDS for band in expand_each(name, basis.size))
    return list(dict.fromkeys(expanded))


def _shuffled_spans(
    unembedding: Float[np.ndarray, "classes width"],
    basis: Basis,
    band: Band,
    span: Float[np.ndarray, "rank width"],
    draws: int,
) -> list[Float[np.ndarray, "rank width"]]:
    """Return the band's span for other orders of the classes, or [] if none has the same rank.

    A few classes leave no off-peak components. This control still takes as many of the directions
    that tell the classes apart.
    """
    random = np.random.RandomState(0)
    spans: list[np.ndarray] = []
    for _ in range(_SHUFFLE_ATTEMPTS * draws):
        other = directions(random.permutation(unembedding), band.removed, basis)
        # A rotated or mirrored order gives the band's own span again.
        if len(other) == len(span) and not np.isclose(np.square(other @ span.T).sum(), len(span)):
            spans.append(other)
        if len(spans) == draws:
            return spans
    return []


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
