"""Tests the claims of Zhou, Fu, Sharan and Jia about how language models add."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation_rows import Ablation, AblationRow
from jaxfourier.analyses.core.runner import Kind, RunAnalysis
from jaxfourier.analyses.probing.lens import Lens
from jaxfourier.analyses.probing.probes import Probes
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.studies.arm_results import ArmResults
from jaxfourier.studies.claims.verdicts import Claim, Rule, Threshold, judge
from jaxfourier.studies.contrasts import differences, lead, pair_seeds
from jaxfourier.studies.pooling import ArmAnalysis
from jaxfourier.tasks.table import TASKS

SOURCE = "Zhou et al."
_PERIODS = {2, 2.5, 5, 10}
_MIN_ACCURACY = 0.5
_MIN_ERRORS = 20
_PRETRAINED_STARTS = ("pretrained", "frozen", "prompted")
_NEEDS_ADDER = "a model with an unedited pre-trained embedding that gets half of its sums right"
_NEEDS_FILTER = (
    f"{_NEEDS_ADDER}, and a default filter that is not degenerate and whose control keeps half of "
    "that"
)
_NEEDS_SCRATCH = "an arm that has learned from scratch to do the sums"
_WITH_ENOUGH_ERRORS = f"with {_MIN_ERRORS} wrong answers or more"
_WITH_EXPLAINED_VARIANCE = f"with {EXPLAINED:.0%} of the variance explained by the answer"
_ACCURACY_LOST = "accuracy lost to the filter, beyond its control"

Measure = Callable[[RunAnalysis], float | None]


def addition_claims(findings: Sequence[ArmAnalysis], arms: Sequence[ArmResults]) -> list[Claim]:
    """Judge every claim, from the arms' analyses (`findings`) and training results (`arms`)."""
    claims = []
    for rule, measure in RULES.items():
        if measure is None:
            claims += _beats_scratch(rule, findings, arms)
        else:
            values = ((arm.name, list(map(measure, arm.compared))) for arm in findings)
            claims += judge(rule, SOURCE, values)
    return claims


def _is_addition(task: str) -> bool:
    return task in TASKS and TASKS[task].is_sum


def _can_do_task(run: RunAnalysis) -> bool:
    return run.scores is not None and run.scores.can_do_task


def _is_accurate(run: RunAnalysis) -> bool:
    return run.scores is not None and run.scores.accuracy >= _MIN_ACCURACY


def _measure_of(
    starts: Sequence[str],
    kind: type[Kind],
    measure: Callable[[Kind], Any],
    needs: Callable[[RunAnalysis], bool] = lambda _: True,
    operation: Callable[[Any, Any], Any] = operator.add,
) -> Measure:
    """Return a measure of one type of result, which is None for runs that cannot test the claim.

    A run can test it if it has that result, started in one of the ways in `starts`, is a fair test,
    has a task with this `operation`, and satisfies `needs`.
    """

    def measure_run(run: RunAnalysis) -> float | None:
        if not run.find(kind) or run.start not in starts or not run.is_fair_test:
            return None
        if TASKS[run.method["task"]].operation is not operation:
            return None
        return measure(run[kind]) if needs(run) else None

    return measure_run


def _embedding_outliers(spectra: EmbeddingSpectra) -> set[float]:
    return {round(peak.period, 2) for peak in spectra.bare.outliers if peak.is_outlier}


def _module_outliers(probes: Probes) -> set[float]:
    return {round(peak.period, 2) for peak in probes.outliers if peak.explained >= EXPLAINED}


def _share_of_errors(errors: Any, kind: str) -> float | None:
    return getattr(errors, kind) / errors.wrong if errors.wrong >= _MIN_ERRORS else None


def _ablation_measure(band: str, site: str, measure: Callable[[AblationRow], Any]) -> Measure:
    """Return a measure of the ablation row that filters this band at this site.

    The row must come from the default filters and must not be degenerate, and its control must keep
    half of the unfiltered accuracy.
    """

    def measure_table(table: Ablation) -> float | None:
        for row in table.rows:
            is_fair = (row.control_accuracy or 0) >= (table.rows[0].accuracy or 0) / 2
            if (row.band, row.site) == (band, site) and not row.degenerate and is_fair:
                return measure(row)
        return None

    measure_run = _measure_of(_PRETRAINED_STARTS, Ablation, measure_table, _is_accurate)
    return lambda run: measure_run(run) if run.method["default_filters"] else None


def _accuracy_lost(row: AblationRow) -> float:
    return (row.control_accuracy or 0) - (row.accuracy or 0)


def _few_shot_errors_by_tens(run: RunAnalysis) -> float | None:
    measure = partial(_share_of_errors, kind="multiple_of_10")
    return (
        _measure_of(["prompted"], AnswerErrors, measure, _can_do_task)(run)
        if run.method["shots"]
        else None
    )


def _beats_scratch(
    rule: Rule, findings: Sequence[ArmAnalysis], arms: Sequence[ArmResults]
) -> list[Claim]:
    """Judge the claim that a frozen pre-trained embedding beats training from scratch."""
    runs = (run for arm in findings for run in arm.compared)
    able_runs = {(run.arm, run.seed) for run in runs if run.is_fair_test and _can_do_task(run)}
    baselines = {arm.name: (arm, baseline) for arm, baseline in _scratch_baselines(arms)}
    leads = {
        name: [
            lead(frozen_seed, scratch_seed)
            for frozen_seed, scratch_seed in pair_seeds(arm, baseline)
            if able_runs & {(arm.name, frozen_seed.seed), (baseline.name, frozen_seed.seed)}
        ]
        for name, (arm, baseline) in baselines.items()
    }

    def with_baseline(claim: Claim) -> Claim:
        arm, baseline = baselines[str(claim.arm)]
        return replace(claim, compared_with=baseline.name, differences=differences(arm, baseline))

    return [
        with_baseline(claim) if claim.arm else claim for claim in judge(rule, SOURCE, leads.items())
    ]


def _scratch_baselines(arms: Sequence[ArmResults]) -> Iterator[tuple[ArmResults, ArmResults]]:
    """Yield each frozen arm of addition, with the scratch arm to compare it with.

    That is the scratch arm with the best validation accuracy among those with the same task, model
    shape and number of epochs.
    """

    def budget(arm: ArmResults) -> list[Any]:
        keys = [f"model.{key}" for key in ("base", "width", "layers", "heads")] + ["train.epochs"]
        return [value for key, value in arm.settings.items() if key in keys or key[:5] == "task."]

    scratch = [(budget(arm), arm) for arm in arms if arm.start == "scratch" and arm.finished]
    for arm in arms:
        arm_budget = budget(arm)
        baselines = [other for other_budget, other in scratch if other_budget == arm_budget]
        is_pair_sum = _is_addition(arm.settings["task.name"]) and arm.settings["task.operands"] == 2
        if arm.start == "frozen" and baselines and is_pair_sum:
            yield arm, max(baselines, key=lambda other: other.val_accuracy.mean or 0)


RULES: dict[Rule, Measure | None] = {
    Rule(
        "fine-tuned",
        "A fine-tuned model adds almost perfectly",
        "accuracy",
        "99.74%",
        "an arm that fine-tunes pre-trained weights on sums",
        Threshold(0.99),
    ): _measure_of(["pretrained"], AnswerErrors, lambda errors: errors.accuracy),
    Rule(
        "frozen",
        "A frozen pre-trained embedding is enough",
        "accuracy",
        "100%",
        "an arm with random weights and the frozen pre-trained embedding",
        Threshold(0.99),
    ): _measure_of(["frozen"], AnswerErrors, lambda errors: errors.accuracy),
    Rule(
        "beats-scratch",
        "That embedding beats training from scratch",
        "lead in test accuracy, seed by seed",
        "46%",
        "an arm with the frozen pre-trained embedding, and the best scratch arm, by validation, of "
        "the same task, shape, epochs and seeds; one of the two must be able to do the sums",
        Threshold(0.05),
    ): None,
    Rule(
        "embedding-outliers",
        "Pre-trained number embeddings have outliers at periods 2, 2.5, 5 and 10",
        "how many of the four are outliers",
        "4",
        "an unedited pre-trained embedding",
        Threshold(4, 4, is_share=False),
    ): _measure_of(
        _PRETRAINED_STARTS,
        EmbeddingSpectra,
        lambda result: len(_embedding_outliers(result) & _PERIODS),
    ),
    Rule(
        "module-outliers",
        "The modules' logits have outliers at the same periods",
        f"how many of the four are outliers in some module, {_WITH_EXPLAINED_VARIANCE}",
        "4",
        _NEEDS_ADDER,
        Threshold(4, 4, is_share=False),
    ): _measure_of(
        _PRETRAINED_STARTS,
        Probes,
        lambda probes: len(_module_outliers(probes) & _PERIODS),
        _is_accurate,
    ),
    Rule(
        "estimate-first",
        "The model estimates the sum before it pins it",
        "the lens's largest lead of within 10 over exact",
        "a plot",
        _NEEDS_ADDER,
        Threshold(0.25),
    ): _measure_of(
        _PRETRAINED_STARTS, Lens, lambda lens: max(lens.within_10 - lens.exact), _is_accurate
    ),
    Rule(
        "mlp-low",
        "The MLPs need their low band",
        _ACCURACY_LOST,
        "64%",
        _NEEDS_FILTER,
        Threshold(0.1),
    ): _ablation_measure("low", "mlp", _accuracy_lost),
    Rule(
        "attention-low",
        "Attention does without its low band",
        _ACCURACY_LOST,
        "1%",
        _NEEDS_FILTER,
        Threshold(high=0.05),
    ): _ablation_measure("low", "attn", _accuracy_lost),
    Rule(
        "attention-high",
        "Attention needs its high band",
        _ACCURACY_LOST,
        "21%",
        _NEEDS_FILTER,
        Threshold(0.1),
    ): _ablation_measure("high", "attn", _accuracy_lost),
    Rule(
        "mlp-high",
        "The MLPs do without their high band",
        _ACCURACY_LOST,
        "2%",
        _NEEDS_FILTER,
        Threshold(high=0.05),
    ): _ablation_measure("high", "mlp", _accuracy_lost),
    Rule(
        "low-errors",
        "Without the MLPs' low band, answers are off by tens",
        "multiples of 10 among the errors",
        "10, 50 and 100",
        f"{_NEEDS_FILTER}, {_WITH_ENOUGH_ERRORS}",
        Threshold(0.5),
    ): _ablation_measure("low", "mlp", lambda row: _share_of_errors(row.errors, "multiple_of_10")),
    Rule(
        "high-errors",
        "Without attention's high band, answers are a little off",
        "errors below 6 among the errors",
        "all",
        f"{_NEEDS_FILTER}, {_WITH_ENOUGH_ERRORS}",
        Threshold(0.9),
    ): _ablation_measure("high", "attn", lambda row: _share_of_errors(row.errors, "within_5")),
    Rule(
        "scratch-embedding",
        "An embedding learned from scratch has no outliers",
        "periods that are outliers",
        "0",
        _NEEDS_SCRATCH,
        Threshold(0, 0, is_share=False),
    ): _measure_of(
        ["scratch"], EmbeddingSpectra, lambda result: len(_embedding_outliers(result)), _can_do_task
    ),
    Rule(
        "scratch-modules",
        "Nor have the modules of a model from scratch",
        f"periods that are outliers in some module, {_WITH_EXPLAINED_VARIANCE}",
        "0",
        _NEEDS_SCRATCH,
        Threshold(0, 0, is_share=False),
    ): _measure_of(["scratch"], Probes, lambda result: len(_module_outliers(result)), _can_do_task),
    Rule(
        "scratch-errors",
        "A model from scratch misses only by 1 or 2",
        "errors within 2 among the errors",
        "100%",
        f"{_NEEDS_SCRATCH}, {_WITH_ENOUGH_ERRORS}",
        Threshold(0.9),
    ): _measure_of(
        ["scratch"], AnswerErrors, partial(_share_of_errors, kind="within_2"), _can_do_task
    ),
    Rule(
        "products",
        "Multiplication adds an outlier at period 3.33",
        f"1 if some module has it, {_WITH_EXPLAINED_VARIANCE}",
        "a plot",
        "an unedited pre-trained embedding, in a model that gets half of its products right",
        Threshold(1, is_share=False),
    ): _measure_of(
        _PRETRAINED_STARTS,
        Probes,
        lambda probes: 3.33 in _module_outliers(probes),
        _is_accurate,
        operator.mul,
    ),
    Rule(
        "prompted",
        "A prompted model's errors are multiples of 10",
        "multiples of 10 among the errors",
        "73% to 93%",
        f"a Hugging Face model that can do the sums after shots, {_WITH_ENOUGH_ERRORS}",
        Threshold(0.5),
    ): _few_shot_errors_by_tens,
}
