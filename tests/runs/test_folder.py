import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import jaxfourier
from jaxfourier import InputError
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.locks import locked
from tests.support import read_json, rewind, snapshot, write_study


@pytest.fixture
def copied(finished, tmp_path):
    study, out = finished
    return study, shutil.copytree(out, tmp_path / "copy")


def test_a_finished_study_is_left_alone(copied):
    study, out = copied
    before = snapshot(out)
    assert jaxfourier.sweep(study, out) == json.loads((out / "summary.json").read_text())
    assert jaxfourier.sweep(out / "study.toml", out) == jaxfourier.status(out)
    assert snapshot(out) == before


def test_a_different_study_is_refused_with_its_keys(copied):
    study, out = copied
    before = snapshot(out)
    overrides = {"train.epochs": 3, "seeds": [1, 2], "arms": {"tuned": {"train": {"lr": 0.5}}}}
    with pytest.raises(InputError) as error:
        jaxfourier.sweep(study, out, overrides=overrides)
    assert str(error.value).splitlines()[1:-1] == [
        "  seeds: [0, 1] in the folder, [1, 2] given (in tuned)",
        "  train.epochs: 2 in the folder, 3 given (in tuned)",
        "  train.lr: 0.01 in the folder, 0.5 given (in tuned)",
        "  arms.scratch: in the folder, but not in the study",
    ]
    assert snapshot(out) == before


def test_editing_the_folders_study_file_does_not_rewrite_history(copied):
    path = copied[1] / "study.toml"
    path.write_text(path.read_text().replace("lr = 0.01", "lr = 0.5"))
    with pytest.raises(InputError, match=r"train\.lr: 0\.01 in the folder, 0\.5 given"):
        jaxfourier.sweep(path, copied[1])


def test_a_sweep_killed_while_it_made_the_folder_starts_again(finished, tmp_path):
    RunFolder(tmp_path).claim({})
    (tmp_path / "tuned").mkdir()
    assert jaxfourier.sweep(finished[0], tmp_path, report=False) == jaxfourier.status(finished[1])


def test_a_resume_cannot_change_which_checkpoints_are_kept(copied):
    with pytest.raises(InputError, match="keep_every_steps: unset in the folder, 3 given"):
        jaxfourier.sweep(*copied, overrides={"checkpoints.keep_every_steps": 3})


def test_added_seeds_train_alone_and_outdate_the_report(copied):
    study, out = copied
    before = snapshot(out / "tuned")
    summary = jaxfourier.sweep(study, out, overrides={"seeds": [0, 1, 2, 3]}, report=False)
    assert [run["status"] for run in summary["runs"]] == ["finished"] * 8
    assert before.items() <= snapshot(out / "tuned").items()
    assert not (out / "report.html").exists()


def test_arms_can_be_trained_one_at_a_time(finished, tmp_path, caplog):
    study, out = finished
    summary = jaxfourier.sweep(study, tmp_path, arms=["scratch"], report=False)
    assert {run["arm"] for run in summary["runs"]} == {"scratch"}
    caplog.set_level("INFO", "jaxfourier")
    both = jaxfourier.sweep(study, tmp_path, arms=["tuned"], report=False)
    assert "A problem: 'Put together 3 and 4.' has the answer 7." in caplog.text
    assert both == jaxfourier.status(out)  # In the study's order: the first arm is the reference.


def test_a_folder_with_other_files_is_refused(finished, tmp_path):
    for name in ("notes.txt", "manifest.json"):
        (tmp_path / name).write_text("{}")
        before = snapshot(tmp_path)
        with pytest.raises(InputError, match=r"not (a|the manifest of a jaxfourier) run folder"):
            jaxfourier.sweep(finished[0], tmp_path)
        assert snapshot(tmp_path) == before


def test_a_second_writer_is_refused(copied):
    study, out = copied
    with locked(out):
        with pytest.raises(InputError, match="Another process"):
            jaxfourier.sweep(study, out)
        assert len(jaxfourier.status(out)["runs"]) == 4


def test_a_newer_format_is_refused(copied):
    manifest = copied[1] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        jaxfourier.status(copied[1])


def test_a_damaged_manifest_is_named(copied):
    (copied[1] / "manifest.json").write_text("{\n")
    with pytest.raises(InputError, match=r"manifest\.json"):
        jaxfourier.rebuild_report(copied[1])


def test_a_new_description_is_saved_and_outdates_the_report(copied):
    study, out = copied
    jaxfourier.sweep(study, out, overrides={"description": "Second thoughts."}, report=False)
    assert read_json(out / "manifest.json")["study"]["description"] == "Second thoughts."
    assert "Second thoughts." in (out / "study.toml").read_text()
    assert not (out / "report.html").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "embedding.safetensors"])
def test_a_damaged_file_of_an_arm_is_named_for_each_run_that_is_left_out(copied, name):
    for arm in ("tuned", "scratch"):
        (copied[1] / arm / name).write_text("{\n")
    jaxfourier.rebuild_report(copied[1])
    lines = (copied[1] / "report.html").read_text().splitlines()
    assert sum("Left out: tuned/seed-" in at and f"tuned/{name}" in at for at in lines) == 2
    with pytest.raises(InputError, match=f"tuned/{name}"):
        jaxfourier.analyze(copied[1], arm="tuned")


def test_the_folder_outlives_its_base_model_but_does_not_resume_on_another(
    tiny_gpt2, tmp_path, caplog
):
    base = shutil.copytree(tiny_gpt2, tmp_path / "base")
    study, out = write_study(tmp_path / "study.toml", base, seeds=[0, 1]), tmp_path / "out"
    summary = jaxfourier.sweep(study, out, report=False)

    tensors = load_file(base / "model.safetensors")
    tensors["transformer.h.1.mlp.c_fc.bias"] *= 2
    save_file(tensors, base / "model.safetensors")
    for seeds in ([0, 1], [0, 1, 2]):  # With nothing left to train, and with a new seed.
        with pytest.raises(InputError, match="another tokenizer, config or weights"):
            jaxfourier.sweep(study, out, overrides={"seeds": seeds})

    shutil.rmtree(base)
    assert jaxfourier.sweep(study, out) == summary and "is not checked" in caplog.text
    assert (out / "report.html").exists()


def test_a_folder_of_an_earlier_preset_resumes_from_its_own_study_file(tiny_gpt2, tmp_path):
    small = {"model.base": str(tiny_gpt2), "task.max_operand": 8, "task.suffix": "", "seeds": [0]}
    small |= {"train.epochs": 1, "arms": {"scratch": {}}}
    literal = {"train.precision": "float32", "train.pack": False}

    def sweep(changes):
        return jaxfourier.sweep(
            "gpt2-small-seeds", tmp_path, overrides=small | changes, report=False
        )

    finished = sweep(literal)
    rewind(tmp_path / "scratch/seed-0", 0)
    with pytest.raises(InputError, match=r"train.precision: .* in the folder(.|\n)*study\.toml"):
        sweep({})
    assert jaxfourier.sweep(tmp_path / "study.toml", tmp_path, report=False) == finished
