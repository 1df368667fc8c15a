"""What a report holds for each run. The tests count objects, since memory is hard to measure."""

import shutil
import weakref
from dataclasses import fields, replace

import numpy as np
import pytest

from jaxfourier import storage
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.analyses.neurons.survey import Neurons
from jaxfourier.report import result_files
from jaxfourier.report.data.tables import as_csv
from jaxfourier.report.html import page
from jaxfourier.report.views import VIEWS, documents_of
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies import kept_analyses, run_analyses
from jaxfourier.studies.study_results import study_results


def analyse(out):
    folder = RunFolder(out)
    return run_analyses.analyse_runs(folder, study_results(folder).arms, False, {})


def filled(kind, **values):
    return kind(**{field.name: 0 for field in fields(kind)} | values)


def test_only_an_arms_first_run_holds_the_arrays_of_the_figures(finished, tmp_path, monkeypatch):
    out = shutil.copytree(finished[1], tmp_path / "out", ignore=shutil.ignore_patterns("*.npz"))
    results = {
        "neurons": filled(Neurons, maps=np.ones((2, 3, 3)), top=[]),
        "circuit": filled(Circuit, arrays={"attention": np.ones(3)}),
    }

    def analyse_model(model, _):
        return RunAnalysis(model.name, {}, results, arm=model.training.arm)

    monkeypatch.setattr(run_analyses, "analyse_model", analyse_model)
    for _ in ("analysed", "read from the cache"):
        analyses = analyse(out)
        runs = [run for arm in analyses.arms for run in arm.runs]
        assert [run[Neurons].maps.size for run in runs] == [18, 0, 18, 0]
        assert [len(run[Circuit].arrays) for run in runs] == [1, 0, 1, 0]
    kept = kept_analyses.read(RunFolder(out).run("tuned", 1), analyses.keys[1])
    assert kept[Neurons].maps.size == 18


class Watched(dict):
    """A dictionary that can have a weak reference."""


def test_one_analysis_at_a_time_is_held_as_lists_and_tables(finished, tmp_path, monkeypatch):
    references, held = [], []

    def count_held():
        return sum(reference() is not None for reference in references)

    def watched(view):
        def document(*arguments):
            held.append(count_held())
            references.append(weakref.ref(content := Watched(view.document(*arguments))))
            return content

        def tables(*arguments):
            built = view.tables(*arguments)
            references.extend(map(weakref.ref, built.values()))
            return built

        return replace(view, document=document, tables=tables)

    def stop(*_):
        raise KeyboardInterrupt

    for name, view in VIEWS.items():
        monkeypatch.setitem(VIEWS, name, watched(view))
    analyses, study = analyse(finished[1]), study_results(RunFolder(finished[1]))
    monkeypatch.setattr(page, "draw_all", lambda *_: held.append(count_held()) or ())
    monkeypatch.setattr(page, "page_template", stop)
    with pytest.raises(KeyboardInterrupt):
        page.write_report(tmp_path / "report.html", "title", analyses, study)
    assert held == [0] * (len(analyses.arms[0].first.results) + 1)


@pytest.mark.parametrize("name", ["lens", "ablation"])
def test_files_in_pieces_equal_those_written_at_once(finished, tmp_path, monkeypatch, name):
    arms, files, row_counts = analyse(finished[1]).arms, {}, []
    monkeypatch.setattr(result_files, "ROWS_AT_A_TIME", 7)
    monkeypatch.setattr(
        result_files, "as_csv", lambda table: row_counts.append(len(table)) or as_csv(table)
    )
    result_files.save_analysis(arms, name, files.__setitem__)
    assert max(row_counts) == 7

    document = documents_of(arms)[name]
    storage.write_json(tmp_path / "whole.json", document)
    tables = VIEWS[name].tables(arms, name, document)
    expected = {f"{key}.csv": as_csv(table).encode() for key, table in tables.items()}
    assert files == expected | {f"{name}.json": (tmp_path / "whole.json").read_bytes()}
