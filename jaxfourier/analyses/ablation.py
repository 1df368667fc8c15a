"""What happens to the answers when a band is filtered out of the modules?"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.answer_errors import AnswerErrors, ErrorObserver
from jaxfourier.analyses.filters import (
    FilterSettings,
    Place,
    Subspace,
    choose_places,
    choose_subspaces,
)
from jaxfourier.analyses.observing import Truth, require_finite, truth_of
from jaxfourier.analyses.progress import Progress
from jaxfourier.analyses.questions import Questions
from jaxfourier.cluster import to_host
from jaxfourier.models import answering
from jaxfourier.models.answering import Projection, Reply
from jaxfourier.models.layerwise import start_at
from jaxfourier.models.model import Model
from jaxfourier.models.sites import MODULE_SITES, Site

UNFILTERED = "none"
_CAPTURED = (*MODULE_SITES.values(), "resid")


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


class _Trial:
    """One projector on one set of modules."""

    def __init__(self, projector: Array, modules: Bool[np.ndarray, "sites layers"]) -> None:
        self.projection = Projection(projector, modules)
        self.first_layer = int(modules.any(axis=0).argmax())
        self.errors = ErrorObserver()


def ablation_table(
    model: Model, questions: Questions, settings: FilterSettings, unembedding: str, basis: str
) -> list[AblationRow]:
    places = choose_places(model, settings)
    subspaces = choose_subspaces(model, settings, unembedding, basis)
    depth, controls = model.config.layers, range(settings.controls)
    trials: dict[tuple[Subspace, Place], list[_Trial]] = {}
    for subspace in subspaces:
        if not subspace.degenerate:
            made = [np.asarray(subspace.projector(control)) for control in (None, *controls)]
            projectors = model.on_every_device(made)
            for place in places:
                trials[subspace, place] = [_Trial(at, place.modules(depth)) for at in projectors]

    # A filter on no module, so that the unfiltered row runs the same program as the others.
    nowhere = np.zeros((len(MODULE_SITES), depth), bool)
    unfiltered = _Trial(
        model.on_every_device(np.eye(model.config.width, dtype=np.float32)), nowhere
    )
    filtered = [trial for row in trials.values() for trial in row]
    covariance = _run(model, questions, unfiltered, filtered, settings.position == "all")

    rows = [_scored(AblationRow(), unfiltered.errors.result())]
    for subspace in subspaces:
        for place in places:
            first, last = place.layers[0], place.layers[-1]
            row = AblationRow(place.site, subspace.band, first, last, subspace.tau, subspace.rank)
            if subspace.degenerate:
                rows.append(replace(row, degenerate=True))
            else:
                rows.append(_measured(row, trials[subspace, place], covariance))
    return rows


class _Covariance:
    """Of each module's unfiltered output at the answer position, over the prompts."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._origins: list[Array] = []
        self._sums: list[tuple[Array | np.ndarray, Array | np.ndarray]] = []
        self._count = 0

    def add(self, reply: Reply, truth: Truth) -> None:
        states = [at for site in reply.module_states(self._model.config.layers) for at in site]
        if not self._count:
            # Sums about a typical state, or a large mean would swamp the variance in float32.
            self._origins = [state[0] for state in states]
            width = states[0].shape[-1]
            zeros = np.zeros(width, np.float32), np.zeros((width, width), np.float32)
            self._sums = [self._model.on_every_device(zeros)] * len(states)
        for at, state in enumerate(states):
            self._sums[at] = _add_moments(*self._sums[at], state, self._origins[at], truth.counted)
        self._count += int(truth.counted.sum())

    def summed(self, modules: Bool[np.ndarray, "sites layers"]) -> Float[np.ndarray, "width width"]:
        total = np.zeros(self._sums[0][1].shape)
        for at in np.flatnonzero(modules):
            mean, square = (
                to_host(each).astype(np.float64) / self._count for each in self._sums[at]
            )
            total += square - np.outer(mean, mean)
        return total


def _run(
    model: Model, questions: Questions, unfiltered: _Trial, filtered: list[_Trial], everywhere: bool
) -> _Covariance:
    covariance = _Covariance(model)
    progress = Progress(f"Ablating {model.name}", len(questions.examples) * (1 + len(filtered)))
    batches = list(answering.batches(model, questions.examples.prompts))
    # Filters at the answer position leave the earlier tokens alone, so they share one reading.
    every = [unfiltered, *filtered]
    for sharing in [[trial] for trial in every] if everywhere else [every]:
        on_context = sharing[0].projection if everywhere else None
        preamble = answering.read_preamble(model, questions.preamble, on_context)
        for batch in batches:
            context = answering.read_context(model, batch, on_context, preamble)
            truth = truth_of(batch, questions)
            unchanged: dict[Site, Array] = {}
            for trial in sharing:
                start = start_at(trial.first_layer, unchanged)
                reply = answering.reply(
                    model, context, questions.head, _CAPTURED, trial.projection, start
                )
                if trial is unfiltered:
                    unchanged = reply.states
                    require_finite(model, reply)
                    covariance.add(reply, truth)
                trial.errors.add(reply, truth)
                progress.advance(len(batch.indices))
    return covariance


def _scored(row: AblationRow, errors: AnswerErrors) -> AblationRow:
    return replace(row, loss=errors.loss, accuracy=errors.accuracy, errors=errors)


def _measured(row: AblationRow, trials: Sequence[_Trial], covariance: _Covariance) -> AblationRow:
    errors, *controls = (trial.errors.result() for trial in trials)
    row = replace(
        _scored(row, errors),
        control_loss=statistics.fmean(control.loss for control in controls),
        control_accuracy=statistics.fmean(control.accuracy for control in controls),
    )
    summed = covariance.summed(np.asarray(trials[0].projection.modules))
    if (variance := np.trace(summed)) <= 0:
        return row
    left = [np.vdot(np.asarray(trial.projection.projector), summed) / variance for trial in trials]
    removed, *by_controls = (1 - np.clip(left, 0, 1)).tolist()
    return replace(
        row, variance_removed=removed, control_variance_removed=statistics.fmean(by_controls)
    )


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
