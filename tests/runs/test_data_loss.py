"""Ways to lose a run: odd paths, a folder that changes owner, a power cut, and more epochs."""

import json
import os
import shutil
import signal
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxfourier
from jaxfourier import storage
from jaxfourier.runs.checkpoints import Checkpoints, RunState, orbax_items
from tests.processes import Command
from tests.support import saved_steps, snapshot, write_study

sweep = partial(jaxfourier.sweep, report=False)
ODD_NAME = r"lr[3e-4] a\b $_$ 100%25 *?#{x}'é"


@pytest.fixture
def study(tiny_gpt2, tmp_path):
    return write_study(tmp_path / "study.toml", tiny_gpt2)


@pytest.mark.renders
def test_any_legal_path_works(study, tmp_path):
    plain, odd = tmp_path / "plain", tmp_path / "inner" / ODD_NAME
    assert sweep(study, odd, trackers="tensorboard") == sweep(study, plain)
    assert os.listdir(odd.parent) == [ODD_NAME]
    assert list((odd / "main/seed-0/tensorboard").iterdir())

    expected = jaxfourier.load(plain).logits([[1, 2]])
    jaxfourier.export(odd, exported := odd.with_name(f"{ODD_NAME} exported"))
    for source in (odd, exported):
        np.testing.assert_allclose(jaxfourier.load(source).logits([[1, 2]]), expected, atol=1e-6)
    figures = odd.with_name(f"{ODD_NAME} figures")
    jaxfourier.compare(odd, plain, out=figures)
    jaxfourier.embeddings(odd, exported, out=figures)
    assert "$_$" in (figures / "compare.svg").read_text()
    assert (figures / "embeddings.png").exists()


def test_the_folder_for_temporary_files_may_have_any_path_too(tmp_path, monkeypatch):
    (odd := tmp_path / ODD_NAME).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(odd))
    checkpoints, weights = Checkpoints(odd / "checkpoints"), {"weight": np.ones(3)}
    checkpoints.save(RunState(), weights, {"first": weights})
    np.testing.assert_equal(checkpoints.restore(0).weights, weights)


def test_a_checkpoint_that_orbax_leaves_incomplete_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_items, "_plain_path", nullcontext)  # As on Windows.
    checkpoints, weights = Checkpoints(tmp_path / "lr[1]"), {"weight": np.ones(3)}
    with pytest.raises(jaxfourier.StorageError, match="Choose a path without"):
        checkpoints.save(RunState(), weights, {"first": weights})
    assert checkpoints.steps() == []


def test_orbax_alone_reads_a_checkpoint(finished):
    checkpoints = Checkpoints(finished[1] / "scratch/seed-0/checkpoints")
    with ocp.CheckpointManager(
        checkpoints.path, options=ocp.CheckpointManagerOptions(read_only=True)
    ) as manager:
        found = manager.restore(manager.latest_step())
    np.testing.assert_equal(found["weights"], checkpoints.restore(10).weights)
    assert found["position"]["step"] == 10


def test_a_run_is_finished_only_once_its_last_checkpoint_is_read_back(study, tmp_path, monkeypatch):
    save = Checkpoints.save

    def lose_the_weights(checkpoints, position, *state):
        save(checkpoints, position, *state)
        if position.step == 10:
            (checkpoints.path / "10/weights/manifest.ocdbt").unlink()

    out, often = tmp_path / "out", {"checkpoints.every_minutes": 0}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lose_the_weights)
        with pytest.raises(jaxfourier.StorageError, match="cannot be read back"):
            sweep(study, out, overrides=often)
    assert jaxfourier.status(out)["runs"][0]["status"] == "unfinished"
    assert saved_steps(out / "main/seed-0") == [0, 5, 10]
    assert sweep(study, out)["runs"][0]["status"] == "finished"


STOP_IN = """
import os, signal
from {module} import {owner} as owner
original, calls = owner.{method}, iter(range({call} - 1, -999, -1))
def stopping(*arguments, **options):
    if next(calls) == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    return original(*arguments, **options)
owner.{method} = stopping
"""


@pytest.mark.parametrize(
    "where",
    [
        ("jaxfourier.training.loop.run", "TrainingRun", "record_losses", 2),
        ("jaxfourier.runs.checkpoints.orbax_items", "_Items", "async_save", 3),
        ("jaxfourier.runs", "recovery", "prune", 2),
    ],
    ids=["between steps", "inside Orbax", "before pruning"],
)
def test_a_sweep_whose_folder_was_replaced_stops_without_writing(study, tmp_path, where):
    hook = STOP_IN.format(**dict(zip(("module", "owner", "method", "call"), where, strict=True)))
    flags = "--out", "out", "--no-report", "--set", "checkpoints.every_minutes=0"
    first = Command(tmp_path, "sweep", study, *flags, before=hook)
    first.await_true(first.is_stopped)
    out, moved = tmp_path / "out", tmp_path / "moved"
    out.rename(moved)
    sweep(study, out, overrides={"train.epochs": 1})
    before = snapshot(out), set(out.rglob("*"))
    first.signal(signal.SIGCONT)
    assert "was moved, replaced or deleted" in first.expect(1).stderr
    assert "Traceback" not in first.stderr
    assert (snapshot(out), set(out.rglob("*"))) == before

    assert sweep(study, moved)["runs"][0]["status"] == "finished"
    assert sorted(os.listdir(moved / "main/seed-0/checkpoints")) == ["0", "10"]


def test_everything_is_on_the_disk_before_an_older_checkpoint_is_deleted(
    study, tmp_path, monkeypatch
):
    out, flushed, deletions = tmp_path / "out", {}, []
    fsync, remove = os.fsync, storage.remove

    def state(path_or_descriptor):
        found = os.stat(path_or_descriptor)
        return found.st_ino, found.st_size, found.st_mtime_ns

    def recording_fsync(descriptor):
        fsync(descriptor)
        flushed[state(descriptor)] = True

    def checking_remove(path):
        if path.name.isdecimal() and path.exists():
            newest = path.with_name(str(max(Checkpoints(path.parent).steps())))
            needed = [newest, *newest.rglob("*"), path.parent, out / "manifest.json"]
            needed += [out / "main/seed-0/metrics.jsonl", out / "main/embedding.safetensors"]
            deletions.append([each for each in needed if state(each) not in flushed])
        remove(path)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    monkeypatch.setattr(storage, "remove", checking_remove)
    sweep(study, out, overrides={"checkpoints.every_minutes": 0})
    assert deletions == [[]]


def test_more_epochs_keep_the_former_end_and_remove_its_report(finished, tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train={"schedule": "constant"})
    sweep(study, out := tmp_path / "out")
    for name in ("figures", "results"):
        shutil.copytree(finished[1] / name, out / name)
    for name in ("report.html", "report.provenance.json"):
        shutil.copy(finished[1] / name, out)
    assert len(json.loads((out / "report.provenance.json").read_text())["files"]) > 50
    (out / "figures/mine.png").touch()

    for epochs in (3, 5):
        sweep(study, out, overrides={"train.epochs": epochs, "checkpoints.every_minutes": 0})
    assert saved_steps(out / "main/seed-0") == [0, 10, 15, 25]
    assert [*out.glob("figures/*"), *out.glob("results/*")] == [out / "figures/mine.png"]
    assert not (out / "report.html").exists()


@pytest.mark.parametrize(
    "fault", [RuntimeError("Unable to start"), PermissionError(13, "Permission denied")]
)
def test_only_a_fault_of_the_files_is_called_damage(tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    checkpoints, weights = Checkpoints(tmp_path), {"weight": np.ones(3)}
    checkpoints.save(RunState(), weights, {"first": weights})
    for owner, method in ((Path, "read_bytes"), (orbax_items._Arrays, "deserialize")):
        with monkeypatch.context() as patch, pytest.raises((OSError, RuntimeError)) as raised:
            patch.setattr(owner, method, fail)
            checkpoints.restore(0)
        assert "damaged" not in str(raised.value)
        assert fault.args[-1] in str(raised.value)


@pytest.mark.parametrize("pattern", ["weights", "weights/manifest.ocdbt", "optimizer/*/d/*"])
def test_a_file_that_the_system_cannot_open_is_not_damaged(tmp_path, pattern):
    checkpoints, weights = Checkpoints(tmp_path), {"weight": np.random.default_rng(0).random(999)}
    checkpoints.save(RunState(), weights, {"first": weights})
    for path in (tmp_path / "0").glob(pattern):
        storage.remove(path)
        path.symlink_to(path)  # Unlike a lack of permission, a loop of links also stops root.
    with pytest.raises(jaxfourier.StorageError, match="Cannot read"):
        checkpoints.restore(0)


def test_a_passing_read_error_is_not_damage(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("UNKNOWN: Failed to read: Input/output error [os_error_code='5']")

    checkpoints, weights = Checkpoints(tmp_path), {"weight": np.ones(3)}
    checkpoints.save(RunState(), weights, {"first": weights})
    monkeypatch.setattr(orbax_items._Arrays, "deserialize", fail)
    with pytest.raises(jaxfourier.StorageError, match="Input/output error"):
        checkpoints.restore(0)
