import numpy as np

from jaxfourier.tasks.packing import worst_case_rows
from jaxfourier.training.step.batches import training_batches
from tests.support import prepare


def test_each_epoch_is_a_new_order_of_every_example(tiny_gpt2):
    loader = prepare(tiny_gpt2).loader
    epochs = loader.order(7, 0, 3 * loader.steps_per_epoch).reshape(3, -1)
    for epoch in epochs:
        assert sorted(epoch[epoch >= 0]) == list(range(len(loader.dataset.train)))
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_the_order_follows_from_the_seed_and_the_step(tiny_gpt2):
    loader = prepare(tiny_gpt2).loader
    np.testing.assert_array_equal(loader.order(7, 3, 9), loader.order(7, 0, 12)[3:])
    assert not np.array_equal(loader.order(7, 0, 1), loader.order(8, 0, 1))


def test_evaluation_counts_each_prompt_once(tiny_gpt2):
    loader = prepare(tiny_gpt2, task={"max_operand": 40, "split": {"test": 0.5}}).loader
    assert len(loader.evaluation_batches(1)["test"]) == 2
    for name, batches in [
        *loader.evaluation_batches(1).items(),
        *loader.evaluation_batches(3).items(),
    ]:
        answers = np.concatenate([batch.answers[batch.counted > 0] for batch in batches])
        assert sorted(answers) == sorted(getattr(loader.dataset, name).answers)


def test_long_problems_come_once_an_epoch_in_batches_that_fit_fewer_rows(tiny_gpt2):
    task = {"max_operand": None, "digits": 5, "examples": 501, "templates": ["{a}+{b}="]}
    loader = prepare(tiny_gpt2, task=task | {"number_tokens": 1}, train={"batch_size": 24}).loader
    first, second = loader.order(3, 0, 2 * loader.steps_per_epoch).reshape(2, -1)
    assert (
        sorted(first[:400]) == sorted(second[:400]) == list(range(400)) and (first[400:] < 0).all()
    )
    assert (first != second).mean() > 0.9
    rows = training_batches(
        loader.batch_shape(1, False), loader.sequences, loader.order(3, 0, 99), np.arange(1)
    ).rows.tokens.shape[-1]
    assert rows < 0.85 * worst_case_rows(loader.sequences.inputs, 24)
