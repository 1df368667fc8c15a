import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

import jaxfourier
from jaxfourier.analyses.core.runner import analyse_model
from jaxfourier.analyses.core.seed_statistics import Spread
from jaxfourier.analyses.core.table import Request
from jaxfourier.inference.subject import model_of
from jaxfourier.report.data.ablation_summary import is_informative
from jaxfourier.report.figures import selection as figures
from jaxfourier.report.html import page
from jaxfourier.report.views import VIEWS
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies.analysing import Analyses
from jaxfourier.studies.pooling import by_arm
from jaxfourier.studies.study_results import study_results
from tests.analyses.planting import save_embedding

FIGURES = [
    *("accuracy", "embeddings", "clusters", "errors", "lens", "spectra", "spectra-layers"),
    *("heads", "digits", "prompt", "reconstruction", "ablation", "ablation-errors"),
    *(
        "contrasts",
        "dynamics",
        "dynamics-2",
        "probes",
        "helix",
        "steering",
        "plane",
        "answer-helix",
    ),
]


def results(out, name):
    return json.loads((out / f"results/{name}.json").read_text())["arms"]


def test_the_page_stands_alone_and_keeps_text_as_text(finished):
    html = (finished[1] / "report.html").read_text()
    anchors = re.findall(r' id="(.*?)"', html)
    assert len(set(anchors)) == len(anchors)
    assert set() < set(re.findall(r'href="#(.*?)"', html)) <= set(anchors)
    explorer, *links = re.findall(r'(?:src|href)="([^#].*?)"', html)
    assert explorer == "explorer.html"
    assert [link[:15] for link in links] == ["data:image/webp"] * len(FIGURES)
    assert {path.stem for path in finished[1].glob("figures/*.png")} == set(FIGURES)
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt; costs $5 &amp; $6" in html


def test_the_page_answers_first_and_folds_the_rest(finished):
    html = (finished[1] / "report.html").read_text("utf-8")
    opening, _, folds = html.partition('<div class="folds">')
    mean = results(finished[1], "accuracy")[0]["test_accuracy"]["mean"]
    example = "Put together 3 and 4.&#34;</code> has the answer 7."
    figures = '<img alt="Validation accuracy', '<img alt="Fourier spectra', '<div class="bars">'
    parts = f"{mean:.2%}</strong> for", "cannot do the task", example, *figures
    assert (places := list(map(opening.index, parts))) == sorted(places)
    assert opening.count("<img") == 2 and " open>" not in folds

    rows = [row for row in results(finished[1], "ablation") if row["name"] == "tuned"]
    [last_digit] = (row for row in rows if (row["band"], row["site"]) == ("modular", "both"))
    accuracies = rows[0]["accuracy"], last_digit["accuracy"], last_digit["control_accuracy"]
    bars = re.findall(r'style="width: (.*?)"', opening)
    assert bars[:3] == [f"{accuracy['mean']:.1%}" for accuracy in accuracies]


def test_a_link_opens_its_fold_and_every_fold_prints(finished, browser):
    shown_images = "[...document.images].filter(image => image.checkVisibility()).length"
    with browser.new_page() as tab:
        tab.goto((finished[1] / "report.html").as_uri())
        assert tab.evaluate(shown_images) == 2
        tab.get_by_role("link", name="See all filters").click()
        expect(tab.get_by_alt_text("Accuracy under each filter")).to_be_in_viewport()
        assert tab.evaluate(shown_images) == 4
        tab.emulate_media(media="print")
        assert tab.evaluate(shown_images) == len(FIGURES)


def test_only_filters_with_a_sound_control_say_something():
    def row(accuracy, control):
        return SimpleNamespace(
            accuracy=Spread(accuracy, None), control_accuracy=Spread(control, None)
        )

    rows = [row(0.9, None), row(0.2, 0.8), row(0.1, 0.3), row(None, None)]
    assert [is_informative(each, rows[0]) for each in rows] == [True, True, False, False]


def test_the_numbers_agree_with_the_summary(finished):
    out = finished[1]
    runs = [run for run in jaxfourier.status(out)["runs"] if run["arm"] == "tuned"]
    losses = [run["test_loss"] for run in runs]
    mean, deviation = np.mean(losses), np.std(losses, ddof=1)
    accuracy, errors = results(out, "accuracy")[0], results(out, "errors")[0]
    assert accuracy["test_loss"] == pytest.approx({"mean": mean, "deviation": deviation})
    assert f"{mean:.4f} ± {deviation:.4f}" in (out / "report.html").read_text()
    assert accuracy["curve"]["accuracy"][-1] == accuracy["val_accuracy"]
    for run, counts in zip(runs, errors["seeds"], strict=True):
        assert 1 - counts["wrong"] / counts["total"] == pytest.approx(run["test_accuracy"])
    assert errors["pooled"]["wrong"] == sum(seed["wrong"] for seed in errors["seeds"])

    spectra = results(out, "embeddings")[0]
    each = [seed["bare"]["magnitudes"] for seed in spectra["seeds"]]
    np.testing.assert_allclose(spectra["pooled"]["bare"]["magnitudes"], np.mean(each, axis=0))


@pytest.mark.renders
def test_everything_derived_is_rebuilt_the_same(finished, tmp_path):
    # One run is analysed again, and the others' analyses are read back.
    derived = ("report.html", "summary.json", "figures", "results")
    out = shutil.copytree(finished[1], tmp_path / "out", ignore=shutil.ignore_patterns(*derived))
    (out / "tuned/seed-0/analyses.npz").unlink()
    jaxfourier.rebuild_report(out)
    names = ["report.html", "summary.json"]
    for kind in ("figures", "results"):
        names += [path.relative_to(finished[1]) for path in (finished[1] / kind).iterdir()]
    for name in names:
        assert (out / name).read_bytes() == (finished[1] / name).read_bytes(), name


def test_unfinished_and_pending_seeds_stay_out_of_the_means(finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")
    for run in ("tuned/seed-1", "scratch/seed-0"):
        (out / run / "outcome.json").unlink()
    shutil.rmtree(out / "scratch/seed-1")
    runs = jaxfourier.rebuild_report(out)["runs"]
    assert [run["status"] for run in runs] == ["finished", "unfinished", "unfinished", "pending"]
    tuned, scratch = results(out, "accuracy")
    assert tuned["test_loss"] == {"mean": runs[0]["test_loss"], "deviation": None}
    assert scratch["test_loss"] == {"mean": None, "deviation": None}


def test_curves_show_each_seed_and_the_mean(finished):
    lines = jaxfourier.plot(jaxfourier.compare(finished[1])).axes[0].lines
    assert len(lines) == 2 * 3
    *seeds, mean = (line.get_ydata() for line in lines[:3])
    curve = jaxfourier.metrics(finished[1]).query("arm == 'tuned' and seed == 1")
    assert list(seeds[1]) == curve.val_accuracy.tolist()
    np.testing.assert_allclose(mean, np.mean(seeds, axis=0))


@pytest.mark.renders
def test_many_arms_go_on_to_further_figures(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "ARMS_PER_FIGURE", 2)
    monkeypatch.setitem(VIEWS, "errors", replace(VIEWS["errors"], arms_per_figure=2))
    study = study_results(RunFolder(finished[1]))
    run = analyse_model(model_of(jaxfourier.load(finished[1], "tuned", 0)), Request(["errors"]))
    arms = [replace(study.arms[0], name=name) for name in "abc"]
    findings = by_arm(replace(run, arm=name) for name in "abc")
    page.write_report(
        tmp_path / "report.html",
        "many",
        Analyses(findings),
        replace(study, arms=arms, contrasts=[], dynamics=[]),
    )
    assert (tmp_path / "figures/errors-2.png").exists()
    assert (tmp_path / "report.html").read_text().count("<img") == 4


def test_outliers_are_labelled_by_period_and_noise_is_not(tmp_path):
    noise = np.random.default_rng(0).normal(size=(521, 64))
    planted = noise + np.cos(2 * np.pi * np.arange(521) * 0.3)[:, None]
    found = jaxfourier.embeddings(save_embedding(tmp_path, planted, noise))
    bare, spaced = jaxfourier.plot(found).axes
    assert [text.get_text() for text in bare.texts] == ["3.33"]
    assert not spaced.texts
