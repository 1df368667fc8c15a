"""What do the seeds of each arm show together?"""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxfourier.analyses.ablation import AblationRow
from jaxfourier.analyses.answer_errors import AnswerErrors, pool_errors
from jaxfourier.analyses.embedding_spectra import mean_spectra
from jaxfourier.analyses.findings import ABLATION, RunFindings
from jaxfourier.analyses.module_spectra import MEASURES
from jaxfourier.analyses.peaks import Peak, find_peaks, strongest_heads
from jaxfourier.analyses.seed_statistics import Spread, Spreads, spread, spreads
from jaxfourier.fourier.moments import Spectra, over_layers

logger = logging.getLogger(__name__)

_SCORES = ("loss", "accuracy", "accuracy_mod_2", "accuracy_mod_5", "accuracy_mod_10")
# Heads and clusters are numbered at random, so only what they have in common is averaged.
_AVERAGED = {
    "errors": _SCORES,
    "lens": ("exact", "within_2", "within_10"),
    "spectra": MEASURES,
    "probes": ("kappa",),
    "patching": ("rise", "whole_rise"),
    "helix": ("explained", "full", "helix", "pca"),
    "steering": ("predicted", "other"),
    "prompt": ("logits", "magnitude"),
    "clusters": ("size_agreement", "digit_agreement"),
}


@dataclass(frozen=True)
class ArmRow:
    """An ablation row over seeds. Its scores leave out the seeds in which it is degenerate."""

    site: str
    band: str
    first_layer: int | None
    last_layer: int | None
    rank: Spread
    degenerate: bool
    seeds: int
    loss: Spread
    accuracy: Spread
    control_loss: Spread
    control_accuracy: Spread
    variance_removed: Spread
    control_variance_removed: Spread
    errors: AnswerErrors | None


@dataclass(frozen=True)
class ArmFindings:
    """A Hugging Face model stands as an arm of one run."""

    name: str
    runs: list[RunFindings]
    compared: list[RunFindings]
    """The runs at the latest step, or stopped early. One that lags or failed would skew a mean."""
    spreads: dict[str, Spreads]
    pooled: dict[str, Any]
    """Figures over seeds that are no plain mean, by the analysis's name."""

    @property
    def first(self) -> RunFindings:
        return self.compared[0]


@dataclass(frozen=True)
class PooledSpectra:
    over_layers: Spreads
    peaks: list[Peak]


def by_arm(runs: Iterable[RunFindings]) -> list[ArmFindings]:
    groups = itertools.groupby(runs, lambda run: run.arm or run.name)
    return [_together(name, list(group)) for name, group in groups]


def _together(name: str, runs: list[RunFindings]) -> ArmFindings:
    sound = [run for run in runs if run.status != "failed"] or runs
    latest = max(run.step or 0 for run in sound)
    compared = [run for run in sound if (run.step or 0) == latest or run.stopped_early]
    names = {run.name for run in compared}
    if behind := [run.name for run in runs if run.name not in names]:
        logger.warning(
            "Behind the other seeds or failed, so left out of the means: %s.", ", ".join(behind)
        )
    seeds = {
        analysis: [run.results[analysis] for run in compared if analysis in run.results]
        for analysis in compared[0].results
    }
    pools: dict[str, Any] = {
        "embeddings": lambda each: mean_spectra(name, each),
        "errors": pool_errors,
        "spectra": _pool_spectra,
        "heads": lambda each: {"strongest": strongest_heads(each[0])},
        ABLATION: lambda tables: [_pool_rows(rows) for rows in zip(*tables, strict=True)],
    }
    return ArmFindings(
        name,
        runs,
        compared,
        spreads={at: spreads(seeds[at], fields) for at, fields in _AVERAGED.items() if at in seeds},
        pooled={at: pool(seeds[at]) for at, pool in pools.items() if at in seeds},
    )


def _pool_spectra(seeds: Sequence[Spectra]) -> PooledSpectra:
    return PooledSpectra(spreads(list(map(over_layers, seeds)), MEASURES), find_peaks(seeds))


def _pool_rows(rows: Sequence[AblationRow]) -> ArmRow:
    def over_seeds(field: str) -> Spread:
        return spread([getattr(row, field) for row in rows])

    errors = [row.errors for row in rows if row.errors]
    return ArmRow(
        site=rows[0].site,
        band=rows[0].band,
        first_layer=rows[0].first_layer,
        last_layer=rows[0].last_layer,
        rank=over_seeds("rank"),
        degenerate=not errors,
        seeds=len(errors),
        loss=over_seeds("loss"),
        accuracy=over_seeds("accuracy"),
        control_loss=over_seeds("control_loss"),
        control_accuracy=over_seeds("control_accuracy"),
        variance_removed=over_seeds("variance_removed"),
        control_variance_removed=over_seeds("control_variance_removed"),
        errors=pool_errors(errors) if errors else None,
    )
