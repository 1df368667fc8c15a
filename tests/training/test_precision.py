"""Training under "mixed" and "tensorfloat32", against float32."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import jaxfourier
from jaxfourier.models.precision import Precision
from jaxfourier.runs.run import Run
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel.ensemble import Ensemble
from jaxfourier.training.parallel.placement import Placement, split_into_weights
from jaxfourier.training.parallel.sharding import ShardingSpec, make_mesh
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step.train_step import train_chunk
from scripts.compile_ahead import trace_programs
from tests.circuits import prepare_grokking
from tests.support import dot_products, prepare, save_tiny, write_study

WHOLE = ShardingSpec()
MIXED = {"precision": "mixed", "head": "vocabulary", "eval_every_steps": 99, "lr": 1e-3}


def trained(arm, tmp_path, sharding=WHOLE, steps=None):
    """The losses, the validation loss and the state, after the first steps."""
    ensemble = Ensemble(arm, Layout(1, sharding, 1, 1, arm.total_steps))
    run = TrainingRun(arm, Run(tmp_path, "main", 0))
    ensemble.assign_slots([run], lambda _: run.initial_state)
    chunk = run.next_chunk(ensemble.layout)
    chunk = chunk._replace(length=np.array(steps or chunk.length, np.int32))
    losses = ensemble.train({run: chunk}).result()[run]
    scores = ensemble.evaluate(arm.loader.evaluation_batches(sharding.data)["validation"]).result()
    return losses, scores[run].loss, ensemble.state_of(run)


def gradients(arm, tmp_path, sharding=WHOLE):
    """After one step, the first moment is a tenth of them. Rows are put in the tokens' order."""
    moments = trained(arm, tmp_path, sharding, steps=1)[2].optimizer["first"]
    tokens = {"embedding": arm.loader.trained_tokens}
    tokens |= dict.fromkeys(["head", "head_bias"], arm.loader.head_tokens)
    return {
        name: at[np.argsort(tokens[name])] if name in tokens else at
        for name, at in moments.items()
        if not name.endswith("key.bias")  # It has no true gradient.
    }


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, reference in expected.items():
        assert found[name].dtype == np.float32
        assert np.linalg.norm(found[name] - reference) < tolerance * np.linalg.norm(reference), name


def traced_step(arm, runs=1, sharding=WHOLE):
    mesh = make_mesh(1, sharding.data, jax.devices())
    return trace_programs(arm, Layout(1, sharding, runs, runs, 3), mesh)


@pytest.mark.parametrize(
    ("family", "head", "frozen"),
    [
        ("gpt2", "vocabulary", False),
        ("gpt2", "numbers", True),
        ("phi", "vocabulary", False),
        ("llama", "numbers", False),
    ],
)
def test_mixed_gradients_and_losses_are_those_of_float32_to_rounding(
    tmp_path, family, head, frozen
):
    save_tiny(tmp_path, family)
    exact, mixed = (
        prepare(
            tmp_path, train=MIXED | {"precision": at, "head": head}, embedding={"frozen": frozen}
        )
        for at in ("float32", "mixed")
    )
    assert_close(gradients(mixed, tmp_path), gradients(exact, tmp_path), 0.03)
    (losses, validation, state), expected = trained(mixed, tmp_path), trained(exact, tmp_path)
    assert not np.array_equal(losses, expected[0])
    np.testing.assert_allclose(losses, expected[0], rtol=5e-3)
    assert validation == pytest.approx(expected[1], rel=5e-3)
    start = mixed.initial.of_seed(0)["embedding"]
    assert np.array_equal(state.weights["embedding"], start) == frozen


def test_a_divided_mixed_run_has_the_masks_and_gradients_of_the_whole(tiny_gpt2, tmp_path):
    arm = prepare(tiny_gpt2, train=MIXED | {"dropout": 0.3, "batch_size": 23})
    divided = gradients(arm, tmp_path, ShardingSpec(2, shard=True, accumulate=2))
    assert_close(divided, gradients(arm, tmp_path), 0.02)


@pytest.mark.parametrize("data", [2, 3, 5])
def test_joined_padded_and_stacked_arrays_give_back_their_weights(tmp_path, data):
    """Shards may end inside a weight, inside the padding, or between two joined weights."""

    save_tiny(tmp_path, "llama", num_hidden_layers=3)
    arm, layout = prepare(tmp_path, train=MIXED), Layout(1, ShardingSpec(data, shard=True), 1, 1, 1)
    placement, weights, found = Placement(arm.step_config, layout, None), arm.initial.of_seed(0), {}
    for name, spec in arm.step_config.arrays(layout.sharding).items():
        columns = range(data if spec.axis else 1)
        shards = [placement._cut({"weights": weights}, at, "weights", name, spec) for at in columns]
        found |= split_into_weights(np.concatenate(shards, spec.axis or 0)[0], spec)
    np.testing.assert_equal(found, weights)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_on_an_accelerator_every_mixed_product_reads_bfloat16(tiny_gpt2, platform, monkeypatch):
    def as_if_there(step_config, *arguments, **named):
        own = replace(step_config, precision=Precision("mixed", for_cpu=False))
        return train_chunk(own, *arguments, **named)

    monkeypatch.setattr("jaxfourier.training.parallel.programs.train_chunk", as_if_there)
    # The rate differs so that each has a program of its own, which no other test finds.
    arm = prepare(tiny_gpt2, train=MIXED | {"dropout": {"tpu": 0.11, "cuda": 0.12}[platform]})
    train, evaluate, _ = (
        at.lower(lowering_platforms=(platform,)).as_text() for at in traced_step(arm, 5).values()
    )
    operands = re.findall(r"dot_general .*\(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", train)
    # In two layers, four matrices and two attention products, and the head; each three times.
    assert operands == [("bf16", "bf16")] * 3 * (2 * 6 + 1)
    assert "threefry" not in train
    assert evaluate.count("stablehlo.dot_general") == evaluate.count("[HIGHEST, HIGHEST]") > 0


def test_on_a_cpu_the_matrices_reach_its_bfloat16_kernel(tiny_gpt2):
    """That needs a float32 result and no transposed operand, after XLA's rewriting too."""
    model = {"weights": "random", "width": 64}
    text = (
        traced_step(prepare(tiny_gpt2, model=model, train=MIXED))["train"]
        .lower()
        .compile()
        .as_text()
    )
    plain = r"bf16\[\d+,\d+\]\{1,0\} parameter\(\d\)\n"
    product = r"f32\S+ dot\(.*lhs_contracting_dims=\{1\}, rhs_contracting_dims=\{0\}"
    assert len(re.findall(rf"{plain}.*{plain}.*{product}", text)) == 3 * (2 * 4 + 1)


def test_runs_that_stand_still_are_held_by_no_select_over_the_state(tiny_gpt2):
    arm = prepare(tiny_gpt2, train=MIXED)
    text = traced_step(arm, 5)["train"].lower().as_text()
    selected = set(re.findall(r"stablehlo.select .*tensor<(\S+)xf32>", text))
    matrices = {"x".join(map(str, (5, *at.shape))) for at in arm.step_config.arrays(WHOLE).values()}
    assert selected and not selected & {at for at in matrices if at.count("x") > 1}


@pytest.mark.parametrize("model", ["gpt2", "grokking"])
def test_tensorfloat32_reaches_every_product_of_the_step_alone(tiny_gpt2, model):
    arm = {
        "gpt2": partial(prepare, tiny_gpt2, train={"precision": "tensorfloat32"}),
        "grokking": partial(prepare_grokking, train__precision="tensorfloat32"),
    }[model]()
    assert bool(arm.step_config.form) == (model == "grokking")
    train, evaluate, _ = (
        {product.params["precision"] for product in dot_products(at.jaxpr.jaxpr)}
        for at in traced_step(arm).values()
    )
    assert train == {(jax.lax.Precision.HIGH,) * 2}
    assert evaluate == {(jax.lax.Precision.HIGHEST,) * 2}


def test_a_cpu_says_that_it_has_no_tensorfloat32(tiny_gpt2, tmp_path, caplog):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train={"precision": "tensorfloat32"})
    jaxfourier.sweep(study, tmp_path / "out", report=False)
    assert ("are float32 here" in caplog.text) == (jax.default_backend() == "cpu")


def test_a_mixed_run_loads_with_its_rows_in_the_tokenizers_order(tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train=MIXED)
    jaxfourier.sweep(study, tmp_path / "out", report=False)
    start, base = jaxfourier.load(tmp_path / "out", step=0), jaxfourier.load(tiny_gpt2)
    np.testing.assert_array_equal(start.logits([[1, 2, 3]]), base.logits([[1, 2, 3]]))
