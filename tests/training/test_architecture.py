"""The keys that choose a study's architecture, and the model that gives its embedding."""

import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from tests.support import save_tiny, write_study

SHORT = {"seeds": [0], "task.max_operand": 9, "train.epochs": 1}


def config_of(study, **model):
    return jaxfourier.dataset(study, overrides={"model": model}).config


def test_each_key_takes_effect_on_any_base(tmp_path):
    keys = {"positions": "none", "norm": "rms", "activation": "relu", "mlp_width": 7}
    keys |= {"gated_mlp": True, "tied_head": False}
    assert {key: getattr(config_of("smoke", **keys), key) for key in keys} == keys
    assert config_of("smoke", positions="rotary").rotary.width == 16

    save_tiny(tmp_path, "gpt_neox")
    study = write_study(tmp_path / "study.toml", tmp_path, model={"weights": "random"})
    assert config_of(study, positions="learned").rotary is None
    assert config_of(study, width=64).rotary.width == 2 * config_of(study).rotary.width


def test_an_untied_model_without_norms_keeps_its_unused_rows(tmp_path):
    changes = SHORT | {"model": {"norm": "none", "positions": "none", "tied_head": False}}
    jaxfourier.sweep("smoke", tmp_path, overrides=changes, arms="scratch", report=False)
    subject = jaxfourier.load(tmp_path, step=0)
    head = np.asarray(subject.weights["head"])
    assert head[:1000].std() == pytest.approx(head[1000:].std(), rel=0.05)
    assert jaxfourier.module_spectra(subject, unembedding="folded").magnitude.any()


def test_a_modular_model_with_norms_trains_but_has_no_circuit(tmp_path):
    changes = {"seeds": [0], "task.modulus": 7, "train.epochs": 20, "model.norm": "layer"}
    changes |= {"model.width": 8, "train.warmup_steps": 0}
    jaxfourier.sweep("grokking", tmp_path, overrides=changes, report=False)
    assert np.ptp(jaxfourier.load(tmp_path).weights["final_norm.gain"]) > 0
    with pytest.raises(InputError, match="takes the model of Nanda"):
        jaxfourier.circuit(tmp_path)


def test_the_embedding_and_the_tokenizer_come_from_embedding_base(tiny_gpt2, tmp_path):
    embedding = {"base": str(tiny_gpt2), "frozen": True, "source": None}
    changes = SHORT | {"model.width": 16, "arms.frozen.embedding": embedding}
    jaxfourier.sweep("smoke", tmp_path, overrides=changes, arms="frozen", report=False)
    ours, theirs = jaxfourier.load(tmp_path), jaxfourier.load(tiny_gpt2)
    np.testing.assert_array_equal(ours.weights["embedding"], theirs.weights["embedding"])
    assert ours.encode("Add 3 and 4") == theirs.encode("Add 3 and 4")
    assert ours.model.config.context == 16 != theirs.model.config.context


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm": "rms"}, 'need model.norm = "layer"'),
        ({"model": {"weights": "random", "positions": "rotary", "width": 6}}, "Make it even"),
        ({"model.activation": "swish"}, "model.activation: should be"),
        ({"model": {"weights": "random", "width": 32}, "embedding.source": "pca"}, "at most 16"),
        (
            {"model": {"weights": "random", "base": "builtin"}, "embedding.base": ...},
            "has width 16",
        ),
        ({"embedding.base": "./nowhere"}, "embedding.base must be a Hugging Face model"),
        ({"embedding.edits": [{"array": "./nowhere.npy"}]}, "cannot read the array"),
        ({"embedding.edits": [{"keep": [2]}, {"remove": [2]}]}, "leaves all numbers alike"),
    ],
)
def test_plan_refuses_what_sweep_does(tiny_gpt2, tmp_path, changes, message):
    study = write_study(tmp_path / "study.toml", tiny_gpt2)
    changes = {key: tiny_gpt2 if value is ... else value for key, value in changes.items()}
    with pytest.raises(InputError, match=message):
        jaxfourier.plan(study, overrides=changes)
    with pytest.raises(InputError, match=message):
        jaxfourier.sweep(study, tmp_path / "out", overrides=changes)
    assert not (tmp_path / "out/manifest.json").exists()
