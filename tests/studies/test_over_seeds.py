"""Contrasts, dynamics and claims, on figures that are made up to have a known answer."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import jaxfourier
from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation import Ablation, AblationRow
from jaxfourier.analyses.core import runner as examining
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.analyses.core.task_scores import TaskScores
from jaxfourier.analyses.probing.probes import Probes
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, Spectrum
from jaxfourier.runs.run import DynamicsRecord, Metrics, RunSummary
from jaxfourier.studies.arm_results import SeedResults
from jaxfourier.studies.claims.addition import addition_claims
from jaxfourier.studies.claims.verdicts import FailedPart
from jaxfourier.studies.contrasts import Difference, Interval, contrast_arms
from jaxfourier.studies.dynamics import trace_dynamics
from jaxfourier.studies.pooling import by_arm


def arm(name, accuracies, mastered_at=None, start="other", **settings):
    seeds = [
        SeedResults(
            seed,
            RunSummary("finished" if accuracy else "failed", 9, accuracy, accuracy),
            [
                Metrics(step, 0, 0, 0, 0.99 if step >= (mastered_at or {}).get(seed, 99) else 0.98)
                for step in range(10)
            ],
        )
        for seed, accuracy in accuracies.items()
    ]
    scores = {"finished": len(seeds), "val_accuracy": spread(list(accuracies.values()))}
    settings = {"task.name": "addition", "task.operands": 2, "model.width": 8} | settings
    return SimpleNamespace(
        name=name, seeds=seeds, edits=[], start=start, settings=settings, **scores
    )


def test_differences_are_paired_by_seed():
    first = arm("first", {0: 0.5, 1: 0.7, 2: 0.9, 3: 0.6}, {0: 2, 1: 4, 2: 6, 3: 1})
    second = arm("second", {2: 0.8, 1: 0.62, 0: 0.41, 3: None, 7: 0.1}, {0: 3, 1: 6, 2: 9})
    reference, other = contrast_arms([first, second])
    expected = stats.ttest_rel([0.41, 0.62, 0.8], [0.5, 0.7, 0.9]).confidence_interval()
    assert list(vars(other.accuracy_difference).values()) == pytest.approx([-0.09, *expected])
    assert (other.paired_seeds, other.steps_difference.mean) == (3, 2)
    assert (reference.steps_to_99.mean, reference.accuracy_difference) == (3.25, Interval())
    assert (other.reached_99, other.steps_to_99) == (3, Interval())  # Seed 7 never got there.


def records(feature_from, has_explained=True):
    random = np.random.default_rng(0)
    for step in range(0, 100, 10):
        following = random.uniform(0, 0.6, (2, 21))
        following[1, 8] += 4 * (step >= feature_from)
        accuracy = [0.5, 0.95 if step >= 60 else 0.25, 0.1]
        following[1, 4] += 1.2 * (step >= feature_from)  # In step, but never above the baseline.
        magnitude = np.hypot(following, 2)
        explained = np.square(following / magnitude).tolist() if has_explained else None
        spectra = magnitude.tolist(), np.full((2, 21), 2.0).tolist(), following.tolist()
        yield DynamicsRecord(step, accuracy, *spectra, explained)


@pytest.mark.parametrize("has_explained", [True, False])
def test_dynamics_time_a_planted_feature_and_find_none_in_noise(has_explained):
    onsets = trace_dynamics("arm", 0, list(records(40, has_explained))).onsets
    events = [(at.period, at.feature_step, at.accuracy_step) for at in onsets]
    assert events == [(2, None, None), (5, 40, 60), (10, None, None)]
    assert not any(at.feature_step for at in trace_dynamics("arm", 0, list(records(999))).onsets)


def run(accuracy, start="frozen", rows=(), **method):
    method = {"task": "addition", "split": "test", "shots": 0, "default_filters": True} | method
    errors = AnswerErrors(200, 100, 0, 80, 10, 10, accuracy, 1.0, 1.0, 1.0, {}, 0.0)
    table = [AblationRow(accuracy=accuracy), *(replace(row, errors=errors) for row in rows)]
    results = {"errors": errors, "ablation": Ablation(table)}
    return RunAnalysis("run", method, results, start, scores=TaskScores(accuracy, 0.01))


def verdicts(*runs, arms=()):
    claims = addition_claims([SimpleNamespace(name="arm", compared=runs)], arms)
    return {claim.key: claim.verdict for claim in claims if claim.verdict != "not tested"}


def test_a_claim_holds_if_most_seeds_meet_its_threshold():
    assert verdicts(run(1.0), run(0.99), run(0.3)) == {"frozen": "holds"}
    assert verdicts(run(1.0), run(0.989)) == {"frozen": "does not hold"}
    assert verdicts(run(0.5, "scratch")) == {"scratch-errors": "does not hold"}
    assert verdicts(run(0.5, "prompted", shots=4)) == {"prompted": "holds"}


@pytest.mark.parametrize(
    "other",
    [
        run(1.0, "edited"),
        run(1.0, "prompted"),
        run(1.0, task="custom"),
        replace(run(0.1), is_fair_test=False),
    ],
)
def test_a_run_that_a_claim_is_not_about_does_not_test_it(other):
    assert verdicts(other) == {}


def test_only_a_runs_last_step_and_own_task_are_a_fair_test(finished, tmp_path, monkeypatch):
    def is_fair(step=None, **asked):
        jaxfourier.analyze(
            finished[1] / "tuned/seed-0", tmp_path, only="errors", step=step, **asked
        )
        claims = json.loads((tmp_path / "results/claims.json").read_text())["claims"]
        [verdict] = (claim["verdict"] for claim in claims if claim["key"] == "fine-tuned")
        return verdict != "not tested"

    assert not is_fair()  # Its test split has ten prompts.
    monkeypatch.setattr(examining, "FEW_PROMPTS", 5)
    assert is_fair()
    assert not any([is_fair(0), is_fair(task="rpn"), is_fair(split="train"), is_fair(shots=1)])


def test_an_outlier_that_ignores_the_answer_bears_out_no_claim():
    def with_spikes(explained):
        spikes = [SimpleNamespace(period=at, explained=explained) for at in (2, 2.5, 5, 10)]
        found = run(1.0)
        found.results["probes"] = Probes(0, [], np.zeros(0), spikes)
        return verdicts(found)["module-outliers"]

    assert (with_spikes(0.8), with_spikes(0.01)) == ("holds", "does not hold")


def claim_on_outliers(key, start, *periods_by_seed):
    runs = [run(1.0, start) for _ in periods_by_seed]
    for found, periods in zip(runs, periods_by_seed, strict=True):
        spikes = [SimpleNamespace(period=period, explained=0.8) for period in periods]
        found.results["probes"] = Probes(0, [], np.zeros(0), spikes)
    claims = addition_claims([SimpleNamespace(name="arm", compared=runs)], [])
    return next(claim for claim in claims if claim.key == key)


def test_a_claim_names_the_periods_that_fail_it():
    seeds = [2, 2.5, 5], [2.5, 5], [2, 2.5, 5, 10]
    claim = claim_on_outliers("module-outliers", "frozen", *seeds)
    assert claim.failed_parts == [FailedPart("period 10", 2), FailedPart("period 2", 1)]
    assert claim.result.startswith("The modules have outliers at 3 ± 1 of these periods.")
    assert claim.result.endswith(
        "at period 10 (in 2 of 3 seeds) and period 2 (in 1 of 3 seeds). "
        "The claim needs 4 periods in most seeds, and gets that in 1 of 3 seeds."
    )
    unexpected = claim_on_outliers("scratch-modules", "scratch", [10 / 3])
    assert "There is an outlier at period 3.33. The claim needs 0 outliers." in unexpected.result
    assert claim_on_outliers("module-outliers", "frozen", seeds[2]).failed_parts == []


def test_a_difference_of_accuracies_is_given_in_percentage_points():
    rows = [AblationRow("mlp", "low", accuracy=0.3, control_accuracy=0.925)]
    claims = addition_claims([SimpleNamespace(name="arm", compared=[run(1.0, rows=rows)])], [])
    [claim] = (claim for claim in claims if claim.key == "mlp-low")
    assert (claim.bar, claim.ours.mean) == ("≥ 10%", pytest.approx(0.625))
    assert "costs 62.5 percentage points" in claim.result
    assert claim.result.endswith("needs at least 10 percentage points.")


def test_a_filter_is_judged_beside_its_control():
    rows = [
        AblationRow("mlp", "low", accuracy=0.3, control_accuracy=0.9),
        AblationRow("attn", "low", accuracy=0.6, control_accuracy=0.62),
        AblationRow(
            "attn", "high", accuracy=0.0, control_accuracy=0.3
        ),  # The control ruins it too.
        AblationRow("mlp", "high", degenerate=True),
    ]
    held = dict.fromkeys(["frozen", "mlp-low", "attention-low", "low-errors"], "holds")
    assert verdicts(run(1.0, rows=rows)) == held
    assert verdicts(run(1.0, rows=rows, default_filters=False)) == {"frozen": "holds"}


def test_the_frozen_arm_must_beat_the_best_scratch_arm_of_its_shape():
    arms = [
        arm("frozen", {0: 0.9}, start="frozen"),
        arm("weak", {0: 0.2}, start="scratch"),
        arm("wide", {0: 1.0}, start="scratch", **{"model.width": 64}),
    ]
    able = replace(run(0.9), results={}, arm="frozen", seed=0)
    assert verdicts(able, arms=arms) == {"beats-scratch": "holds"}
    strong = arm("strong", {0: 0.88}, start="scratch")
    assert verdicts(able, arms=[*arms, strong]) == {"beats-scratch": "does not hold"}


def test_a_lead_between_two_models_that_cannot_add_is_no_lead():
    arms = [arm("frozen", {0: 0.09}, start="frozen"), arm("scratch", {0: 0.01}, start="scratch")]
    assert verdicts(replace(run(0.09), results={}, arm="frozen", seed=0), arms=arms) == {}


def test_a_model_that_learned_nothing_bears_out_no_claim():
    def without_outliers(accuracy, start, **method):
        found = run(accuracy, start, **method)
        found.results["probes"] = Probes(0, [], np.zeros(0), [])
        found.results["embeddings"] = EmbeddingSpectra("", Spectrum(521, 520, [], 1.0, []), None)
        return verdicts(found)

    assert without_outliers(0.5, "scratch")["scratch-embedding"] == "holds"
    assert without_outliers(0.5, "scratch")["scratch-modules"] == "holds"
    assert without_outliers(0.1, "scratch") == {}
    assert "prompted" not in without_outliers(0.0, "prompted", shots=4)
    assert not TaskScores(0.9, guess_accuracy=0.9).can_do_task


def test_a_comparison_lists_every_key_in_which_its_arms_differ():
    arms = [
        arm("frozen", {0: 0.9}, start="frozen", **{"model.init_std": 0.088, "train.lr": 1}),
        arm("scratch", {0: 0.5}, start="scratch", **{"model.init_std": 0.01, "train.lr": 1}),
    ]
    assert contrast_arms(arms)[1].differences == [Difference("model.init_std", 0.01, 0.088)]
    able = SimpleNamespace(name="frozen", compared=[replace(run(0.9), arm="frozen", seed=0)])
    [claim] = (each for each in addition_claims([able], arms) if each.key == "beats-scratch")
    assert claim.compared_with == "scratch"
    assert claim.differences == [Difference("model.init_std", 0.088, 0.01)]


def test_an_interval_of_steps_is_no_finer_than_the_validations():
    first, second = (arm("", {0: 1.0, 1: 1.0}, {0: step, 1: step}) for step in (4, 7))
    reference, other = contrast_arms([first, second])
    assert reference.steps_to_99 == Interval(4, 3, 4)
    assert other.steps_difference == Interval(3, 2, 4)


def test_a_report_has_the_claims_that_its_runs_test(grokked):
    claims = json.loads((grokked / "results/claims.json").read_text())["claims"]
    found = {(claim["key"], claim["arm"]): claim["verdict"] for claim in claims}
    # Training is chaotic: under some JAX versions one seed stops a few test pairs short.
    passed = [run["test_accuracy"] >= 0.99 for run in jaxfourier.status(grokked)["runs"]]
    agreeing = [claim["seeds_agreeing"] for claim in claims if claim["key"] == "groks"]
    assert agreeing == [sum(passed[:2]), 0] and any(passed)
    assert found["groks", "groks"] == ("holds" if all(passed[:2]) else "does not hold")
    assert found["groks", "memorises"] == "does not hold"
    assert (found["excluded", "groks"], found["frozen", None]) == ("holds", "not tested")
    assert ("excluded", "memorises") not in found
    html = (grokked / "report.html").read_text("utf-8")
    assert all(claim["result"] in html for claim in claims if claim["arm"])
    header = (grokked / "results/claims.csv").read_text("utf-8").splitlines()[0]
    assert header.endswith(",needs,compared_with,page,differing_keys,result")


def test_a_failed_seed_is_left_out_however_far_it_came():
    early = RunAnalysis("a/seed-0", {}, {}, arm="a", step=10, status="finished", stopped_early=True)
    [found] = by_arm([early, RunAnalysis("a/seed-1", {}, {}, arm="a", step=20, status="failed")])
    assert found.compared == [early]
