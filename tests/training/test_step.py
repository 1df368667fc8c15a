from functools import partial

import jax
import numpy as np
import pytest

from jaxfourier.models.hf.families import gpt2
from jaxfourier.runs.run import Run
from jaxfourier.training.loop.run import TrainingRun
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning.layout import Layout
from jaxfourier.training.step.schedule import decay_factor
from jaxfourier.training.step.state import fresh_state
from jaxfourier.training.step.train_step import evaluate_batch, train_chunk
from tests.support import batches_on_host, dot_products, prepare, save_tiny_gpt2, train_in_pytorch

WHOLE = ShardingSpec()
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


def inputs(arm, tmp_path, dtype=np.float32, seed=0):
    """The initial state, and every step of the run as one chunk."""
    weights = {name: value.astype(dtype) for name, value in arm.initial.of_seed(0).items()}
    layout = Layout(1, WHOLE, 1, 1, arm.total_steps)
    chunk = TrainingRun(arm, Run(tmp_path, "arm", seed)).next_chunk(layout)
    assert chunk.length == arm.total_steps
    return fresh_state(arm.step_config, weights), chunk, batches_on_host(arm, chunk.order)


def train(arm, *arguments, **options):
    return jax.jit(partial(train_chunk, arm.step_config, WHOLE), **options)(*arguments)


@pytest.mark.parametrize(
    ("settings", "frozen"),
    [
        ({"weight_decay": 0.5}, False),
        ({"head": "vocabulary", "schedule": "cosine", "warmup_steps": 3}, False),
        ({"pack": False, "schedule": "constant", "betas": [0.8, 0.95], "eps": 1e-6}, False),
        ({"clip_norm": 0.1, "weight_decay": 5.0, "eps": 1e-3}, True),
    ],
    ids=str,
)
def test_packed_compact_training_equals_pytorch_in_float64(tmp_path, float64, settings, frozen):
    model = save_tiny_gpt2(tmp_path).double()
    arm = prepare(tmp_path, train=settings | {"eval_every_steps": 99}, embedding={"frozen": frozen})
    assert len(arm.loader.dataset.train) % arm.loader.batch_size  # A short batch ends each epoch.
    assert (len(arm.loader.trained_tokens) < 120) == (arm.settings.train.head == "numbers")

    # The suite turns XLA's optimisations off. In this case they are on, as users have them.
    options = OPTIMISED if settings == {"weight_decay": 0.5} else {}
    state, losses = train(arm, *inputs(arm, tmp_path, np.float64), compiler_options=options)
    np.testing.assert_allclose(losses, train_in_pytorch(model, arm), atol=1e-10, rtol=0)

    scale = 1 if frozen else decay_factor(arm.settings.train, arm.total_steps, arm.total_steps)
    embedding = arm.initial.embedding.astype(np.float64) * scale
    embedding[arm.loader.trained_tokens] = state.weights["embedding"]
    weights = state.weights | {"embedding": embedding}
    table = gpt2.FAMILY.key_table(arm.record.decoder)
    for key, expected in model.named_parameters():
        np.testing.assert_allclose(
            table[key].join(weights), expected.detach(), atol=1e-9, rtol=0, err_msg=key
        )
    if frozen:
        np.testing.assert_array_equal(embedding, arm.initial.embedding)
        assert "embedding" not in state.optimizer["first"] | state.optimizer["second"]


def test_float32_products_ask_for_the_highest_precision(tiny_gpt2, tmp_path):
    arm = prepare(tiny_gpt2, train={"eval_every_steps": 99})
    traced = jax.make_jaxpr(partial(train_chunk, arm.step_config, WHOLE))(*inputs(arm, tmp_path))
    precisions = [product.params["precision"] for product in dot_products(traced.jaxpr)]
    assert len(precisions) > 40
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}
    assert sum(np.size(constant) for constant in traced.consts) < 16  # No weight is a constant.


def test_bfloat16_products_keep_float32_weights_and_nearly_the_loss(tiny_gpt2, tmp_path):
    exact, rough = (
        prepare(tiny_gpt2, train={"precision": precision, "eval_every_steps": 99})
        for precision in ("float32", "bfloat16")
    )
    arguments = inputs(exact, tmp_path)
    traced = jax.make_jaxpr(partial(train_chunk, rough.step_config, WHOLE))(*arguments)
    types = [{str(v.aval.dtype) for v in each.invars} for each in dot_products(traced.jaxpr)]
    assert types.count({"bfloat16"}) == 2 * 6 * 3  # Layers, matrices, and forward with backward.

    state, losses = train(rough, *arguments)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(state)} == {"float32"}
    np.testing.assert_allclose(losses, train(exact, *arguments)[1], rtol=5e-3)


def test_dropout_follows_the_seed_and_the_step(tiny_gpt2, tmp_path):
    arm = prepare(tiny_gpt2, train={"dropout": 0.2, "eval_every_steps": 99})
    state, chunk, batches = inputs(arm, tmp_path)
    step = jax.jit(partial(train_chunk, arm.step_config, WHOLE))
    changes = [{}, {}, {"seed": np.array(1, np.int32)}, {"first_step": np.array(1, np.int32)}]
    base, again, *others = (
        float(step(state, chunk._replace(**at), batches)[1][0]) for at in changes
    )
    assert base == again
    assert len({base, *others}) == 3

    batch = arm.loader.evaluation_batches(1)["test"][0]
    plain = prepare(tiny_gpt2).step_config
    scores = [
        jax.jit(partial(evaluate_batch, r, WHOLE))(state.weights, batch)
        for r in (arm.step_config, plain)
    ]
    jax.tree.map(np.testing.assert_array_equal, *scores)
