"""Says in a sentence what a figure shows for one arm.

The functions that describe an arm return the words that follow its name, as plain text.
"""

from collections.abc import Iterable

from jaxfourier.analyses.causal.ablation_rows import Ablation, ArmRow
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra
from jaxfourier.analyses.spectral.module_spectra import ModuleSpectra
from jaxfourier.fourier.bands import KEEP
from jaxfourier.report.data.ablation_summary import (
    LAST_DIGIT_BAND,
    MainFilter,
    is_informative,
)
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.claims.addition import MIN_ACCURACY_LOST
from jaxfourier.studies.contrasts import contrast
from jaxfourier.studies.pooling import ArmAnalysis
from jaxfourier.studies.revisions import EMBEDDING_SITE, Revisions
from jaxfourier.studies.wording import in_seeds, joined

_LAST_DIGIT_PERIODS = {2, 2.5, 3.33, 5, 10}
_SITE_NAMES = {
    "attn": "attention",
    "mlp": "the MLPs",
    "both": "attention and the MLPs",
    EMBEDDING_SITE: "the embedding",
}
_BAND_NAMES = {
    LAST_DIGIT_BAND: "the last-digit periods",
    "low": "the low band",
    "high": "the high band",
}


def training(arm: ArmResults) -> str:
    """Say whether and when the arm reaches 99% validation accuracy."""
    outcome = contrast(arm, None)
    if not (seeds := len(outcome.seeds)):
        return "has no finished seed."
    end = f"It ends at {arm.val_accuracy.mean:.2%}."
    if not outcome.reached_99:
        return f"never reaches 99% validation accuracy. {end}"
    steps = outcome.steps_to_99.mean
    if seeds == 1:
        return f"reaches 99% validation accuracy after {steps:,.0f} steps. {end}"
    when = "" if steps is None else f", after {steps:,.0f} steps on average"
    return f"reaches 99% validation accuracy {in_seeds(outcome.reached_99, seeds)}{when}. {end}"


def embedding(arm: ArmAnalysis) -> str:
    """Name the outliers of the arm's embedding, for each form of the tokens if they differ."""
    spectra = arm[EmbeddingSpectra]
    bare, spaced = spectra.bare.outlier_periods, (spectra.spaced or spectra.bare).outlier_periods
    if bare & spaced >= _LAST_DIGIT_PERIODS and not spectra.bare.tokens:
        others = (bare | spaced) - _LAST_DIGIT_PERIODS
        also = f" It also has {_outliers(others)}." if others else ""
        return f"has outliers at all five last-digit periods: 2, 2.5, 3.33, 5 and 10.{also}"
    if bare == spaced:
        return f"has {_outliers(bare)}."
    return (
        f"has {_outliers(bare)} in its bare tokens, and {_outliers(spaced)} in its spaced tokens."
    )


def modules(arm: ArmAnalysis) -> str:
    """Name the periods that stand out in what attention and the MLPs write."""
    features = [peak for peak in arm[ModuleSpectra].peaks if peak.stands_out]
    attention, mlp = (
        _periods(peak.period for peak in features if peak.site == site) for site in ("attn", "mlp")
    )
    return f"writes {mlp} in its MLPs, and {attention} in its attention."


def ablation(arm: ArmAnalysis, main: MainFilter) -> str:
    """Say whether the arm needs what its main filter removes."""
    row = main.row
    removed = band_name(row.band)
    if arm.scores and arm.scores.seeds_unable == arm.scores.seeds:
        return f"cannot do the task, so this does not show whether the task needs {removed}."
    if row.degenerate:
        return f"cannot be tested, because removing {removed} would remove every other period too."
    if not row.rank.mean:
        return f"cannot be tested, because removing {removed} removes nothing."
    if not is_informative(row, main.unfiltered):
        return (
            f"shows no particular need for {removed}, because the control also destroys more than "
            "half of its accuracy."
        )
    seeds = len(main.seeds)
    needing = sum(
        lost >= MIN_ACCURACY_LOST and lost > (seed.control_spread or 0)
        for seed in main.seeds
        if (lost := seed.accuracy_lost) is not None
    )
    verdict = "needs" if needing > seeds / 2 else "shows no clear need for"
    points = 100 * (row.accuracy_lost.mean or 0)
    direction = "above" if points < 0 else "below"
    agreement = f" The gap is clear {in_seeds(needing, seeds)}." if seeds > 1 else ""
    return (
        f"{verdict} {removed}. The filter leaves the accuracy {abs(points):.1f} percentage points "
        f"{direction} the control's.{agreement}"
    )


def filter_name(arm: ArmAnalysis, row: ArmRow) -> str:
    """Return what a filter removes and from where, with any setting that is not the default."""
    name = f"{band_name(row.band)} from {_SITE_NAMES[row.site]}"
    if arm.first.method["default_filters"]:
        return name
    first, last = row.first_layer, row.last_layer
    name += f" in layer {first}" if first == last else f" in layers {first} to {last}"
    has_taus = len({other.tau for other in arm[Ablation][1:]}) > 1
    return f"{name}, with τ = {row.tau}" if has_taus else name


def band_name(band: str) -> str:
    """Return a band, such as "modular" or "keep:10,5", in words."""
    if band.startswith(KEEP):
        return f"the periods outside {band_name(band.removeprefix(KEEP))}"
    return _BAND_NAMES.get(band) or _named_periods(band.split(","))


def revisions(found: Revisions) -> str:
    """Return whole sentences that say from which revision each period stands out, by site."""
    sentences = []
    for site in dict.fromkeys(feature.site for feature in found.features):
        periods_by_onset: dict[str, list[float]] = {}
        for feature in found.features:
            if feature.site == site and feature.onset:
                periods_by_onset.setdefault(feature.onset, []).append(feature.period)
        onsets = [
            f"{_periods(periods_by_onset[name])} from {name} on"
            for name in found.revisions
            if name in periods_by_onset
        ]
        place = _SITE_NAMES[site]
        sentences.append(
            f"In {place}, these stand out: {'; '.join(onsets)}."
            if onsets
            else f"In {place}, no period stands out at the last revision."
        )
    return " ".join(sentences)


def _outliers(periods: set[float]) -> str:
    if not periods:
        return "no outlier"
    return f"{'outliers' if len(periods) > 1 else 'an outlier'} at {_periods(periods)}"


def _periods(periods: Iterable[float]) -> str:
    return _named_periods([f"{period:.3g}" for period in sorted(periods)])


def _named_periods(names: list[str]) -> str:
    return f"period{'s' if len(names) > 1 else ''} {joined(names)}" if names else "no such period"
