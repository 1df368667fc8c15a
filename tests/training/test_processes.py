"""Sweeps in real processes, on simulated devices and on loopback."""

import json
import random
import shutil
import signal
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxfourier
from jaxfourier.models.weights import weight_shapes
from jaxfourier.runs.folder import RunFolder
from tests.processes import Command, free_port
from tests.support import write_study

STEPS = 10
TRAIN = {"epochs": 2, "dropout": 0.1, "clip_norm": 0.5, "eval_every_steps": 1}
MODEL = {"weights": "random", "layers": 3, "init_std": 0.2}
SHARDED = ["--set", "layout.shard=true"]


def at_step(step, action, method="record_losses"):
    return f"""
import os, resource, signal, time
from jaxfourier.training.loop.run import TrainingRun
original = TrainingRun.{method}
def hooked(self, *arguments):
    result = original(self, *arguments)
    if self.step == {step}:
        TrainingRun.{method} = original
        {action}
    return result
TrainingRun.{method} = hooked
"""


def stop_at(step):
    """The signal comes while that step is under way, and the one before is being read."""
    return at_step(step - 1, "signal.raise_signal(signal.SIGTERM)")


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_gpt2):
    path = tmp_path_factory.mktemp("processes") / "study.toml"
    return write_study(path, tiny_gpt2, seeds=[3], train=TRAIN, model=MODEL)


@pytest.fixture(scope="module")
def alone(study):
    """Seed 3 by itself, on one device, unbroken."""
    Command(study.parent, "sweep", study, "--out", "alone", "--no-report").expect(0)
    return study.parent / "alone"


@pytest.fixture
def sweep(study, tmp_path):
    def start(*flags, **options):
        return Command(tmp_path, "sweep", study, "--out", "out", "--no-report", *flags, **options)

    return start


@pytest.fixture
def pair(study, tmp_path):
    """Two processes of two devices each."""

    def start(*flags, before=("", ""), own=((), ())):
        shared = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, *flags]
        return [
            Command(
                tmp_path,
                *("sweep", study, "--out", "out", *shared, "--process-id", index, *own[index]),
                devices=2,
                before=before[index],
            )
            for index in range(2)
        ]

    return start


def assert_same_losses(out, reference):
    ours, expected = (RunFolder(at).run("main", 3) for at in (out, reference))
    assert [line.step for line in ours.metrics()] == list(range(STEPS + 1))
    for line, other in zip(ours.metrics(), expected.metrics(), strict=True):
        assert (line.train_loss or 0) == pytest.approx(other.train_loss or 0, rel=2e-5)
        assert line.val_loss == pytest.approx(other.val_loss, rel=2e-5)
    logits = [jaxfourier.load(at, seed=3).logits([[1, 2, 3]]) for at in (out, reference)]
    np.testing.assert_allclose(*logits, atol=1e-3)


def assert_identical(out, reference, steps=STEPS):
    ours, expected = (RunFolder(at).run("main", 3) for at in (out, reference))
    for name in ("metrics.jsonl", "dynamics.jsonl", "outcome.json"):
        assert (ours.path / name).read_text() == (expected.path / name).read_text()
    states = [run.checkpoints.restore(steps)[1:] for run in (ours, expected)]
    jax.tree.map(
        lambda one, other: np.testing.assert_equal(one.tobytes(), other.tobytes()), *states
    )


@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        (4, "{}"),
        (8, "{data = 4}"),
        (8, "{data = 4, shard = true, runs_per_device = 3, recompute = true, accumulate = 3}"),
    ],
)
def test_a_seed_among_five_has_the_losses_that_it_has_alone(
    sweep, alone, tmp_path, devices, layout
):
    sweep("--set", "seeds=[0, 1, 2, 3, 4]", "--set", f"layout={layout}", devices=devices).expect(0)
    assert_same_losses(tmp_path / "out", alone)


def test_saved_on_four_devices_it_resumes_on_one_and_on_eight(sweep, alone, tmp_path):
    out = tmp_path / "out"
    sweep(*SHARDED, devices=4, before=stop_at(7)).expect(75)
    assert RunFolder(out).run("main", 3).checkpoints.steps() == [0, 7]
    shutil.copytree(out, tmp_path / "saved")
    for devices in (1, 8):
        assert (
            "from a checkpoint" in sweep(*SHARDED * (devices > 1), devices=devices).expect(0).stderr
        )
        assert_same_losses(out, alone)
        assert [len(each["devices"]) for each in RunFolder(out).manifest()["sweeps"]] == [
            4,
            devices,
        ]
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "saved", out)


def test_twenty_kills_change_no_bit(study, sweep, tmp_path):
    flags = ["--set", "train.epochs=60", "--set", "checkpoints.every_minutes=0"]
    Command(tmp_path, "sweep", study, "--out", "unbroken", "--no-report", *flags[:2]).expect(0)
    run, moments = RunFolder(tmp_path / "out").run("main", 3), random.Random(0)

    def saves():
        return {
            (at.name, at.stat().st_mtime_ns) for at in run.checkpoints.path.glob("*.incomplete")
        }

    def is_saving(earlier):
        try:
            return bool(saves() - earlier)
        except FileNotFoundError:
            return False

    in_mid_save = 0
    for kill in range(20):
        earlier, process = saves(), sweep(*flags)
        if kill % 4:
            process.await_true(lambda earlier=earlier: is_saving(earlier))
        time.sleep(moments.uniform(0, 1) ** 2 * (0.6 if kill % 4 else 1.2))
        process.signal(signal.SIGKILL)
        process.expect(-signal.SIGKILL)
        in_mid_save += is_saving(earlier)
    assert in_mid_save >= 3
    assert not run.has_ended

    assert "damaged" not in sweep(*flags[:2]).expect(0).stderr
    assert_identical(tmp_path / "out", tmp_path / "unbroken", steps=300)
    assert sorted(path.name for path in run.checkpoints.path.iterdir()) == ["0", "300"]


def test_a_full_disk_and_a_changed_byte_are_explained_and_cost_no_run(sweep, alone, tmp_path):
    checkpoints = RunFolder(tmp_path / "out").run("main", 3).checkpoints
    # The kernel then fails a larger write, as it does on a full disk.
    fill = at_step(4, "resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))", "begin_save")
    failed = sweep("--set", "checkpoints.every_minutes=0", before=fill).expect(1)
    assert f"Cannot write {checkpoints.path / '4'}" in failed.stderr
    assert "File too large" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert checkpoints.steps() == [0, 2, 3]
    assert not (checkpoints.path / "4").exists()

    # In each file, since some bytes belong to superseded nodes that nothing reads.
    for path in checkpoints.path.glob("3/optimizer/**/d/*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    resumed = sweep().expect(0)
    assert "checkpoints/3 is missing or damaged" in resumed.stderr
    assert "resumes from step 2 instead" in resumed.stderr
    assert "Traceback" not in resumed.stderr
    assert_identical(tmp_path / "out", alone)


def test_a_signal_during_the_first_compilation_is_answered(sweep, alone, tmp_path):
    hook = """
import signal
from jaxfourier.training.parallel import programs
traced = programs.train_chunk
programs.train_chunk = lambda *a, **k: signal.raise_signal(signal.SIGTERM) or traced(*a, **k)
"""
    assert "every run saved" in sweep(before=hook).expect(75).stderr
    sweep().expect(0)
    assert_identical(tmp_path / "out", alone)


def test_two_processes_share_a_run_stop_together_and_report(pair, alone, tmp_path):
    for process in pair(*SHARDED, before=("", stop_at(7))):
        assert "every run saved" in process.expect(75).stderr
    assert RunFolder(tmp_path / "out").run("main", 3).checkpoints.steps() == [0, 7]
    # Orbax alone reads whole weights from it, though each process held half of them.
    saved = ocp.PyTreeCheckpointer().restore(tmp_path / "out/main/seed-3/checkpoints/7/weights")
    shapes = weight_shapes(RunFolder(alone).arm_record("main").decoder)
    assert all(saved[name].shape == shapes[name] for name in shapes.keys() - {"embedding"})
    assert RunFolder(tmp_path / "out").manifest()["format"] == 8

    first, second = (process.expect(0) for process in pair(*SHARDED, "--json"))
    assert json.loads(first.stdout) == jaxfourier.status(tmp_path / "out")
    assert not second.stdout.strip()
    assert_same_losses(tmp_path / "out", alone)

    # The report's analyses ran on all four devices, and these run on this process's two.
    expected = jaxfourier.analyze(tmp_path / "out", only=["spectra", "heads", "lens"])
    for name, field in (("spectra", "magnitude"), ("heads", "magnitude"), ("lens", "within_10")):
        reported = json.loads((tmp_path / f"out/results/{name}.json").read_text())
        values = [document["arms"][0]["seeds"][0][field] for document in (reported, expected[name])]
        np.testing.assert_allclose(*values, rtol=1e-4, atol=1e-6)


def test_runs_on_the_second_process_resume_bit_for_bit(pair, tmp_path):
    """Seed 3 is the second run, so all of its state travels to the first process to be saved."""
    flags = "--no-report", "--set", "seeds=[0, 3]", "--set", "layout={data = 2, shard = true}"
    # The processes must also stay in step if their hosts have different memory.
    small = (
        "from jaxfourier.training.loop import background; background.host_memory_bytes = lambda: 1"
    )
    for process in pair(*flags, "--out", "unbroken", before=("", small)):
        process.expect(0)
    for status, before in ((75, stop_at(7)), (0, "")):
        for process in pair(*flags, before=("", before)):
            process.expect(status)
    assert_identical(tmp_path / "out", tmp_path / "unbroken")


def test_a_failed_save_ends_both_processes_and_one_resumes(pair, sweep, alone, tmp_path):
    fill = at_step(4, "resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))", "begin_save")
    flags = *SHARDED, "--no-report", "--set", "checkpoints.every_minutes=0"
    # Many batches in one validation must not deadlock the collectives either.
    small = "from jaxfourier.training.setup import data_loader; data_loader.EVALUATION_BATCH = 1\n"
    for process in pair(*flags, before=(small + fill, small)):
        assert "File too large" in process.expect(1).stderr
    checkpoints = RunFolder(tmp_path / "out").run("main", 3).checkpoints
    assert checkpoints.steps() == [0, 2, 3]
    assert not (checkpoints.path / "4").exists()
    assert "from a checkpoint" in sweep().expect(0).stderr
    assert_same_losses(tmp_path / "out", alone)


def test_when_a_process_dies_the_other_exits_and_five_seeds_resume(pair, alone, tmp_path):
    flags = [
        "--no-report",
        "--set",
        "seeds=[0, 1, 2, 3, 4]",
        "--set",
        "checkpoints.keep_every_steps=5",
    ]
    hasty = "from jaxfourier.distributed import joining; joining.HEARTBEAT_SECONDS = 8\n"
    # The process dies once the checkpoint of this run has been written.
    saved = "5 in type(self.files)(self.files.root, 'main', 3).checkpoints.steps()"
    die = f"while not {saved}: time.sleep(0.01)\n        os.kill(os.getpid(), 9)"
    first, second = pair(*flags, before=(hasty, hasty + at_step(7, die)))
    second.expect(-signal.SIGKILL)
    # A process that waits at a barrier is ended by JAX itself, when the heartbeats stop.
    expected = {75: "Lost contact with another process", -signal.SIGABRT: "another task died"}
    assert expected[first.wait(seconds=3 * 8)] in first.stderr
    assert RunFolder(tmp_path / "out").run("main", 3).checkpoints.steps() == [0, 5]

    for process in pair(*flags):
        process.expect(0)
    assert {run["status"] for run in jaxfourier.status(tmp_path / "out")["runs"]} == {"finished"}
    assert_same_losses(tmp_path / "out", alone)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "elsewhere"], "is not the folder that the first process writes"),
        (["--set", "train.lr=0.5"], "were given different studies"),
        (["--set", "train.lr=-1"], "train.lr: should be greater than 0"),
    ],
)
def test_processes_that_disagree_all_refuse(pair, tmp_path, flags, message):
    hasty = "from jaxfourier.runs import folder; folder.SHARING_SECONDS = 0"
    for process in pair(before=(hasty, hasty), own=((), flags)):
        assert message in process.expect(2).stderr
    assert not list(tmp_path.glob("*/*.json"))


def test_slurm_tasks_find_each_other_unless_their_commands_differ(sweep, alone, tmp_path):
    port = str(free_port())
    step = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    tasks = [step | {"SLURM_PROCID": index, "SLURM_LOCALID": index} for index in "01"]
    for process in [sweep("--set", "layout.data=3", environment=task) for task in tasks]:
        assert "must not exceed the device count, 2" in process.expect(2).stderr
    by_itself = sweep("--set", "layout.data=3", "--processes", 1, environment=tasks[1])
    assert "must not exceed the device count, 1" in by_itself.expect(2).stderr

    for process in [sweep("--out", task["SLURM_PROCID"], environment=task) for task in tasks]:
        assert "each trains alone" in process.expect(0).stderr
        assert "finished" in process.stdout
    assert_identical(tmp_path / "1", alone)


def test_bad_input_is_not_taken_for_a_lost_peer(pair, tmp_path):
    (tmp_path / "UNAVAILABLE barrier").mkdir()
    (tmp_path / "UNAVAILABLE barrier/notes.txt").touch()
    for process in pair("--out", "UNAVAILABLE barrier"):
        assert "holds other files" in process.expect(2).stderr


def test_a_signal_ends_the_wait_for_a_peer_that_never_comes(sweep):
    process = sweep("--coordinator", f"127.0.0.1:{free_port()}", "--processes=2", "--process-id=0")
    process.await_true(lambda: "Waiting up to 300 s" in process.stderr)
    time.sleep(0.3)
    process.signal(signal.SIGTERM)
    assert process.wait(seconds=10) == -signal.SIGTERM
