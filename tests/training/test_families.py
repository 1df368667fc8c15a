import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import jaxfourier
from jaxfourier import InputError
from jaxfourier.models.config import Rotary
from jaxfourier.models.hf.families.table import FAMILIES
from jaxfourier.training.step.schedule import decay_factor
from tests.support import prepare, save_tiny, train_in_pytorch, write_study
from tests.training.test_step import inputs, train

# A large epsilon, or Adam would turn the rounding noise of a zero gradient into steps.
TRAIN = {"epochs": 1, "eps": 1e-3, "weight_decay": 3.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gptj", {"train": TRAIN, "embedding": {"frozen": True}}),
        (
            "llama",
            {"train": TRAIN | {"head": "vocabulary"}, "layout": {"data": 2, "shard": True}},
        ),
    ],
    ids=["gptj", "llama"],
)
def test_a_sweep_and_its_export_equal_training_in_pytorch(tmp_path, family, changes):
    base = tmp_path / "base"
    model, arm = save_tiny(base, family), prepare(base, **changes)
    assert len(arm.loader.trained_tokens) < 120
    train_in_pytorch(model, arm)
    study = write_study(tmp_path / "study.toml", base, **changes)
    jaxfourier.sweep(study, tmp_path / "run", report=False)

    head = jaxfourier.export(tmp_path / "run", tmp_path / "out")["head"]
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert ("suppress_tokens" in generation) == (head == "numbers") == (family == "gptj")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    for key, expected in model.state_dict().items():
        np.testing.assert_allclose(exported[key], expected, atol=1e-5, rtol=0, err_msg=key)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 2}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
        ("qwen3", {"head_dim": 4}),
        ("olmo2", {}),
        ("phi3", {"sliding_window": 3}),
        ("gemma", {"head_dim": 4}),
    ],
)
def test_the_steps_of_each_current_family_are_pytorchs(tmp_path, family, config):
    model = save_tiny(tmp_path, family, num_hidden_layers=1, **config)
    settings = TRAIN | {"batch_size": 8, "eval_every_steps": 99}
    arm = prepare(tmp_path, task={"max_operand": 6}, train=settings)
    state, losses = train(arm, *inputs(arm, tmp_path))
    np.testing.assert_allclose(losses, train_in_pytorch(model, arm), atol=1e-5, rtol=0)
    table = FAMILIES[family].key_table(arm.config)
    for key, expected in model.model.layers.named_parameters("model.layers"):
        found = table[key].join(state.weights)
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5, rtol=0, err_msg=key)


def test_a_resized_model_from_scratch_gets_its_untrained_rows_back(tmp_path):
    base = tmp_path / "base"
    save_tiny(base, "phi", num_key_value_heads=1)
    changes = {
        "model": {"weights": "random", "width": 24, "heads": 2, "layers": 1},
        "embedding": {"source": "pca"},
        "train": TRAIN,
        "checkpoints": {"keep_every_steps": 100},
    }
    arm = prepare(base, **changes)
    jaxfourier.sweep(
        write_study(tmp_path / "s.toml", base, **changes), tmp_path / "run", report=False
    )
    start, end = (jaxfourier.load(tmp_path / "run", step=at) for at in (0, None))
    assert (end.model.config.heads_per_key, end.model.config.rotary) == (2, Rotary(6))
    heads = np.asarray(start.weights["head"]), np.asarray(end.weights["head"])
    np.testing.assert_array_equal(heads[0][arm.loader.head_tokens], arm.initial.of_seed(0)["head"])
    others = np.setdiff1d(np.arange(len(heads[0])), arm.loader.head_tokens)
    decay = decay_factor(arm.settings.train, arm.total_steps, arm.total_steps)
    assert decay < 0.95
    np.testing.assert_allclose(heads[1][others], decay * heads[0][others], rtol=1e-6)

    with pytest.raises(InputError, match="Make it even"):
        prepare(base, model={"weights": "random", "width": 6, "heads": 2})
