"""The circuit analysis, on models with a known answer and against plain float64 NumPy."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import logsumexp

import jaxfourier
from jaxfourier.analyses.modular import algorithm
from jaxfourier.analyses.modular.history import gini
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.replacements import fit_polynomials
from jaxfourier.analyses.modular.verdict import answer_questions
from tests.circuits import PHASES, plain_forward, planted, random_tensors, save, subtracting

AUTHORS = Path(__file__).parents[3] / "shared/data/nanda_mod113_seed1.safetensors"
P, KEY = 23, [3, 7]
A, B, C = np.indices((P, P, P))


def explain(folder, tensors):
    return jaxfourier.circuit(save(folder / "w.safetensors", tensors))["runs"][0]


def verdicts(run):
    return [answer["verdict"] for answer in run["answers"]]


def loss_of(logits):
    return np.mean(logsumexp(logits, axis=-1).ravel() - logits[(A + B) % P == C])


def waves_of(logits, key):
    """Their least-squares part in cos and sin of w(a + b), class by class."""
    angles = 2 * np.pi * np.outer((A + B)[..., 0], key) / P
    design = np.hstack([np.cos(angles), np.sin(angles)])
    return (design @ np.linalg.lstsq(design, logits.reshape(P * P, P))[0]).reshape(P, P, P)


def cosines(k):
    return np.cos(2 * np.pi * k * (A + B - C) / P)


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    """A planted circuit under enough noise that attention, biases and the skip path all matter."""
    tensors = planted(P, dict.fromkeys(KEY, 1), harmonic=0.2, noise=0.02)
    for part in "QK":
        tensors[f"blocks.0.attn.W_{part}"] *= 25
    run = explain(tmp_path_factory.mktemp("rough"), tensors)
    assert run["key_frequencies"] == KEY
    return tensors, plain_forward(tensors), run


def as_record(value):
    if isinstance(value, dict):
        return SimpleNamespace(**{key: as_record(item) for key, item in value.items()})
    return list(map(as_record, value)) if isinstance(value, list) else value


@pytest.fixture
def mechanism(rough):
    """A copy for the test to change."""
    record = as_record(rough[2]["mechanism"])
    record.ablations = vars(record.ablations)
    return record


@pytest.mark.skipif(not AUTHORS.exists(), reason="the authors' weights are not ours to distribute")
def test_the_authors_weights_give_the_exact_values():
    document = jaxfourier.circuit(AUTHORS)
    assert document["accuracy"] == 1
    assert document["key_frequencies"] == [6, 23, 37, 39, 41]
    assert verdicts(document["runs"][0]) == ["whole", "relu", "together", "clock"]
    mechanism = document["runs"][0]["mechanism"]
    assert f"{document['loss']:.2e}" == "3.52e-07"
    assert f"{mechanism['ablations']['keep_key']['loss']:.2e}" == "2.20e-09"
    readout = mechanism["readout"]
    assert (readout["rank"], round(readout["residual"], 4)) == (10, 0.0996)
    u, v = ([round(fit[f"{at}_explained"], 4) for fit in readout["maps"]] for at in ("cos", "sin"))
    assert u == [0.9412, 0.9854, 0.9354, 0.8957, 0.8694]
    assert v == [0.9339, 0.9854, 0.9465, 0.8879, 0.8786]


@pytest.mark.parametrize("key", [[5, 17], [4, 9, 14, 22, 29], [2, 7, 11, 13, 19, 23, 25, 28]])
def test_planted_frequencies_are_found_and_their_harmonics_are_not(tmp_path, key):
    # The weakest key frequency has less of W_L than the strongest one's harmonic.
    gains = dict(zip(key, np.linspace(8, 2.4, len(key)), strict=True))
    run = explain(tmp_path, planted(59, gains, harmonic=0.4))
    assert run["key_frequencies"] == key
    norms = [each["readout_norm"] for each in run["frequencies"]]
    assert norms[2 * key[0] - 1] > norms[key[-1] - 1]
    assert (
        run["neurons"]["frequency"]
        == run["neurons"]["writes_to"]
        == np.repeat(key, PHASES).tolist()
    )


def test_a_faint_frequency_with_its_own_neurons_is_key_unless_it_is_a_harmonic(tmp_path):
    run = explain(tmp_path, planted(P, {3: 5, 4: 0.25, 6: 0.25, 7: 5}))
    assert run["frequencies"][6 - 1]["tuned_neurons"] == PHASES
    assert run["key_frequencies"] == [3, 4, 7]


def test_a_model_so_sure_that_its_loss_is_zero_keeps_its_key_frequencies(tmp_path):
    run = explain(tmp_path, planted(P, dict.fromkeys([2, 3, 5, 7, 8, 10], 1e5), noise=0))
    assert run["frequencies"][3 - 1]["dropped"]["loss"] == 0
    assert run["key_frequencies"] == [2, 3, 5, 7, 8, 10]


def test_a_planted_pizza_is_explained_as_built(tmp_path):
    tensors = planted(P, {3: 5, 7: 5, 10: 5}, noise=0)
    tensors["blocks.0.mlp.W_in"][-PHASES:] *= 1e-6
    run = explain(tmp_path, tensors)
    assert verdicts(run)[1:] == ["relu", "together", "pizza"]
    assert (run["neurons"]["dead"], run["neurons"]["well_fitted"]) == (PHASES, 2 * PHASES)
    assert [head["frequency"] for head in run["heads"]] == [None] * 4
    mechanism = run["mechanism"]
    assert mechanism["algorithm"]["gradient_symmetricity"] == pytest.approx(1)
    for row in mechanism["stages"]:
        has_products = row["sum"] + row["difference"] > 1e-9
        assert has_products == (row["stage"] in ("after_relu", "logits"))
    for row in mechanism["cancellations"]:
        assert row["net"] / row["gross"] == pytest.approx(int(row["term"] == "a+b-c"), abs=0.01)


def test_subtraction_is_found_with_b_negated(tmp_path):
    run = explain(tmp_path, subtracting(planted(P, dict.fromkeys([3, 5, 7, 10], 5))))
    assert (run["operation"], run["key_frequencies"]) == ("subtraction", [3, 5, 7, 10])
    assert verdicts(run)[:3] == ["whole", "relu", "together"]
    assert run["mechanism"]["algorithm"]["gradient_symmetricity"] is None
    assert [round(run["heads"][at][on], 3) for at, on in enumerate(("on_a", "on_b"))] == [1, 1]


def test_multiplication_is_found_in_logarithm_order(tmp_path):
    logarithms = np.zeros(P)
    logarithms[[pow(5, exponent, P) for exponent in range(P - 1)]] = np.arange(P - 1)
    run = explain(tmp_path, planted(P, {3: 5, 5: 5, 8: 5, 11: 2}, logarithms=logarithms))
    assert (run["operation"], run["generator"]) == ("multiplication", 5)
    assert run["key_frequencies"] == [3, 5, 8, 11]
    assert run["mechanism"]["readout"]["rank"] == 7  # Frequency 11 of 22 has no sine.
    assert run["frequencies"][11 - 1]["from_tuned"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("std", [0.3, 0.0])
def test_noise_and_nothing_have_no_circuit(tmp_path, std):
    run = explain(tmp_path, random_tensors(P, width=128, heads=4, neurons=2 * PHASES, std=std))
    assert (run["key_frequencies"], run["mechanism"], verdicts(run)) == ([], None, ["none"])


def test_ablations_and_the_logit_fit(rough):
    tensors, plain, run = rough
    logits, mechanism = plain["logits"], run["mechanism"]
    mean, skip = logits.mean(axis=(0, 1)), plain["skip"]
    written = plain["neurons"] @ tensors["blocks.0.mlp.W_out"].T @ tensors["unembed.W_U"][:, :-1]
    on_key = np.fft.irfft(np.fft.rfft(written) * np.isin(np.arange(P // 2 + 1), KEY), P)
    expected = {
        "none": logits,
        "low_rank_readout": logits - written + on_key,
        "keep_key": waves_of(logits, KEY) + mean,
        "drop_key": logits - waves_of(logits, KEY),
        "drop_skip": logits - skip,
        "mean_skip": logits - skip + skip.mean(axis=(0, 1)),
    }
    for name, changed in expected.items():
        assert mechanism["ablations"][name]["loss"] == pytest.approx(loss_of(changed), rel=1e-4)
    for each in run["frequencies"]:
        waves = waves_of(logits, [each["frequency"]])
        assert each["dropped"]["loss"] == pytest.approx(loss_of(logits - waves), rel=1e-4)
        assert each["kept"]["loss"] == pytest.approx(loss_of(waves + mean), rel=1e-4)

    centred = (logits - logits.mean(axis=-1, keepdims=True)).ravel()
    amplitudes, [left], *_ = np.linalg.lstsq(
        np.transpose([cosines(k).ravel() for k in KEY]), centred
    )
    assert [run["frequencies"][k - 1]["amplitude"] for k in KEY] == pytest.approx(
        amplitudes, rel=1e-4
    )
    assert mechanism["logit_fit"]["explained"] == pytest.approx(
        1 - left / (centred @ centred), rel=1e-4
    )


def test_the_products_at_each_stage(rough):
    _, plain, run = rough
    states = {"attention": "residual", "before_relu": "inputs", "after_relu": "neurons"}
    rows = [row for row in run["mechanism"]["stages"] if row["stage"] in states]
    assert len(rows) == 6
    for row in rows:
        state = plain[states[row["stage"]]]
        angles = 2 * np.pi * row["frequency"] * np.arange(P) / P
        for name in ("cos_cos", "sin_sin", "cos_sin", "sin_cos"):
            term = np.outer(*(getattr(np, wave)(angles) for wave in name.split("_")))
            squares = np.square(np.tensordot(term / np.linalg.norm(term), state)).sum()
            assert row[name] == pytest.approx(
                squares / P**2 / state.var(axis=(0, 1)).sum(), rel=1e-3
            )


def test_the_neurons_terms_add_up_to_the_logits_wave(rough):
    _, plain, run = rough
    for row in run["mechanism"]["cancellations"]:
        angle = eval(row["term"], {"a": A, "b": B, "c": C}) * 2 * np.pi * row["frequency"] / P
        wave = 2 * np.mean((plain["logits"] - plain["skip"]) * np.exp(1j * angle))
        assert row["net"] == pytest.approx(abs(wave), rel=1e-3), row


def test_replacements(rough):
    tensors, plain, run = rough

    def polynomial(degree):
        def fitted(inputs):
            columns = inputs.reshape(P * P, -1).T
            fits = [np.polyval(np.polyfit(x, np.maximum(x, 0), degree), x) for x in columns]
            return np.transpose(fits).reshape(inputs.shape)

        return fitted

    activations = {"relu": None, "linear": polynomial(1), "quadratic": polynomial(2)}
    rows, signal = run["mechanism"]["replacements"], sum(map(cosines, KEY))
    assert len({round(row["loss"], 3) for row in rows}) == 6
    for row in rows:
        logits = plain_forward(tensors, row["attention"] == "mean", activations[row["activation"]])[
            "logits"
        ]
        assert row["loss"] == pytest.approx(loss_of(logits), rel=1e-4)
        expected = np.sum(logits * signal) / np.sum(plain["logits"] * signal)
        assert row["signal"] == pytest.approx(expected, abs=1e-4)


def test_a_polynomial_fits_an_input_of_one_or_two_values():
    inputs = np.stack([np.full((4, 4), 0.3), 2.0 * np.eye(4) - 1], axis=-1).astype(np.float32)
    outputs = np.maximum(inputs, 0)
    np.testing.assert_allclose(fit_polynomials(inputs, outputs, 2), outputs, atol=1e-6)


def test_gradient_symmetricity_against_finite_differences(rough):
    tensors, _, run = rough
    classes = np.random.RandomState(0).choice(P, (P, P, 1))
    gradients = np.empty((2, 128, P, P))
    base = np.take_along_axis(plain_forward(tensors)["logits"], classes, -1)
    for position, direction in np.ndindex(2, 128):
        nudge = np.zeros((3, 128))
        nudge[position, direction] = 1e-7
        moved = np.take_along_axis(plain_forward(tensors, nudge=nudge)["logits"], classes, -1)
        gradients[position, direction] = (moved - base)[..., 0]
    a, b = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    found = run["mechanism"]["algorithm"]["gradient_symmetricity"]
    assert found < 0.99
    assert found == pytest.approx((a * b).sum(axis=0).mean(), abs=1e-3)


def test_distance_irrelevance_and_gini_at_their_ends():
    a, b = 2 * np.pi * np.indices((P, P)) / P
    assert algorithm.distance_irrelevance(np.cos(a - b)) == pytest.approx(0, abs=1e-12)
    assert algorithm.distance_irrelevance(np.cos(a + b)) == pytest.approx(1)
    assert algorithm.distance_irrelevance(np.ones((P, P))) == 1
    assert [gini(np.array(at, float)) for at in ([2, 2], [0, 0, 0, 5], [0, 0])] == [0, 0.75, 0]


@pytest.mark.parametrize(
    ("without_attention", "without_relu", "verdict"),
    [(0.9, 0.1, "relu"), (0.1, 0.9, "attention"), (0.6, 0.6, "either"), (0.2, 0.2, "both")],
)
def test_the_source_follows_the_replacements(mechanism, without_attention, without_relu, verdict):
    signals = {("mean", "relu"): without_attention, ("own", "linear"): without_relu}
    for row in mechanism.replacements:
        row.signal = signals.get((row.attention, row.activation), 1)
    answer = answer_questions(1, None, None, KEY, mechanism)[1]
    assert answer.verdict == verdict
    assert f"constant attention leaves {without_attention:.0%}" in answer.text


@pytest.mark.parametrize(
    ("in_neurons", "in_logits", "verdict"),
    [(0.5, 1, "together"), (0.95, 1, "each"), (0.5, 0.8, "no")],
)
def test_the_identity_follows_the_terms(mechanism, in_neurons, in_logits, verdict):
    shares = {"after_relu": in_neurons, "logits": in_logits}
    for row in mechanism.stages:
        row.sum = shares.get(row.stage, 0)
        row.difference = 1 - row.sum
    answers = answer_questions(0.7, 1, 0.6, KEY, mechanism)
    assert (answers[0].verdict, answers[2].verdict) == ("partial", verdict)
    assert "60.0% of the test pairs" in answers[0].text


@pytest.mark.parametrize(
    ("irrelevance", "symmetricity", "name"),
    [(0.8, 0.3, "clock"), (0.2, 0.99, "pizza"), (0.8, 0.99, "mixed")],
)
def test_the_algorithm_follows_both_measures(irrelevance, symmetricity, name):
    assert algorithm.name_algorithm(irrelevance, symmetricity) == name


def test_too_large_a_model_is_refused_at_once(tmp_path):
    with pytest.raises(jaxfourier.InputError, match="the limit is 134,217,728"):
        explain(tmp_path, random_tensors(600))


@pytest.mark.parametrize(("size", "scale"), [(11, 1), (12, 5), (11, 3_000), (7, 0)])
def test_all_frequencies_at_once_are_each_one_alone(size, scale):
    """With ties, and with logits whose exponentials underflow."""
    a, b, c = np.indices((size,) * 3)
    logits = np.random.default_rng(0).normal(size=a.shape) + np.cos(4 * np.pi * (a + b - c) / size)
    logits = (scale * logits).astype(np.float32)
    is_answer, angles = (a + b) % size == c, 2 * np.pi * (a + b)[..., 0].ravel() / size
    for k, found in enumerate(LogitWaves(logits).without_each()):
        design, flat = np.c_[np.cos(k * angles), np.sin(k * angles)], logits.reshape(-1, size)
        left = (flat - (k > 0) * design @ np.linalg.lstsq(design, flat)[0]).reshape(a.shape)
        odds = logsumexp(np.where(is_answer, -np.inf, left), axis=-1).ravel() - left[is_answer]
        accuracy = np.mean(left.argmax(axis=-1) == (a + b)[..., 0] % size)
        expected = np.logaddexp(0, odds).mean(), accuracy, -odds.mean()
        assert (found.loss, found.accuracy, found.margin) == pytest.approx(expected, 1e-9)


def test_circularity_is_1_for_circles_and_low_for_noise():
    angles = 2 * np.pi * np.arange(59)[:, None] * [3, 8] / 59
    circles = np.hstack([np.cos(angles), np.sin(angles)]) * [2, 1, 2, 1]
    assert algorithm.circularity(circles + 5) == pytest.approx(1)
    assert algorithm.circularity(np.random.default_rng(0).normal(size=(59, 32))) < 0.25
