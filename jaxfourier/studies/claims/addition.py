"""Tests the claims of Zhou, Fu, Sharan and Jia about how language models add."""

import operator
from collections.abc import Callable, Iterator, Sequence, Set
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
from jaxfourier.studies.claims.verdicts import (
    POINTS,
    Claim,
    Measured,
    Measurement,
    Rule,
    Threshold,
    judge,
)
from jaxfourier.studies.contrasts import differences, lead, pair_seeds
from jaxfourier.studies.pooling import ArmAnalysis
from jaxfourier.tasks.table import TASKS

SOURCE = "Zhou et al."
_PERIODS = {2, 2.5, 5, 10}
_MIN_ACCURACY = 0.5
_MIN_ERRORS = 20
_PRETRAINED_STARTS = ("pretrained", "frozen", "prompted")
_NEEDS_ADDER = (
    "a model that has an unedited pre-trained embedding and gets at least half of its sums right"
)
_NEEDS_FILTER = (
    f"{_NEEDS_ADDER}, and a filter with the default settings that leaves some component in place "
    "and whose control keeps at least half of the accuracy"
)
_NEEDS_SCRATCH = "an arm that was trained from scratch and can do the sums"
_WITH_ENOUGH_ERRORS = f"There must be at least {_MIN_ERRORS} wrong answers"
_IF_EXPLAINED = (
    f"An outlier counts if the answer explains at least {EXPLAINED:.0%} of its variance."
)
_ACCURACY_LOST = "the control's accuracy minus the filter's"
_MODULES_LACK = "No module has such an outlier at {}."
_HAS_OUTLIER = "There is an outlier at {}."
_OFF_BY_TENS = "{} of the wrong answers are off by a multiple of 10."

MIN_ACCURACY_LOST = 0.1
"""A model needs a band if removing it costs this much more accuracy than its control does."""

Measure = Callable[[RunAnalysis], Measured]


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

    def measure_run(run: RunAnalysis) -> Measured:
        if not run.find(kind) or run.start not in starts or not run.is_fair_test:
            return None
        if TASKS[run.method["task"]].operation is not operation:
            return None
        return measure(run[kind]) if needs(run) else None

    return measure_run


def _module_outliers(probes: Probes) -> set[float]:
    return {round(peak.period, 2) for peak in probes.outliers if peak.explained >= EXPLAINED}


def _count_expected(outliers: Set[float], expected: Set[float] = _PERIODS) -> Measurement:
    """Count the expected periods that are outliers, and name the others."""
    return Measurement(len(expected & outliers), _period_names(expected - outliers))


def _count_unexpected(outliers: Set[float]) -> Measurement:
    """Count and name the outliers of a model that should have none."""
    return Measurement(len(outliers), _period_names(outliers))


def _period_names(periods: Set[float]) -> list[str]:
    return [f"period {period:g}" for period in sorted(periods)]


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


def _few_shot_errors_by_tens(run: RunAnalysis) -> Measured:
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


def _filter_rule(key: str, claim: str, paper_accuracy: float, threshold: Threshold) -> Rule:
    """Return the rule for one cell of the paper's Table 1."""
    return Rule(
        key=key,
        claim=claim,
        measure=_ACCURACY_LOST,
        result=f"Removing this band costs {{}} {POINTS} more accuracy than the control does.",
        paper=f"Removing it takes fine-tuned GPT-2-XL from 99.74% to {paper_accuracy:.2%} accuracy "
        "(Table 1, which has no control).",
        needs=_NEEDS_FILTER,
        threshold=threshold,
    )


_IS_NEEDED = Threshold(MIN_ACCURACY_LOST, unit=POINTS)
_IS_NOT_NEEDED = Threshold(high=0.05, unit=POINTS)
_ALL_FOUR = Threshold(4, 4, is_share=False, unit="periods")
_NO_OUTLIER = Threshold(0, 0, is_share=False, unit="outliers")

RULES: dict[Rule, Measure | None] = {
    Rule(
        key="fine-tuned",
        claim="A fine-tuned model adds almost perfectly",
        measure="accuracy",
        result="The accuracy is {}.",
        paper="Fine-tuned GPT-2-XL reaches 99.74% accuracy.",
        needs="an arm that fine-tunes pre-trained weights on sums",
        threshold=Threshold(0.99),
    ): _measure_of(["pretrained"], AnswerErrors, lambda errors: errors.accuracy),
    Rule(
        key="frozen",
        claim="A frozen pre-trained embedding is enough for a model to learn addition",
        measure="accuracy",
        result="The accuracy is {}.",
        paper="GPT-2-small with random weights and this embedding reaches 100% accuracy.",
        needs="an arm with random weights and a frozen pre-trained embedding",
        threshold=Threshold(0.99),
    ): _measure_of(["frozen"], AnswerErrors, lambda errors: errors.accuracy),
    Rule(
        key="beats-scratch",
        claim="A frozen pre-trained embedding gives a higher accuracy than training from scratch",
        measure="the lead in test accuracy, seed by seed",
        result=f"Its test accuracy leads that of the arm from scratch by {{}} {POINTS}.",
        paper="GPT-2-small reaches 100% accuracy with this embedding and 53.95% from scratch, a "
        f"lead of 46 {POINTS}.",
        needs="an arm with a frozen pre-trained embedding, and an arm from scratch with the same "
        "task, model shape, epochs and seeds. One of the two must be able to do the sums",
        threshold=Threshold(0.05, unit=POINTS),
    ): None,
    Rule(
        key="embedding-outliers",
        claim="Pre-trained number embeddings have outliers at periods 2, 2.5, 5 and 10",
        measure="how many of the four periods are outliers",
        result="The embedding has outliers at {} of these periods.",
        paper="The paper shows these four peaks for GPT-2 in a figure, without a number.",
        needs="an unedited pre-trained embedding",
        threshold=_ALL_FOUR,
        failure="There is no outlier at {}.",
    ): _measure_of(
        _PRETRAINED_STARTS,
        EmbeddingSpectra,
        lambda spectra: _count_expected(spectra.bare.outlier_periods),
    ),
    Rule(
        key="module-outliers",
        claim="The logits that attention and the MLPs write have outliers at periods 2, 2.5, 5 "
        "and 10",
        measure="how many of the four periods are outliers in some module",
        result=f"The modules have outliers at {{}} of these periods. {_IF_EXPLAINED}",
        paper="The paper shows these peaks in figures, without a number. Figure 8 of its NeurIPS "
        "version has them for GPT-2-small with the frozen embedding.",
        needs=_NEEDS_ADDER,
        threshold=_ALL_FOUR,
        failure=_MODULES_LACK,
    ): _measure_of(
        _PRETRAINED_STARTS,
        Probes,
        lambda probes: _count_expected(_module_outliers(probes)),
        _is_accurate,
    ),
    Rule(
        key="estimate-first",
        claim="The model first estimates the sum, and finds its exact value in a later layer",
        measure="the logit lens's accuracy within 10 minus its exact accuracy, where that is "
        "largest",
        result="In the logit lens, the share of answers that are within 10 of the sum leads the "
        f"share of exact answers by up to {{}} {POINTS}.",
        paper="The paper shows this for fine-tuned GPT-2-XL in a figure, without a number.",
        needs=_NEEDS_ADDER,
        threshold=Threshold(0.25, unit=POINTS),
    ): _measure_of(
        _PRETRAINED_STARTS, Lens, lambda lens: max(lens.within_10 - lens.exact), _is_accurate
    ),
    _filter_rule(
        "mlp-low", "The model needs the low band that its MLPs write", 0.3589, _IS_NEEDED
    ): _ablation_measure("low", "mlp", _accuracy_lost),
    _filter_rule(
        "attention-low",
        "The model does not need the low band that its attention writes",
        0.9912,
        _IS_NOT_NEEDED,
    ): _ablation_measure("low", "attn", _accuracy_lost),
    _filter_rule(
        "attention-high",
        "The model needs the high band that its attention writes",
        0.7836,
        _IS_NEEDED,
    ): _ablation_measure("high", "attn", _accuracy_lost),
    _filter_rule(
        "mlp-high",
        "The model does not need the high band that its MLPs write",
        0.9810,
        _IS_NOT_NEEDED,
    ): _ablation_measure("high", "mlp", _accuracy_lost),
    Rule(
        key="low-errors",
        claim="Without the low band of the MLPs, wrong answers are off by multiples of 10",
        measure="the share of wrong answers that are off by a multiple of 10",
        result=f"With this band removed, {_OFF_BY_TENS}",
        paper="The wrong answers of fine-tuned GPT-2-XL are then off by 10, 50 or 100.",
        needs=f"{_NEEDS_FILTER}. {_WITH_ENOUGH_ERRORS}",
        threshold=Threshold(0.5),
    ): _ablation_measure("low", "mlp", lambda row: _share_of_errors(row.errors, "multiple_of_10")),
    Rule(
        key="high-errors",
        claim="Without the high band of attention, wrong answers are off by only a little",
        measure="the share of wrong answers that are off by less than 6",
        result="With this band removed, {} of the wrong answers are off by less than 6.",
        paper="The wrong answers of fine-tuned GPT-2-XL are then off by less than 6.",
        needs=f"{_NEEDS_FILTER}. {_WITH_ENOUGH_ERRORS}",
        threshold=Threshold(0.9),
    ): _ablation_measure("high", "attn", lambda row: _share_of_errors(row.errors, "within_5")),
    Rule(
        key="scratch-embedding",
        claim="A number embedding that is learned from scratch has no outliers",
        measure="how many periods are outliers",
        result="The number of outliers in the embedding is {}.",
        paper="The embedding of GPT-2-XL from scratch has no outlier.",
        needs=_NEEDS_SCRATCH,
        threshold=_NO_OUTLIER,
        failure=_HAS_OUTLIER,
    ): _measure_of(
        ["scratch"],
        EmbeddingSpectra,
        lambda spectra: _count_unexpected(spectra.bare.outlier_periods),
        _can_do_task,
    ),
    Rule(
        key="scratch-modules",
        claim="In a model that is trained from scratch, attention and the MLPs write no outliers",
        measure="how many periods are outliers in some module",
        result=f"The number of outliers in the modules is {{}}. {_IF_EXPLAINED}",
        paper="The modules of GPT-2-XL from scratch have no outlier.",
        needs=_NEEDS_SCRATCH,
        threshold=_NO_OUTLIER,
        failure=_HAS_OUTLIER,
    ): _measure_of(
        ["scratch"],
        Probes,
        lambda probes: _count_unexpected(_module_outliers(probes)),
        _can_do_task,
    ),
    Rule(
        key="scratch-errors",
        claim="The wrong answers of a model that is trained from scratch are off by only 1 or 2",
        measure="the share of wrong answers that are off by 1 or 2",
        result="{} of the wrong answers are off by 1 or 2.",
        paper="Every wrong answer of GPT-2-XL from scratch is off by 1 or 2.",
        needs=f"{_NEEDS_SCRATCH}. {_WITH_ENOUGH_ERRORS}",
        threshold=Threshold(0.9),
    ): _measure_of(
        ["scratch"], AnswerErrors, partial(_share_of_errors, kind="within_2"), _can_do_task
    ),
    Rule(
        key="products",
        claim="A model that multiplies also has an outlier at period 3.33",
        measure="1 if some module has this outlier, and otherwise 0",
        result=f"The modules have outliers at {{}} of the periods in this claim. {_IF_EXPLAINED}",
        paper="The paper shows this for GPT-2-XL, fine-tuned on products, in a figure, without a "
        "number.",
        needs="a model that has an unedited pre-trained embedding and gets at least half of its "
        "products right",
        threshold=Threshold(1, is_share=False, unit="period"),
        failure=_MODULES_LACK,
    ): _measure_of(
        _PRETRAINED_STARTS,
        Probes,
        lambda probes: _count_expected(_module_outliers(probes), {3.33}),
        _is_accurate,
        operator.mul,
    ),
    Rule(
        key="prompted",
        claim="The wrong answers of a prompted model are off by multiples of 10",
        measure="the share of wrong answers that are off by a multiple of 10",
        result=_OFF_BY_TENS,
        paper="With four examples in the prompt, this is so for 93% of the wrong answers of GPT-J, "
        "and for 73% of those of Phi-2.",
        needs="a Hugging Face model that can do the sums after few-shot examples. "
        f"{_WITH_ENOUGH_ERRORS}",
        threshold=Threshold(0.5),
    ): _few_shot_errors_by_tens,
}
