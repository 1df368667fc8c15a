"""Finds when the periods of the last digit appear in pre-training, from revisions of a model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, Spectrum
from jaxfourier.analyses.spectral.module_spectra import ModuleSpectra, stands_out
from jaxfourier.errors import InputError, listed
from jaxfourier.fourier.basis import Basis
from jaxfourier.fourier.moments import over_layers, share
from jaxfourier.models.context import MODULE_SITES

EMBEDDING_SITE = "embedding"
MAX_REVISIONS = 200
_STEP_PATTERN = re.compile(r"(.*?(?:step|checkpoint|ckpt|iter)s?[-_=]?|(?=[0-9]+$))([0-9]+)")
_HARMONICS = range(1, 6)  # Harmonic h has period 10 / h.

RevisionChoice = str | Sequence[str] | None


class Revision(NamedTuple):
    """The spectra and the accuracy of one revision of a model."""

    name: str
    embedding: EmbeddingSpectra | None
    modules: ModuleSpectra | None = None
    accuracy: float | None = None

    @classmethod
    def of(cls, name: str, run: RunAnalysis) -> "Revision":
        accuracy = run.scores.accuracy if run.scores else None
        return cls(name, run.find(EmbeddingSpectra), run.find(ModuleSpectra), accuracy)


@dataclass(frozen=True)
class Feature:
    """The strength of one period at one site. The lists have an entry for each revision."""

    site: str
    period: float
    strength: list[float]
    """The magnitude, divided by the high band's median (embedding) or the baseline (module)."""
    stands_out: list[bool]
    onset: str | None
    """The first revision from which the period always stands out, or None if there is none."""


@dataclass(frozen=True)
class Revisions:
    """The accuracy and the Fourier features of a model over its revisions."""

    revisions: list[str]
    steps: list[int] | None
    """The training step of each revision, or None unless every name contains one."""
    accuracy: list[float | None]
    features: list[Feature]


def revisions_in(choice: RevisionChoice) -> list[str]:
    """Return the distinct revision names, sorted by step if every name contains one.

    Otherwise, the names stay in the order in which they were given.
    """
    entries = [] if choice is None else listed(choice)
    names = [name.strip() for entry in entries for name in str(entry).split(",") if name.strip()]
    if len(names := list(dict.fromkeys(names))) > MAX_REVISIONS:
        raise InputError(f"There are {len(names):,} revisions; the limit is {MAX_REVISIONS}.")
    steps = _parse_steps(names)
    return [name for _, name in sorted(zip(steps, names, strict=True))] if steps else names


def over_revisions(revisions: Sequence[Revision]) -> Revisions:
    """Follow each period and site that was measured in all of the revisions."""
    names = [revision.name for revision in revisions]
    measures = [dict(_measures(revision)) for revision in revisions]
    features = []
    for site, period in measures[0]:
        if not all((site, period) in measured for measured in measures):
            continue
        history = [measured[site, period] for measured in measures]
        verdicts = [verdict for _, verdict in history]
        # The cumulative product counts the True values at the end of the list.
        onset_index = len(names) - int(np.cumprod(verdicts[::-1]).sum())
        features.append(
            Feature(
                site=site,
                period=period,
                strength=[strength for strength, _ in history],
                stands_out=verdicts,
                onset=names[onset_index] if onset_index < len(names) else None,
            )
        )
    return Revisions(
        names, _parse_steps(names), [revision.accuracy for revision in revisions], features
    )


def _parse_steps(names: Sequence[str]) -> list[int] | None:
    """Return the training step in each name, or None if the steps cannot order the names.

    Examples are step1000, stage1-step1000-tokens3B and checkpoint-1000. A commit hash has no step.
    """
    matches = [match for name in names if (match := _STEP_PATTERN.match(name))]
    # Steps start again in a later stage, which has another prefix.
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return None
    steps = [int(match[2]) for match in matches]
    return steps if len(set(steps)) == len(steps) else None


def _measures(revision: Revision) -> Iterator[tuple[tuple[str, float], tuple[float, bool]]]:
    """Yield `((site, period), (strength, stands_out))` for each period of the last digit."""
    if revision.embedding:
        spectrum = revision.embedding.bare
        for period, k in _followed_components(spectrum.basis):
            yield (EMBEDDING_SITE, period), _measure_embedding(spectrum, k)
    if revision.modules is None:
        return
    pooled = over_layers(revision.modules)
    strength = share(pooled.magnitude, pooled.baseline)
    for row, site in enumerate(MODULE_SITES):
        for period, k in _followed_components(revision.modules.basis):
            ratio = float(strength[row, k])
            yield (site, period), (ratio, stands_out(ratio, pooled.explained[row, k]))


def _followed_components(basis: Basis) -> list[tuple[float, int]]:
    """Return the period and the k of each last-digit component, or of the classes' longest ones."""
    if basis.is_over_classes:
        return [(basis.size / k, k) for k in _HARMONICS if k <= basis.size // 2]
    return [(10 / harmonic, basis.size // 10 * harmonic) for harmonic in _HARMONICS]


def _measure_embedding(spectrum: Spectrum, k: int) -> tuple[float, bool]:
    median = spectrum.high_band_median
    is_outlier = any(
        peak.is_outlier and peak.period == spectrum.size / k for peak in spectrum.outliers
    )
    return spectrum.magnitudes[k] / median if median else 0.0, is_outlier
