"""`sweep(..., loss=function)`, against a plain loop on the public model."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxfourier
from jaxfourier import InputError
from tests.support import write_study

TRAIN = {"epochs": 2, "batch_size": "full", "optimizer": "sgd", "schedule": "constant", "lr": 0.1}
TRAIN |= {"weight_decay": 0.0}


def cross_entropy(logits, targets, weights):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def class_weighted(logits, targets, weights):
    scales = jnp.where(targets == 61, 10.0, 1.0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return (scales * losses).sum() / scales.sum()


def penalised(logits, targets, weights, strength=0.1):
    """It depends on the order of the classes and of the embedding's rows."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * (1 + targets % 2)
    penalty = (
        jnp.square(weights["embedding"][:40]).sum()
        + weights["blocks.0.attention.key.weight"][0].sum()
    )
    return losses.mean() + logits[:, 3].mean() + strength * penalty


@pytest.mark.parametrize(
    ("head", "layout"),
    [("numbers", {}), ("vocabulary", {"data": 2, "shard": True, "accumulate": 2})],
)
def test_it_trains_as_a_plain_loop_does(tiny_gpt2, tmp_path, head, layout):
    study = write_study(tmp_path / "s.toml", tiny_gpt2, train=TRAIN | {"head": head}, layout=layout)
    jaxfourier.sweep(study, tmp_path / "out", loss=penalised, report=False)
    data, model = jaxfourier.dataset(study), jaxfourier.Transformer.from_pretrained(tiny_gpt2)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def loss(model):
        logits = model(data.tokens)[np.arange(len(data)), data.lengths - 1]
        if head == "numbers":
            return penalised(logits[:, data.number_ids], data.answers, model.weights)
        return penalised(logits, data.targets, model.weights)

    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    for _ in range(2):
        step(model, optimizer)
    for name, weight in jaxfourier.load(tmp_path / "out").weights.items():
        np.testing.assert_allclose(weight, model.weights[name], atol=2e-5, err_msg=name)

    with pytest.raises(InputError, match=r"begun with your own loss.*loss=function"):
        jaxfourier.sweep(study, tmp_path / "out", report=False)
    with pytest.raises(InputError, match="begun with another loss"):
        jaxfourier.sweep(study, tmp_path / "out", loss=lambda *a: penalised(*a, 0.11), report=False)
    assert jaxfourier.sweep(study, tmp_path / "out", loss=penalised, report=False)["runs"]


def test_cross_entropy_gives_the_built_in_result_in_mixed_precision(tiny_gpt2, tmp_path):
    train = {"precision": "mixed", "loss_on": "sequence", "head": "vocabulary", "epochs": 1}
    arms = {"ours": {}, "theirs": {"train": {"loss": "custom"}}}
    study = write_study(tmp_path / "s.toml", tiny_gpt2, train=train, arms=arms)
    ours, theirs = jaxfourier.sweep(study, tmp_path / "out", loss=cross_entropy, report=False)[
        "runs"
    ]
    assert theirs["test_loss"] == pytest.approx(ours["test_loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("loss", "changes", "message"),
    [
        (None, {"train.loss": "custom"}, "Give it in Python"),
        (cross_entropy, {"train.loss": "stablemax"}, "yours would not be used"),
        ("mse", {}, "loss must be a function"),
        (
            lambda logits, targets: 0.0,
            {},
            r"your loss\(logits, targets, weights\) raised TypeError",
        ),
        (lambda logits, targets, weights: weights["nothing"], {}, "raised KeyError"),
        (lambda logits, targets, weights: logits[:, 0], {}, "must return one float"),
        (lambda logits, targets, weights: jnp.square(logits).sum(), {}, "must be a mean"),
        (class_weighted, {}, "divides by a sum of class weights"),
    ],
)
def test_refusals_come_before_training(loss, changes, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.plan("smoke", overrides=changes, loss=loss)


def test_launch_cannot_send_it():
    with pytest.raises(InputError, match="Your own loss is Python code"):
        jaxfourier.launch(
            "smoke",
            "gs://lab/x",
            devices="v6e-8",
            zone="us-east5-b",
            dry_run=True,
            overrides={"train.loss": "custom"},
        )
