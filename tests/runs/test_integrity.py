"""Damage is named, costs the other runs nothing, and goes with the repair that is given."""

import json
import shutil

import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.integrity import Validations
from jaxfourier.studies.study_results import study_results
from tests.support import invoke, read_log

RUN = "tuned/seed-0"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose_a_line(path):
    first, _, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join([first, *rest]))


def change_a_type(path):
    path.write_text(path.read_text().replace('"step": 10', '"step": [10]'))


def damage_of(out):
    runs = jaxfourier.status(out)["runs"]
    return {
        f"{run['arm']}/seed-{run['seed']}": run["error"]
        for run in runs
        if run["status"] != "finished"
    }


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("checkpoints/10", shutil.rmtree),
        ("metrics.jsonl", cut),
        ("metrics.jsonl", lose_a_line),
        ("metrics.jsonl", change_a_type),
        ("metrics.jsonl", lambda path: path.unlink()),
        ("outcome.json", cut),
        ("outcome.json", change_a_type),
    ],
)
def test_a_damaged_run_is_named_and_its_repair_works(finished, out, name, spoil):
    spoil(out / RUN / name)
    [(run, message)] = damage_of(out).items()
    assert run == RUN and str(out / RUN / name) in message
    assert f"delete {out / RUN / 'outcome.json'} and run the sweep again" in message

    whole, now = (study_results(RunFolder(folder)).arms for folder in (finished[1], out))
    assert now[1] == whole[1] and now[0].seeds[1] == whole[0].seeds[1]
    assert now[0].seeds[0].metrics in ([], whole[0].seeds[0].metrics)

    (out / RUN / "outcome.json").unlink()
    jaxfourier.sweep(finished[0], out, report=False)
    assert damage_of(out) == {}
    assert [line["step"] for line in read_log(out / RUN, "dynamics")] == [0, 5, 10]
    # Alone, the run has another layout, and so another rounding.
    for line, expected in zip(read_log(out / RUN), read_log(finished[1] / RUN), strict=True):
        assert line == pytest.approx(expected)


def test_cut_dynamics_cost_their_own_figure_alone(out, caplog):
    cut(out / RUN / "dynamics.jsonl")
    assert damage_of(out) == {}
    assert len(study_results(RunFolder(out)).dynamics) == 3 and "lacks some steps" in caplog.text


def test_a_cut_file_is_found_in_an_arm_without_checksums(out):
    (out / "tuned/checksums.json").unlink()
    assert damage_of(out) == {}
    cut(out / "tuned/embedding.safetensors")
    assert damage_of(out).keys() == {RUN, "tuned/seed-1"}


def test_sweep_and_compare_do_not_pass_over_damage(finished, out, caplog):
    cut(out / RUN / "metrics.jsonl")
    result = invoke("sweep", finished[0], "--out", out, "--no-report")
    assert result.exit_code == 1 and "1 of 4 runs are damaged" in result.stderr
    caplog.clear()
    assert jaxfourier.compare(out)["arms"][0]["finished"] == 1 and "Left out" in caplog.text


def test_the_first_checkpoint_does_not_stand_in_for_the_last(out, tmp_path):
    shutil.rmtree(out / RUN / "checkpoints/10")
    for use in (jaxfourier.load, lambda run: jaxfourier.export(run, tmp_path / "exported")):
        with pytest.raises(InputError, match=r"checkpoints/10 is missing.*delete"):
            use(out / RUN)
    assert jaxfourier.load(out / RUN, step=0).name == RUN


def test_loading_an_unfinished_run_says_so(out, caplog):
    (out / RUN / "outcome.json").unlink()
    jaxfourier.load(out / RUN)
    assert "'unfinished'. This is its step 10" in caplog.text


def test_the_report_names_a_damaged_run_and_has_the_others(out):
    cut(out / RUN / "metrics.jsonl")
    for seed in (0, 1):
        cut(out / f"scratch/seed-{seed}/outcome.json")
    jaxfourier.rebuild_report(out)
    page = (out / "report.html").read_text("utf-8")
    assert page.count("Left out: ") == 3 and f"{RUN}/metrics.jsonl is missing or damaged" in page
    tuned, _ = json.loads((out / "results/accuracy.json").read_text())["arms"]
    assert [point["mean"] for point in tuned["curve"]["accuracy"]] == [
        line["val_accuracy"] for line in tuned["seeds"][1]["metrics"]
    ]


@pytest.mark.parametrize("name", ["embedding.safetensors", "tokenizer.json"])
def test_a_sweep_writes_an_arms_cut_file_again(finished, out, name):
    cut(out / "tuned" / name)
    assert damage_of(out).keys() == {RUN, "tuned/seed-1"}
    jaxfourier.sweep(finished[0], out, report=False)
    assert (out / "tuned" / name).read_bytes() == (finished[1] / "tuned" / name).read_bytes()


def test_a_changed_byte_in_an_arms_file_is_found_on_load_and_before_training(finished, out):
    path = out / "tuned/embedding.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"checksum differs.*delete it and run the sweep again"):
        jaxfourier.load(out / RUN)
    (out / RUN / "outcome.json").unlink()
    jaxfourier.sweep(finished[0], out, report=False)
    logits = (jaxfourier.load(folder / RUN).logits([[1, 2]]) for folder in (out, finished[1]))
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("steps", "missing"),
    [([], 0), ([0, 4], 8), ([0, 4, 8], 10), ([0, 4, 8, 10], 11), ([0, 4, 4], 8)],
)
def test_the_first_missing_validation(steps, missing):
    assert Validations(every=4, total_steps=10).first_missing(steps) == missing
