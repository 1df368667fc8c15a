"""A report computes and writes only what has changed."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxfourier
from jaxfourier.api import sweeping
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies import kept_analyses, run_analyses
from jaxfourier.studies.study_results import study_results
from tests.support import GPT2, snapshot


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "out")


@pytest.fixture
def analysed(monkeypatch):
    """The names of the runs that are analysed, each by the errors alone."""
    names, analyse_model = [], run_analyses.analyse_model

    def briefly(model, request):
        names.append(model.name)
        return analyse_model(model, type(request)(["errors"]))

    monkeypatch.setattr(run_analyses, "analyse_model", briefly)
    return names


def analyse(out):
    folder = RunFolder(out)
    return run_analyses.analyse_runs(folder, study_results(folder).arms, False, {})


def test_an_unchanged_report_is_left_as_it_is(out):
    before = snapshot(out)
    jaxfourier.rebuild_report(out)
    changed = {path.name for path, file in snapshot(out).items() if before[path] != file}
    assert changed == {"summary.json"}  # An analysis would write its analyses.npz again.


def test_only_a_run_whose_inputs_changed_is_analysed_again(out, analysed, monkeypatch):
    shutil.rmtree(out / "tuned/seed-1/checkpoints/10")
    shutil.copytree(out / "tuned/seed-0/checkpoints/10", out / "tuned/seed-1/checkpoints/10")
    (out / "scratch/seed-0/analyses.npz").write_bytes(b"cut")
    analyse(out)
    analyse(out)
    assert analysed == ["tuned/seed-1", "scratch/seed-0"]
    monkeypatch.setattr(kept_analyses, "code_digest", lambda: "a later version")
    analyse(out)
    assert len(analysed) == 6


def test_an_interrupted_report_goes_on(out, analysed, monkeypatch):
    for path in out.glob("*/*/analyses.npz"):
        path.unlink()
    load = run_analyses.load_model

    def interrupted(folder, run, **options):
        if run.arm == "scratch":
            raise KeyboardInterrupt
        return load(folder, run, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_analyses, "load_model", interrupted)
        jaxfourier.rebuild_report(out)
    analyse(out)
    assert analysed == ["tuned/seed-0", "tuned/seed-1", "scratch/seed-0", "scratch/seed-1"]


def test_stale_files_go_and_a_users_own_stay(out, monkeypatch):
    (out / "figures/mine.png").touch()
    jaxfourier.rebuild_report(out, extra={"own": lambda subject: pd.DataFrame({"x": [1]})})
    assert len(pd.read_csv(out / "results/own.csv")) == 4
    record = json.loads((out / "report.provenance.json").read_text())
    record["files"] += ["manifest.json", "results/../study.toml"]
    (out / "report.provenance.json").write_text(json.dumps(record))

    monkeypatch.setattr(sweeping, "write_report", lambda *_: ({}, ["report.html"]))
    jaxfourier.rebuild_report(out)
    assert [path.name for path in (*out.glob("figures/*"), *out.glob("results/*"))] == ["mine.png"]
    assert (out / "manifest.json").exists() and (out / "study.toml").exists()


def test_a_kept_file_makes_only_our_own_dataclasses(out):
    run = RunFolder(out).run("tuned", 0)
    for kind in (["pstats", "FunctionProfile"], ["jaxfourier.storage", "remove"]):
        tree = json.dumps({"class": kind, "fields": {"items": []}}).encode()
        np.savez(content := io.BytesIO(), key="k", tree=np.frombuffer(tree, np.uint8))
        run.analyses_file.write_bytes(content.getvalue())
        assert kept_analyses.read(run, "k") is None


def test_a_sweep_records_what_made_it(finished):
    [sweep] = json.loads((finished[1] / "manifest.json").read_text())["sweeps"]
    assert sweep["command"] and sweep["date"] and sweep["version"] == jaxfourier.__version__
    assert sweep["arms"]["tuned"]["templates"][2] == "Calculate {a} + {b}."


@pytest.mark.download
def test_a_hub_models_commit_is_known():
    commit = Pretrained(GPT2).hub_commit
    assert len(commit) == 40 and int(commit, 16)
