"""Each optimiser's steps against PyTorch or plain NumPy, and under every layout."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jaxfourier
from jaxfourier.config.study import parse_study
from jaxfourier.models.loss import stablemax_cross_entropy
from jaxfourier.training.parallel.sharding import ArraySpec, ShardingSpec, WeightLocation
from jaxfourier.training.step.optimizers import optimizer_of
from jaxfourier.training.step.train_step import train_chunk
from jaxfourier.training.step.update import apply_gradients, initial_state
from tests.support import (
    dot_products,
    prepare,
    read_checkpoint,
    rewind,
    save_tiny_gpt2,
    write_study,
)
from tests.training.test_sharding import outcome
from tests.training.test_step import inputs

RATE, DECAY, STEPS = 0.05, 0.3, 4
SHAPES = {"embedding": (7, 5), "blocks.0.mlp_input.weight": (130, 128), "final_norm.gain": (5,)}
RANDOM = np.random.RandomState(0)
START, *GRADIENTS = ({k: RANDOM.randn(*v) for k, v in SHAPES.items()} for _ in range(STEPS + 1))
for each in GRADIENTS:
    each["embedding"][-1] = 0  # A row that no prompt has.


def settings_of(**train):
    return parse_study({"train": train}).arms["main"].train


def stepped(**train):
    """With a surplus step between the real ones."""
    optimizer = optimizer_of(settings_of(**train))
    arrays = {
        k: ArraySpec((WeightLocation(k, (0,) * len(v), v),), v, None) for k, v in SHAPES.items()
    }
    state = START, initial_state(optimizer, START)
    specs = {name: {k: arrays.get(k) for k in own} for name, own in state[1].items()}

    @jax.jit
    def take(state, gradients, step, is_active):
        given = {"learning_rate": RATE, "weight_decay": DECAY, "step": step, "is_active": is_active}
        layout = ShardingSpec(), specs | {"weights": arrays}
        return apply_gradients(
            optimizer, optimizer.hyper._replace(**given), *layout, *state, gradients
        )

    for step, gradients in enumerate(GRADIENTS):
        state = take(state, gradients, step, True)
        np.testing.assert_equal(*jax.device_get([take(state, gradients, step + 1, False), state]))
    only_decayed = np.allclose(
        state[0]["embedding"][-1], START["embedding"][-1] * (1 - RATE * DECAY) ** STEPS, atol=1e-12
    )
    assert only_decayed or not optimizer.only_decays_idle_rows
    return state[0]


def assert_close(weights, expected):
    for name in SHAPES:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-9, err_msg=name)


def in_pytorch(build, change=lambda name, weight, gradient: gradient):
    weights = {name: torch.tensor(value) for name, value in START.items()}
    optimizer = build(weights.values(), lr=RATE, weight_decay=DECAY)
    for gradients in GRADIENTS:
        for name, weight in weights.items():
            weight.grad = torch.tensor(change(name, weight.numpy(), gradients[name]))
        optimizer.step()
    return weights


def in_numpy(direction):
    """Each weight decays, and moves against `direction`, which gets all its gradients so far."""
    weights = dict(START)
    for step in range(1, STEPS + 1):
        for name, weight in weights.items():
            seen = [gradients[name] for gradients in GRADIENTS[:step]]
            weights[name] = weight - RATE * (direction(name, weight, seen) + DECAY * weight)
    return weights


def average(values, beta):
    return sum((1 - beta) * beta**age * value for age, value in enumerate(reversed(values)))


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_is_pytorchs(float64, momentum):
    expected = in_pytorch(partial(torch.optim.SGD, momentum=momentum))
    assert_close(stepped(optimizer="sgd", momentum=momentum), expected)


def test_lion(float64):
    def direction(_, weight, seen):
        return np.sign(0.9 * average(seen[:-1], 0.99) + 0.1 * seen[-1])

    assert_close(stepped(optimizer="lion"), in_numpy(direction))


def test_muon_is_for_the_blocks_matrices(float64):
    def ahead(seen, beta):
        count = len(seen)
        mean = average(seen, beta) / (1 - beta ** (count + 1))
        return beta * mean + (1 - beta) * seen[-1] / (1 - beta**count)

    def direction(name, weight, seen):
        if not name.startswith("blocks"):
            square = average([each**2 for each in seen], 0.999) / (1 - 0.999 ** len(seen))
            return ahead(seen, 0.9) / (np.sqrt(square) + 1e-8)
        left, values, right = np.linalg.svd(ahead(seen, 0.8), full_matrices=False)
        values /= np.linalg.norm(values) + 1e-8
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        return 0.2 * np.sqrt(max(weight.shape)) * (left * values) @ right

    assert_close(stepped(optimizer="muon", momentum=0.8), in_numpy(direction))


def test_adafactor(float64):
    def direction(_, weight, seen):
        square = 0
        for count, gradient in enumerate(seen, 1):
            share = float(np.float32(count) ** np.float32(-0.8))
            square = (1 - share) * square + share * (gradient**2 + 1e-30)
        if weight.size > 128:
            square = np.outer(square.mean(1), square.mean(0)) / square.mean()
        step = seen[-1] / np.sqrt(square)
        return step / max(1, np.sqrt(np.mean(step**2))) * np.sqrt(np.mean(weight**2))

    weights, expected = stepped(optimizer="adafactor"), in_numpy(direction)
    for name in SHAPES:  # Optax computes the decay of the squares in float32.
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-7)


def test_grokfast_and_then_orthogonal_gradients(float64):
    means = {}

    def change(name, weight, gradient):
        means[name] = 0.7 * means.get(name, gradient) + 0.3 * gradient
        gradient = gradient + 1.5 * means[name]
        rest = gradient - weight * np.vdot(weight, gradient) / np.vdot(weight, weight)
        return rest * np.linalg.norm(gradient) / np.linalg.norm(rest)

    weights = stepped(grokfast={"alpha": 0.7, "gain": 1.5}, orthogonal_gradients=True)
    assert_close(weights, in_pytorch(torch.optim.AdamW, change))


def test_stablemax_and_its_gradient():
    logits = np.float32([[0, 2.5, -3, 0.5], [4e7, -1, 0, -2e3]])
    answers, exact = np.array([2, 0]), torch.tensor(logits, dtype=float, requires_grad=True)
    weights = torch.where(exact < 0, 1 / (1 - exact.clamp(max=0)), exact + 1)
    expected = -(weights[[0, 1], answers] / weights.sum(1)).log()
    expected.sum().backward()
    loss = partial(stablemax_cross_entropy, answers=answers)
    np.testing.assert_allclose(loss(jnp.array(logits)), expected.detach(), rtol=1e-5)
    gradient = jax.grad(lambda given: loss(given).sum())(logits)
    np.testing.assert_allclose(gradient, exact.grad, rtol=1e-5)


def test_whole_weight_optimisers_and_frozen_layers_do_not_see_the_layout(tmp_path, float64):
    save_tiny_gpt2(tmp_path, n_layer=4)
    extras = {"grokfast": {}, "orthogonal_gradients": True, "loss": "stablemax", "clip_norm": 0.1}
    freeze = ["blocks.0.mlp_*", "*.key.*"]
    arm = prepare(tmp_path, train={"optimizer": "muon", "freeze": freeze, "epochs": 1} | extras)
    whole, divided = (outcome(arm, it, tmp_path) for it in (ShardingSpec(), ShardingSpec(2, True)))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-8), whole, divided)

    start, state = arm.initial.of_seed(0), divided[-1]
    still = {name for name in start if np.array_equal(start[name], state.weights[name])}
    assert still == arm.step_config.frozen and len(still) == 3 * 2 + 4 * 2
    assert not any(still & table.keys() for table in state.optimizer.values())


def test_frozen_weights_cost_no_products_and_are_not_counted(tiny_gpt2, tmp_path):
    def products(*freeze):
        arm = prepare(tiny_gpt2, train={"freeze": list(freeze), "eval_every_steps": 99})
        step = partial(train_chunk, arm.step_config, ShardingSpec())
        return len(list(dot_products(jax.make_jaxpr(step)(*inputs(arm, tmp_path)).jaxpr)))

    assert products() - products("blocks.*.mlp_*") == 2 * 2  # Layers and matrices.
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train={"freeze": "*.mlp_input.*"})
    [group] = jaxfourier.plan(study)["groups"]
    assert group["parameters"] - group["trained_parameters"] == 2 * (16 * 64 + 64)
    assert group["checkpoint_bytes"] == 4 * group["parameters"] + 8 * group["trained_parameters"]


def own(schedule, beta=0.9):
    """Its state has 16-bit moments, a random key, and entries for only some of the weights."""
    rules = {
        "one/layer": optax.adam(schedule, beta, mu_dtype=jnp.bfloat16),
        "rest": optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.sgd(schedule)),
    }
    return optax.partition(
        rules,
        lambda weights: {k: "one/layer" if ".0.attention.v" in k else "rest" for k in weights},
    )


def test_your_own_optimiser_resumes_sharded_and_mixed_and_must_be_given_again(tiny_gpt2, tmp_path):
    train = {"precision": "mixed", "grokfast": {}, "freeze": ["blocks.1.attention.query.*"]}
    changes = {"layout": {"data": 2, "shard": True}, "checkpoints": {"keep_every_steps": 5}}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train=train, **changes)
    sweep = partial(jaxfourier.sweep, report=False)
    summary = sweep(study, tmp_path / "whole", optimizer=own)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    run = cut / "main/seed-0"
    start, expected = read_checkpoint(run, 0)["weights"], read_checkpoint(run, 10)
    still = {name for name in start if np.array_equal(start[name], expected["weights"][name])}
    assert still == {"blocks.1.attention.query.weight", "blocks.1.attention.query.bias"}
    rewind(run, 5)

    for source, optimizer, message in [
        (study, None, "begun with your own optimiser"),
        (cut / "study.toml", None, "Give it in Python, also to resume"),
        (study, partial(own, beta=0.8), "begun with another optimiser"),
        (study, optax.lbfgs, r"update\(gradients, state, weights\) raised TypeError"),
        (study, optax.sgd(0.1), "must be a function from a learning-rate schedule"),
    ]:
        with pytest.raises(jaxfourier.InputError, match=message):
            sweep(source, cut, optimizer=optimizer)
        with pytest.raises(jaxfourier.InputError, match=message):
            sweep(source, tmp_path / "whole", optimizer=optimizer)
    assert sweep(study, cut, optimizer=own) == summary
    np.testing.assert_equal(read_checkpoint(run, 10), expected)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda rate: optax.lookahead(optax.adam(rate), 5, 0.5), "optimiser's .* AttributeError"),
        (lambda rate: 1 / 0, "optimiser's function raised ZeroDivisionError"),
        (lambda rate: optax.GradientTransformation(lambda _: 1 / 0, None), r"init\(weights\)"),
        (lambda rate: optax.stateless(lambda *_: {}), "differs from the weights"),
    ],
)
def test_a_failure_of_your_optimiser_is_named(optimizer, message):
    with pytest.raises(jaxfourier.InputError, match=message):
        jaxfourier.plan("smoke", arms="scratch", optimizer=optimizer)


def test_rows_stay_out_of_training_only_where_that_is_exact(tiny_gpt2, tmp_path):
    arms = {"built-in": {"train": {"optimizer": "sgd", "weight_decay": 2.0}}}
    arms["own"] = {"train": {"optimizer": "custom"}}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, arms=arms, train={"warmup_steps": 2})

    def sgd(schedule):
        return optax.chain(optax.add_decayed_weights(2.0), optax.sgd(schedule))

    compact, full = jaxfourier.plan(study, optimizer=sgd)["groups"]
    assert compact["parameters"] < full["parameters"]
    jaxfourier.sweep(study, tmp_path / "out", report=False, optimizer=sgd)
    weights = (dict(jaxfourier.load(tmp_path / "out", arm).weights) for arm in arms)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), *weights)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"momentum": 0.9}, '"adamw" does not use momentum'),
        ({"optimizer": "sgd", "betas": [0.9, 0.98]}, '"sgd" does not use betas'),
        ({"optimizer": "lion", "eps": 1e-6}, '"lion" does not use eps'),
        ({"optimizer": "adafactor", "momentum": 0.0}, '"adafactor" does not use momentum'),
        ({"optimizer": "custom", "weight_decay": 1.0}, '"custom" does not use weight_decay'),
        ({"optimizer": "adam"}, "Choose from: adamw, sgd, muon, lion, adafactor"),
        ({"grokfast": {"lamb": 2}}, "train.grokfast.lamb: unknown key. Choose from: alpha, gain"),
        ({"freeze": ["mlp"]}, "'mlp' matches no weight.* blocks.N.mlp_input.weight"),
        ({"freeze": ["*"]}, "nothing would train"),
    ],
)
def test_refusals(tiny_gpt2, train, message):
    with pytest.raises(jaxfourier.InputError, match=message):
        prepare(tiny_gpt2, train=train)


def test_a_grid_reaches_into_a_table_that_is_unset():
    study = parse_study({"grid": {"train": {"grokfast": {"gain": [1, 5]}}}})
    assert [arm.train.grokfast.gain for arm in study.arms.values()] == [1, 5]
