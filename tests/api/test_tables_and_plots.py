import copy
import json
import pickle
import re
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure
from typer.testing import CliRunner

import jaxfourier
from jaxfourier import InputError
from jaxfourier.cli.commands import app
from jaxfourier.report.figures import style
from jaxfourier.report.figures.style import save_figure
from jaxfourier.report.html import page


def test_metrics_and_results_have_a_row_for_each_validation_and_run(finished, smoke):
    curves, runs = jaxfourier.metrics(finished[1], smoke), jaxfourier.results(finished[1], smoke)
    assert curves.groupby(["study", "arm", "seed"]).size().tolist() == [3, 3, 3, 3, 13]
    last = curves.groupby(["study", "arm", "seed"], sort=False).last()
    assert last.val_accuracy.tolist() == runs.val_accuracy.tolist()
    assert runs["model.weights"].tolist() == ["pretrained"] * 2 + ["random"] * 3


def test_the_logged_training_accuracy_is_that_of_the_first_training_prompts(smoke):
    subject = jaxfourier.load(smoke)
    as_many = len(jaxfourier.examples(subject)[0])
    errors = jaxfourier.answer_errors(subject, split="train", limit=as_many)
    last = jaxfourier.metrics(smoke).iloc[-1]
    assert last.train_accuracy == pytest.approx(errors.accuracy) != last.val_accuracy


@pytest.mark.renders
def test_compare_sets_the_arms_of_several_folders_side_by_side(finished, smoke, tmp_path):
    command = ["compare", str(finished[1]), str(smoke), "--out", str(tmp_path), "--pdf"]
    result = CliRunner().invoke(app, command)
    assert "smoke/scratch differs from out/tuned in seeds, task.templates" in result.output
    arms = json.loads((tmp_path / "compare.json").read_text())["arms"]
    assert [(arm["study"], arm["arm"]) for arm in arms] == [
        ("out", "tuned"),
        ("out", "scratch"),
        ("smoke", "scratch"),
    ]
    assert arms[2]["test_accuracy"]["mean"] == jaxfourier.status(smoke)["runs"][0]["test_accuracy"]
    assert (tmp_path / "compare.pdf").read_bytes().startswith(b"%PDF")
    assert ">Validation accuracy</text>" in (tmp_path / "compare.svg").read_text()
    with pytest.raises(InputError, match="--pdf needs --out"):
        jaxfourier.compare(smoke, pdf=True)


def test_two_folders_of_one_name_stay_apart(smoke, tmp_path):
    twin = shutil.copytree(smoke, tmp_path / smoke.name)
    assert jaxfourier.results(smoke, twin).study.tolist() == [str(smoke), str(twin)]


CALLS = (
    "logit_lens module_spectra head_spectra probes patching helix answer_helix steering neurons "
    "module_logits reconstruct_logits number_clusters answer_errors accuracy_plane"
)


@pytest.mark.parametrize("call", CALLS.split())
def test_every_result_has_a_table_and_a_figure(finished, call):
    subject = jaxfourier.load(finished[1], "tuned", 0)
    result = getattr(jaxfourier, call)(
        subject, **({"limit": 16, "split": "train"} if call == "neurons" else {})
    )
    assert len(result.to_frame()) > 0
    assert jaxfourier.plot(result).axes[0].has_data()
    figure = Figure()
    other, own = figure.subplots(1, 2)
    assert jaxfourier.plot(result, own) is figure
    assert own.has_data() and not other.has_data()


def test_documents_have_a_table_and_a_figure_and_stay_dictionaries(finished):
    lens = jaxfourier.analyze(finished[1], only=["lens"])["lens"]
    assert json.loads(json.dumps(lens)) == yaml.safe_load(yaml.safe_dump(lens)) == lens
    for twin in (
        lens.copy(),
        copy.copy(lens),
        copy.deepcopy(lens),
        pickle.loads(pickle.dumps(lens)),
    ):
        assert twin == lens and twin.to_frame().equals(lens.to_frame())
    assert jaxfourier.plot(copy.deepcopy(lens)).axes
    assert len(lens.to_frame()) == 4 * 3
    colours = [axes.lines[0].get_color() for axes in jaxfourier.plot(lens).axes]
    assert colours == [style.colour(0), style.colour(1)]
    with pytest.raises(InputError, match="no figure for"):
        jaxfourier.plot(np.zeros(3))


def test_a_files_errors_have_a_table_and_a_figure(tmp_path):
    (tmp_path / "replies.csv").write_text("a,b,answer,model\n1,2,3,x\n1,2,13,y\n")
    errors = jaxfourier.file_errors(tmp_path / "replies.csv")
    assert errors.to_frame()[["model", "accuracy"]].values.tolist() == [["x", 1], ["y", 0]]
    assert jaxfourier.plot(errors).axes[0].has_data()


def test_a_users_table_keeps_an_index_that_says_something(smoke):
    extra = {"top": lambda _: pd.Series([0.1, 0.9, 0.3, 0.7]).nlargest(2)}
    found = jaxfourier.analyze(smoke, only=["prompt"], extra=extra)
    assert found["top"].to_frame()["index"].tolist() == [1, 3]


def test_a_users_results_of_other_kinds_are_shown_or_named(finished, tmp_path):
    def unprintable(_):
        (figure := Figure()).subplots().xaxis.set_major_formatter(lambda *_: {}["tick"])
        return figure

    reused = Figure()
    extra = {
        "cells": lambda _: pd.DataFrame({"v": list(np.eye(2)), "x": [np.inf, 1]}),
        "counts": lambda _: pd.DataFrame({"k": [5, 5]}).groupby("k").k.count(),
        "whole": lambda subject: jaxfourier.analyze(subject, only="errors")["errors"],
        "reused": lambda _: reused,
        "unprintable": unprintable,
    }
    with mock.patch.object(page, "_saved", lambda figure, *_: figure.draw_without_rendering()):
        found = jaxfourier.analyze(finished[1], tmp_path, arm="tuned", only="errors", extra=extra)
    assert not any(found[name]["failures"] for name in ("cells", "counts", "whole"))
    assert (tmp_path / "results/cells.csv").read_text().splitlines()[1].endswith('"[1.0, 0.0]",')
    assert found["counts"].to_frame()[["by_k", "k"]].values.tolist() == [[5, 2]] * 2
    assert len(found["reused"]["failures"]) == 2
    assert "KeyError" in (tmp_path / "report.html").read_text("utf-8")


def test_a_page_opens_with_a_leak_and_neurons_warn_of_chance(finished, tmp_path, caplog):
    subject = jaxfourier.load(finished[1], "scratch", 0)
    found = jaxfourier.analyze(subject, tmp_path, only="errors", task={"data_seed": 1})
    assert (count := found["errors"]["arms"][0]["scores"]["leaked_prompts"])
    assert re.search(rf"has a leak.*\s+{count} of", (tmp_path / "report.html").read_text("utf-8"))
    jaxfourier.neurons(subject, split="train")
    assert "cannot do the task" in caplog.text


def test_an_earlier_pdf_is_kept_up_to_date(tmp_path):
    (tmp_path / "lens.pdf").touch()
    save_figure(Figure((1, 1)), tmp_path, "lens")
    assert (tmp_path / "lens.pdf").read_bytes().startswith(b"%PDF")


def norms(subject):
    return pd.DataFrame({"seed": [7], "<b>": [float(np.linalg.norm(subject.weights["positions"]))]})


def fails_once(subject):
    return 1 / (subject.name != "tuned/seed-1") and Figure()


def test_a_users_analyses_run_over_all_seeds_and_may_fail(finished, tmp_path):
    extra = {"norms": norms, "fragile": fails_once, "wrong": lambda subject: 3}
    found = jaxfourier.analyze(finished[1], tmp_path, only=["lens"], extra=extra)
    table = pd.read_csv(tmp_path / "results/norms.csv")
    assert table.run_seed.tolist() == [0, 1, 0, 1] and table["<b>"].nunique() == 4
    assert found["norms"].to_frame()["<b>"].tolist() == pytest.approx(table["<b>"].tolist())
    assert list(found["fragile"]["failures"]) == ["tuned/seed-1"]
    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.count('alt="fragile of') == 3
    assert "failed on tuned/seed-1: ZeroDivisionError" in html
    assert "not a DataFrame or a Figure" in html and "&lt;b&gt;" in html and "Logit lens" in html

    record = json.loads((tmp_path / "report.provenance.json").read_text())
    assert record["version"] == jaxfourier.__version__ and record["date"][:10] in html
    assert "Calculate {a} + {b}." in record["arms"]["tuned"]["templates"]


@pytest.mark.parametrize("name", ["../up", "lens", "Claims", "errors-2", ""])
def test_a_name_that_would_take_another_file_is_refused(name):
    with pytest.raises(InputError, match="in extra"):
        jaxfourier.analyze("anywhere", extra={name: norms})
