"""Distributed alignment search, on a planted subspace and on noise."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles

import jaxfourier
from jaxfourier import InputError, TransformerConfig
from tests.analyses.planting import blank_weights, save_tokenizer, subject_with

SIZE = 100
# The prompt ends with the answer's own token, so the embedding holds all that the model knows.
PROBLEMS = [
    {"prompt": f"{word} {n}", "answer": n, "a": n}
    for word in ("Total", "Total of", "Total and")
    for n in range(SIZE)
]
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 24))).Q.T


def circle(numbers):
    return np.column_stack([np.cos(np.pi * numbers / 5), np.sin(np.pi * numbers / 5)])


def plant(folder, is_noise):
    """A number's last digit is a point on one circle, and its tens are a point on another."""
    config = TransformerConfig(
        save_tokenizer(folder, SIZE, SIZE), 8, 24, 1, 1, 4, norm="none", tied_head=False
    )
    weights, numbers, random = blank_weights(config), np.arange(SIZE), np.random.default_rng(1)
    code = circle(numbers % 10) @ AXES[:2] + circle(numbers // 10) @ AXES[2:4]
    unread = random.normal(size=(SIZE, 20)) @ AXES[4:] / 3
    weights["embedding"][SIZE : 2 * SIZE] = code + unread
    weights["head"][:SIZE] = 20 * code
    if is_noise:
        weights["head"][:SIZE] = random.normal(size=(SIZE, 24))
    return subject_with(config, weights, folder)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("tokenizer"), is_noise=False)


@pytest.mark.parametrize(("variable", "axes"), [("answer % 10", AXES[:2]), ("A//10", AXES[2:4])])
def test_a_planted_subspace_is_found(planted, variable, axes):
    found = jaxfourier.das(planted, variable, "embed", 2, problems=PROBLEMS)
    assert np.degrees(subspace_angles(found.basis.T, axes.T)).max() < 10
    assert found.accuracy > 0.95 and max(found.random_accuracy, found.untrained_accuracy) < 0.1
    table = found.to_frame().set_index("subspace")
    if variable == "answer % 10":
        assert table.variable_accuracy.learned > 0.95
        assert found.readout_angles[found.periods == 10].max() < 10
        assert table.angle_10.learned < 25 < 60 < min(table.angle_5.learned, table.angle_10.random)
    assert jaxfourier.plot(found).axes[0].patches[0].get_height() == found.accuracy


def test_noise_has_no_subspace(tmp_path):
    subject = plant(tmp_path, is_noise=True)
    found = jaxfourier.das(subject, "answer % 10", "embed", 2, problems=PROBLEMS, steps=100)
    assert found.accuracy < 0.05


def test_an_operand_is_searched_for_at_its_own_token(smoke):
    subject = jaxfourier.load(smoke)
    options = {"site": "embed", "rank": 32, "steps": 1, "limit": 64}
    # With the whole state of its token, the model reads the source's operand.
    assert jaxfourier.das(subject, "b", **options).accuracy > 0.5
    assert jaxfourier.das(subject, "b", position=-1, **options).accuracy < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variable": "answer % 0"}, 'such as "answer % 10"'),
        ({"variable": "__import__('os')"}, "has no variable"),
        ({"site": "resid"}, "a name and a layer"),
        ({"site": ("head_out", 0)}, "several vectors"),
        ({"rank": 25}, r"rank must .* 1\.\.24"),
        ({"position": -3}, "shortest prompt has 2 tokens"),
        ({"limit": 12}, "Give more problems"),
    ],
)
def test_bad_input_is_named(planted, options, message):
    defaults = {"variable": "answer % 10", "site": ("resid", 0), "rank": 2, "problems": PROBLEMS}
    with pytest.raises(InputError, match=message):
        jaxfourier.das(planted, **defaults | options)
