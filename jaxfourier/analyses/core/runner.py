"""Runs the chosen analyses on one model. The observers among them share a single pass."""

import logging
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation_rows import Ablation
from jaxfourier.analyses.causal.filters import choose_filters
from jaxfourier.analyses.core.eval_set import FEW_PROMPTS
from jaxfourier.analyses.core.observers import Observer, observe
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.table import (
    ABLATION,
    ANALYSES,
    CIRCUIT,
    ERRORS,
    Inputs,
    Request,
    Unsuited,
)
from jaxfourier.analyses.core.task_scores import TaskScores, task_scores
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import wordings

Kind = TypeVar("Kind", bound=Result)

# Up to this width, NumPy's matrices are small. Its further threads would mostly spin between calls,
# on the cores that JAX needs.
MAX_WIDTH_FOR_ONE_THREAD = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunAnalysis:
    """The results of all the chosen analyses of one model.

    For a Hugging Face model, `arm`, `seed`, `step` and `status` are None.
    """

    name: str
    method: dict[str, Any]
    """The settings that chose the prompts and the reading of the logits. It is empty for the
    circuit analysis."""
    results: Mapping[str, Result]
    """The result of each analysis, by the name of the analysis."""
    start: str = "prompted"
    """What the model started from. See `Model.start`."""
    is_fair_test: bool = True
    """Whether the results can be used to test a claim. That needs enough unseen prompts, and a run
    must be analysed at its last step and on its own task."""
    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    status: str | None = None
    stopped_early: bool = False
    scores: TaskScores | None = None
    """The model's scores on the task. It is None if no analysis ran the task's prompts."""
    hub_commit: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The output of each user-defined analysis by name: a table, a figure, or why it failed."""
    weights_digest: str | None = None
    """The digest of a run's checkpoint. Seeds with the same digest are the same model."""
    notes: Sequence[str] = ()
    """For the user's own problems, what each analysis that was left out needs."""

    @property
    def identity(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "arm", "seed", "step", "status")}

    def find(self, kind: type[Kind]) -> Kind | None:
        """Return the result of this type, or None if there is none."""
        return next((result for result in self.results.values() if isinstance(result, kind)), None)

    def __getitem__(self, kind: type[Kind]) -> Kind:
        return next(result for result in self.results.values() if isinstance(result, kind))

    def method_of(self, analysis: str) -> dict[str, Any]:
        """Return the entries of `method` that the named analysis depends on."""
        keys = ANALYSES[analysis].depends_on
        settings = {key: self.method[key] for key in keys if self.method[key] is not None}
        if "prompts" in keys and "place" not in keys:  # A place may leave some answers out.
            settings["prompts"] = self.method["whole_prompts"]
        return settings


def analyse_model(model: Model, request: Request) -> RunAnalysis:
    """Run the requested analyses on a model, and score it on the task if they use the task."""
    is_small = model.config.width <= MAX_WIDTH_FOR_ONE_THREAD and CIRCUIT not in request.names
    with threadpool_limits(1 if is_small else None, "blas"):
        return _analyse_model(model, request)


def _analyse_model(model: Model, request: Request) -> RunAnalysis:
    inputs = Inputs(model, request)
    run = model.training
    method: dict[str, Any] = {}
    is_fair = True
    uses_task = any("task" in ANALYSES[name].depends_on for name in request.names)
    if CIRCUIT not in request.names:
        at_step = f" at step {run.step}" if run and not run.is_final else ""
        logger.info("Analysing %s%s.", model.require_number_line().name, at_step)
        method = _method(inputs)
        eval_set = inputs.eval_set
        is_fair = eval_set.split in ("validation", "test") and len(eval_set.examples) >= FEW_PROMPTS
        is_fair &= not eval_set.leaked and eval_set.pair_task is not None
        is_fair &= not run or (run.is_final and eval_set.task == run.task and not eval_set.shots)
        # Of the paper's tasks, only multiplication has answers of several tokens.
        is_fair &= eval_set.place is None or eval_set.operation.operation is operator.mul
    has_long_answers = uses_task and inputs.eval_set.place is not None
    needs_accuracy = uses_task and not has_long_answers and ABLATION not in request.names
    results, notes = run_analyses(inputs, [ERRORS] if needs_accuracy else [])
    scores = None
    if uses_task:
        accuracy = float(inputs.answered.right.mean()) if has_long_answers else _accuracy(results)
        scores = task_scores(inputs.model, inputs.eval_set, accuracy)
        if has_long_answers:
            scores = replace(scores, last_number_accuracy=inputs.answered.last_number_accuracy)
    results = {name: result for name, result in results.items() if name in request.names}
    model.warn_unless_finished()
    analysis = RunAnalysis(
        name=model.name,
        method=method,
        results=results,
        start=model.start,
        is_fair_test=is_fair,
        scores=scores,
        hub_commit=model.hub_commit,
        notes=notes,
    )
    if run is None:
        return analysis
    return replace(
        analysis,
        arm=run.arm,
        seed=run.seed,
        step=run.step,
        status=run.status,
        stopped_early=run.stopped_early,
        weights_digest=run.weights_digest,
    )


def count_ablation_rows(model: Model, request: Request) -> int:
    """Check the request's filters, and return the number of rows in this model's ablation table.

    The result is 0 if the ablation does not apply to the model or to its problems.
    """
    inputs = Inputs(model, request)
    try:
        if any(need(inputs.eval_set) for need in ANALYSES[ABLATION].needs):
            return 0
        return 1 + len(choose_filters(inputs.model, request.filters, request.basis))
    except Unanalysable:
        return 0


def _accuracy(results: Mapping[str, Result]) -> float:
    errors, table = results.get(ERRORS), results.get(ABLATION)
    errors = table.rows[0].errors if isinstance(table, Ablation) else errors
    assert isinstance(errors, AnswerErrors)
    return errors.accuracy


def run_analyses(inputs: Inputs, also: Collection[str] = ()) -> tuple[dict[str, Result], list[str]]:
    """Run the requested analyses and those in `also`.

    Returns:
        The results by name and, for the user's own problems, a note on each that was left out.

    Raises:
        Unanalysable: If none of the requested analyses applies to the model.
    """
    names = [name for name in ANALYSES if name in (*inputs.request.names, *also)]
    outputs: dict[str, Result | Observer] = {}
    refusals, unsuited = [], []
    for name in list(names):
        try:
            if reason := next(
                filter(None, (need(inputs.eval_set) for need in ANALYSES[name].needs)), None
            ):
                raise Unsuited(reason)
            # The others run last, since the shared pass reports a broken model better.
            if not ANALYSES[name].may_not_apply:
                outputs[name] = ANALYSES[name].run(inputs)
        except Unsuited as error:
            names.remove(name)
            unsuited.append(f"No {name} for {inputs.model.name}: {error}")
    if observers := [output for output in outputs.values() if not isinstance(output, Result)]:
        observe(inputs.model, inputs.eval_set, observers)
    results = {
        name: output if isinstance(output, Result) else output.result()
        for name, output in outputs.items()
    }
    for name in (name for name in names if name not in outputs):
        try:
            result = ANALYSES[name].run(inputs)
            assert isinstance(result, Result), "An observer always applies."
            results[name] = result
        except Unanalysable as error:
            refusals.append(f"No {name} for {inputs.model.name}: {error}")
    if not results.keys() & inputs.request.names:
        raise Unanalysable([*refusals, *unsuited][0])
    # A built-in task always lacks what some analyses need, and that is not worth a note.
    has_own_problems = CIRCUIT not in names and not inputs.eval_set.task
    notes = [*unsuited, *refusals] if has_own_problems else []
    for note in notes or refusals:
        logger.info("%s", note)
    return {name: results[name] for name in names if name in results}, notes


def _method(inputs: Inputs) -> dict[str, Any]:
    eval_set, request = inputs.eval_set, inputs.request
    return {
        "task": eval_set.name,
        "split": eval_set.split,
        "prompts": len(eval_set.examples),
        "whole_prompts": len(eval_set.whole),
        "place": eval_set.place,
        "score": None if eval_set.place is None else eval_set.score,
        "shots": eval_set.shots,
        "head": eval_set.head,
        "unembedding": request.unembedding,
        "basis": request.basis,
        "position": request.filters.position,
        "controls": request.filters.controls,
        "templates": wordings(eval_set.task) if eval_set.task else [],
        "scale": eval_set.answer_format.scale,
        "default_filters": request.filters.has_default_places,
    }
