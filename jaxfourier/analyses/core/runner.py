"""Runs the chosen analyses on one model, with a single pass over the prompts."""

import logging
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation import Ablation
from jaxfourier.analyses.core.eval_set import FEW_PROMPTS
from jaxfourier.analyses.core.observers import Observer, observe
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.table import ABLATION, ANALYSES, CIRCUIT, ERRORS, Inputs, Request
from jaxfourier.analyses.core.task_scores import TaskScores, task_scores
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import wordings
from jaxfourier.tasks.table import TASKS

Kind = TypeVar("Kind", bound=Result)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunAnalysis:
    """A Hugging Face model has no arm, seed, step or status."""

    name: str
    method: dict[str, Any]
    """The prompts, and how the logits were read. A circuit has none."""
    results: Mapping[str, Result]
    """By the analysis's name."""
    start: str = "prompted"
    """As `Model.start`."""
    is_fair_test: bool = True
    """Of a claim: enough unseen prompts, and for a run its last step and its own task."""
    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    status: str | None = None
    stopped_early: bool = False
    scores: TaskScores | None = None
    """None if no analysis asked the model the task's prompts."""
    hub_commit: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What the user's own analyses gave, by their names: a table, a figure, or why they failed."""
    weights_digest: str | None = None
    """Of a run's checkpoint. Seeds that have the same one are one model."""

    @property
    def identity(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "arm", "seed", "step", "status")}

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self.results.values() if isinstance(each, kind)), None)

    def __getitem__(self, kind: type[Kind]) -> Kind:
        return next(each for each in self.results.values() if isinstance(each, kind))

    def method_of(self, analysis: str) -> dict[str, Any]:
        keys = ANALYSES[analysis].depends_on
        own = {key: self.method[key] for key in keys if self.method[key] is not None}
        if "prompts" in keys and "place" not in keys:  # A place may leave some answers out.
            own["prompts"] = self.method["whole_prompts"]
        return own


def examine(model: Model, request: Request) -> RunAnalysis:
    inputs, run, method, is_fair = Inputs(model, request), model.training, {}, True
    asks = any("task" in ANALYSES[name].depends_on for name in request.names)
    if CIRCUIT not in request.names:
        logger.info("Analysing %s.", model.require_number_line().name)
        method, eval_set = _method(inputs), inputs.eval_set
        is_fair = eval_set.split != "train" and len(eval_set.examples) >= FEW_PROMPTS
        is_fair &= not eval_set.leaked
        is_fair &= not run or (run.is_final and eval_set.task == run.task and not eval_set.shots)
        # Of the paper's tasks, only its products have answers of several tokens.
        is_fair &= eval_set.place is None or TASKS[eval_set.task.name].operation is operator.mul
    is_long = asks and inputs.eval_set.place is not None
    also = [ERRORS] * (asks and not is_long and ABLATION not in request.names)
    results, scores = run_analyses(inputs, also), None
    if asks:
        accuracy = float(inputs.answered.right.mean()) if is_long else _accuracy(results)
        scores = task_scores(model, inputs.eval_set, accuracy)
    results = {name: result for name, result in results.items() if name in request.names}
    model.warn_unless_finished()
    found = RunAnalysis(
        name=model.name,
        method=method,
        results=results,
        start=model.start,
        is_fair_test=is_fair,
        scores=scores,
        hub_commit=model.hub_commit,
    )
    if run is None:
        return found
    return replace(
        found,
        arm=run.arm,
        seed=run.seed,
        step=run.step,
        status=run.status,
        stopped_early=run.stopped_early,
        weights_digest=run.weights_digest,
    )


def _accuracy(results: Mapping[str, Result]) -> float:
    errors, table = results.get(ERRORS), results.get(ABLATION)
    errors = table.rows[0].errors if isinstance(table, Ablation) else errors
    assert isinstance(errors, AnswerErrors)
    return errors.accuracy


def run_analyses(inputs: Inputs, also: Collection[str] = ()) -> dict[str, Result]:
    names = [name for name in ANALYSES if name in (*inputs.request.names, *also)]
    found: dict[str, Result | Observer] = {}
    refusals, unsuited = [], []
    for name in list(names):
        if (unless := ANALYSES[name].unless) and (reason := unless(inputs.eval_set)):
            names.remove(name)
            unsuited.append(f"No {name} for {inputs.model.name}: {reason}")
    # Those that may not apply come last: the pass says better what is wrong with a broken model.
    for name in (name for name in names if not ANALYSES[name].may_not_apply):
        found[name] = ANALYSES[name].run(inputs)
    if observers := [each for each in found.values() if not isinstance(each, Result)]:
        observe(inputs.model, inputs.eval_set, observers)
    results = {name: it if isinstance(it, Result) else it.result() for name, it in found.items()}
    for name in (name for name in names if name not in found):
        try:
            result = ANALYSES[name].run(inputs)
            assert isinstance(result, Result), "An observer always applies."
            results[name] = result
        except Unanalysable as error:
            refusals.append(f"No {name} for {inputs.model.name}: {error}")
    if not results.keys() & inputs.request.names:
        raise Unanalysable([*refusals, *unsuited][0])
    for refusal in refusals:
        logger.info("%s", refusal)
    return {name: results[name] for name in names if name in results}


def _method(inputs: Inputs) -> dict[str, Any]:
    eval_set, request = inputs.eval_set, inputs.request
    return {
        "task": eval_set.task.name,
        "split": eval_set.split,
        "prompts": len(eval_set.examples),
        "whole_prompts": len(eval_set.whole),
        "place": eval_set.place,
        "shots": eval_set.shots,
        "head": eval_set.head,
        "unembedding": request.unembedding,
        "basis": request.basis,
        "position": request.filters.position,
        "controls": request.filters.controls,
        "templates": wordings(eval_set.task),
        "default_filters": request.filters.has_default_places,
    }
