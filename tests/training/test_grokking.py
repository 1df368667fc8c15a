import shutil
from functools import partial

import jax
import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.seed_statistics import mean_curve
from jaxfourier.inference.subject import model_of
from jaxfourier.runs.run import Metrics, Run
from jaxfourier.studies.pooling import by_arm
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel.ensemble import Ensemble, Scores
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step.state import fresh_state
from jaxfourier.training.step.train_step import train_chunk
from scripts.benchmarks import torch_training, training
from tests.circuits import prepare_grokking
from tests.support import batches_on_host, read_log, rewind, saved_steps

STEPS = 30


@pytest.mark.parametrize("pack", [True, False])
def test_full_batch_training_equals_pytorch_in_float64(float64, tmp_path, pack):
    arm = prepare_grokking(train__epochs=STEPS, train__pack=pack)
    assert bool(arm.step_config.form) == pack
    weights = {name: value.astype(float) for name, value in arm.initial.of_seed(0).items()}
    chunk = TrainingRun(arm, Run(tmp_path, "arm", 0)).next_chunk(
        Layout(1, ShardingSpec(), 1, 1, STEPS)
    )
    train = jax.jit(partial(train_chunk, arm.step_config, ShardingSpec()))
    state, losses = train(
        fresh_state(arm.step_config, weights), chunk, batches_on_host(arm, chunk.order)
    )

    network = training.grokking_network(arm, 0, STEPS, trimmed=False)
    network.weights.update(weights)
    peer = torch_training.Run(training.job(arm, network, STEPS), compiled=False)
    np.testing.assert_allclose(
        losses, [float(peer.step()) for _ in range(STEPS)], atol=1e-10, rtol=0
    )
    for name, expected in zip(network.weights, peer.weights, strict=True):
        assert expected.dtype == torch.float64
        np.testing.assert_allclose(state.weights[name], expected.detach(), atol=1e-9, rtol=0)


def test_a_divided_run_has_the_same_losses(float64, tmp_path):
    """In float32, rounding flips a ReLU within a few steps, and any two orders of sums part."""
    arm, results = prepare_grokking(train__epochs=STEPS), []
    weights = {name: value.astype(float) for name, value in arm.initial.of_seed(0).items()}
    for sharding in (ShardingSpec(), ShardingSpec(2, shard=True, accumulate=3)):
        ensemble = Ensemble(arm, Layout(1, sharding, 1, 1, STEPS))
        run = TrainingRun(arm, Run(tmp_path, "arm", 0))
        ensemble.assign_slots([run], lambda _: lambda: fresh_state(arm.step_config, weights))
        losses = ensemble.train({run: run.next_chunk(ensemble.layout)}).result()[run]
        scores = ensemble.evaluate(arm.loader.evaluation_batches(sharding.data)["test"]).result()
        results.append([*losses, scores[run].loss])
    assert len(results[0]) == STEPS + 1
    np.testing.assert_allclose(*results, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("accuracies", "last"),
    [([0, 1, 1, 1, 1, 1], 300), ([0, 1, 1, 0.9, 1, 1, 1, 1], 600), ([0.9] * 11, 1_000)],
)
def test_a_run_stops_once_it_has_been_accurate_without_a_break(tmp_path, accuracies, last):
    arm = prepare_grokking(
        train__epochs=1_000, train__eval_every_steps=100, train__stop_after_steps=150
    )
    run = TrainingRun(arm, Run(tmp_path, "arm", 0))
    run.open(run.recover)
    for accuracy in accuracies:
        run.record_validation(Scores(1.0, accuracy, []))
        if run.is_done:
            break
        for _ in range(2):
            run.record_losses(np.ones(50))
            assert run.is_done == (run.step == 1_000)  # Never between validations.
    assert run.step == last


def test_a_seed_that_stopped_early_stays_in_the_means():
    def curve(*accuracies):
        return [Metrics(step, step, None, 0.0, at) for step, at in enumerate(accuracies)]

    mean = mean_curve([curve(0, 1), curve(0, 0.5, 0.8)])
    assert [point.mean for point in mean.accuracy] == [0, 0.75, 0.9]
    seeds = [(100, "finished", True), (200, "unfinished", False), (300, "finished", False)]
    [arm] = by_arm(
        RunAnalysis(str(step), {}, {}, arm="arm", step=step, status=status, stopped_early=early)
        for step, status, early in seeds
    )
    assert [run.step for run in arm.compared] == [100, 300]


def test_seeds_grok_and_stop_after_the_wait(grokked):
    *groks, memorises = jaxfourier.status(grokked)["runs"]
    for summary in groks:
        assert summary["status"] == "finished"
        assert summary["test_accuracy"] > 0.95
        assert summary["step"] < summary["total_steps"]
        assert model_of(jaxfourier.load(grokked, "groks", summary["seed"])).training.stopped_early
        run = grokked / f"groks/seed-{summary['seed']}"
        assert [line["val_accuracy"] == 1 for line in read_log(run)[-6:]] == [False] + [True] * 5
        assert saved_steps(run) == [*range(0, summary["step"], 200), summary["step"]]
    assert memorises["step"] == memorises["total_steps"]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_resume_in_the_wait_or_at_its_end_stops_at_the_same_step(grokked, tmp_path, lost):
    out, before = shutil.copytree(grokked, tmp_path / "out"), jaxfourier.status(grokked)
    runs = ["groks/seed-0", "groks/seed-1"]
    for run in runs:
        rewind(out / run, saved_steps(out / run)[-1 - lost])
    assert jaxfourier.sweep(out / "study.toml", out, report=False) == before
    for run in runs:
        assert read_log(out / run) == read_log(grokked / run)
