"""A divided run against the same run whole, in float64 and with dropout."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxfourier.models.dropout import bernoulli_at
from jaxfourier.runs.run import Run
from jaxfourier.training.loop.callbacks import RunLogs
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel import programs
from jaxfourier.training.parallel import sharding as shardings
from jaxfourier.training.parallel.ensemble import Ensemble
from jaxfourier.training.parallel.sharding import ShardingSpec, make_mesh
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step import state
from jaxfourier.training.step.state import fresh_state
from scripts.compile_ahead import trace_programs
from tests.support import dot_products, prepare, save_tiny_gpt2

TRAIN = {"dropout": 0.2, "clip_norm": 0.1, "eval_every_steps": 99, "batch_size": 23}


def seated(arm, sharding, tmp_path, dtype=np.float64):
    ensemble = Ensemble(arm, Layout(1, sharding, 1, 1, arm.total_steps))
    run = TrainingRun(arm, Run(tmp_path, "main", 0))
    weights = {name: value.astype(dtype) for name, value in arm.initial.of_seed(0).items()}
    ensemble.assign_slots([run], lambda _: lambda: fresh_state(arm.step_config, weights))
    return ensemble, run


def outcome(arm, sharding, tmp_path):
    ensemble, run = seated(arm, sharding, tmp_path)
    losses = ensemble.train({run: run.next_chunk(ensemble.layout)}).result()[run]
    batches = arm.loader.evaluation_batches(sharding.data)["validation"]
    loss, accuracy, samples, *_ = ensemble.evaluate(batches).result()[run]
    record = vars(RunLogs()._dynamics(arm, 0, samples))
    return losses, loss, accuracy, record, ensemble.state_of(run)


@pytest.mark.parametrize(
    ("sharding", "changes"),
    [
        (ShardingSpec(2, shard=True, accumulate=2), {}),
        (
            ShardingSpec(2, recompute=True),
            {"train": TRAIN | {"pack": False}, "embedding": {"frozen": True}},
        ),
    ],
    ids=["sharded and packed", "recomputed and padded"],
)
def test_a_divided_run_equals_the_whole(tmp_path, float64, sharding, changes):
    save_tiny_gpt2(tmp_path, n_layer=4, scale_attn_by_inverse_layer_idx=True)
    arm = prepare(tmp_path, **{"train": TRAIN} | changes)
    assert arm.loader.rows(1) > 80  # Several blocks, with ancestors between them.
    results = [outcome(arm, each, tmp_path) for each in (ShardingSpec(), sharding)]
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=0, atol=1e-9), *results)


def test_a_deep_model_loops_over_its_first_layers_and_equals_the_unrolled(
    tmp_path, float64, monkeypatch
):
    save_tiny_gpt2(tmp_path, n_layer=4, scale_attn_by_inverse_layer_idx=True)
    arm, results = prepare(tmp_path, train=TRAIN), []
    monkeypatch.setattr(state, "abstract_state", state.abstract_state.__wrapped__)
    for unrolled in (4, 2):
        monkeypatch.setattr(shardings, "_UNROLLED_LAYERS", unrolled)
        monkeypatch.setattr(
            "jaxfourier.training.step.step_config.array_specs", shardings.array_specs.__wrapped__
        )
        monkeypatch.setattr(
            "jaxfourier.training.parallel.ensemble.compiled_programs",
            programs.compiled_programs.__wrapped__,
        )
        assert ("blocks.0.mlp_input.weight" in arm.step_config.arrays(ShardingSpec())) == (
            unrolled == 4
        )
        results.append(outcome(arm, ShardingSpec(), tmp_path))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=0, atol=1e-9), *results)


def test_the_step_does_not_grow_with_the_depth(tiny_gpt2):
    def products(layers):
        model = {"weights": "random", "layers": layers}
        arm = prepare(tiny_gpt2, model=model, train={"precision": "mixed"})
        traced = trace_programs(
            arm, Layout(1, ShardingSpec(), 1, 1, 1), make_mesh(1, 1, jax.devices())
        )
        return len(list(dot_products(traced["train"].jaxpr.jaxpr)))

    assert products(48) < 1.5 * products(12)


def test_devices_that_exchange_data_keep_the_default_scheduler(tiny_gpt2, monkeypatch):
    asked, arm = [], prepare(tiny_gpt2)
    monkeypatch.setattr(programs, "cpu_options", lambda _: asked.append(sharding) or {})
    for sharding in (ShardingSpec(), ShardingSpec(2), ShardingSpec(2, shard=True)):
        Ensemble(arm, Layout(1, sharding, 1, 1, 999))
    assert asked == [ShardingSpec()]


def test_no_device_is_sent_more_than_its_shard(tiny_gpt2, tmp_path, monkeypatch):
    arm, sent, put = prepare(tiny_gpt2), [], jax.device_put

    def record(tree, device):
        sent.append((device, sum(leaf.nbytes for leaf in jax.tree.leaves(tree))))
        return put(tree, device)

    monkeypatch.setattr(jax, "device_put", record)
    ensemble, run = seated(arm, ShardingSpec(2, shard=True), tmp_path, np.float32)
    initial = run.initial_state()
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(initial))
    assert [device for device, _ in sent] == jax.devices()
    assert all(total / 2 < size < 0.55 * total for _, size in sent)
    jax.tree.map(np.testing.assert_array_equal, ensemble.state_of(run), initial)


@pytest.mark.parametrize("sharding", [ShardingSpec(), ShardingSpec(2, shard=True)])
def test_a_snapshot_keeps_the_state_while_the_run_trains_on(tiny_gpt2, tmp_path, sharding):
    ensemble, run = seated(prepare(tiny_gpt2), sharding, tmp_path, np.float32)
    ensemble.layout = replace(ensemble.layout, has_room_for_snapshots=True)
    snapshot = ensemble.snapshot_of(run)
    ensemble.train({run: run.next_chunk(ensemble.layout)}).result()
    initial = run.initial_state()
    jax.tree.map(np.testing.assert_array_equal, snapshot(), initial)
    assert (ensemble.state_of(run).weights["embedding"] != initial.weights["embedding"]).any()


def test_single_entries_of_a_mask_are_those_of_the_whole():
    key, chance = jax.random.key(5), np.float32(0.7)
    indices = np.random.default_rng(0).integers(0, 60_000, (50, 100))
    whole = np.ravel(jax.random.bernoulli(key, chance, (20, 30, 100)))
    np.testing.assert_array_equal(
        bernoulli_at(key, chance, jax.numpy.array(indices)), whole[indices]
    )
