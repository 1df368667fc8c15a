"""One-layer models as other groups save them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.modular.passes import pair_logits
from jaxfourier.cli.commands import app
from jaxfourier.inference.subject import model_of
from tests.circuits import planted, random_tensors, save

PIZZA = Path(__file__).parents[3] / "shared/data/pizza"
ATTENTION = "blocks.0.attn."


def as_transformer_lens(tensors):
    """Matrices as (in, out), and a head with no column for "="."""
    heads, _, width = tensors[ATTENTION + "W_Q"].shape
    turned = {key: it.swapaxes(-1, -2) if it.ndim > 1 else it for key, it in tensors.items()}
    return turned | {
        "pos_embed.W_pos": tensors["pos_embed.W_pos"],
        "unembed.W_U": tensors["unembed.W_U"][:, :-1],
        ATTENTION + "W_O": turned[ATTENTION + "W_O"].reshape(heads, -1, width),
        ATTENTION + "IGNORE": np.array(-np.inf),
    }


def torch_file(path, tensors, prefix=""):
    weights = {prefix + key: torch.tensor(it).float() for key, it in tensors.items()}
    torch.save({"model": weights, "losses": [1.0]}, path)
    return path


def test_transformer_lens_with_every_bias(tmp_path, caplog):
    random, tokens = np.random.default_rng(1), np.array([[3, 5, 7], [6, 0, 7]])
    w = as_transformer_lens(random_tensors(7))
    w |= {f"{ATTENTION}b_{part}": random.normal(size=(2, 8)) for part in "QKV"}
    w |= {ATTENTION + "b_O": random.normal(size=16), "unembed.b_U": random.normal(size=7)}
    file = torch_file(tmp_path / "w.pth", w | {"probe": np.ones(2)}, "_orig_mod.net.")
    subject = jaxfourier.load(file, activation="silu", attention_rate=0.5)
    assert f"{file} is read without probe." in caplog.text and "at chance" in caplog.text

    w = {key.split(".")[-1]: it for key, it in w.items()}
    x = w["W_E"][tokens] + w["W_pos"]
    q, k, v = (x[:, None] @ w[f"W_{part}"] + w[f"b_{part}"][:, None] for part in "QKV")
    pattern = np.exp(np.einsum("phd,phkd->phk", q[:, :, -1], k) / np.sqrt(8))
    pattern = 0.5 * pattern / pattern.sum(axis=-1, keepdims=True) + 0.5
    x = x[:, -1] + np.einsum("phk,phkd,hdw->pw", pattern, v, w["W_O"]) + w["b_O"]
    inputs = x @ w["W_in"] + w["b_in"]
    x = x + (inputs / (1 + np.exp(-inputs))) @ w["W_out"] + w["b_out"]
    expected = x @ w["W_U"] + w["b_U"]
    np.testing.assert_allclose(subject.logits(tokens)[:, -1], expected, atol=1e-4)
    tabled = pair_logits(model_of(subject), ("{a}", "{b}", "="), tokens)
    np.testing.assert_allclose(tabled, expected, atol=1e-4)

    jaxfourier.export(file, tmp_path / "out")
    with torch.no_grad():
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.tensor(tokens))
    own = jaxfourier.load(file).logits(tokens)
    np.testing.assert_allclose(exported.logits[..., :7], own, atol=1e-4)
    assert (exported.logits.argmax(dim=-1) < 7).all()


def test_a_square_matrix_is_turned_the_way_that_answers(tmp_path):
    tensors = planted(23, {3: 5, 7: 5})
    mixing = np.roll(np.eye(128), 40, axis=0)
    tensors[ATTENTION + "W_V"] = (mixing @ tensors[ATTENTION + "W_V"].reshape(128, 128)).reshape(
        4, 32, 128
    )
    tensors[ATTENTION + "W_O"] = tensors[ATTENTION + "W_O"] @ mixing.T
    expected = jaxfourier.load(save(tmp_path / "w.safetensors", tensors))
    tensors[ATTENTION + "W_O"] = tensors[ATTENTION + "W_O"].T
    found = jaxfourier.load(torch_file(tmp_path / "w.pt", tensors))
    assert found.model.config == expected.model.config
    np.testing.assert_equal(*jax.device_get([dict(found.weights), dict(expected.weights)]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.0.mlp.W_in": np.ones((16, 24))}, "do not tell how its matrices are turned"),
        ({"ln_final.w": np.ones(16)}, r"has norms \(ln_final.w\)"),
        ({"blocks.1.mlp.b_in": np.ones(24)}, "unknown key blocks.1.mlp.b_in"),
        ({"unembed.W_U": np.ones((16, 5))}, "neither a column for each token"),
    ],
    ids=["layout", "norm", "depth", "head"],
)
def test_a_file_that_answers_nothing_must_be_plain(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.circuit(torch_file(tmp_path / "w.pt", random_tensors(7) | changes))


def test_a_run_takes_no_attention_rate(tiny_gpt2):
    with pytest.raises(InputError, match="no weights file"):
        jaxfourier.load(tiny_gpt2, attention_rate=0)


@pytest.mark.skipif(not PIZZA.exists(), reason="The authors' weights are not ours to distribute.")
def test_the_clock_and_the_pizza_of_zhong_et_al(caplog):
    jaxfourier.load(PIZZA / "model_p99zdpze5l.pt")
    assert "give --attention-rate 0" in caplog.text
    [pizza] = jaxfourier.circuit(PIZZA / "model_p99zdpze5l.pt", attention_rate=0)["runs"]
    assert (pizza["modulus"], pizza["accuracy"]) == (59, 1)
    assert pizza["mechanism"]["algorithm"] == {
        "name": "pizza",
        "distance_irrelevance": pytest.approx(0.171736, abs=2e-6),
        "gradient_symmetricity": pytest.approx(0.9937, abs=1e-4),  # Theirs is of a sample.
        "circularity": pytest.approx(0.9978, abs=5e-5),
    }
    clock = CliRunner().invoke(app, ["circuit", str(PIZZA / "model_l8k1hzciux.pt"), "--json"])
    [clock] = json.loads(clock.stdout)["runs"]
    found = clock["mechanism"]["algorithm"]
    assert (clock["accuracy"], found["name"]) == (1, "clock")
    assert found["distance_irrelevance"] == pytest.approx(0.848260, abs=2e-6)
