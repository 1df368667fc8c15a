"""The sentences at the top of a page, on results that are made up to have a known answer."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxfourier.analyses.behaviour.answer_errors import AnswerErrors
from jaxfourier.analyses.causal.ablation_rows import Ablation, AblationRow
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.task_scores import TaskScores
from jaxfourier.analyses.spectral.embedding_spectra import EmbeddingSpectra, embedding_spectra
from jaxfourier.analyses.spectral.module_spectra import ModuleSpectra
from jaxfourier.report.data.ablation_summary import main_filter
from jaxfourier.report.html import sentences
from jaxfourier.report.html.questions import by_question
from jaxfourier.studies.pooling import by_arm
from tests.studies.test_over_seeds import arm as trained_arm

ERRORS = AnswerErrors(200, 100, 0, 80, 10, 10, 0.5, 1.0, 1.0, 1.0, {}, 0.0)


def row(accuracy, control, band="modular", site="both", **changes):
    scores = {"accuracy": accuracy, "control_accuracy": control, "control_spread": 0.01}
    scores |= {"accuracy_lost": control - accuracy, "errors": ERRORS, "control": "off-peak"}
    return replace(AblationRow(site, band, 0, 1, rank=9, **scores), **changes)


def ablated(*rows_by_seed, accuracy=1.0, default_filters=True):
    runs = [
        RunAnalysis(
            f"seed-{seed}",
            {"default_filters": default_filters},
            {"ablation": Ablation([AblationRow(accuracy=accuracy), *rows])},
            arm="arm",
            scores=TaskScores(accuracy, 0.01),
        )
        for seed, rows in enumerate(rows_by_seed)
    ]
    return by_arm(runs)[0]


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [
        ([row(0.4, 0.95)], "needs the last-digit periods. The filter leaves the accuracy 55.0 "),
        ([row(0.9, 0.95)], "shows no clear need"),
        ([row(0.95, 0.7)], "25.0 percentage points above the control's"),
        ([row(0.6, 0.8, control_spread=0.3)], "shows no clear need"),
        ([row(0.0, 0.4)], "the control also destroys"),
        ([row(0.0, 1.0), row(1.0, 1.0)], "shows no clear need"),
        ([row(0.0, 1.0), row(0.5, 1.0), row(1.0, 1.0)], "The gap is clear in 2 of 3 seeds."),
        ([AblationRow("both", "modular", 0, 1, rank=9, degenerate=True)], "every other period"),
        ([row(1.0, 1.0, "low", rank=0)], "removing the low band removes nothing"),
    ],
)
def test_an_ablation_is_judged_against_its_control(seeds, expected):
    arm = ablated(*([seed] for seed in seeds))
    assert expected in sentences.ablation(arm, main_filter(arm))


def test_an_ablation_of_a_model_that_cannot_add_shows_no_need():
    arm = ablated([row(0.0, 0.15)], accuracy=0.15)
    assert sentences.ablation(arm, main_filter(arm)).startswith("cannot do the task")


def test_the_main_filter_is_fixed_in_advance_or_else_the_strongest_with_a_sound_control():
    others = [row(0.0, 0.45, "high"), row(0.8, 1.0, "5"), row(0.6, 1.0, "keep:10,5", "mlp")]
    planned = main_filter(ablated([*others, row(1.0, 1.0)]))
    assert (planned.row.band, planned.chosen_from) == ("modular", 1)
    arm = ablated(others, default_filters=False)
    strongest = main_filter(arm)
    assert (strongest.seeds, strongest.chosen_from) == ([others[2]], 3)
    name = "the periods outside periods 10 and 5 from the MLPs in layers 0 to 1"
    assert sentences.filter_name(arm, strongest.row) == name


def test_the_planted_periods_of_an_embedding_are_named():
    def planted(*periods):
        noise = np.random.default_rng(0).normal(size=(200, 64))
        waves = sum(np.cos(2 * np.pi * np.arange(200) / period) for period in periods)
        return noise + np.reshape(waves, (-1, 1))

    def described(bare, spaced):
        return sentences.embedding({EmbeddingSpectra: embedding_spectra("", bare, spaced)})

    assert described(planted(5, 2), planted()) == (
        "has outliers at periods 2 and 5 in its bare tokens, and no outlier in its spaced tokens."
    )
    all_five = 2, 2.5, 10 / 3, 5, 10
    assert described(planted(*all_five, 4), planted(*all_five)) == (
        "has outliers at all five last-digit periods: 2, 2.5, 3.33, 5 and 10. "
        "It also has an outlier at period 4."
    )
    assert "all five" not in described(planted(*all_five), planted(2, 2.5, 5, 10))


def test_only_the_periods_that_stand_out_in_a_module_are_named():
    peaks = [("mlp", 5, True), ("mlp", 10 / 3, True), ("mlp", 10, False), ("attn", 2, False)]
    peaks = [SimpleNamespace(site=at, period=period, stands_out=out) for at, period, out in peaks]
    assert sentences.modules({ModuleSpectra: SimpleNamespace(peaks=peaks)}) == (
        "writes periods 3.33 and 5 in its MLPs, and no such period in its attention."
    )


@pytest.mark.parametrize(
    ("mastered_at", "expected"),
    [
        ({0: 2, 1: 6}, "reaches 99% validation accuracy in both seeds, after 4 steps on average"),
        ({0: 2}, "reaches 99% validation accuracy in 1 of 2 seeds"),
        ({}, "never reaches 99%"),
    ],
)
def test_training_is_described_by_the_seeds_that_reach_99_percent(mastered_at, expected):
    assert sentences.training(trained_arm("", {0: 1.0, 1: 1.0}, mastered_at)).startswith(expected)


def test_an_analysis_without_a_question_gets_its_own():
    questions = by_question(["norms", "heads", "embeddings"])
    assert [(question.anchor, question.analyses) for question in questions] == [
        ("spectra", ["heads"]),
        ("analysis-norms", ["norms"]),
    ]
