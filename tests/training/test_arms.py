import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from tests.support import prepare

RANDOM = {"weights": "random"}


@pytest.mark.parametrize("weights", ["random", "pretrained"])
@pytest.mark.parametrize("source", ["random", "pretrained", None])
def test_weights_and_embedding_are_chosen_apart(tiny_gpt2, weights, source):
    arm = prepare(tiny_gpt2, model={"weights": weights}, embedding={"source": source})
    stored = dict(jaxfourier.load(tiny_gpt2).weights)
    stored["embedding"] = np.asarray(stored["embedding"])[arm.loader.trained_tokens]
    one, other = arm.initial.of_seed(0), arm.initial.of_seed(1)
    for name, origin in (("positions", weights), ("embedding", source or weights)):
        assert np.array_equal(one[name], stored[name]) == (origin == "pretrained")
        assert np.array_equal(one[name], other[name]) == (origin == "pretrained")


def test_pca_centres_the_tasks_rows(tiny_gpt2):
    arm = prepare(tiny_gpt2, model=RANDOM | {"width": 8}, embedding={"source": "pca"})
    rows = arm.initial.of_seed(0)["embedding"]
    assert rows.shape == (len(arm.loader.trained_tokens), 8)
    np.testing.assert_allclose(rows.mean(axis=0), 0, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"layers": 3}}, r"need model\.layers = 2"),
        ({"model": RANDOM | {"heads": 3}}, "does not divide"),
        ({"model": RANDOM | {"width": 8}, "embedding": {"source": "pretrained"}}, '"pca"'),
        ({"model": RANDOM | {"context": 4}}, "context takes 1 to 4"),
        ({"train": {"warmup_steps": 10}}, "below the run's 10 steps"),
    ],
)
def test_refuses_what_cannot_work(tiny_gpt2, changes, message):
    with pytest.raises(InputError, match=f"Arm main: .*{message}"):
        prepare(tiny_gpt2, **changes)
