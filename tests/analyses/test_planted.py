"""Models whose answer is known: one that adds with period 13, and one that knows nothing."""

from dataclasses import replace

import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import jaxfourier
from jaxfourier import Transformer, TransformerConfig
from jaxfourier.analyses.causal.steering import PhasePlanes
from jaxfourier.analyses.spectral.module_spectra import find_peaks, stands_out, strongest_heads
from jaxfourier.fourier.basis import basis_for
from jaxfourier.fourier.moments import Spectra, over_layers
from tests.analyses.planting import blank_weights, save_tokenizer, subject_with
from tests.support import GPT2

TASK = {"templates": ["Total of {a} and {b}"], "max_operand": 64}
STOPPED = TASK | {"suffix": "."}  # The answer position then holds no operand of its own.
SIZE, K = 130, 10


def plant(folder, period):
    """Attention sums the operands' points z on a circle. The MLP squares that sum, which
    has the phase of a + b, and the head reads the phase."""
    config = TransformerConfig(
        save_tokenizer(folder, SIZE, SIZE), 8, 32, 1, 1, 52, activation="relu"
    )
    weights = blank_weights(config)
    # Orthonormal directions of zero mean, which a norm only scales.
    random = np.random.default_rng(0)
    axes = np.linalg.qr(np.column_stack([np.ones(32), random.normal(size=(32, 31))])).Q.T[1:]
    operand, summed, answer, anchor, rest = axes[:2], axes[2:4], axes[4:6], axes[6], axes[7:]

    def circle(angles):
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    points = circle(2 * np.pi * np.arange(SIZE) / period)
    unread = np.random.default_rng(1).normal(size=(SIZE, len(rest))) @ rest * (period == 10)
    weights["positions"][:] = 30 * anchor
    weights["embedding"][SIZE : 2 * SIZE] = points @ operand + unread
    noise = 0.3 * random.normal(size=(SIZE, len(rest))) @ rest
    weights["embedding"][:SIZE] = points @ answer + noise
    weights["blocks.0.attention.value.weight"][:] = 25 * operand.T @ summed
    weights["blocks.0.attention.output.weight"][:] = np.eye(32)
    directions = np.linspace(0, 2 * np.pi, 52, endpoint=False)
    weights["blocks.0.mlp_input.weight"][:] = (circle(directions) @ summed).T
    weights["blocks.0.mlp_output.weight"][:] = circle(2 * directions) @ answer
    return subject_with(config, weights, folder)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("tokenizer"), 13)


@pytest.fixture(scope="module")
def adds_digits(tmp_path_factory):
    """Its operands also hold noise that it never reads, and that is larger than their circle."""
    return plant(tmp_path_factory.mktemp("tokenizer"), 10)


def test_probes_find_the_planted_outlier_and_read_nothing_else(planted, adds_digits):
    found = jaxfourier.probes(adds_digits, task=STOPPED)
    [spike] = (spike for spike in found.outliers if spike.site == "mlp")
    assert (spike.period, spike.modulus, spike.p_value) == (10, 10, 0.005)
    assert spike.explained > 0.75
    assert spike.kappa == found.kappa[1, 0, 2] > 0.5
    assert found.kappa[0].max() < 0.2  # Attention holds both operands, but not their sum.
    assert jaxfourier.probes(planted, task=STOPPED).kappa.max() < 0.2


def test_the_helix_stands_in_where_one_of_its_periods_was_planted(planted, adds_digits):
    found = jaxfourier.helix(adds_digits, task=STOPPED)
    assert found.rank == 8
    assert found.helix[0] == pytest.approx(found.full[0], rel=0.1)
    assert 0 <= found.pca[0] < 0.6 * found.full[0]
    assert found.full[1] == pytest.approx(0, abs=1e-4)  # No layer reads the operand any more.

    other = jaxfourier.helix(planted, task=STOPPED)
    assert abs(other.helix[0]) < 0.15 * other.full[0]
    assert other.pca[0] == pytest.approx(other.full[0], rel=0.01)


def test_the_answers_helix_stands_in_where_one_of_its_periods_was_planted(planted, adds_digits):
    found = jaxfourier.answer_helix(adds_digits, task=STOPPED)
    assert found.full[0] == pytest.approx(0, abs=1e-4)  # No operand has reached that position.
    assert found.helix[1] == pytest.approx(found.full[1], rel=0.25)
    assert abs(found.shuffled[1]) < 0.2 * found.full[1]

    other = jaxfourier.answer_helix(planted, task=STOPPED)
    assert abs(other.helix[1]) < 0.2 * other.full[1] and other.explained[1] < 0.05


def test_steering_moves_the_digit_where_period_10_was_planted(planted, adds_digits):
    found = jaxfourier.steering(adds_digits, task=STOPPED)
    (before, after), (_, at_end) = found.predicted[:, 0]
    assert before > 0.7 and at_end > 0.7 and after == 0
    assert found.other[0, 0, 0] < 0.1

    other = jaxfourier.steering(planted, task=STOPPED)
    assert other.predicted.max() < 0.2


@pytest.mark.parametrize("width", [128, 768])
def test_noise_has_no_phase_to_turn(width):
    numbers, noise = np.arange(260), np.random.default_rng(0).normal(size=(260, width))
    np.testing.assert_array_equal(PhasePlanes(noise, numbers).turned(noise, numbers, 4), noise)

    def with_wave(at):
        return noise + np.cos(2 * np.pi * at[:, None] / 5 + np.arange(width))

    turned = PhasePlanes(with_wave(numbers), numbers).turned(with_wave(numbers), np.full(260, 2), 2)
    assert (turned - with_wave(numbers + 2)).std() < 0.3


def test_patching_traces_the_operand_through_attention(adds_digits):
    found = jaxfourier.patching(adds_digits, task=STOPPED)
    assert found.tokens[1] == " and"
    # All of it arrives at the last position, and nothing that is patched elsewhere matters.
    np.testing.assert_allclose(found.rise[:, 0, -1], found.whole_rise, rtol=0.02)
    np.testing.assert_allclose(found.rise[:, 0, :-1], 0, atol=1e-4)


def test_a_task_without_such_pairs_keeps_its_other_analyses(planted):
    twice = TASK | {"templates": ["{a} {a} + {b}"]}
    assert list(jaxfourier.analyze(planted, only=["errors", "helix"], task=twice)) == ["errors"]
    with pytest.raises(jaxfourier.InputError, match="must stand once"):
        jaxfourier.analyze(planted, only=["helix"], task=twice)


def test_period_13_is_found_where_it_was_planted(planted):
    spectra = jaxfourier.module_spectra(planted, task=TASK)
    (attention, mlp), (_, explained) = spectra.magnitude[:, 0], spectra.explained[:, 0]
    assert spectra.periods[mlp.argmax()] == 13
    assert mlp[K] > 1_000 * max(np.delete(mlp, K).max(), attention.max())
    assert mlp[K] > 3 * spectra.baseline[1, 0, K]
    assert explained[K] > 0.75
    assert jaxfourier.reconstruct_logits(planted, "Total of 15 and 17").periods[0] == 13


def test_filtering_period_13_removes_it_and_other_filters_do_not(planted):
    prompts = ["Total of 15 and 17", "Total of 3 and 60"]
    before = np.asarray(jaxfourier.fourier.spectrum(planted.number_logits(prompts)))[:, K]
    for band, site, left in (("13", "mlp", 0), ("13", "attn", 1), ("10,5", "mlp", 1)):
        logits = jaxfourier.filtered_logits(planted, prompts, band, site)
        share = np.asarray(jaxfourier.fourier.spectrum(logits))[:, K] / before
        np.testing.assert_allclose(share, left, atol=0.05, err_msg=band)

    none, row = jaxfourier.ablate(planted, bands=["13"], sites=["mlp"], task=TASK)["rows"]

    def right_modulo_13(errors):
        missed = sum(count for miss, count in errors["histogram"].items() if int(miss) % 13)
        return 1 - missed / errors["total"]

    assert right_modulo_13(none["errors"]) == 1
    assert right_modulo_13(row["errors"]) < 0.3
    assert (row["rank"], row["variance_removed"]) == (2, pytest.approx(1, abs=0.05))
    assert row["control_variance_removed"] < 0.15
    assert row["loss"] == pytest.approx(np.log(SIZE), abs=0.01)  # No better than a guess.
    assert row["control_loss"] < (none["loss"] + row["loss"]) / 2


def test_a_peak_stands_out_only_above_its_baseline_and_explained():
    magnitude, baseline, variance, explained = np.ones((4, 2, 1, 21))
    magnitude[1, 0, [8, 10, 20]], baseline[1, 0, 10], explained[1, 0, 20] = 5, 5, 0.01
    periods = basis_for(40).periods
    assert stands_out(1.8, 0.81) and not stands_out(1.05, 0.52) and not stands_out(9, 0.2)
    peaks = find_peaks([Spectra(periods, magnitude, baseline, variance, explained)], basis_for(40))
    assert [(peak.site, peak.period) for peak in peaks if peak.stands_out] == [("mlp", 5)]


def test_the_strongest_heads_are_those_that_the_answer_explains():
    variance, explained = np.ones((2, 3, 6)), np.zeros((2, 3, 6))
    variance[0, 0], explained[1, 2, 4], explained[0, 1, 2] = 99, 0.9, 0.5
    assert strongest_heads(Spectra(np.ones(6), variance, variance, variance, explained)) == [
        [1, 2],
        [0, 1],
    ]


@pytest.mark.download
def test_an_untrained_model_with_gpt2s_embedding_peaks_but_not_above_its_baseline():
    with safe_open(hf_hub_download(GPT2, "model.safetensors"), "numpy") as file:
        embedding = file.get_tensor("wte.weight")
    config = TransformerConfig(len(embedding), 16, 768, layers=4, heads=12, mlp_width=768)
    body = Transformer(replace(config, vocabulary=1), rngs=nnx.Rngs(0)).weights
    subject = subject_with(config, body | {"embedding": embedding}, GPT2)
    spectra = jaxfourier.module_spectra(subject, limit=512)
    peaks = find_peaks([spectra], basis_for(520))
    assert max(peak.over_median.mean for peak in peaks if peak.period in (5, 10)) > 3
    assert max(peak.over_baseline.mean for peak in peaks) < 2
    assert not any(peak.stands_out for peak in peaks)
    assert over_layers(spectra).explained[:, 50:].max() < 0.05


@pytest.mark.parametrize("by_digit", [True, False])
def test_clusters_tell_size_from_last_digit(tmp_path, by_digit):
    numbers = np.arange(100)
    groups = numbers % 10 if by_digit else numbers // 10
    config = TransformerConfig(save_tokenizer(tmp_path, 100, 0), 8, 10, 1, 1, 1)
    weights = blank_weights(config)
    noise = np.random.default_rng(0).normal(0, 0.05, (100, 10))
    weights["embedding"][:100] = np.eye(10)[groups] + noise
    found = jaxfourier.number_clusters(subject_with(config, weights, tmp_path))
    agreements = found.digit_agreement, found.size_agreement
    assert agreements[not by_digit] == pytest.approx(1)
    assert agreements[by_digit] < 0.05
    distances = np.linalg.norm(found.points[:, None] - found.points, axis=-1)
    assert (groups[distances.argsort(axis=1)[:, 1]] == groups).all()
