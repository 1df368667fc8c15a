"""Every analysis against PyTorch's forward hooks and plain float64 NumPy, one prompt at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier.fourier.bands import off_peak_components, parse_band
from jaxfourier.fourier.projection import random_directions
from jaxfourier.inference import batching
from tests.support import NUMBER_IDS, fourier_rows, save_tiny_gpt2

WIDTH, HEADS, LAYERS, SIZE = 24, 3, 3, 80
# Some prompts are one token, and some are the start of others. 34 leave the last batch short.
TASK = {"templates": ["{a}{b}", "Total of {a} and {b}", "Total of {a} and {b}."], "max_operand": 8}
PROMPTS = ["7", "7 + 3", "Total of 3 and 5", "Total of 3 and 5.", "Add together 31 and 8."]
ASKED = {"task": TASK, "split": "train", "limit": 34}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wider")
    reference = save_tiny_gpt2(folder, n_embd=WIDTH, n_head=HEADS, n_layer=LAYERS).double()
    subject = jaxfourier.load(folder)
    prompts, answers = jaxfourier.examples(subject, **ASKED)
    ids = list(map(subject.encode, prompts))
    return SimpleNamespace(
        reference=reference, subject=subject, ids=ids, answers=answers, folder=folder
    )


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_PROMPTS", 12)


def hooked(model, prompts, projector=None, modules=(), position="answer"):
    """States at the last position, as {name: (layers, prompts, width)}, and the logits."""
    seen = {name: [] for name in ("embed", "attn", "mlp", "resid", "heads")}

    def watch(name, layer):
        def hook(_module, inputs, output):
            state = output[0] if isinstance(output, tuple) else output
            seen[name].append((inputs[0] if name == "heads" else state)[0, -1].numpy().copy())
            if (name, layer) in modules:
                first = -1 if position == "answer" else 0
                state[:, first:] = state[:, first:] @ torch.from_numpy(projector)

        return hook

    handles = [model.transformer.drop.register_forward_hook(watch("embed", 0))]
    for layer, block in enumerate(model.transformer.h):
        parts = {"attn": block.attn, "mlp": block.mlp, "resid": block, "heads": block.attn.c_proj}
        handles += [part.register_forward_hook(watch(name, layer)) for name, part in parts.items()]
    with torch.no_grad():
        logits = np.array([model(torch.tensor([ids])).logits[0, -1].numpy() for ids in prompts])
    for handle in handles:
        handle.remove()
    states = {name: np.reshape(at, (len(prompts), -1, WIDTH)) for name, at in seen.items()}
    return {name: at.swapaxes(0, 1) for name, at in states.items()}, logits


def unembedding(model, form):
    matrix = model.transformer.wte.weight.detach().numpy()[NUMBER_IDS]
    gain = model.transformer.ln_f.weight.detach().numpy()
    return matrix @ np.diag(gain) @ (np.eye(WIDTH) - 1 / WIDTH) if form == "folded" else matrix


def null_projector(model, components, form="raw", basis="default"):
    rows = fourier_rows(SIZE, basis)[:, components].reshape(2 * len(components), -1)
    constraints = rows @ unembedding(model, form)[: rows.shape[1]]
    return np.eye(WIDTH) - np.linalg.pinv(constraints, rcond=1e-9) @ constraints


def assert_spectra(found, states, matrix, basis, answers):
    rows = fourier_rows(SIZE, basis)
    reader = rows @ matrix[: rows.shape[-1]]
    coefficients = np.einsum("...pd,ckd->...kpc", states, reader)
    magnitude = np.linalg.norm(coefficients, axis=-1).mean(axis=-1)
    np.testing.assert_allclose(found.magnitude, magnitude, rtol=1e-4)
    variance = coefficients.var(axis=-2).sum(axis=-1)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-3)
    for k in range(SIZE // 2 + 1):
        angle = 2 * np.pi * k * answers / SIZE
        design = np.stack([np.ones(len(answers)), np.cos(angle), np.sin(angle)], axis=1)
        fit = design @ np.linalg.pinv(design, rcond=1e-9) @ coefficients[..., k, :, :]
        explained = fit.var(axis=-2).sum(axis=-1) / variance[..., k]
        np.testing.assert_allclose(found.explained[..., k], explained, atol=1e-4)

    random = np.random.default_rng(0).normal(size=(40_000, WIDTH))
    random /= np.linalg.norm(random, axis=1, keepdims=True)
    per_unit_norm = np.linalg.norm(reader @ random.T, axis=0).mean(axis=-1)
    norms = np.linalg.norm(states, axis=-1).mean(axis=-1)
    np.testing.assert_allclose(found.baseline, norms[..., None] * per_unit_norm, rtol=0.015)


@pytest.mark.parametrize(("form", "basis"), [("raw", "default"), ("folded", "paper")])
def test_module_and_head_spectra(pair, form, basis):
    states, _ = hooked(pair.reference, pair.ids)
    matrix, options = unembedding(pair.reference, form), {"unembedding": form, "basis": basis}
    found = jaxfourier.module_spectra(pair.subject, **options, **ASKED)
    assert_spectra(found, np.stack([states["attn"], states["mlp"]]), matrix, basis, pair.answers)

    outputs = [block.attn.c_proj.weight.detach() for block in pair.reference.transformer.h]
    values = states["heads"].reshape(LAYERS, len(pair.ids), HEADS, -1)
    written = np.einsum("lphi,lhid->lhpd", values, np.reshape(outputs, (LAYERS, HEADS, -1, WIDTH)))
    found = jaxfourier.head_spectra(pair.subject, **options, **ASKED)
    assert_spectra(found, written, matrix, basis, pair.answers)


def test_the_lens_uses_each_layers_own_norm_and_ends_at_the_models_answer(pair):
    states, logits = hooked(pair.reference, pair.ids)
    streams = torch.from_numpy(np.concatenate([states["embed"], states["resid"]]))
    with torch.no_grad():
        read = pair.reference.lm_head(pair.reference.transformer.ln_f(streams)).numpy()
    np.testing.assert_allclose(read[-1], logits)
    misses = np.abs(read[..., NUMBER_IDS].argmax(axis=-1) - pair.answers)
    lens = jaxfourier.logit_lens(pair.subject, **ASKED)
    assert lens.within_10.any()
    for found, tolerance in ((lens.exact, 0), (lens.within_2, 2), (lens.within_10, 10)):
        np.testing.assert_allclose(found, (misses <= tolerance).mean(axis=1))


def scores(logits, answers, head):
    classes = logits[:, NUMBER_IDS] if head == "numbers" else logits
    targets = answers if head == "numbers" else np.array(NUMBER_IDS)[answers]
    loss = torch.nn.functional.cross_entropy(torch.tensor(classes), torch.tensor(targets).long())
    return loss.item(), (classes.argmax(axis=-1) == targets).mean()


@pytest.mark.parametrize("head", ["numbers", "vocabulary"])
def test_errors_under_each_head(pair, head):
    _, logits = hooked(pair.reference, pair.ids)
    errors = jaxfourier.answer_errors(pair.subject, head=head, **ASKED)
    assert (errors.loss, errors.accuracy) == pytest.approx(scores(logits, pair.answers, head), 1e-5)
    words = ~np.isin(logits.argmax(axis=-1), NUMBER_IDS)
    assert words.any()
    assert (errors.total, errors.unparsed) == (34, 0 if head == "numbers" else words.sum())


def test_one_prompts_modules_add_up_to_its_logits(pair):
    prompt = PROMPTS[-1]
    states, logits = hooked(pair.reference, [pair.subject.encode(prompt)])
    raw = jaxfourier.module_logits(pair.subject, prompt)
    expected = np.stack([states["attn"], states["mlp"]])[:, :, 0]
    expected = expected @ unembedding(pair.reference, "raw").T
    np.testing.assert_allclose(raw.logits, expected, atol=1e-5)
    magnitude = np.linalg.norm(
        np.einsum("ckn,sln->slkc", fourier_rows(SIZE), expected[..., :SIZE]), axis=-1
    )
    np.testing.assert_allclose(raw.magnitude, magnitude, atol=1e-5)
    assert raw.answer == logits[0, NUMBER_IDS].argmax()

    folded = jaxfourier.module_logits(pair.subject, prompt, unembedding="folded").logits
    embedded = unembedding(pair.reference, "folded") @ states["embed"][0, 0]
    scale = np.sqrt(states["resid"][-1, 0].var() + 1e-5)
    bias = (
        unembedding(pair.reference, "raw") @ pair.reference.transformer.ln_f.bias.detach().numpy()
    )
    total = (embedded + folded.sum(axis=(0, 1))) / scale + bias
    np.testing.assert_allclose(total, logits[0, NUMBER_IDS], atol=1e-5)


def test_all_components_rebuild_the_logits_and_the_largest_come_first(pair):
    [logits] = hooked(pair.reference, [pair.subject.encode("7 + 3")])[1][:, NUMBER_IDS[:SIZE]]
    found = jaxfourier.reconstruct_logits(pair.subject, "7 + 3", largest=SIZE)
    np.testing.assert_allclose(found.waves.sum(axis=0), logits - logits.mean(), atol=1e-5)
    transform = np.fft.rfft(logits)
    for wave, period in ((found.waves[0], found.periods[0]), (found.slowest_wave, SIZE)):
        alone = transform * (np.arange(len(transform)) == round(SIZE / period))
        np.testing.assert_allclose(wave, np.fft.irfft(alone), atol=1e-5)
    assert (np.diff(np.linalg.norm(found.waves, axis=1)) <= 0).all()
    assert (found.is_high == (found.periods <= 10.4)).all()


@pytest.mark.parametrize(
    ("band", "components", "site", "options"),
    [
        ("modular", [8, 16, 24, 32, 40], "both", {}),
        ("low", range(1, 8), "attn", {"position": "all"}),
        ("low", range(1, 4), "mlp", {"tau": 4, "layers": "1-2", "unembedding": "folded"}),
        ("high", range(36, 41), "both", {"tau": 36, "layers": 0, "position": "all"}),
        ("3.33, 2", [24, 40], "attn", {"basis": "paper", "layers": range(2)}),
        ("keep:high", range(1, 5), "mlp", {"tau": 5}),
    ],
)
def test_a_filtered_pass(pair, band, components, site, options):
    layers = {None: range(LAYERS), "1-2": [1, 2], 0: [0], range(2): [0, 1]}[options.get("layers")]
    modules = [(name, at) for name in ("attn", "mlp") if site in (name, "both") for at in layers]
    form, basis = options.get("unembedding", "raw"), options.get("basis", "default")
    projector = null_projector(pair.reference, list(components), form, basis)
    ids, position = map(pair.subject.encode, PROMPTS), options.get("position", "answer")
    _, expected = hooked(pair.reference, list(ids), projector, modules, position)
    found = jaxfourier.filtered_logits(pair.subject, PROMPTS, band, site, **options)
    np.testing.assert_allclose(found, expected[:, NUMBER_IDS], atol=1e-5, rtol=0)


def test_a_whole_band_has_a_random_control(pair):
    options = {"bands": ["low"], "sites": ["mlp"], "layers": "1-2", "controls": 2}
    _, row = jaxfourier.ablate(pair.subject, **options, **ASKED)["rows"]
    spans = [random_directions(row["rank"], WIDTH, seed) for seed in range(2)]
    places, losses = [("mlp", 1), ("mlp", 2)], []
    for span in spans:
        _, logits = hooked(pair.reference, pair.ids, np.eye(WIDTH) - span.T @ span, places)
        losses.append(scores(logits, pair.answers, "numbers")[0])
    assert (row["control"], row["control_loss"]) == ("random", pytest.approx(np.mean(losses), 1e-4))


# Two controls share the band's pass, and eight need three passes.
@pytest.mark.parametrize(("position", "count"), [("answer", 2), ("answer", 8), ("all", 2)])
def test_a_table_with_its_controls_and_variances(pair, position, count):
    options = {"bands": ["modular", "high"], "sites": ["mlp"], "layers": "1-2", "controls": count}
    none, row, high = jaxfourier.ablate(pair.subject, position=position, **options, **ASKED)["rows"]
    states, logits = hooked(pair.reference, pair.ids)
    assert (none["band"], none["rank"], none["control_accuracy"]) == ("none", 0, None)
    assert none["loss"] == pytest.approx(scores(logits, pair.answers, "numbers")[0], 1e-5)

    def measure(projector):
        _, logits = hooked(pair.reference, pair.ids, projector, [("mlp", 1), ("mlp", 2)], position)
        outputs = states["mlp"][1:]
        removed = (outputs - outputs @ projector).var(axis=1).sum() / outputs.var(axis=1).sum()
        return *scores(logits, pair.answers, "numbers"), removed

    keys = ("loss", "accuracy", "variance_removed")
    expected = measure(null_projector(pair.reference, [8, 16, 24, 32, 40]))
    assert [row[key] for key in keys] == pytest.approx(expected, 1e-4)
    readers = fourier_rows(80) @ pair.reference.lm_head.weight.detach().numpy()[NUMBER_IDS[:80]]
    magnitudes, draws = np.linalg.norm(readers, axis=(0, 2)), []
    for seed in range(count):
        others = sorted(off_peak_components(parse_band("modular", 80, 8), magnitudes, 8, seed))
        rows = readers[:, others].reshape(10, WIDTH)[:9]  # Period 2 has no sine either.
        draws.append(measure(np.eye(WIDTH) - np.linalg.pinv(rows) @ rows))
    assert [row[f"control_{key}"] for key in keys] == pytest.approx(np.mean(draws, axis=0), 1e-4)
    assert row["control"] == "off-peak"
    assert row["control_spread"] == pytest.approx(np.std(draws, axis=0, ddof=1)[1], abs=1e-6)
    assert (row["rank"], row["degenerate"], row["first_layer"], row["last_layer"]) == (
        9,
        False,
        1,
        2,
    )
    assert (high["rank"], high["degenerate"]) == (WIDTH, True)
    assert high["loss"] is high["accuracy"] is high["control_accuracy"] is None


def test_a_layer_sweep_equals_its_layers_one_by_one(pair):
    options = {"bands": ["5"], "sites": ["attn"], "controls": 1, **ASKED}
    _, *rows = jaxfourier.ablate(pair.subject, by_layer=True, **options)["rows"]
    singles = [jaxfourier.ablate(pair.subject, layers=at, **options)["rows"][1] for at in range(3)]
    assert rows == singles
    assert len({row["loss"] for row in rows}) == LAYERS


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_are_rounded_once_and_the_arithmetic_is_not(pair, tmp_path, dtype):
    rounded = save_tiny_gpt2(tmp_path, n_embd=WIDTH, n_head=HEADS, n_layer=LAYERS)
    rounded = rounded.to(getattr(torch, dtype)).double()
    subject = jaxfourier.load(pair.folder, dtype=dtype)
    assert {weight.dtype.name for weight in subject.weights.values()} == {dtype}
    _, expected = hooked(rounded, [subject.encode(prompt) for prompt in PROMPTS])
    np.testing.assert_allclose(subject.number_logits(PROMPTS), expected[:, NUMBER_IDS], atol=1e-5)
    assert subject.number_embedding().dtype == np.float32
