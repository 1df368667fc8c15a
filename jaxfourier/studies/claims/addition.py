"""The claims of Zhou, Fu, Sharan and Jia."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation import Ablation, AblationRow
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
_ABLE = 0.5
_MIN_ERRORS = 20
_HAS_EMBEDDING = ("pretrained", "frozen", "prompted")
_ADDER = "a model with an unedited pre-trained embedding that gets half of its sums right"
_FILTER = (
    f"{_ADDER}, and a default filter that is not degenerate and whose control keeps half of that"
)
_SCRATCH = "an arm that has learned from scratch to do the sums"
_ERRORS = f"with {_MIN_ERRORS} wrong answers or more"
_FOLLOWED = f"with {EXPLAINED:.0%} of the variance explained by the answer"
_LOST = "accuracy lost to the filter, beyond its control"

Measure = Callable[[RunAnalysis], float | None]


def addition_claims(findings: Sequence[ArmAnalysis], arms: Sequence[ArmResults]) -> list[Claim]:
    claims = []
    for rule, measure in RULES.items():
        if measure is None:
            claims += _beats_scratch(rule, findings, arms)
        else:
            values = ((arm.name, list(map(measure, arm.compared))) for arm in findings)
            claims += judge(rule, SOURCE, values)
    return claims


def _adds(task: str) -> bool:
    return task in TASKS and TASKS[task].is_sum


def _can_do_task(run: RunAnalysis) -> bool:
    return run.scores is not None and run.scores.can_do_task


def _is_adder(run: RunAnalysis) -> bool:
    return run.scores is not None and run.scores.accuracy >= _ABLE


def _of(
    starts: Sequence[str],
    kind: type[Kind],
    measure: Callable[[Kind], Any],
    needs: Callable[[RunAnalysis], bool] = lambda _: True,
    operation: Callable[[Any, Any], Any] = operator.add,
) -> Measure:
    """A measure of one analysis, in the runs that the claim is about."""

    def measured(run: RunAnalysis) -> float | None:
        if not run.find(kind) or run.start not in starts or not run.is_fair_test:
            return None
        if TASKS[run.method["task"]].operation is not operation:
            return None
        return measure(run[kind]) if needs(run) else None

    return measured


def _in_embedding(spectra: EmbeddingSpectra) -> set[float]:
    return {round(peak.period, 2) for peak in spectra.bare.outliers if peak.is_outlier}


def _in_modules(probes: Probes) -> set[float]:
    return {round(peak.period, 2) for peak in probes.outliers if peak.explained >= EXPLAINED}


def _share_of_errors(errors: Any, kind: str) -> float | None:
    return getattr(errors, kind) / errors.wrong if errors.wrong >= _MIN_ERRORS else None


def _filtered(band: str, site: str, measure: Callable[[AblationRow], Any]) -> Measure:
    def in_table(table: Ablation) -> float | None:
        for row in table.rows:
            is_fair = (row.control_accuracy or 0) >= (table.rows[0].accuracy or 0) / 2
            if (row.band, row.site) == (band, site) and not row.degenerate and is_fair:
                return measure(row)
        return None

    measured = _of(_HAS_EMBEDDING, Ablation, in_table, _is_adder)
    return lambda run: measured(run) if run.method["default_filters"] else None


def _lost(row: AblationRow) -> float:
    return (row.control_accuracy or 0) - (row.accuracy or 0)


def _few_shot_tens(run: RunAnalysis) -> float | None:
    measure = partial(_share_of_errors, kind="multiple_of_10")
    return (
        _of(["prompted"], AnswerErrors, measure, _can_do_task)(run) if run.method["shots"] else None
    )


def _beats_scratch(
    rule: Rule, findings: Sequence[ArmAnalysis], arms: Sequence[ArmResults]
) -> list[Claim]:
    runs = (run for arm in findings for run in arm.compared)
    able = {(run.arm, run.seed) for run in runs if run.is_fair_test and _can_do_task(run)}
    rivals = {arm.name: (arm, rival) for arm, rival in _scratch_rivals(arms)}
    leads = {
        name: [
            lead(ours, theirs)
            for ours, theirs in pair_seeds(arm, rival)
            if able & {(arm.name, ours.seed), (rival.name, ours.seed)}
        ]
        for name, (arm, rival) in rivals.items()
    }

    def named(claim: Claim) -> Claim:
        arm, rival = rivals[str(claim.arm)]
        return replace(claim, compared_with=rival.name, differences=differences(arm, rival))

    return [named(claim) if claim.arm else claim for claim in judge(rule, SOURCE, leads.items())]


def _scratch_rivals(arms: Sequence[ArmResults]) -> Iterator[tuple[ArmResults, ArmResults]]:
    """Each frozen arm, and the best scratch arm of its task, shape and epochs, by validation."""

    def budget(arm: ArmResults) -> list[Any]:
        keys = [f"model.{key}" for key in ("base", "width", "layers", "heads")] + ["train.epochs"]
        return [value for key, value in arm.settings.items() if key in keys or key[:5] == "task."]

    scratch = [(budget(arm), arm) for arm in arms if arm.start == "scratch" and arm.finished]
    for arm in arms:
        own = budget(arm)
        rivals = [other for theirs, other in scratch if theirs == own]
        if arm.start == "frozen" and rivals and _adds(arm.settings["task.name"]):
            yield arm, max(rivals, key=lambda other: other.val_accuracy.mean or 0)


RULES: dict[Rule, Measure | None] = {
    Rule(
        "fine-tuned",
        "A fine-tuned model adds almost perfectly",
        "accuracy",
        "99.74%",
        "an arm that fine-tunes pre-trained weights on sums",
        Threshold(0.99),
    ): _of(["pretrained"], AnswerErrors, lambda errors: errors.accuracy),
    Rule(
        "frozen",
        "A frozen pre-trained embedding is enough",
        "accuracy",
        "100%",
        "an arm with random weights and the frozen pre-trained embedding",
        Threshold(0.99),
    ): _of(["frozen"], AnswerErrors, lambda errors: errors.accuracy),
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
    ): _of(_HAS_EMBEDDING, EmbeddingSpectra, lambda result: len(_in_embedding(result) & _PERIODS)),
    Rule(
        "module-outliers",
        "The modules' logits have outliers at the same periods",
        f"how many of the four are outliers in some module, {_FOLLOWED}",
        "4",
        _ADDER,
        Threshold(4, 4, is_share=False),
    ): _of(_HAS_EMBEDDING, Probes, lambda found: len(_in_modules(found) & _PERIODS), _is_adder),
    Rule(
        "estimate-first",
        "The model estimates the sum before it pins it",
        "the lens's largest lead of within 10 over exact",
        "a plot",
        _ADDER,
        Threshold(0.25),
    ): _of(_HAS_EMBEDDING, Lens, lambda lens: max(lens.within_10 - lens.exact), _is_adder),
    Rule(
        "mlp-low", "The MLPs need their low band", _LOST, "64%", _FILTER, Threshold(0.1)
    ): _filtered("low", "mlp", _lost),
    Rule(
        "attention-low",
        "Attention does without its low band",
        _LOST,
        "1%",
        _FILTER,
        Threshold(high=0.05),
    ): _filtered("low", "attn", _lost),
    Rule(
        "attention-high", "Attention needs its high band", _LOST, "21%", _FILTER, Threshold(0.1)
    ): _filtered("high", "attn", _lost),
    Rule(
        "mlp-high",
        "The MLPs do without their high band",
        _LOST,
        "2%",
        _FILTER,
        Threshold(high=0.05),
    ): _filtered("high", "mlp", _lost),
    Rule(
        "low-errors",
        "Without the MLPs' low band, answers are off by tens",
        "multiples of 10 among the errors",
        "10, 50 and 100",
        f"{_FILTER}, {_ERRORS}",
        Threshold(0.5),
    ): _filtered("low", "mlp", lambda row: _share_of_errors(row.errors, "multiple_of_10")),
    Rule(
        "high-errors",
        "Without attention's high band, answers are a little off",
        "errors below 6 among the errors",
        "all",
        f"{_FILTER}, {_ERRORS}",
        Threshold(0.9),
    ): _filtered("high", "attn", lambda row: _share_of_errors(row.errors, "within_5")),
    Rule(
        "scratch-embedding",
        "An embedding learned from scratch has no outliers",
        "periods that are outliers",
        "0",
        _SCRATCH,
        Threshold(0, 0, is_share=False),
    ): _of(["scratch"], EmbeddingSpectra, lambda result: len(_in_embedding(result)), _can_do_task),
    Rule(
        "scratch-modules",
        "Nor have the modules of a model from scratch",
        f"periods that are outliers in some module, {_FOLLOWED}",
        "0",
        _SCRATCH,
        Threshold(0, 0, is_share=False),
    ): _of(["scratch"], Probes, lambda result: len(_in_modules(result)), _can_do_task),
    Rule(
        "scratch-errors",
        "A model from scratch misses only by 1 or 2",
        "errors within 2 among the errors",
        "100%",
        f"{_SCRATCH}, {_ERRORS}",
        Threshold(0.9),
    ): _of(["scratch"], AnswerErrors, partial(_share_of_errors, kind="within_2"), _can_do_task),
    Rule(
        "products",
        "Multiplication adds an outlier at period 3.33",
        f"1 if some module has it, {_FOLLOWED}",
        "a plot",
        "an unedited pre-trained embedding, in a model that gets half of its products right",
        Threshold(1, is_share=False),
    ): _of(
        _HAS_EMBEDDING, Probes, lambda found: 3.33 in _in_modules(found), _is_adder, operator.mul
    ),
    Rule(
        "prompted",
        "A prompted model's errors are multiples of 10",
        "multiples of 10 among the errors",
        "73% to 93%",
        f"a Hugging Face model that can do the sums after shots, {_ERRORS}",
        Threshold(0.5),
    ): _few_shot_tens,
}
