"""Removes a band of Fourier components from the modules' outputs, and scores the answers."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors, ErrorObserver
from jaxfourier.analyses.causal import filters
from jaxfourier.analyses.causal.filters import FILTER_SITES, FilterSettings, FilterTarget, Subspace
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import Labels, labels_of, require_finite
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result, frame_of
from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.devices import to_host
from jaxfourier.fourier.projection import ProjectionFilter
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches, default_batch_size
from jaxfourier.inference.decoding import Completion, Prefill, SiteHooks
from jaxfourier.inference.forward import Start, start_at
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES

UNFILTERED = "none"
_CAPTURED = (*MODULE_SITES.values(), "resid")
_MAX_COPIES = 8
_CACHED_COVARIANCES = len(FILTER_SITES)


@dataclass(frozen=True)
class AblationRow:
    """The scores of one model with one band removed from one set of modules.

    The unfiltered row has no layers and no control. A degenerate row has no scores.
    """

    site: str = UNFILTERED
    """The filtered modules: "attn", "mlp" or "both". It is "none" in the unfiltered row."""
    band: str = UNFILTERED
    """The name of the band. It is "none" in the unfiltered row."""
    first_layer: int | None = None
    """The first filtered layer."""
    last_layer: int | None = None
    """The last filtered layer, inclusive."""
    tau: int | None = None
    """The first component of the high band."""
    rank: int = 0
    """The dimension of the removed subspace."""
    degenerate: bool = False
    """Whether removing this subspace would remove all other components too."""
    loss: float | None = None
    """The loss with the band removed."""
    accuracy: float | None = None
    """The accuracy with the band removed."""
    control_loss: float | None = None
    """The mean loss over the draws of the control, which removes another subspace of this rank."""
    control_accuracy: float | None = None
    """The mean accuracy over the draws of the control."""
    variance_removed: float | None = None
    """The subspace's share of the unfiltered modules' variance at the answer position."""
    control_variance_removed: float | None = None
    """The same share for the control, as the mean over its draws."""
    errors: AnswerErrors | None = None
    """The sizes of the errors with the band removed."""
    control: str | None = None
    """The kind of control: "off-peak" for other Fourier components, "shuffled" for the same
    periods of the classes in another order, or "random" for a random subspace."""
    control_spread: float | None = None
    """The standard deviation of the control's accuracy over its draws."""


@dataclass(frozen=True)
class ArmRow:
    """An `AblationRow` summarised over the seeds of an arm.

    The fields mean the same as there. The scores leave out the seeds in which the row is
    degenerate.
    """

    site: str
    band: str
    first_layer: int | None
    last_layer: int | None
    rank: Spread
    degenerate: bool
    """Whether the row is degenerate in every seed."""
    seeds: int
    """The number of seeds in which the row is not degenerate."""
    loss: Spread
    accuracy: Spread
    control_loss: Spread
    control_accuracy: Spread
    variance_removed: Spread
    control_variance_removed: Spread
    errors: AnswerErrors | None
    """The errors of those seeds, counted together."""
    control: str | None
    """The kind of control, or "mixed" if the seeds have different kinds."""
    control_spread: Spread


class Ablation(Result[list[ArmRow]]):
    """The ablation table of one model."""

    AVERAGED = ()

    rows: list[AblationRow]
    """The unfiltered row, followed by a row for each band and each set of modules."""

    def to_frame(self) -> pd.DataFrame:
        return frame_of([vars(row) | {"errors": None} for row in self.rows]).drop(columns="errors")

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> list[ArmRow]:
        return [_pool_rows(name, rows) for rows in zip(*(seed.rows for seed in seeds), strict=True)]


def _pool_rows(name: str, rows: Sequence[AblationRow]) -> ArmRow:
    first = rows[0]
    errors = [row.errors for row in rows if row.errors]
    names = (field.name for field in fields(ArmRow) if field.type is Spread)
    scores: Any = {key: spread([getattr(row, key) for row in rows]) for key in names}
    pooled = AnswerErrors.pool(name, errors) if errors else None
    kinds = {row.control for row in rows if row.control}
    scores["control"] = "mixed" if len(kinds) > 1 else min(kinds, default=None)
    return ArmRow(
        site=first.site,
        band=first.band,
        first_layer=first.first_layer,
        last_layer=first.last_layer,
        degenerate=not errors,
        seeds=len(errors),
        errors=pooled,
        **scores,
    )


class _Trial:
    """Projectors for one set of modules that share a pass. Each filters its own copy of a batch."""

    def __init__(
        self, projectors: Float[Array, "copies width width"], modules: FilterTarget, scale: str
    ) -> None:
        self.projectors = projectors
        self.first_layer = modules.layers[0]
        self.hooks = modules.hooks(partial(_filter_each_copy, ProjectionFilter(projectors)))
        self.errors = [ErrorObserver(scale) for _ in range(len(projectors))]

    def add(self, completion: Completion, labels: Labels) -> None:
        for observer, copy in zip(self.errors, completion.by_copy(len(self.errors)), strict=True):
            observer.add(copy, labels)


def ablation_table(
    model: Model, eval_set: EvalSet, settings: FilterSettings, unembedding: str, basis: str
) -> Ablation:
    """Score the model unfiltered, and with each band and its controls removed."""
    targets = filters.choose_targets(model, settings)
    subspaces = filters.choose_subspaces(model, settings, unembedding, basis)
    depth, scale = model.config.layers, eval_set.answer_format.scale
    everywhere = settings.position == "all"
    # A band (None) and its controls share passes, unless each needs a prefill of its own.
    draws = [None, *range(settings.controls)]
    passes = len(draws) if everywhere else math.ceil(len(draws) / _MAX_COPIES)
    trials: dict[tuple[Subspace, FilterTarget], list[_Trial]] = {}
    for subspace in subspaces:
        if not subspace.degenerate:
            projectors = np.stack(list(map(subspace.projector, draws)))
            stacks = model.replicate(np.array_split(projectors, passes))
            for target in targets:
                trials[subspace, target] = [_Trial(stack, target, scale) for stack in stacks]

    filtered = [trial for row in trials.values() for trial in row]
    unfiltered, covariance = _run_trials(model, eval_set, filtered, everywhere)
    covariance_of = lru_cache(_CACHED_COVARIANCES)(
        lambda target: covariance.summed(target.modules(depth))
    )

    rows = [_with_errors(AblationRow(), unfiltered)]
    for subspace in subspaces:
        for target in targets:
            row = AblationRow(
                site=target.site,
                band=subspace.band,
                first_layer=target.layers[0],
                last_layer=target.layers[-1],
                tau=subspace.tau,
                rank=subspace.rank,
            )
            if subspace.degenerate:
                rows.append(replace(row, degenerate=True))
            else:
                row = replace(row, control=subspace.control)
                rows.append(
                    _with_trial_scores(row, trials[subspace, target], covariance_of(target))
                )
    return Ablation(rows)


class _Covariance:
    """Accumulates the covariance of each module's unfiltered output at the answer position."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._origins: list[Array] = []
        self._sums: list[tuple[Array | np.ndarray, Array | np.ndarray]] = []
        self._count = 0

    def add(self, completion: Completion, labels: Labels) -> None:
        states = [
            state for site in completion.module_states(self._model.config.layers) for state in site
        ]
        if not self._count:
            # Subtract a typical state, or a large mean would swamp the variance in float32.
            self._origins = [state[0] for state in states]
            width = states[0].shape[-1]
            zeros = np.zeros(width, np.float32), np.zeros((width, width), np.float32)
            self._sums = [self._model.replicate(zeros)] * len(states)
        for module, state in enumerate(states):
            self._sums[module] = _add_moments(
                *self._sums[module], state, self._origins[module], labels.counted
            )
        self._count += int(labels.counted.sum())

    def summed(self, modules: Bool[np.ndarray, "sites layers"]) -> Float[np.ndarray, "width width"]:
        """Return the sum of the covariance matrices of these modules."""
        total = np.zeros(self._sums[0][1].shape)
        for module in np.flatnonzero(modules):
            mean, square = (
                to_host(moment).astype(np.float64) / self._count for moment in self._sums[module]
            )
            total += square - np.outer(mean, mean)
        return total


def _run_trials(
    model: Model, eval_set: EvalSet, trials: list[_Trial], everywhere: bool
) -> tuple[AnswerErrors, _Covariance]:
    """Score the trials, and return the errors and the covariance of the unfiltered pass."""
    unfiltered = ErrorObserver(eval_set.answer_format.scale)
    covariance = _Covariance(model)
    passes = 1 + sum(len(trial.errors) for trial in trials)
    progress = Progress(f"Ablating {model.name}", len(eval_set.examples) * passes)
    prompts = eval_set.examples.prompts
    batch_size = default_batch_size(model.config, prompts.shape[1])
    if eval_set.head == "vocabulary":  # Logits over the whole vocabulary take most of the memory.
        batch_size = math.ceil(batch_size / max((len(trial.errors) for trial in trials), default=1))
    all_batches = list(batches(model, prompts, "prefill", batch_size))

    def prefill_batches(hooks: SiteHooks | None) -> Iterator[tuple[Prefill, Labels]]:
        preamble = decoding.read_preamble(model, eval_set.preamble, hooks)
        for batch in all_batches:
            prefilled = decoding.prefill(model, batch, hooks, preamble)
            yield prefilled, labels_of(batch, eval_set)

    def score(trial: _Trial, prefilled: Prefill, labels: Labels, start: Start | None) -> None:
        filtered = decoding.complete(
            model,
            prefilled,
            eval_set.head,
            hooks=trial.hooks,
            start=start,
            copies=len(trial.errors),
        )
        trial.add(filtered, labels)
        progress.advance(len(labels.indices) * len(trial.errors))

    for prefilled, labels in prefill_batches(None):
        completion = decoding.complete(model, prefilled, eval_set.head, _CAPTURED)
        require_finite(model, completion)
        covariance.add(completion, labels)
        unfiltered.add(completion, labels)
        progress.advance(len(labels.indices))
        if not everywhere:
            # Filters at the answer position do not affect earlier tokens, so reuse this prefill.
            for trial in trials:
                score(trial, prefilled, labels, start_at(trial.first_layer, completion.states))
    if everywhere:
        for trial in trials:
            for prefilled, labels in prefill_batches(trial.hooks):
                score(trial, prefilled, labels, None)
    return unfiltered.result(), covariance


def _with_errors(row: AblationRow, errors: AnswerErrors) -> AblationRow:
    return replace(row, loss=errors.loss, accuracy=errors.accuracy, errors=errors)


def _with_trial_scores(
    row: AblationRow, trials: Sequence[_Trial], covariance: Float[np.ndarray, "width width"]
) -> AblationRow:
    """Fill in the row's scores. The first projector is the band's, and the others are controls."""
    errors, *controls = (observer.result() for trial in trials for observer in trial.errors)
    accuracy = spread([control.accuracy for control in controls])
    row = replace(
        _with_errors(row, errors),
        control_loss=statistics.fmean(control.loss for control in controls),
        control_accuracy=accuracy.mean,
        control_spread=accuracy.deviation,
    )
    if (variance := np.trace(covariance)) <= 0:
        return row
    projectors = (matrix for trial in trials for matrix in np.asarray(trial.projectors))
    remaining = [np.vdot(projector, covariance) / variance for projector in projectors]
    removed, *by_controls = (1 - np.clip(remaining, 0, 1)).tolist()
    return replace(
        row, variance_removed=removed, control_variance_removed=statistics.fmean(by_controls)
    )


@jax.jit
def _filter_each_copy(filters: ProjectionFilter, states: Array) -> Array:
    """Apply each filter to its own copy of the states. A prompt's copies are adjacent rows."""
    by_copy = states.reshape(-1, len(filters.projector), states.shape[-1])
    filtered = jax.vmap(ProjectionFilter.__call__, in_axes=(0, 1), out_axes=1)(filters, by_copy)
    return filtered.reshape(states.shape)


@jax.jit
def _add_moments(
    total: Float[Array, " width"],
    square: Float[Array, "width width"],
    state: Float[Array, "prompts width"],
    origin: Float[Array, " width"],
    counted: Bool[Array, " prompts"],
) -> tuple[Float[Array, " width"], Float[Array, "width width"]]:
    shifted = (state - origin) * counted[:, None]
    return total + shifted.sum(axis=0), square + jnp.matmul(shifted.T, shifted, precision="highest")
