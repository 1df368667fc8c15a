"""Whole sweeps of a tiny model. Most share one compiled program."""

import json
import shutil
import signal
import threading
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxfourier
from jaxfourier.runs.checkpoints import Checkpoints
from jaxfourier.training.loop import background
from jaxfourier.training.loop import train_loop as loop
from jaxfourier.training.loop.progress import ProgressDisplay
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel import programs
from jaxfourier.training.parallel.ensemble import Ensemble
from jaxfourier.training.parallel.placement import Placement
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning import layout
from tests.support import (
    prepare,
    read_checkpoint,
    read_json,
    read_log,
    saved_steps,
    snapshot,
    write_study,
)

SEEDS = [0, 1, 2, 3, 4]
TRAIN = {"epochs": 3, "dropout": 0.1}
STEPS = 15


@pytest.fixture(scope="module", autouse=True)
def short_calls():
    """Calls that end between evaluations, as a large model's do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_MAX_CALL_STEPS", 2)
        yield


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_gpt2):
    path = tmp_path_factory.mktemp("loop") / "study.toml"
    return write_study(path, tiny_gpt2, seeds=SEEDS, train=TRAIN, model={"weights": "random"})


@pytest.fixture(scope="module")
def unbroken(study):
    sweep(study, study.parent / "out")
    return study.parent / "out"


def sweep(study, out, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return jaxfourier.sweep(study, out, overrides=overrides, report=False)["runs"]


def assert_identical(out, reference, seeds=SEEDS, arm="main"):
    for seed in seeds:
        one, other = out / f"{arm}/seed-{seed}", reference / f"main/seed-{seed}"
        assert read_log(one) == read_log(other)
        assert read_log(one, "dynamics") == read_log(other, "dynamics") != []
        assert read_json(one / "outcome.json") == read_json(other / "outcome.json")
        states = [Checkpoints(run / "checkpoints").restore(STEPS)[1:] for run in (one, other)]
        jax.tree.map(np.testing.assert_array_equal, *states)


def after_calls(monkeypatch, count, action):
    calls = iter(range(count - 1, -999, -1))
    monkeypatch.setattr(ProgressDisplay, "after_steps", lambda *_: next(calls) == 0 and action())


def crash():
    raise RuntimeError("crash")


def test_metrics_and_checkpoints(unbroken):
    metrics = read_log(run := unbroken / "main/seed-3")
    assert [(at["step"], at["epoch"]) for at in metrics] == [(0, 0), (5, 1), (10, 2), (15, 3)]
    assert metrics[0]["train_loss"] is None
    assert metrics[3]["train_loss"] < metrics[1]["train_loss"] - 0.3
    assert saved_steps(run) == [0, STEPS]
    assert jaxfourier.results(unbroken).test_loss.nunique() == 5


@pytest.mark.parametrize(("devices", "runs_per_device", "wave"), [(1, 1, 1), (2, 3, 6)])
def test_a_run_does_not_depend_on_the_layout(
    study, unbroken, tmp_path, monkeypatch, devices, runs_per_device, wave
):
    chosen = layout.Layout(devices, ShardingSpec(), runs_per_device, wave, 4)
    monkeypatch.setattr(loop, "choose_layout", lambda *_: chosen)
    sweep(study, tmp_path)
    ours, expected = (jaxfourier.metrics(out).query("step > 0") for out in (tmp_path, unbroken))
    for loss in ("train_loss", "val_loss"):
        assert ours[loss].tolist() == pytest.approx(expected[loss].tolist(), rel=1e-5)
    assert len(ours) == 3 * len(SEEDS)


@pytest.mark.parametrize(("number", "calls"), [(signal.SIGINT, 1), (signal.SIGTERM, 11)])
def test_a_signal_saves_and_the_resume_is_bit_identical(
    study, unbroken, tmp_path, monkeypatch, number, calls
):
    handler = signal.getsignal(number)
    after_calls(monkeypatch, calls, lambda: signal.raise_signal(number))
    with pytest.raises(jaxfourier.Interrupted):
        sweep(study, tmp_path)
    assert signal.getsignal(number) == handler
    assert json.loads((tmp_path / "summary.json").read_text()) == jaxfourier.status(tmp_path)
    saved = [saved_steps(tmp_path / f"main/seed-{seed}")[-1] for seed in SEEDS]
    assert len(set(saved)) > 1
    assert any(step % 5 for step in saved)
    sweep(study, tmp_path)
    assert_identical(tmp_path, unbroken)


def test_a_crash_doubles_no_metrics_and_leaves_no_litter(study, unbroken, tmp_path, monkeypatch):
    after_calls(monkeypatch, 17, crash)
    with pytest.raises(RuntimeError, match="crash"):
        sweep(study, tmp_path, checkpoints__keep_every_steps=7)
    run = tmp_path / "main/seed-0"
    assert read_log(run)[-1]["step"] > saved_steps(run)[-1] == 7
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    (run / "checkpoints/14.orbax-checkpoint-tmp").mkdir()
    assert jaxfourier.status(tmp_path)["runs"][0]["status"] == "unfinished"

    sweep(study, tmp_path, checkpoints__keep_every_steps=7)
    assert_identical(tmp_path, unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["0", "14", "15", "7"]


def test_resumes_from_behind_a_damaged_checkpoint(study, unbroken, tmp_path, monkeypatch):
    after_calls(monkeypatch, 4, crash)
    with pytest.raises(RuntimeError, match="crash"):
        sweep(study, tmp_path, seeds=[0, 1], checkpoints__every_minutes=0)
    checkpoints = tmp_path / "main/seed-0/checkpoints"
    assert saved_steps(checkpoints.parent) == [0, 5, 7]
    shutil.rmtree(checkpoints / "7" / "optimizer")
    (checkpoints / "5.tar.gz").write_text("the user's own copy")
    sweep(study, tmp_path, seeds=[0, 1])
    assert_identical(tmp_path, unbroken, [0, 1])
    names = sorted(path.name.partition("-")[0] for path in checkpoints.iterdir())
    assert names == ["0", "15", "5.tar.gz", "7.unreadable"]


def test_a_run_with_no_readable_checkpoint_is_not_started_over(study, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    (out / "main/seed-0/outcome.json").unlink()
    for path in out.glob("main/seed-0/checkpoints/*/weights/**/d/*"):
        path.write_bytes(path.read_bytes()[:100])
    before = snapshot(out / "main")
    with pytest.raises(
        jaxfourier.InputError, match="No recent checkpoint of main/seed-0 can be read"
    ):
        sweep(study, out)
    assert snapshot(out / "main") == before


def test_a_run_killed_after_its_last_checkpoint_only_ends(study, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    for seed in (0, 1):
        (out / f"main/seed-{seed}/outcome.json").unlink()
    sweep(study, out)
    assert_identical(out, unbroken)


def test_a_failed_save_is_an_error_and_the_run_resumes(study, unbroken, tmp_path, monkeypatch):
    blocker = tmp_path / "main/seed-1/checkpoints"

    def block():
        while not saved_steps(blocker.parent):  # The first is written in the background.
            time.sleep(0.01)
        blocker.rename(tmp_path / "aside")
        blocker.touch()

    after_calls(monkeypatch, 1, block)
    with pytest.raises(jaxfourier.StorageError, match=r"Cannot write .*seed-1"):
        sweep(study, tmp_path, seeds=[0, 1])
    blocker.unlink()
    (tmp_path / "aside").rename(blocker)
    sweep(study, tmp_path, seeds=[0, 1])
    assert_identical(tmp_path, unbroken, [0, 1])


def test_one_compilation_serves_short_batches_added_seeds_and_a_resume(
    study, unbroken, tmp_path, monkeypatch
):
    traces = []

    def counted(function):
        return lambda *a, **named: traces.append(function.__name__) or function(*a, **named)

    programs.compiled_programs.cache_clear()
    for name in ("train_chunk", "evaluate_batch"):
        monkeypatch.setattr(programs, name, counted(getattr(programs, name)))
    after_calls(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(jaxfourier.Interrupted):
        sweep(study, tmp_path, seeds=[3, 1])
    sweep(study, tmp_path)
    assert sorted(traces) == ["evaluate_batch", "train_chunk"]
    assert_identical(tmp_path, unbroken)


def test_a_diverging_seed_fails_alone(study, unbroken, tmp_path, monkeypatch):
    plan = TrainingRun.next_chunk

    def explode_from_step_7(self, *arguments):
        chunk = plan(self, *arguments)
        if self.files.seed == 1 and chunk.first_step >= 7:
            chunk.learning_rates[:] = 1e38
        return chunk

    monkeypatch.setattr(TrainingRun, "next_chunk", explode_from_step_7)
    runs = sweep(study, tmp_path, seeds=[0, 1, 2], checkpoints__every_minutes=0)
    assert [run["status"] for run in runs] == ["finished", "failed", "finished"]
    assert (runs[1]["step"], runs[1]["test_accuracy"]) == (7, None)
    assert runs[1]["error"] == "the loss turned non-finite at step 9"
    assert np.isfinite(jaxfourier.load(tmp_path, seed=1).logits([[1, 2]])).all()
    assert_identical(tmp_path, unbroken, [0, 2])
    assert json.loads((tmp_path / "summary.json").read_text())["runs"] == runs
    assert sweep(study, tmp_path, seeds=[0, 1, 2]) == runs


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_weights_that_are_not_finite_are_never_saved(study, tmp_path):
    runs = sweep(study, tmp_path, seeds=[0, 1], train__lr=1e300, checkpoints__keep_every_steps=1)
    assert [run["status"] for run in runs] == ["failed", "failed"]
    assert "weights" in runs[0]["error"]
    assert [saved_steps(tmp_path / f"main/seed-{seed}") for seed in (0, 1)] == [[0], [0]]


def test_arms_of_one_shape_share_a_program_but_not_their_settings(study, unbroken, tmp_path):
    other = {"train": {"lr": 1e-3, "weight_decay": 1.0, "epochs": 1}, "model": {"init_std": 0.1}}
    before = programs.compiled_programs.cache_info()
    runs = sweep(study, tmp_path, seeds=[2], arms={"other": other, "same": {}})
    after = programs.compiled_programs.cache_info()
    assert after.hits + after.misses == before.hits + before.misses + 1
    assert [run["step"] for run in runs] == [5, STEPS]
    assert_identical(tmp_path, unbroken, [2], arm="same")


def test_five_seeds_keep_two_cores_busy(study, tmp_path, monkeypatch):
    seated = []
    monkeypatch.setattr(ProgressDisplay, "after_steps", lambda _, runs: seated.append(len(runs)))
    sweep(study, tmp_path)
    assert seated == [2] * 22 + [1]


def test_the_large_model_options_change_nothing_and_are_optional(
    study, unbroken, tiny_gpt2, tmp_path, monkeypatch
):
    step_config = prepare(tiny_gpt2).step_config
    monkeypatch.setattr(programs, "_BEYOND_CACHE_BYTES", 0)
    monkeypatch.setattr(loop, "choose_layout", lambda *_: layout.Layout(1, ShardingSpec(), 1, 1, 3))
    assert programs.cpu_options(step_config)
    [run] = sweep(study, tmp_path, seeds=[0])
    expected = jaxfourier.status(unbroken)["runs"][0]["test_loss"]
    assert run["test_loss"] == pytest.approx(expected, rel=1e-5)

    monkeypatch.setattr(programs, "_LARGE_MODEL_CPU_OPTIONS", {"xla_cpu_withdrawn": "yes"})
    assert programs.cpu_options(step_config) == {}


def test_a_damaged_first_checkpoint_is_made_again(study, unbroken, tmp_path, monkeypatch):
    after_calls(monkeypatch, 1, crash)
    with pytest.raises(RuntimeError, match="crash"):
        sweep(study, tmp_path, seeds=[0, 1])
    shutil.rmtree(tmp_path / "main/seed-0/checkpoints/0/weights")
    sweep(study, tmp_path, seeds=[0, 1])
    assert_identical(tmp_path, unbroken, [0, 1])


def test_runs_at_different_steps_keep_in_lockstep(study, unbroken, tmp_path, monkeypatch):
    after_calls(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(jaxfourier.Interrupted):
        sweep(study, tmp_path, seeds=[0, 1])
    chosen = layout.Layout(2, ShardingSpec(), 3, 6, 4)
    monkeypatch.setattr(loop, "choose_layout", lambda *_: chosen)
    runs = sweep(study, tmp_path, layout__runs_per_device=3)
    expected = [run["test_loss"] for run in jaxfourier.status(unbroken)["runs"]]
    assert [run["test_loss"] for run in runs] == pytest.approx(expected, rel=1e-5)


def test_the_next_call_is_queued_before_the_last_one_is_read(
    study, unbroken, tmp_path, monkeypatch
):
    events, training = [], Ensemble.train
    monkeypatch.setattr(Ensemble, "train", lambda *a: events.append("sent") or training(*a))
    monkeypatch.setattr(ProgressDisplay, "after_steps", lambda *_: events.append("read"))
    sweep(study, tmp_path, seeds=[0, 1], checkpoints__keep_every_steps=10)
    # Validations do not hold it up. The checkpoint after six calls does, and so does the end.
    assert events == [
        *("sent", *["sent", "read"] * 5, "read"),
        *("sent", *["sent", "read"] * 2, "read"),
    ]
    assert_identical(tmp_path, unbroken, [0, 1])


def test_training_goes_on_while_a_checkpoint_is_written(study, unbroken, tmp_path, monkeypatch):
    has_trained_on, save = threading.Event(), Checkpoints.save

    def held_up(*arguments):
        assert has_trained_on.wait(60)
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", held_up)
    after_calls(monkeypatch, 6, has_trained_on.set)
    sweep(study, tmp_path, seeds=[0, 1])
    assert_identical(tmp_path, unbroken, [0, 1])
    # What was written late is still the state of its own step.
    first = [read_checkpoint(at / "main/seed-0", 0) for at in (tmp_path, unbroken)]
    np.testing.assert_equal(*first)
    assert not np.any(first[0]["weights"]["blocks.0.mlp_input.bias"])


def test_the_checkpoints_of_different_runs_are_written_at_the_same_time(
    study, unbroken, tmp_path, monkeypatch
):
    all_have_begun, save = threading.Barrier(len(SEEDS), timeout=60), Checkpoints.save

    def together(*arguments):
        all_have_begun.wait()
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", together)
    sweep(study, tmp_path)
    assert_identical(tmp_path, unbroken)


def test_a_run_does_not_finish_before_its_last_checkpoint(study, tmp_path, monkeypatch):
    save = Checkpoints.save

    def fail_late(checkpoints, position, *state):
        if position.step == STEPS:
            time.sleep(0.3)
            raise jaxfourier.StorageError("Cannot write the last")
        save(checkpoints, position, *state)

    monkeypatch.setattr(Checkpoints, "save", fail_late)
    with pytest.raises(jaxfourier.StorageError, match="the last"):
        sweep(study, tmp_path, seeds=[0, 1])
    assert {run["status"] for run in jaxfourier.status(tmp_path)["runs"]} == {"unfinished"}


def test_states_that_wait_for_the_disk_do_not_fill_the_memory(study, tmp_path, monkeypatch):
    events, save, fetch = [], Checkpoints.save, Ensemble.state_of
    monkeypatch.setattr(background, "host_memory_bytes", lambda: 1)
    monkeypatch.setattr(Ensemble, "state_of", lambda *a: events.append("fetched") or fetch(*a))
    monkeypatch.setattr(Checkpoints, "save", lambda *a: save(*a) or events.append("written"))
    sweep(study, tmp_path, seeds=[0, 1])
    assert events == ["fetched", "written"] * 4


def test_training_does_not_wait_for_a_snapshot_to_reach_the_host(study, tmp_path, monkeypatch):
    chosen = layout.Layout(2, ShardingSpec(), 3, 6, 4)
    monkeypatch.setattr(loop, "choose_layout", lambda *_: chosen)
    sweep(study, tmp_path / "fetched")

    chosen = replace(chosen, has_room_for_snapshots=True)
    has_trained, join = threading.Event(), Placement._joined

    def join_after_training(*arguments):
        assert has_trained.wait(60)
        return join(*arguments)

    after_calls(monkeypatch, 1, has_trained.set)
    monkeypatch.setattr(Placement, "_joined", join_after_training)
    sweep(study, tmp_path / "snapshots")
    assert_identical(tmp_path / "snapshots", tmp_path / "fetched")
    for seed in SEEDS:
        first, expected = (
            read_checkpoint(tmp_path / f"{name}/main/seed-{seed}", 0)["weights"]
            for name in ("snapshots", "fetched")
        )
        jax.tree.map(np.testing.assert_array_equal, first, expected)


def test_a_mixed_run_resumes_bit_for_bit_beside_runs_that_are_ahead(
    study, tiny_gpt2, tmp_path, monkeypatch
):
    chosen = layout.Layout(1, ShardingSpec(), 2, 2, 2)
    monkeypatch.setattr(loop, "choose_layout", lambda *_: chosen)
    mixed = {"train__precision": "mixed", "train__head": "vocabulary"}
    sweep(study, tmp_path / "unbroken", seeds=[0, 1], **mixed)
    after_calls(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(jaxfourier.Interrupted):
        sweep(study, tmp_path / "out", seeds=[0], **mixed)
    sweep(study, tmp_path / "out", seeds=[0, 1], **mixed)
    assert_identical(tmp_path / "out", tmp_path / "unbroken", [0, 1])

    weights = read_checkpoint(tmp_path / "out/main/seed-0", STEPS)["weights"]
    whole = jaxfourier.load(tiny_gpt2).weights
    assert jax.tree.map(np.shape, weights) == jax.tree.map(np.shape, dict(whole))
    assert {at.dtype for at in weights.values()} == {np.dtype(np.float32)}
