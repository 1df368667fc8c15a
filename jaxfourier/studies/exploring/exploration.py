"""Chooses the models of an explorer, and gathers everything that it shows of each."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core import needs
from jaxfourier.analyses.core.runner import RunAnalysis, analyse_model
from jaxfourier.analyses.core.table import ERRORS, Inputs, Request
from jaxfourier.analyses.neurons.survey import PATCHED, Neurons
from jaxfourier.analyses.spectral.module_spectra import HeadSpectra
from jaxfourier.inference.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies.analysing import Loader, analyse_each
from jaxfourier.studies.exploring import examples, limits, units
from jaxfourier.studies.exploring.examples import Example, Waves
from jaxfourier.studies.exploring.planes import planes_of
from jaxfourier.studies.exploring.training import Checkpoint, History, history_of
from jaxfourier.studies.run_analyses import cached_analysis

# The errors apply to any problems, so that no model is refused because no analysis applies.
CHECKPOINT_ANALYSES = ERRORS, "embeddings", "spectra"
ANALYSES = *CHECKPOINT_ANALYSES, "heads", "neurons"
_MAX_NAMES_LISTED = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExploredModel:
    """Everything that the explorer shows of one model."""

    name: str
    arm: str | None
    seed: int | None
    status: str | None
    method: dict[str, Any]
    """See `RunAnalysis.method`."""
    accuracy: float
    can_do_task: bool
    leaked_prompts: int
    classes: Sequence[str] | None
    """The ordered classes that take the place of the numbers, or None."""
    examples: list[Example]
    checkpoint: Checkpoint
    waves: Waves | None
    heads: list[units.Head]
    patterns: list[Float[np.ndarray, "heads query key"]]
    """The attention patterns of each example."""
    neurons: list[units.Neuron]
    maps: list[units.Maps]
    history: History | None
    """It is None for a model that is not from a run folder."""
    notes: dict[str, str]
    """For some of "spectra", "heads" and "neurons", what is shown and what is left out."""


@dataclass(frozen=True)
class Exploration:
    """The models of one explorer."""

    models: list[ExploredModel]
    notes: list[str]
    """Which models are left out, and why."""


def explore_each(
    loaders: Mapping[str, Loader],
    request: Request,
    own_prompts: Sequence[str],
    folder: RunFolder | None,
    may_use_kept: bool,
) -> Exploration:
    """Explore a selection of the models, one at a time.

    Args:
        loaders: A function that loads each model, by the model's name.
        request: The analyses, with the user's choice of prompts and options.
        own_prompts: The user's additions to the example problems.
        folder: The run folder that the models are in, if any.
        may_use_kept: Whether the request is that of a run folder's report.

    Raises:
        InputError: If the request is invalid, or no model can be explored.
    """
    chosen = _choose_models(list(loaders), by_arm=folder is not None)
    tried: list[str] = []
    sizes: list[int] = []

    def while_there_is_room() -> Iterator[Loader]:
        for name in itertools.takewhile(lambda _: sum(sizes) < limits.MAX_ARRAY_BYTES, chosen):
            tried.append(name)
            yield loaders[name]

    def explore(model: Model) -> ExploredModel:
        model.require_number_line()
        logger.info("Exploring %s (%d of %d).", model.name, len(tried), len(chosen))
        explored = _explore_model(model, request, own_prompts, folder, may_use_kept)
        sizes.append(_array_bytes(explored))
        return explored

    models, reasons = analyse_each(while_there_is_room(), explore)
    notes = [f"Left out: {reason}" for reason in reasons]
    if others := [name for name in loaders if name not in tried]:
        more = f" and {len(others) - _MAX_NAMES_LISTED:,} more" * (len(others) > _MAX_NAMES_LISTED)
        notes.append(
            f"To stay small, the page shows {len(models)} of {len(loaders):,} models. It leaves "
            f"out {', '.join(others[:_MAX_NAMES_LISTED])}{more}. To see those, choose them with "
            f"{'--arm or --seed' if folder else '--revision'}."
        )
        logger.warning("%s", notes[-1])
    return Exploration(models, notes)


def _choose_models(names: list[str], by_arm: bool) -> list[str]:
    """Take the first seed of each arm, then the second, and so on. Revisions are spaced evenly."""
    if not by_arm:
        return limits.evenly_spaced(names, limits.MAX_MODELS)
    arms = [
        list(runs) for _, runs in itertools.groupby(names, lambda name: name.rpartition("/")[0])
    ]
    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*arms)))
    chosen = set(itertools.islice(in_turns, limits.MAX_MODELS))
    return [name for name in names if name in chosen]


def _explore_model(
    loaded: Model,
    request: Request,
    own_prompts: Sequence[str],
    folder: RunFolder | None,
    may_use_kept: bool,
) -> ExploredModel:
    inputs = Inputs(loaded, request)
    model, eval_set, training = inputs.model, inputs.eval_set, loaded.training
    # This comes first, so that a bad prompt is refused before the analyses.
    chosen_examples, prompts = examples.choose_examples(model, eval_set, own_prompts)

    def measure(earlier: Model) -> Checkpoint:
        analysis = analyse_model(earlier, replace(request, names=CHECKPOINT_ANALYSES))
        logits = examples.logits_of(Inputs(earlier, request).model, eval_set, prompts)
        return Checkpoint.of(analysis, logits)

    kept: RunAnalysis | None = None
    history = None
    if folder and training and training.arm and training.seed is not None:
        run = folder.run(training.arm, training.seed)
        kept = cached_analysis(folder, run, training.step) if may_use_kept else None
        history = history_of(folder, run, loaded, measure)
    analysis = kept or analyse_model(loaded, request)
    assert analysis.scores

    logits = examples.logits_of(model, eval_set, prompts)
    heads = units.choose_heads(model, analysis.find(HeadSpectra))
    head_indices = [(head.layer, head.head) for head in heads]
    top = survey.top[:PATCHED] if (survey := analysis.find(Neurons)) else []
    return ExploredModel(
        name=analysis.name,
        arm=analysis.arm if folder else None,
        seed=analysis.seed if folder else None,
        status=analysis.status,
        method=analysis.method,
        accuracy=analysis.scores.accuracy,
        can_do_task=analysis.scores.can_do_task,
        leaked_prompts=analysis.scores.leaked_prompts,
        classes=model.classes,
        examples=chosen_examples,
        checkpoint=Checkpoint.of(analysis, logits),
        waves=None if logits is None else examples.waves_of(model, logits),
        heads=heads,
        patterns=examples.patterns_of(model, eval_set, prompts, head_indices),
        neurons=units.trace_neurons(model, eval_set, top),
        maps=[
            units.maps_over(model, eval_set, plane, heads, top, request.unembedding)
            for plane in planes_of(model, eval_set)
        ],
        history=history,
        notes=_notes(inputs, heads, len(top)),
    )


def _notes(inputs: Inputs, heads: Sequence[units.Head], neuron_count: int) -> dict[str, str]:
    config, notes = inputs.model.config, {}
    if reason := needs.ordered_answers(inputs.eval_set):
        notes["spectra"] = f"There is no Fourier transform of the logits, since {reason}"
    if len(heads) < (total := config.layers * config.heads):
        which = (
            "those whose output follows the answer most, with the strongest first"
            if heads[0].spectrum
            else "the last ones"
        )
        notes["heads"] = f"The page shows {len(heads)} of {total:,} attention heads: {which}."
    notes["neurons"] = (
        f"The page shows {neuron_count} of {config.layers * config.mlp_width:,} neurons: those "
        "with the largest effect on the right answer's logit, with the largest first."
        if neuron_count
        else "There are too few prompts to rank the neurons."
    )
    return notes


def _array_bytes(value: object) -> int:
    """Return the size of all the arrays inside a value, as the page holds them in float32."""
    if isinstance(value, np.ndarray):
        return 4 * value.size
    if is_dataclass(value):
        value = list(vars(value).values())
    return sum(map(_array_bytes, value)) if isinstance(value, list) else 0
