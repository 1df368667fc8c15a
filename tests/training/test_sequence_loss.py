"""train.loss_on = "sequence" against the loss that transformers computes from `labels`."""

import jax
import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier.models.loss import LOSSES, shared_row_losses
from jaxfourier.tasks.tokenizer import followed_by
from jaxfourier.training.parallel.sharding import ShardingSpec
from tests.circuits import prepare_grokking
from tests.support import prepare, save_tiny, write_study
from tests.training.test_sharding import outcome
from tests.training.test_step import inputs, train

SEQUENCE = {"loss_on": "sequence", "head": "vocabulary", "epochs": 1, "eval_every_steps": 99}
DIGITS = {"max_operand": 260, "digits": 3, "examples": 50, "number_tokens": "tokenizer"}


def whole_sequences(arm, examples):
    """Each prompt and its answer as token ids, padded with -1."""
    number_ids = arm.base.tokenizer.number_ids
    answers = number_ids[examples.answers, None] if examples.targets is None else examples.targets
    return torch.from_numpy(followed_by(examples.prompts, answers)).long()


@pytest.mark.parametrize(
    ("family", "task", "pack"),
    [("gpt2", {}, True), ("gpt2", DIGITS | {"templates": ["{a}+{b}="]}, True), ("gptj", {}, False)],
    ids=["packed", "long answers", "padded and untied"],
)
def test_clipped_training_equals_transformers(tmp_path, float64, family, task, pack):
    model = save_tiny(tmp_path, family).double()
    settings = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "clip_norm": 1.0}
    arm = prepare(tmp_path, task=task, train=SEQUENCE | settings | {"pack": pack})
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01), []
    for chosen in arm.loader.order(0, 0, arm.total_steps):
        ids = whole_sequences(arm, arm.loader.dataset.train.take(chosen[chosen >= 0]))
        optimizer.zero_grad()
        loss = model(ids.clamp(0), attention_mask=ids >= 0, labels=ids.where(ids >= 0, -100)).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        expected.append(loss.item())
    assert len(expected) >= 3
    losses = train(arm, *inputs(arm, tmp_path, np.float64))[1]
    np.testing.assert_allclose(losses, expected, rtol=1e-6)  # transformers' loss is float32.


def test_a_divided_run_with_dropout_equals_the_whole(tiny_gpt2, tmp_path, float64):
    arm = prepare(tiny_gpt2, train=SEQUENCE | {"dropout": 0.2, "batch_size": 23})
    results = [outcome(arm, at, tmp_path) for at in (ShardingSpec(), ShardingSpec(2, shard=True))]
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=0, atol=1e-9), *results)


def test_batches_and_validation_are_those_of_the_loss_on_the_answer(tiny_gpt2):
    on_sequence, on_answer = (
        prepare(tiny_gpt2, train=SEQUENCE | {"loss_on": loss_on}).loader
        for loss_on in ("sequence", "answer")
    )
    np.testing.assert_array_equal(on_sequence.order(0, 0, 9), on_answer.order(0, 0, 9))
    evaluated = on_sequence.evaluation_batches(1), on_answer.evaluation_batches(1)
    jax.tree.map(np.testing.assert_array_equal, *evaluated)


@pytest.mark.parametrize("loss", LOSSES)
def test_shared_rows_have_the_losses_of_their_copies(loss):
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((5, 7), np.float32)
    rows, targets = random.integers(0, 5, (4, 3)), random.integers(0, 7, (4, 3))
    found = shared_row_losses(loss, jax.numpy.asarray(logits), rows, targets)
    expected = LOSSES[loss](jax.numpy.asarray(logits[rows]), targets)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_grokking_model_leaves_its_tables_which_only_answer():
    arm = prepare_grokking(train__loss_on="sequence")
    assert arm.step_config.form is None
    assert arm.loader.sequences.classes.shape[1] == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train": SEQUENCE | {"head": "numbers"}}, 'Set train.head = "vocabulary"'),
        ({"train": SEQUENCE, "task": DIGITS | {"number_tokens": "fourier"}}, "predicts the digits"),
    ],
)
def test_a_model_that_cannot_predict_its_prompt_is_refused(tiny_gpt2, tmp_path, changes, cause):
    with pytest.raises(jaxfourier.InputError, match=cause):
        jaxfourier.plan(write_study(tmp_path / "study.toml", tiny_gpt2, **changes))
