"""When in pre-training do the last digit's periods appear? From several revisions of one model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, Spectrum
from jaxfourier.analyses.spectral.module_spectra import ModuleSpectra, stands_out
from jaxfourier.errors import InputError, listed
from jaxfourier.fourier.moments import over_layers, share
from jaxfourier.models.context import MODULE_SITES

EMBEDDING_SITE = "embedding"
MAX_REVISIONS = 200
_STEP = re.compile(r"(.*?(?:step|checkpoint|ckpt|iter)s?[-_=]?|(?=[0-9]+$))([0-9]+)")
_TURNS_IN_TEN = range(1, 6)

RevisionChoice = str | Sequence[str] | None


class Revision(NamedTuple):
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
    """One period at one site. The lists have an entry for each revision."""

    site: str
    period: float
    strength: list[float]
    """An embedding's magnitude over its high band's median, and a module's over its baseline."""
    stands_out: list[bool]
    onset: str | None
    """The first revision from which it stands out in all."""


@dataclass(frozen=True)
class Revisions:
    revisions: list[str]
    steps: list[int] | None
    """If every name holds one."""
    accuracy: list[float | None]
    features: list[Feature]


def revisions_in(choice: RevisionChoice) -> list[str]:
    """By their steps if each names one, and else as given."""
    given = [] if choice is None else listed(choice)
    names = [name.strip() for each in given for name in str(each).split(",") if name.strip()]
    if len(names := list(dict.fromkeys(names))) > MAX_REVISIONS:
        raise InputError(f"There are {len(names):,} revisions; the limit is {MAX_REVISIONS}.")
    steps = _steps(names)
    return [name for _, name in sorted(zip(steps, names, strict=True))] if steps else names


def over_revisions(revisions: Sequence[Revision]) -> Revisions:
    names, features = [revision.name for revision in revisions], []
    measures = [dict(_measures(revision)) for revision in revisions]
    for key in (key for key in measures[0] if all(key in each for each in measures)):
        strength, verdicts = map(list, zip(*(each[key] for each in measures), strict=True))
        first = len(names) - int(np.cumprod(verdicts[::-1]).sum())
        features.append(Feature(*key, strength, verdicts, [*names, None][first]))
    return Revisions(names, _steps(names), [each.accuracy for each in revisions], features)


def _steps(names: Sequence[str]) -> list[int] | None:
    """As in step1000, stage1-step1000-tokens3B and checkpoint-1000. A commit's hash has none."""
    found = [match for name in names if (match := _STEP.match(name))]
    # Steps start again in a later stage, which has another prefix.
    if len(found) < len(names) or len({match[1] for match in found}) != 1:
        return None
    steps = [int(match[2]) for match in found]
    return steps if len(set(steps)) == len(steps) else None


def _measures(revision: Revision) -> Iterator[tuple[tuple[str, float], tuple[float, bool]]]:
    for turns in _TURNS_IN_TEN if revision.embedding else ():
        assert revision.embedding
        yield (EMBEDDING_SITE, 10 / turns), _in_embedding(revision.embedding.bare, turns)
    if revision.modules is None:
        return
    pooled = over_layers(revision.modules)
    strength, size = share(pooled.magnitude, pooled.baseline), int(pooled.periods[1])
    for row, site in enumerate(MODULE_SITES):
        for turns in _TURNS_IN_TEN:
            k = size // 10 * turns
            ratio = float(strength[row, k])
            yield (site, 10 / turns), (ratio, stands_out(ratio, pooled.explained[row, k]))


def _in_embedding(spectrum: Spectrum, turns: int) -> tuple[float, bool]:
    k, median = spectrum.size // 10 * turns, spectrum.high_band_median
    is_outlier = any(it.is_outlier and it.period == spectrum.size / k for it in spectrum.outliers)
    return spectrum.magnitudes[k] / median if median else 0.0, is_outlier
