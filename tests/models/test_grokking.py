from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfourier
from jaxfourier.models.grokking import shape as grokking
from jaxfourier.models.grokking.tabled import tabled_logits
from jaxfourier.models.weights import weight_shapes
from jaxfourier.tasks import modular, packing
from tests.circuits import plain_forward, prepare_grokking, random_tensors, save
from tests.support import dot_products, plain_transformer

MODULUS = 7
PAIRS = modular.all_pairs(np.arange(MODULUS), np.arange(MODULUS))


def tiny(template, rate=1.0):
    form = tuple(template.split())
    config = replace(grokking.config_for(MODULUS, len(form)), width=8, heads=2, mlp_width=12)
    random = np.random.default_rng(0)
    weights = {
        at: jnp.asarray(random.normal(0, 0.5, shape)) for at, shape in weight_shapes(config).items()
    }
    prompts = jnp.asarray(modular.prompts_of(form, PAIRS, MODULUS))
    return replace(config, attention_rate=rate), form, weights, prompts


@pytest.mark.parametrize(
    ("template", "rate"), [("{a} {b} =", 1.0), ("{a} {b}", 0.3), ("{b} = {a} =", 0.0)]
)
def test_tables_give_the_decoders_logits_and_gradients(float64, template, rate):
    config, form, weights, prompts = tiny(template, rate)
    rows = packing.joined(packing.pad(np.array(prompts)[None]))

    def plain(weights):
        return plain_transformer(config, weights, rows, False)[1][len(form) - 1 :: len(form)]

    def with_gradients(function):
        def run(weights):
            logits, pull_back = jax.vjp(function, weights)
            return logits, pull_back(jnp.sin(logits))

        return jax.tree.leaves(jax.jit(run)(weights))

    tabled = with_gradients(lambda weights: tabled_logits(config, form, weights, prompts))
    for ours, expected in zip(tabled, with_gradients(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-10, rtol=0)


def test_tables_ask_for_the_highest_precision():
    traced = jax.make_jaxpr(tabled_logits, static_argnums=(0, 1))(*tiny("{a} {b} ="))
    precisions = {product.params["precision"] for product in dot_products(traced.jaxpr)}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


def test_the_attention_rate_mixes_in_ones_and_stays_causal(tmp_path):
    file = save(tmp_path / "w.safetensors", random_tensors(MODULUS))
    prompts = [[a, b, MODULUS] for a, b in np.ndindex(MODULUS, MODULUS)]

    def pattern(rate):
        subject = jaxfourier.load(file, attention_rate=rate)
        return subject.activations(prompts, ["attn_pattern"])["attn_pattern"]

    expected = 0.25 * pattern(1.0) + 0.75 * np.tril(np.ones((3, 3)))
    np.testing.assert_allclose(pattern(0.25), expected, atol=1e-6)


def test_the_initial_weights_are_the_papers():
    weights = prepare_grokking(task__modulus=113, model__width=128).initial.of_seed(0)
    assert sum(weight.size for weight in weights.values()) == 226_816
    for name, weight in weights.items():
        std = 0 if name.endswith("bias") else 114**-0.5 if name == "head" else 128**-0.5
        assert weight.std() == pytest.approx(std, rel=0.1 if name == "positions" else 0.02), name


def test_a_weights_file_loads_as_a_subject(tmp_path):
    tensors = random_tensors(MODULUS)
    subject = jaxfourier.load(save(tmp_path / "w.safetensors", tensors))
    expected = plain_forward(tensors)
    assert subject.encode("3 5=") == [3, 5, MODULUS]
    logits = subject.number_logits([f"{a} {b} =" for a, b in PAIRS])
    np.testing.assert_allclose(logits, expected["logits"].reshape(-1, MODULUS), atol=1e-5)
    inputs = subject.activations([[3, 5, MODULUS]], ["neuron_inputs"])["neuron_inputs"]
    np.testing.assert_allclose(inputs[0, 0, -1], expected["inputs"][3, 5], atol=1e-5)
    for prompt in ("3 + 5", "7 1 ="):
        with pytest.raises(jaxfourier.InputError, match=r"Its tokens are the numbers 0\.\.6 and ="):
            subject.number_logits([prompt])


def test_every_mismatch_of_a_weights_file_is_reported_together(tmp_path):
    tensors = random_tensors(MODULUS)
    tensors["blocks.1.mlp.b_out"] = tensors.pop("blocks.0.mlp.W_out")
    tensors["unembed.W_U"] = tensors["unembed.W_U"][:9]
    with pytest.raises(jaxfourier.InputError) as error:
        jaxfourier.load(save(tmp_path / "w.safetensors", tensors))
    assert str(error.value).splitlines()[1:] == [
        "  missing key blocks.0.mlp.W_out",
        "  unembed.W_U has shape (9, 8), not (width 16, classes 8)",
        "  unknown key blocks.1.mlp.b_out",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("w.pth", b"cos\nsystem\n", "never unpickled"),
        ("w.pt", b"PK\x03", "truncated or damaged"),
        ("w.pkl", b"", "named like a pickle"),
        ("w.safetensors", b"", "truncated or damaged"),
        ("notes.txt", b"some text, and no tensors", "is not safetensors"),
        ("w.safetensors", None, "There is no file"),
    ],
)
def test_other_files_are_refused(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(jaxfourier.InputError, match=cause):
        jaxfourier.circuit(tmp_path / name)
