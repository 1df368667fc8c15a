"""What happens to the answers when a band is filtered out of the modules?"""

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
from jaxfourier.analyses.causal.filters import FILTER_SITES, FilterSettings, Place, Subspace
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
_PLACES_KEPT = len(FILTER_SITES)


@dataclass(frozen=True)
class AblationRow:
    """The unfiltered row has no layers and no control, and a degenerate row has no scores."""

    site: str = UNFILTERED
    band: str = UNFILTERED
    first_layer: int | None = None
    last_layer: int | None = None
    tau: int | None = None
    rank: int = 0
    degenerate: bool = False
    loss: float | None = None
    accuracy: float | None = None
    control_loss: float | None = None
    control_accuracy: float | None = None
    variance_removed: float | None = None
    control_variance_removed: float | None = None
    errors: AnswerErrors | None = None
    control: str | None = None
    """It is "off-peak" for other components of the same rank, or "random" for a random subspace."""
    control_spread: float | None = None
    """The standard deviation of the control's accuracy over its draws."""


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
    control: str | None
    """The kind of control, or "mixed" if the seeds have different kinds."""
    control_spread: Spread


class Ablation(Result[list[ArmRow]]):
    AVERAGED = ()

    rows: list[AblationRow]
    """The unfiltered one comes first."""

    def to_frame(self) -> pd.DataFrame:
        return frame_of([vars(row) | {"errors": None} for row in self.rows]).drop(columns="errors")

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> list[ArmRow]:
        return [_pooled(name, rows) for rows in zip(*(seed.rows for seed in seeds), strict=True)]


def _pooled(name: str, rows: Sequence[AblationRow]) -> ArmRow:
    first, errors = rows[0], [row.errors for row in rows if row.errors]
    names = (field.name for field in fields(ArmRow) if field.type is Spread)
    scores: Any = {key: spread([getattr(row, key) for row in rows]) for key in names}
    place = first.site, first.band, first.first_layer, first.last_layer
    pooled = AnswerErrors.pool(name, errors) if errors else None
    kinds = {row.control for row in rows if row.control}
    scores["control"] = "mixed" if len(kinds) > 1 else min(kinds, default=None)
    return ArmRow(*place, degenerate=not errors, seeds=len(errors), errors=pooled, **scores)


class _Trial:
    """Projectors that are tried in one pass, each by itself, on one set of modules."""

    def __init__(self, projectors: Float[Array, "copies width width"], modules: Place) -> None:
        self.projectors, self.first_layer = projectors, modules.layers[0]
        self.hooks = modules.hooks(partial(_filter_each_copy, ProjectionFilter(projectors)))
        self.errors = [ErrorObserver() for _ in range(len(projectors))]

    def add(self, completion: Completion, labels: Labels) -> None:
        for errors, own in zip(self.errors, completion.by_copy(len(self.errors)), strict=True):
            errors.add(own, labels)


def ablation_table(
    model: Model, eval_set: EvalSet, settings: FilterSettings, unembedding: str, basis: str
) -> Ablation:
    places = filters.choose_places(model, settings)
    subspaces = filters.choose_subspaces(model, settings, unembedding, basis)
    depth, everywhere = model.config.layers, settings.position == "all"
    # A band and its controls share passes, unless each needs its own context.
    kinds = [None, *range(settings.controls)]
    passes = len(kinds) if everywhere else math.ceil(len(kinds) / _MAX_COPIES)
    trials: dict[tuple[Subspace, Place], list[_Trial]] = {}
    for subspace in subspaces:
        if not subspace.degenerate:
            made = np.stack(list(map(subspace.projector, kinds)))
            stacks = model.replicate(np.array_split(made, passes))
            for place in places:
                trials[subspace, place] = [_Trial(stack, place) for stack in stacks]

    filtered = [trial for row in trials.values() for trial in row]
    unfiltered, covariance = _run(model, eval_set, filtered, everywhere)
    summed = lru_cache(_PLACES_KEPT)(lambda place: covariance.summed(place.modules(depth)))

    rows = [_scored(AblationRow(), unfiltered)]
    for subspace in subspaces:
        for place in places:
            first, last = place.layers[0], place.layers[-1]
            row = AblationRow(place.site, subspace.band, first, last, subspace.tau, subspace.rank)
            if subspace.degenerate:
                rows.append(replace(row, degenerate=True))
            else:
                row = replace(row, control=subspace.control)
                rows.append(_measured(row, trials[subspace, place], summed(place)))
    return Ablation(rows)


class _Covariance:
    """Of each module's unfiltered output at the answer position, over the prompts."""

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
            # Sums about a typical state, or a large mean would swamp the variance in float32.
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
        total = np.zeros(self._sums[0][1].shape)
        for module in np.flatnonzero(modules):
            mean, square = (
                to_host(each).astype(np.float64) / self._count for each in self._sums[module]
            )
            total += square - np.outer(mean, mean)
        return total


def _run(
    model: Model, eval_set: EvalSet, trials: list[_Trial], everywhere: bool
) -> tuple[AnswerErrors, _Covariance]:
    """Scores the trials, and returns what the unfiltered pass shows."""
    unfiltered, covariance = ErrorObserver(), _Covariance(model)
    passes = 1 + sum(len(trial.errors) for trial in trials)
    progress = Progress(f"Ablating {model.name}", len(eval_set.examples) * passes)
    prompts = eval_set.examples.prompts
    most = default_batch_size(model.config, prompts.shape[1])
    if eval_set.head == "vocabulary":  # Its logits are most of a pass's memory.
        most = math.ceil(most / max((len(trial.errors) for trial in trials), default=1))
    all_batches = list(batches(model, prompts, "prefill", most))

    def read(hooks: SiteHooks | None) -> Iterator[tuple[Prefill, Labels]]:
        preamble = decoding.read_preamble(model, eval_set.preamble, hooks)
        for batch in all_batches:
            prefilled = decoding.prefill(model, batch, hooks, preamble)
            yield prefilled, labels_of(batch, eval_set)

    def score(trial: _Trial, prefilled: Prefill, labels: Labels, start: Start | None) -> None:
        found = decoding.complete(
            model,
            prefilled,
            eval_set.head,
            hooks=trial.hooks,
            start=start,
            copies=len(trial.errors),
        )
        trial.add(found, labels)
        progress.advance(len(labels.indices) * len(trial.errors))

    for prefilled, labels in read(None):
        completion = decoding.complete(model, prefilled, eval_set.head, _CAPTURED)
        require_finite(model, completion)
        covariance.add(completion, labels)
        unfiltered.add(completion, labels)
        progress.advance(len(labels.indices))
        # Filters at the answer position leave the earlier tokens alone, so they share this reading.
        for trial in () if everywhere else trials:
            score(trial, prefilled, labels, start_at(trial.first_layer, completion.states))
    for trial in trials if everywhere else ():
        for prefilled, labels in read(trial.hooks):
            score(trial, prefilled, labels, None)
    return unfiltered.result(), covariance


def _scored(row: AblationRow, errors: AnswerErrors) -> AblationRow:
    return replace(row, loss=errors.loss, accuracy=errors.accuracy, errors=errors)


def _measured(
    row: AblationRow, trials: Sequence[_Trial], covariance: Float[np.ndarray, "width width"]
) -> AblationRow:
    errors, *controls = (each.result() for trial in trials for each in trial.errors)
    accuracy = spread([control.accuracy for control in controls])
    row = replace(
        _scored(row, errors),
        control_loss=statistics.fmean(control.loss for control in controls),
        control_accuracy=accuracy.mean,
        control_spread=accuracy.deviation,
    )
    if (variance := np.trace(covariance)) <= 0:
        return row
    projectors = (each for trial in trials for each in np.asarray(trial.projectors))
    left = [np.vdot(projector, covariance) / variance for projector in projectors]
    removed, *by_controls = (1 - np.clip(left, 0, 1)).tolist()
    return replace(
        row, variance_removed=removed, control_variance_removed=statistics.fmean(by_controls)
    )


@jax.jit
def _filter_each_copy(filters: ProjectionFilter, states: Array) -> Array:
    """Each prompt has a row for each filter, side by side."""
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
