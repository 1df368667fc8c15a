"""Removes a band of Fourier components from the modules' outputs, and scores the answers."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors, ErrorObserver
from jaxfourier.analyses.causal.ablation_rows import Ablation, AblationRow, RowStore
from jaxfourier.analyses.causal.filters import (
    FILTER_SITES,
    Filter,
    FilterSettings,
    FilterTarget,
    Subspace,
    SubspaceBuilder,
    choose_filters,
)
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import Labels, labels_of, require_finite
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.devices import to_host
from jaxfourier.fourier.projection import ProjectionFilter
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches, default_batch_size
from jaxfourier.inference.decoding import Completion, Prefill, SiteHooks
from jaxfourier.inference.forward import Start, start_at
from jaxfourier.inference.model import Model
from jaxfourier.memory import GB, ModelTooLarge, device_memory_bytes
from jaxfourier.models.context import MODULE_SITES

_CAPTURED = (*MODULE_SITES.values(), "resid")
_MAX_COPIES = 8
_CACHED_COVARIANCES = len(FILTER_SITES)
# Rows are computed and saved in groups. A larger group shares each prefill among more rows, but
# holds more projectors and loses more work if it is stopped. The default table is one group.
_GROUP_PASSES = 64
_GROUP_BYTES = 2**28
_MIN_GROUP_PROJECTORS = 20

logger = logging.getLogger(__name__)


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
    model: Model,
    eval_set: EvalSet,
    settings: FilterSettings,
    unembedding: str,
    basis: str,
    store: RowStore | None = None,
) -> Ablation:
    """Score the model unfiltered, and with each band and its controls removed.

    The rows that `store` has are not computed again, and new rows are added to it as they finish.
    """
    filters = choose_filters(model, settings, basis)
    keys = [AblationRow().key, *(_unscored_row(each).key for each in filters)]
    rows = {row.key: row for row in store.read()} if store else {}
    missing = [each for each, key in zip(filters, keys[1:], strict=True) if key not in rows]
    if kept := sum(key in rows for key in keys):
        logger.info("%s: %d of %d rows were computed earlier.", model.name, kept, len(keys))
    if kept < len(keys):
        for group in _scored_groups(model, eval_set, missing, settings, unembedding, basis):
            rows |= {row.key: row for row in group}
            if store:
                store.add(group)
    return Ablation([rows[key] for key in keys])


def _scored_groups(
    model: Model,
    eval_set: EvalSet,
    filters: Sequence[Filter],
    settings: FilterSettings,
    unembedding: str,
    basis: str,
) -> Iterator[list[AblationRow]]:
    """Yield the filters' rows, one group at a time. The first group has the unfiltered row too."""
    scale, size = eval_set.answer_format.scale, model.basis(basis).size
    everywhere = settings.position == "all"
    # A band (None) and its controls share passes, unless each needs a prefill of its own.
    draws = [None, *range(settings.controls)]
    passes = len(draws) if everywhere else math.ceil(len(draws) / _MAX_COPIES)
    groups = _groups_of(filters, len(draws), model.config.width, everywhere)
    most_bands = max(len({(each.band, each.tau) for each in group}) for group in groups)
    _require_room(model, most_bands * len(draws))
    builder = SubspaceBuilder(model, unembedding, basis, settings.controls)
    total_passes = 1 + len(filters) * len(draws)
    progress = Progress(f"Ablating {model.name}", len(eval_set.examples) * total_passes)
    runner = _TrialRunner(model, eval_set, everywhere, math.ceil(len(draws) / passes), progress)

    @lru_cache(1)  # The rows of a band are adjacent.
    def projectors_of(band: str, tau: int) -> tuple[Subspace, list[Array]]:
        subspace = builder.build(band, tau)
        if subspace.degenerate:
            return subspace, []
        projectors = np.stack(list(map(subspace.projector, draws)))
        return subspace, model.replicate(np.array_split(projectors, passes))

    @lru_cache(_CACHED_COVARIANCES)
    def covariance_of(target: FilterTarget) -> Float[np.ndarray, "width width"]:
        return runner.covariance.summed(target.modules(model.config.layers))

    def score(group: Sequence[Filter]) -> list[AblationRow]:
        rows, trials = {}, {}
        for each in group:
            subspace, stacks = projectors_of(each.band, each.tau)
            rows[each] = _with_subspace(_unscored_row(each), subspace, size)
            if subspace.degenerate:
                progress.advance(len(eval_set.examples) * len(draws))
            else:
                trials[each] = [_Trial(stack, each.target, scale) for stack in stacks]
        runner.run([trial for row_trials in trials.values() for trial in row_trials])
        for each, row_trials in trials.items():
            rows[each] = _with_trial_scores(rows[each], row_trials, covariance_of(each.target))
        return list(rows.values())

    first_rows = score(groups[0])
    yield [_with_errors(AblationRow(), runner.unfiltered.result()), *first_rows]
    yield from map(score, groups[1:])


def _groups_of(
    filters: Sequence[Filter], draws: int, width: int, everywhere: bool
) -> list[list[Filter]]:
    """Divide the filters into groups, with a limit on the passes and the projectors of each."""
    # Filters at every position share no prefill, so they gain nothing from a group.
    most_rows = 1 if everywhere else max(1, _GROUP_PASSES // draws)
    most_projectors = max(_MIN_GROUP_PROJECTORS, _GROUP_BYTES // _matrix_bytes(width))
    groups: list[list[Filter]] = [[]]
    for each in filters:
        bands = {(member.band, member.tau) for member in (*groups[-1], each)}
        if len(groups[-1]) == most_rows or len(bands) > max(1, most_projectors // draws):
            groups.append([])
        groups[-1].append(each)
    return groups


def _matrix_bytes(width: int) -> int:
    return np.dtype(np.float32).itemsize * width**2


def _require_room(model: Model, projectors: int) -> None:
    """Refuse an ablation whose matrices do not fit on a device beside the weights."""
    covariances = len(MODULE_SITES) * model.config.layers
    matrices = (covariances + projectors) * _matrix_bytes(model.config.width)
    weights = sum(weight.nbytes for weight in model.weights.values())
    if weights + matrices > (limit := device_memory_bytes(model.mesh.local_devices[0])):
        raise ModelTooLarge(
            f"The ablation of {model.name} needs {matrices / GB:,.1f} GB for {covariances} "
            f"covariances and {projectors} projectors, beside {weights / GB:,.1f} GB of weights, "
            f"and the device has {limit / GB:,.1f} GB. It may fit with fewer --controls, or with a "
            "Hugging Face model in 16 bits (--dtype bfloat16)."
        )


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


class _TrialRunner:
    """Runs groups of trials over the prompts. The first run also measures the unfiltered model."""

    def __init__(
        self, model: Model, eval_set: EvalSet, everywhere: bool, copies: int, progress: Progress
    ) -> None:
        self.unfiltered = ErrorObserver(eval_set.answer_format.scale)
        self.covariance = _Covariance(model)
        self._model = model
        self._eval_set = eval_set
        self._everywhere = everywhere
        self._progress = progress
        self._is_first_run = True
        prompts = eval_set.examples.prompts
        # The batches are the same for every group, so a row does not depend on its neighbours.
        batch_size = default_batch_size(model.config, prompts.shape[1])
        if eval_set.head == "vocabulary":  # Logits over the whole vocabulary take most memory.
            batch_size = math.ceil(batch_size / copies)
        self._batches = list(batches(model, prompts, "prefill", batch_size))

    def run(self, trials: Sequence[_Trial]) -> None:
        if self._everywhere:
            self._run_unfiltered([])
            for trial in trials:
                for prefilled, labels in self._prefills(trial.hooks):
                    self._score(trial, prefilled, labels, None)
        else:
            # Filters at the answer position do not affect earlier tokens, so they share a prefill.
            self._run_unfiltered(trials)

    def _run_unfiltered(self, trials: Sequence[_Trial]) -> None:
        """Run each batch without a filter, and start these trials from its states."""
        if not trials and not self._is_first_run:
            return
        for prefilled, labels in self._prefills(None):
            completion = decoding.complete(self._model, prefilled, self._eval_set.head, _CAPTURED)
            if self._is_first_run:
                require_finite(self._model, completion)
                self.covariance.add(completion, labels)
                self.unfiltered.add(completion, labels)
                self._progress.advance(len(labels.indices))
            for trial in trials:
                start = start_at(trial.first_layer, completion.states)
                self._score(trial, prefilled, labels, start)
        self._is_first_run = False

    def _prefills(self, hooks: SiteHooks | None) -> Iterator[tuple[Prefill, Labels]]:
        preamble = decoding.read_preamble(self._model, self._eval_set.preamble, hooks)
        for batch in self._batches:
            prefilled = decoding.prefill(self._model, batch, hooks, preamble)
            yield prefilled, labels_of(batch, self._eval_set)

    def _score(
        self, trial: _Trial, prefilled: Prefill, labels: Labels, start: Start | None
    ) -> None:
        copies = len(trial.errors)
        filtered = decoding.complete(
            self._model,
            prefilled,
            self._eval_set.head,
            hooks=trial.hooks,
            start=start,
            copies=copies,
        )
        trial.add(filtered, labels)
        self._progress.advance(len(labels.indices) * copies)


def _unscored_row(chosen: Filter) -> AblationRow:
    band, tau, target = chosen
    first, last = target.layers[0], target.layers[-1]
    return AblationRow(site=target.site, band=band, first_layer=first, last_layer=last, tau=tau)


def _with_subspace(row: AblationRow, subspace: Subspace, basis_size: int) -> AblationRow:
    return replace(
        row,
        rank=subspace.rank,
        degenerate=subspace.degenerate,
        control=None if subspace.degenerate else subspace.control,
        component=subspace.component,
        period=basis_size / subspace.component if subspace.component else None,
    )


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
        accuracy_lost=statistics.fmean(control.accuracy - errors.accuracy for control in controls),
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
