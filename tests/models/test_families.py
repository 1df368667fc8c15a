import copy
import json

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxfourier
from jaxfourier import InputError
from jaxfourier.models.hf.families.table import family_of, transformer_config
from jaxfourier.models.hf.resolving import resolved_content
from jaxfourier.models.weights import weight_shapes
from jaxfourier.tasks import packing
from tests.support import plain_transformer, save_tiny

IDS = np.random.default_rng(0).integers(0, 300, (2, 21))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


def layers_in_pytorch(model, ids):
    """The logits, and each layer's values by site."""
    seen = {name: [] for name in ("attn_out", "attn_pattern", "mlp_out", "resid")}

    def record(module, name, index=0):
        def hook(_module, _inputs, output):
            seen[name].append((output[index] if isinstance(output, tuple) else output).numpy())

        module.register_forward_hook(hook)

    for block in getattr(model.base_model, "h", None) or model.base_model.layers:
        [attention] = (each for each in block.children() if "Attention" in type(each).__name__)
        is_post_norm = model.config.model_type == "olmo2"
        record(block.post_attention_layernorm if is_post_norm else attention, "attn_out")
        record(attention, "attn_pattern", 1)
        record(block.post_feedforward_layernorm if is_post_norm else block.mlp, "mlp_out")
        record(block, "resid")
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.numpy(), seen


def change_config(folder, without=(), **changes):
    content = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in content.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {"tie_word_embeddings": False}),
        ("gptj", {}),
        ("gptj", {"rotary_dim": 8, "n_inner": 16, "tie_word_embeddings": True}),
        ("phi", {"layer_norm_eps": 0.1}),
        ("phi", {"num_key_value_heads": 1, "partial_rotary_factor": 0.8, "rope_theta": 50.0}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 30}),
        (
            "gpt_neox",
            {
                "use_parallel_residual": False,
                "attention_bias": False,
                "hidden_act": "gelu_fast",
                "rotary_pct": 1.0,
                "rope_scaling": {"type": "linear", "factor": 3.0},
            },
        ),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        (
            "llama",
            {
                "head_dim": 12,
                "attention_bias": True,
                "mlp_bias": True,
                "rope_theta": 100.0,
                "rope_scaling": LLAMA3,
            },
        ),
        (
            "mistral",
            {"sliding_window": 3, "rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 1}},
        ),
        ("qwen2", LATE_WINDOW | {"rope_scaling": YARN | {"truncate": False, "beta_fast": 2}}),
        ("qwen3", {"head_dim": 6, "attention_bias": True, "rope_scaling": YARN, "rope_theta": 9.0}),
        ("olmo2", {"rms_norm_eps": 0.1}),
        (
            "phi3",
            {
                "sliding_window": 9,
                "partial_rotary_factor": 0.75,
                "original_max_position_embeddings": 16,  # So IDS take the long factors.
                "rope_scaling": LONG_ROPE,
            },
        ),
        ("gemma", {"head_dim": 12}),
    ],
    ids=str,
)
def test_every_layer_matches_pytorch_and_so_does_the_export(tmp_path, caplog, family, config):
    folder = tmp_path / "model"
    model = save_tiny(folder, family, **copy.deepcopy(config))
    logits, expected = layers_in_pytorch(model, IDS)
    subject = jaxfourier.load(folder)
    np.testing.assert_allclose(subject.logits(IDS), logits, atol=1e-5, rtol=0)
    for name, values in subject.activations(IDS, list(expected)).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5, rtol=0, err_msg=name)

    jaxfourier.export(folder, tmp_path / "out")
    assert ("AutoTokenizer reads" in caplog.text) == (family == "qwen2")
    again, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()) and type(again) is type(model)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    np.testing.assert_allclose(layers_in_pytorch(again, IDS)[0], logits, atol=1e-5, rtol=0)

    # As transformers 4 wrote it: the keys that were given, and no rope_parameters.
    change_config(folder, ["rope_parameters"], **config)
    assert jaxfourier.load(folder).model.config == subject.model.config


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "rope_type"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"layer_types": ["full_attention"] * 32}, "layer_types"),
        ("qwen2", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ("phi3", {"rope_scaling": LONG_ROPE}, "short_factor"),
        ("gemma2", {}, "gemma2"),
        ("llama", {"rope_parameters": "long"}, "rope_parameters"),
        ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 9}}, "low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("phi", {"hidden_act": "mish"}, "hidden_act"),
        ("gpt_neox", {"rotary_pct": 0.01}, "rotary_pct"),
        ("gptj", {"rotary_dim": 258}, "rotary_dim"),
    ],
    ids=str,
)
def test_refuses_a_config_flag_by_name(tmp_path, family, changes, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | changes))
    with pytest.raises(InputError, match=named):
        jaxfourier.load(tmp_path)


@pytest.mark.parametrize("hidden_activation", [None, "gelu_pytorch_tanh", "gelu"])
def test_gemmas_gelu_is_the_tanh_form_in_any_version_of_transformers(caplog, hidden_activation):
    content = {"model_type": "gemma", "hidden_act": "gelu", "hidden_activation": hidden_activation}
    as_in_5_1 = resolved_content("", content) | {"hidden_act": "gelu"}
    config = transformer_config("", as_in_5_1)
    assert config.activation == "gelu_tanh"
    assert ("hidden_activation" in caplog.text) == (hidden_activation == "gelu")
    family, exported = family_of(config)
    assert (family.model_type, exported["hidden_act"]) == ("gemma", "gelu_new")
    llama = resolved_content("", {"model_type": "llama", "hidden_act": "gelu"})
    assert transformer_config("", llama).activation == "gelu"


def test_longrope_has_its_short_factors_within_the_original_context(tmp_path):
    shape = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 16}
    model = save_tiny(tmp_path, "phi3", rope_scaling=dict(LONG_ROPE), **shape)
    subject = jaxfourier.load(tmp_path)
    expected = layers_in_pytorch(model, IDS[:, :16])[0]
    np.testing.assert_allclose(subject.logits(IDS[:, :16]), expected, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="context takes 1 to 16"):
        subject.number_logits(["1+" * 9])


def test_heads_under_a_post_norm_add_up_to_their_module(tmp_path):
    """With one head and no bias, they are the same."""
    save_tiny(tmp_path, "olmo2", num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1)
    found = jaxfourier.analyze(tmp_path, only=["spectra", "heads"], task={"max_operand": 9})
    modules, heads = (np.array(it["arms"][0]["seeds"][0]["magnitude"]) for it in found.values())
    np.testing.assert_allclose(heads[0, 0], modules[0, 0], rtol=1e-4)


def test_scores_beyond_float16_stay_exact(tmp_path):
    model = save_tiny(tmp_path, "phi")
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        attention.q_proj.weight *= 400
        attention.k_proj.weight *= 400
    model.half().save_pretrained(tmp_path)
    expected, _ = layers_in_pytorch(
        AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype="float32", attn_implementation="eager"
        ),
        IDS,
    )
    subject = jaxfourier.load(tmp_path, dtype="float16")
    assert {str(weight.dtype) for weight in subject.weights.values()} == {"float16"}
    np.testing.assert_allclose(subject.logits(IDS), expected, atol=1e-5, rtol=0)


def test_a_16_bit_model_is_widened_one_matrix_at_a_time():
    content = {"model_type": "gptj", "n_layer": 4, "n_embd": 1024, "vocab_size": 512}
    config = transformer_config("", resolved_content("", content))
    shapes = {
        name: jax.ShapeDtypeStruct(at, "bfloat16") for name, at in weight_shapes(config).items()
    }
    rows = packing.joined(packing.pad(IDS[None]))
    program = (
        jax.jit(lambda *given: plain_transformer(config, *given, False)[1])
        .lower(shapes, rows)
        .compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * 4 * 1024 * 4096


def test_reads_the_older_and_the_newer_keys_of_neox(tmp_path):
    save_tiny(tmp_path, "gpt_neox")
    expected = jax.device_get(dict(jaxfourier.load(tmp_path).weights))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("embed_out.weight")
    for buffer in ("bias", "masked_bias", "rotary_emb.inv_freq"):
        tensors[f"gpt_neox.layers.1.attention.{buffer}"] = torch.ones(2, dtype=torch.bool)
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(jax.device_get(dict(jaxfourier.load(tmp_path).weights)), expected)


@pytest.mark.download
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_is_as_near_to_float64_as_pytorch_is(name):
    prompt = "Put together 15 and 93. Answer: "
    subject = jaxfourier.load(name)
    ids = [subject.encode(prompt)]
    assert ids == [AutoTokenizer.from_pretrained(name).encode(prompt)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    with torch.no_grad():
        single = model(torch.tensor(ids)).logits.numpy()
        double = model.double()(torch.tensor(ids)).logits.numpy()
    assert np.abs(subject.logits(ids) - double).max() < 3 * np.abs(single - double).max()
