"""Ablation tables over many bands, values of tau and steps, and how they resume."""

import json
import shutil

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.causal import ablation, filters
from jaxfourier.analyses.core import progress
from jaxfourier.api import analysing
from jaxfourier.inference import decoding
from jaxfourier.report.figures import ablation_sweeps
from jaxfourier.report.views import documents_of
from jaxfourier.studies import kept_analyses
from tests.report.test_figures import unlabelled
from tests.support import invoke

FEW = {"sites": "mlp", "controls": 1, "limit": 8}
FLAGS = "--site=mlp", "--controls=1", "--limit=8"


@pytest.fixture(scope="module")
def subject(finished):
    return jaxfourier.load(finished[1], "tuned", 0)


@pytest.fixture
def no_page(monkeypatch):
    """Keeps the rows in `out`, but skips the report, which takes most of the time."""
    monkeypatch.setattr(
        analysing, "write_report", lambda _, __, found, pdf: [documents_of(found.arms)]
    )


@pytest.fixture
def computed(monkeypatch):
    """The band of each row that is computed, and not read from a file."""
    bands, score = [], ablation._with_trial_scores
    monkeypatch.setattr(
        ablation,
        "_with_trial_scores",
        lambda row, *rest: bands.append(row.band) or score(row, *rest),
    )
    return bands


def panels(figure):
    return [axes for axes in figure.axes if axes.get_title("left")]


@pytest.mark.parametrize("position", ["answer", "all"])
def test_a_swept_row_equals_the_row_of_a_single_call(subject, position, monkeypatch):
    monkeypatch.setattr(ablation, "_GROUP_PASSES", 6)
    options = FEW | {"position": position}
    unfiltered, *rows = jaxfourier.ablate(subject, bands=["low", "5"], tau="4,2", **options)["rows"]
    settings = [(band, tau) for band in ("low", "5") for tau in (2, 4)]
    for row, (band, tau) in zip(rows, settings, strict=True):
        assert [unfiltered, row] == jaxfourier.ablate(subject, bands=band, tau=tau, **options)[
            "rows"
        ]
        assert row["accuracy_lost"] == pytest.approx(row["control_accuracy"] - row["accuracy"])


def test_each_removes_every_component_with_few_projectors_in_memory(subject, monkeypatch):
    monkeypatch.setattr(ablation, "_GROUP_BYTES", 0)
    held, complete = [], decoding.complete

    def measured(*arguments, **options):
        held.append(sum(array.shape == (2, 16, 16) for array in jax.live_arrays()))
        return complete(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "complete", measured)
        _, *rows = jaxfourier.ablate(subject, bands="each", **FEW)["rows"]
    assert [(row["component"], row["period"]) for row in rows] == [
        (k, 80 / k) for k in range(1, 41)
    ]
    # Each band has a pair of projectors, and each device's copy may count as an array.
    assert 0 < max(held) <= max(held[:11]) <= 10 * (1 + jax.device_count())
    for row in (rows[0], rows[26], rows[-1]):
        assert row == jaxfourier.ablate(subject, bands=row["band"], **FEW)["rows"][1]


def test_each_covers_the_periods_of_classes(subject):
    words = [" of", " and", " is", " the", " sum"]
    problems = [{"prompt": f"Add {n}", "answer": words[n % 5]} for n in range(8)]
    options = FEW | {"problems": problems, "classes": words}
    _, *rows = jaxfourier.ablate(subject, bands=["each", "keep:each"], **options)["rows"]
    assert [row["band"] for row in rows] == ["5", "2.5", "keep:5", "keep:2.5"]
    assert rows[0]["loss"] == rows[3]["loss"] != rows[1]["loss"]


def test_each_step_has_the_rows_of_a_single_call(finished):
    options = FEW | {"bands": "5", "arm": "scratch"}
    table = jaxfourier.ablate(finished[1], step="all", **options)
    first, last = (jaxfourier.ablate(finished[1], step=step, **options) for step in (0, None))
    assert table["rows"] == first["rows"] + last["rows"]
    assert table["arms"] == first["arms"] + last["arms"]
    assert table["scores"] == last["scores"]
    assert [row["seeds"] for row in table["arms"]] == [2] * 4


def test_a_run_that_lacks_a_step_is_left_out_of_that_step(finished, tmp_path, caplog):
    out = shutil.copytree(finished[1], tmp_path / "out")
    shutil.rmtree(out / "scratch/seed-0/checkpoints/0")
    table = jaxfourier.ablate(out, step=[10, 0], bands="5", arm="scratch", **FEW)
    assert [(row["step"], row["seeds"]) for row in table["arms"][::2]] == [(0, 1), (10, 2)]
    assert "scratch/seed-0 has no checkpoint at step 0" in caplog.text


def test_only_run_folders_have_steps_and_only_ablate_sweeps(subject, tiny_gpt2):
    for source, message in ((subject, "loaded already"), (tiny_gpt2, "not a run folder")):
        with pytest.raises(InputError, match=message):
            jaxfourier.ablate(source, step="all")
    for band, tau in (("each", None), ("low", [2, 3])):
        with pytest.raises(InputError, match="Only `ablate` takes"):
            jaxfourier.filtered_logits(subject, ["1 + 2"], band, tau=tau)


def test_what_cannot_fit_is_refused_with_its_size(finished, subject, monkeypatch, tmp_path):
    monkeypatch.setattr(decoding, "prefill", None)  # Nothing may run.
    options = {"bands": ["each", "keep:each"], "tau": range(1, 41)}
    with pytest.raises(InputError, match=r"76,808 rows.*limit is 50,000.*8 checkpoints"):
        jaxfourier.ablate(finished[1], tmp_path / "out", step="all", **options)
    monkeypatch.setattr(filters, "MAX_ROWS", 9_600)
    with pytest.raises(InputError, match=r"9,601 rows.*80 x 40 x 3"):
        jaxfourier.ablate(subject, tmp_path / "out", **options)
    monkeypatch.setattr(ablation, "device_memory_bytes", lambda _: 1000)
    with pytest.raises(InputError, match="GB for 4 covariances and 18 projectors"):
        jaxfourier.ablate(subject, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_page")
def test_a_stopped_table_resumes_from_its_finished_rows(subject, tmp_path, monkeypatch, computed):
    monkeypatch.setattr(ablation, "_GROUP_PASSES", 4)
    options = FEW | {"bands": ["80", "40", "20", "10", "5"]}
    unbroken, add = jaxfourier.ablate(subject, **options), kept_analyses.KeptRows.add

    def stop_after(store, rows):
        add(store, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kept_analyses.KeptRows, "add", stop_after)
        jaxfourier.ablate(subject, tmp_path, **options)
    [first_group] = tmp_path.glob("ablation-rows/*/*")

    def resumed():
        computed.clear()
        assert jaxfourier.ablate(subject, tmp_path, **options) == unbroken
        return computed

    assert resumed() == ["20", "10", "5"]
    assert resumed() == []
    first_group.write_bytes(first_group.read_bytes()[:-100])
    assert resumed() == ["80", "40"]


@pytest.mark.usefixtures("no_page")
def test_rows_of_other_settings_weights_or_prompts_are_not_reused(
    subject, tiny_gpt2, tmp_path, monkeypatch, computed
):
    problems = [{"prompt": f"{n} + 1", "answer": str(n + 1)} for n in range(8)]
    options = FEW | {"bands": "5", "problems": problems}

    def is_computed(model=subject, **changes):
        computed.clear()
        jaxfourier.ablate(model, tmp_path, **options | changes)
        return bool(computed)

    assert is_computed() and not is_computed()
    for changes in (
        *({"tau": 3}, {"sites": "attn"}, {"layers": 0}, {"position": "all"}, {"controls": 2}),
        *({"unembedding": "folded"}, {"basis": "paper"}, {"head": "vocabulary"}),
        {"problems": [problems[0] | {"answer": "7"}, *problems[1:]]},
        {"problems": [problems[0] | {"prompt": "0 + 2"}, *problems[1:]]},
    ):
        assert is_computed(**changes), changes
    model = jaxfourier.Transformer.from_pretrained(tiny_gpt2)
    for _ in range(2):  # Both subjects have the same name, and differ in a single weight.
        model.final_norm.gain[...] = model.final_norm.gain[...].at[3].add(1e-3)
        assert is_computed(jaxfourier.Subject.from_model(model, tiny_gpt2))
    monkeypatch.setattr(kept_analyses, "code_digest", lambda: "a later version")
    assert is_computed()


def test_curves_and_maps_show_the_tables_numbers(finished, monkeypatch):
    options = FEW | {"arm": "scratch", "bands": "low", "tau": [2, 3, 4], "split": "train"}
    table = jaxfourier.ablate(finished[1], step="all", **options | {"limit": 64})
    frame = table.to_frame().dropna(subset="tau").groupby(["step", "tau"])
    figure = jaxfourier.plot(table)
    expected = frame.accuracy.mean(), frame.control_accuracy.mean(), frame.accuracy.std()
    assert not np.allclose(expected[0], expected[1]) and expected[2].any()
    for axes, scores in zip(panels(figure), expected, strict=True):
        np.testing.assert_allclose(axes.images[0].get_array(), scores.unstack(), atol=1e-12)
    assert unlabelled(figure) == []

    table = jaxfourier.ablate(finished[1], **options | {"limit": 64, "sites": "mlp,attn"})
    axes = Figure().subplots()
    jaxfourier.plot(table, axes)
    control, accuracy, _ = axes.lines
    np.testing.assert_allclose(accuracy.get_xydata().T, [[2, 3, 4], expected[0][10]])
    np.testing.assert_allclose(control.get_ydata(), expected[1][10])
    monkeypatch.setattr(ablation_sweeps, "MAX_PANEL_ROWS", 0)
    assert "lack of room: 1." in jaxfourier.plot(table).get_supxlabel()


def test_a_long_table_is_summarised(finished, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0)
    caplog.set_level("INFO", "jaxfourier")
    command = "ablate", finished[1] / "tuned/seed-0", *FLAGS, "--band=each", "--out", tmp_path
    lines = invoke(*command, "--step=0", "--step=10").stdout.splitlines()
    assert "The table has 82 rows" in caplog.text and "Ablating all models: 50%" in caplog.text
    rows = json.loads((tmp_path / "results/ablation.json").read_text())["arms"]
    lost = {
        (str(row["step"]), row["band"]): abs(row["accuracy_lost"]["mean"])
        for row in rows
        if row["component"]
    }
    assert "20 of 80 filters" in lines[-1] and max(lost.values()) > 0
    shown = [lost[tuple(line.split()[:2])] for line in lines[-21:-1]]
    assert shown == sorted(lost.values(), reverse=True)[:20]
    summary, folded = (tmp_path / "ablation.html").read_text().split("All 80 filters")
    assert (summary.count("<td>mlp</td>"), folded.count("<td>mlp</td>")) == (20, 80)
    assert invoke(*command, "--step=0,10", "--all-rows").stdout.count(" mlp ") == 80
