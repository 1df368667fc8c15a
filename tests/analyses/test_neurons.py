"""Planted neurons are found and described, and noise is not."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxfourier
from jaxfourier.analyses.behaviour.accuracy_plane import accuracy_plane
from jaxfourier.analyses.core import runner
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.table import Request
from jaxfourier.analyses.neurons.fits import fit_rules, fit_waves
from jaxfourier.analyses.probing.operand_grid import grid_of
from jaxfourier.inference.subject import model_of
from tests.analyses.planting import blank_weights, save_tokenizer, subject_with

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(0, 100, (2, 1_000))
VARIABLES = {"a": A, "b": B, "a + b": A + B}
# The answer is b's last digit, and b is the last token.
TASK = jaxfourier.custom_task(lambda a, b: b % 10, "Total of {a} and {b}", max_operand=49)
DIGITS = 3 + 5 * np.arange(10)


def test_waves_and_rules_are_told_apart_and_noise_fits_neither():
    planted = [
        np.cos(2 * np.pi * (A + B) / 5 + 1),
        np.sin(2 * np.pi * B / 37),
        (A >= 20) & (A <= 29),
    ]
    planted += [(A + B) % 10 == 3, np.zeros(1_000), *RANDOM.normal(size=(50, 1_000))]
    values = np.stack(planted, axis=1).astype(np.float32)
    waves, rules = fit_waves(VARIABLES, values), fit_rules(VARIABLES, values)
    assert waves.variable[:4].tolist() == ["a + b", "b", "a", "a + b"]
    assert waves.period[:2] == pytest.approx([5, 37], rel=0.03)
    assert (waves.explained[:2] > 0.95).all() and (rules.explained[:2] < 0.6).all()
    assert rules.text[2:4] == ["a in 20..29", "(a + b) mod 10 = 3"]
    assert rules.explained[2:4] == pytest.approx(1) and (waves.explained[2:4] < 0.4).all()
    assert waves.explained[4:].max() < 0.03 and rules.explained[4:].max() < 0.03


def test_rounding_does_not_choose_between_rules_that_hold_on_the_same_pairs():
    values = (A % 10 == 3)[:, None] + 0.01 * np.random.default_rng(1).normal(size=(1_000, 200))
    assert set(fit_rules({"digit": A % 10, "a": A}, values).text) == {"digit in 3..3"}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Ten of the last layer's neurons each fire on one last digit of b, and write it. The others
    read and write noise that the head ignores."""
    folder = tmp_path_factory.mktemp("tokenizer")
    vocabulary = save_tokenizer(folder, 50, 50)
    config = jaxfourier.TransformerConfig(vocabulary, 8, 32, 2, 1, 64, activation="relu")
    weights = blank_weights(config)
    axes = np.linalg.qr(np.column_stack([np.ones(32), RANDOM.normal(size=(32, 31))])).Q.T[1:]
    read, written, anchor, rest = axes[:10], axes[10:20], axes[20], axes[21:]
    weights["positions"][:] = 30 * anchor
    noise = RANDOM.normal(size=(50, 10)) @ rest
    weights["embedding"][50:100] = read[np.arange(50) % 10] + noise
    weights["embedding"][:10] = written
    for layer in range(2):
        weights[f"blocks.{layer}.mlp_input.weight"][:] = (RANDOM.normal(size=(64, 10)) @ rest).T
        weights[f"blocks.{layer}.mlp_output.weight"][:] = 0.01 * RANDOM.normal(size=(64, 10)) @ rest
    weights["blocks.1.mlp_input.weight"][:, DIGITS] = 5 * read.T
    weights["blocks.1.mlp_output.weight"][DIGITS] = 5 * written
    return subject_with(config, weights, folder)


def test_planted_neurons_are_the_ones_needed(planted):
    found = jaxfourier.neurons(planted, task=TASK)
    table = found.to_frame()
    assert len(table) == 128 and set(table.neuron[:10]) == set(DIGITS) and table.layer[:10].all()
    assert found.needed in (9, 10) and found.control_needed > 100
    assert found.accuracy[found.kept == 10] == 1 and found.control_accuracy[found.kept == 10] < 0.3
    np.testing.assert_allclose(table.patched_effect[:10], table.effect[:10], rtol=0.1)
    assert table.effect[10] < 0.01 * table.effect[9] and found.control_effect < table.effect[9] / 2
    for neuron in found.top[:10]:
        assert neuron.rule == f"b mod 10 = {neuron.neuron // 5}" and neuron.better_fit == "rule"

    grid = jaxfourier.operand_grid(planted, "neurons", -1, task=TASK)
    np.testing.assert_allclose(
        found.maps[:10], grid[..., table.neuron[:10]].transpose(2, 0, 1), atol=1e-5
    )
    assert (grid[7, 13, DIGITS] > 0.5).tolist() == [digit == 3 for digit in range(10)]


def test_the_grid_masks_the_pairs_outside_the_task(planted):
    task = {"templates": ["Total of {a} and {b}"], "min_operand": 2, "max_operand": 20}
    grid = jaxfourier.operand_grid(planted, "resid", task=task, units=[4, -1])
    a, b = np.indices((21, 21))
    np.testing.assert_array_equal(grid.mask[..., 0], (a > b) | (a < 2))
    [state] = planted.states(["Total of 3 and 17"], "resid")
    np.testing.assert_allclose(grid[3, 17], state[[4, -1]], atol=1e-5)


def test_models_that_share_their_prompts_encode_each_grid_once(planted):
    model = model_of(planted)
    eval_set = PromptRequest(TASK).build(model)
    grid = grid_of(model, eval_set, 5)
    assert grid_of(model, eval_set, 5) is grid
    assert (grid.side, grid_of(model, eval_set, 6).side) == (5, 6)
    assert grid_of(model, replace(eval_set), 5) is not grid


@pytest.mark.parametrize(("max_width", "threads"), [(32, 1), (31, 2)])
def test_only_a_narrow_model_is_analysed_with_one_thread(planted, monkeypatch, max_width, threads):
    def thread_counts(*_):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    if not thread_counts():
        pytest.skip("The threads of this BLAS cannot be set.")
    monkeypatch.setattr(runner, "MAX_WIDTH_FOR_ONE_THREAD", max_width)
    monkeypatch.setattr(runner, "_analyse_model", thread_counts)
    with threadpool_limits(2, "blas"):
        assert runner.analyse_model(model_of(planted), Request(["neurons"])) == {threads}
        assert thread_counts() == {2}


def test_errors_that_come_with_a_carry_are_found_and_random_ones_are_not():
    pairs = np.stack([A, B], axis=1)
    found = accuracy_plane(pairs, A % 10 + B % 10 < 10, is_sum=True)
    assert (found.carry_cost, found.by_carries[0], found.by_carries[2]) == (1, 1, 0)
    assert found.p_value < 0.001
    assert accuracy_plane(pairs, RANDOM.random(1_000) < 0.5, is_sum=True).p_value > 0.01
    some = np.array([[15, 93], [1, 99], [20, 30], [999, 999]])
    assert accuracy_plane(some, np.ones(4, bool), True).carries.tolist() == [1, 2, 0, 3]
