"""Batches packed on the devices against the same batches from NumPy."""

import jax
import numpy as np
import pytest

from jaxfourier.devices import placed
from jaxfourier.tasks import packing
from jaxfourier.training.parallel.programs import BY_RUN, REPLICATED, packing_program
from jaxfourier.training.parallel.sharding import make_mesh
from tests.support import batches_on_host, prepare

LONG = {"max_operand": None, "digits": 4, "examples": 90, "templates": ["{a}+{b}="]}


@pytest.mark.parametrize(
    ("changes", "data", "accumulate"),
    [
        ({"train": {"batch_size": 23}}, 1, 1),
        ({"train": {"batch_size": 23, "dropout": 0.1}}, 2, 2),
        ({"train": {"pack": False, "dropout": 0.1}}, 1, 3),
        ({"task": LONG | {"number_tokens": 1}}, 1, 1),
        ({"task": LONG | {"number_tokens": "fourier"}}, 2, 1),
    ],
    ids=["packed", "divided with dropout", "padded", "long answers", "FoNE"],
)
def test_the_devices_pack_exactly_what_numpy_packs(tiny_gpt2, changes, data, accumulate):
    arm, mesh = prepare(tiny_gpt2, **changes), make_mesh(2 // data, data, jax.devices())
    loader, microbatches = arm.loader, data * accumulate
    orders = np.stack([loader.order(seed, 0, 2 * loader.steps_per_epoch) for seed in range(4)])
    assert (orders < 0).any()  # Each epoch ends in a short batch.
    shape = loader.batch_shape(microbatches, arm.step_config.dropout > 0)
    arguments = placed(loader.sequences, mesh, REPLICATED), placed(orders, mesh, BY_RUN)
    found = jax.device_get(packing_program(shape, accumulate, mesh)(*arguments))
    by_run = [batches_on_host(arm, order, microbatches) for order in orders]
    expected = jax.tree.map(lambda *fields: np.stack(fields), *by_run)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_sorting_by_rank_gives_the_layout_of_sorting_by_token():
    random = np.random.default_rng(0)
    prompts = random.integers(0, 2, (60, 5), dtype=np.int32)  # Many are equal.
    prompts[np.arange(5) >= random.integers(1, 6, (60, 1))] = -1
    order = random.integers(0, 60, (8, 30))
    by_rank = packing.pack(prompts[order], 90, packing.lexicographic_ranks(prompts)[order])
    jax.tree.map(np.testing.assert_array_equal, by_rank, packing.pack(prompts[order], 90))
