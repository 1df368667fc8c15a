"""Run folders on gs://, through the real clients, against an emulator on loopback."""

import json
import signal
import threading

import numpy as np
import pytest

import jaxfourier
from tests.processes import Command, free_port
from tests.storage_emulator import StorageEmulator
from tests.support import write_study

OUT = "gs://lab/runs/a study"
NAME = OUT.removeprefix("gs://lab/")
SETUP = """
from jaxfourier.runs import locks
locks.LEASE_SECONDS = 3.0
"""
# Holds a sweep in its first call, with the lease still renewed, until a file appears.
PAUSE = """
import os, time
from jaxfourier.training.loop.background import Background
from concurrent.futures import ThreadPoolExecutor
from jaxfourier.training.loop.progress import ProgressDisplay
tasks = []
for kind in (Background, ThreadPoolExecutor):
    kind.submit = lambda *it, submit=kind.submit: tasks.append(task := submit(*it)) or task
def pause(*_):
    for task in tasks:  # So that the step's checkpoint is whole, and no request is under way.
        task.exception()
    open("paused", "w").close()
    while not os.path.exists("go on"):
        time.sleep(0.01)
ProgressDisplay.after_steps = pause
"""
# An installed TensorFlow, which epath has noticed before any gs:// path is made.
TENSORFLOW = """
import os, pathlib, sys
from etils import epath
os.environ.pop("EPATH_USE_TF", None)
pathlib.Path("site/tensorflow").mkdir(parents=True, exist_ok=True)
sys.path.append(os.path.abspath("site"))
epath.gpath._is_tf_installed.cache_clear()
assert epath.Path("site").exists() and epath.gpath._is_tf_installed()
"""


@pytest.fixture
def bucket():
    with StorageEmulator() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(bucket, tmp_path):
    def start(*arguments, before=""):
        return Command(tmp_path, *arguments, environment=bucket.environment, before=SETUP + before)

    return start


@pytest.fixture
def sweep(run, tmp_path, tiny_gpt2):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, checkpoints={"every_minutes": 0})
    return lambda *flags, **options: run("sweep", study, "--out", OUT, *flags, **options)


def download(bucket, folder):
    for name, (content, _) in bucket.objects.items():
        path = folder / name.removeprefix(f"{NAME}/")
        if not name.endswith("/"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder


def test_a_sweep_outlives_a_kill_and_damage_and_equals_a_local_one(bucket, run, sweep, tmp_path):
    first = sweep(before=PAUSE)
    first.await_true((tmp_path / "paused").exists)
    assert "Another process is writing" in sweep().expect(2).stderr
    first.signal(signal.SIGKILL)
    first.expect(-signal.SIGKILL)
    assert json.loads(run("status", OUT, "--json").expect(0).stdout)["runs"][0]["step"] == 5
    del bucket.objects[f"{NAME}/main/seed-0/checkpoints/5/weights/manifest.ocdbt"]

    resumed = sweep("--json", "--tracker", "tensorboard", before=TENSORFLOW).expect(0)
    assert "Waiting up to 3 s" in resumed.stderr
    assert "resumes from step 0 instead" in resumed.stderr
    assert f"Report: {OUT}/report.html" in resumed.stderr
    assert not any("/.lock" in name or name.endswith(".partial") for name in bucket.objects)
    assert any("/seed-0/tensorboard/events" in name for name in bucket.objects)

    local, copy = tmp_path / "local", download(bucket, tmp_path / "copy")
    expected = jaxfourier.sweep(tmp_path / "study.toml", local, report=False)
    assert json.loads(resumed.stdout) == expected
    for log in ("main/seed-0/metrics.jsonl", "main/seed-0/dynamics.jsonl"):
        assert (copy / log).read_text() == (local / log).read_text()
    assert (copy / "report.html").read_text().count("<img") == 19
    np.testing.assert_array_equal(*(jaxfourier.load(at).logits([[1, 2]]) for at in (copy, local)))

    spectra = run("embeddings", f"{OUT}/main/seed-0/", "--out", "gs://lab/look", "--json").expect(0)
    assert "Figure: gs://lab/look/" in spectra.stderr
    assert json.loads(spectra.stdout) == json.loads(bucket.objects["look/embeddings.json"][0])


def test_a_writer_that_was_given_up_for_dead_writes_no_more(bucket, sweep, tmp_path):
    first = sweep("--no-report", before=PAUSE)
    first.await_true((tmp_path / "paused").exists)
    first.signal(signal.SIGSTOP)
    sweep("--no-report").expect(0)
    bucket.put(f"{NAME}/.lock/1", b"a third process, which has the first one's number")
    before = dict(bucket.objects)
    (tmp_path / "go on").touch()
    first.signal(signal.SIGCONT)
    assert "Another process took over" in first.expect(1).stderr
    assert bucket.objects == before


def test_a_refusal_is_explained_and_never_taken_for_damage(bucket, run, sweep):
    assert "bucket exists" in sweep("--out", "gs://nowhere/runs").expect(2).stderr
    assert "no run folder" in run("embeddings", "gs://lab/nothing").expect(2).stderr
    assert not bucket.objects
    bucket.refused = "checkpoints/5/weights/.*/d/"
    failed = sweep("--no-report").expect(1)
    assert f"Cannot write {OUT}/main/seed-0/checkpoints/5" in failed.stderr
    assert "Traceback" not in failed.stderr

    for unreadable in ("metrics.jsonl", "checkpoints/0/position", "checkpoints/0/weights/.*/d/"):
        bucket.refused = unreadable
        assert "Cannot read gs://" in sweep("--no-report").expect(1).stderr
    assert not any("unreadable" in name for name in bucket.objects)

    bucket.refused = "tensorboard"
    done = sweep("--no-report", "--tracker", "tensorboard").expect(0)
    assert "finished" in done.stdout
    assert "Training goes on without" in done.stderr


def test_only_a_folders_own_placeholder_is_overlooked(bucket, run, sweep):
    for name in ("full/", "full/full", "file"):
        bucket.put(name, b"")
    for taken in ("gs://lab/full", "gs://lab/file"):
        assert "is not empty" in run("export", OUT, "--out", taken).expect(2).stderr
    assert "holds other files" in sweep("--out", "gs://lab/full").expect(2).stderr


@pytest.mark.parametrize("path", ["gs://", "gs:/lab/runs", "gs://lab/*", "gs://lab/a/../b"])
def test_a_malformed_path_is_refused(path):
    with pytest.raises(jaxfourier.InputError, match="gs://"):
        jaxfourier.status(path)


def test_two_processes_save_a_sharded_run_to_the_bucket(run, bucket, tiny_gpt2, tmp_path):
    for placeholder in ("runs/", f"{NAME}/", "model/"):  # Empty folders from the Cloud Console.
        bucket.put(placeholder, b"")
    study = write_study(tmp_path / "study.toml", tiny_gpt2, layout={"shard": True})
    joining = "--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, "--process-id"
    command = "sweep", study, "--out", OUT, "--no-report"
    for process in [run(*command, *joining, index) for index in range(2)]:
        process.expect(0)
    run("export", OUT, "--out", "gs://lab/model/").expect(0)
    download(bucket, tmp_path)
    jaxfourier.sweep(study, tmp_path / "local", report=False)
    logits = [jaxfourier.load(tmp_path / at).logits([[1, 2, 3]]) for at in ("model", "local")]
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_a_large_checkpoint_goes_straight_to_the_bucket_and_back(bucket, sweep, tmp_path):
    direct = "from jaxfourier.runs.checkpoints import store; store._LARGEST_STAGED = 0\n"
    bucket.refused = "checkpoints/5/weights/.*/d/"
    failed = sweep("--no-report", before=direct).expect(1)
    assert f"Cannot write {OUT}/main/seed-0/checkpoints/5" in failed.stderr
    assert "Traceback" not in failed.stderr
    bucket.refused = "checkpoints/0/weights/.*/d/"
    assert "Cannot read gs://" in sweep("--no-report", before=direct).expect(1).stderr
    bucket.refused = None
    sweep("--no-report", before=direct).expect(0)
    local, copy = tmp_path / "local", download(bucket, tmp_path / "copy")
    jaxfourier.sweep(tmp_path / "study.toml", local, report=False)
    np.testing.assert_array_equal(*(jaxfourier.load(at).logits([[1, 2]]) for at in (copy, local)))


def test_logs_reach_the_bucket_between_checkpoints(bucket, run, tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train={"epochs": 5_000})
    eager = "from jaxfourier.runs import logs; logs._UPLOAD_EVERY_SECONDS = 0\n"
    process = run("sweep", study, "--out", OUT, "--no-report", before=eager)
    log = f"{NAME}/main/seed-0/metrics.jsonl"
    process.await_true(lambda: bucket.objects.get(log, [b""])[0].count(b"\n") > 3)
    assert not any("/checkpoints/" in name and "/0" not in name for name in list(bucket.objects))
    process.signal(signal.SIGTERM)
    process.expect(75)
    steps = [json.loads(line)["step"] for line in bucket.objects[log][0].splitlines()]
    assert steps == list(range(0, 5 * len(steps), 5))
