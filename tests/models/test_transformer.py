import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.tree_util import Partial

import jaxfourier
from jaxfourier.models.context import HEAD_INPUT_SITES, SITES
from jaxfourier.models.dropout import Dropout
from jaxfourier.models.hf.families import gpt2
from jaxfourier.models.weights import random_weights
from jaxfourier.tasks import packing
from tests.support import plain_transformer, save_tiny_gpt2

IDS = np.random.default_rng(0).integers(0, 300, (3, 7))


def read(folder, dtype=np.float32):
    model = jaxfourier.Transformer.from_pretrained(folder)
    weights = jax.device_get(model.weights)
    return model.config, {name: jnp.asarray(value, dtype) for name, value in weights.items()}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"scale_attn_weights": False, "activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True, "n_layer": 3, "activation_function": "relu"},
        {"n_inner": 16, "layer_norm_epsilon": 0.1, "activation_function": "silu"},
        {"reorder_and_upcast_attn": True, "activation_function": "gelu_fast"},
    ],
    ids=str,
)
def test_every_site_matches_pytorch(tmp_path, config):
    model = save_tiny_gpt2(tmp_path, **config)
    expected = {name: [] for name in SITES}

    def record(module, name, index=0):
        def hook(_module, _inputs, output):
            expected[name].append((output[index] if isinstance(output, tuple) else output).numpy())

        module.register_forward_hook(hook)

    def record_keys_and_values(_module, _inputs, output):
        for name, part in zip(("query", "key", "value"), output.chunk(3, dim=-1), strict=True):
            expected[name].append(part.numpy())

    def record_heads(_module, inputs):
        expected["heads"].append(inputs[0].numpy())

    record(model.transformer.drop, "embed")
    for block in model.transformer.h:
        record(block.attn, "attn_out")
        record(block.attn, "attn_pattern", 1)
        record(block.mlp.c_fc, "neuron_inputs")
        record(block.mlp.act, "neurons")
        record(block.mlp, "mlp_out")
        record(block, "resid")
        block.attn.c_attn.register_forward_hook(record_keys_and_values)
        block.ln_2.register_forward_pre_hook(lambda _, it: expected["resid_mid"].append(it[0]))
        block.attn.c_proj.register_forward_pre_hook(record_heads)
    with torch.no_grad():
        logits = model(torch.from_numpy(IDS)).logits

    subject = jaxfourier.load(tmp_path)
    np.testing.assert_allclose(subject.logits(IDS), logits, atol=1e-5, rtol=0)
    values = subject.activations(IDS, SITES)
    expected["embed"] = expected["embed"][0]
    expected["mlp_in"] = expected["resid_mid"]
    block_inputs = np.array([expected["embed"], *expected["resid"][:-1]])
    expected |= dict.fromkeys(HEAD_INPUT_SITES, block_inputs[..., None, :].repeat(2, axis=-2))
    for block, heads in zip(model.transformer.h, expected["heads"], strict=True):
        matrices = np.split(block.attn.c_proj.weight.detach().numpy(), 2)
        expected["head_out"].append(
            np.stack(list(map(np.matmul, np.split(heads, 2, -1), matrices)), -2)
        )
    for name in SITES:
        np.testing.assert_allclose(values[name], expected[name], atol=1e-5, rtol=0, err_msg=name)
    written = values["embed"] + np.cumsum(values["attn_out"] + values["mlp_out"], axis=0)
    np.testing.assert_allclose(written, values["resid"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("lay_out", [packing.pack, packing.pad])
def test_gradients_match_pytorch(tmp_path, lay_out):
    model = save_tiny_gpt2(tmp_path)
    logits = model(torch.from_numpy(IDS)).logits[:, -1]
    torch.nn.functional.cross_entropy(logits, torch.tensor([5, 6, 7])).backward()
    config, weights = read(tmp_path)

    def loss(weights):
        _, logits, _ = plain_transformer(config, weights, packing.joined(lay_out(IDS[None])), True)
        return -jax.nn.log_softmax(logits)[(0, 1, 2), (5, 6, 7)].mean()

    gradients = jax.jit(jax.grad(loss))(weights)
    for key, weight in model.named_parameters():
        ours = gpt2.FAMILY.key_table(config)[key].join(gradients)
        np.testing.assert_allclose(ours, weight.grad, atol=1e-5, rtol=0, err_msg=key)


def test_a_prompt_has_the_same_states_alone_padded_and_packed(tiny_gpt2, float64):
    config, weights = read(tiny_gpt2, np.float64)
    random = np.random.default_rng(1)
    lengths = random.integers(1, 10, 40)
    prompts = np.where(np.arange(9) < lengths[:, None], random.integers(0, 3, (40, 9)), -1)

    @jax.jit
    def run(rows):
        def total(weights):
            answers = plain_transformer(config, weights, rows, True)[0]
            return jnp.sin(answers).sum(), answers

        gradients, answers = jax.grad(total, has_aux=True)(weights)
        every_token = plain_transformer(config, weights, rows, False)[0][rows.paths]
        return every_token * (rows.paths >= 0)[..., None], answers, gradients

    packed_rows = packing.joined(packing.pack(prompts[None]))
    assert len(packed_rows.block_ancestors) > 1
    packed, padded = run(packed_rows), run(packing.joined(packing.pad(prompts[None])))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-11), packed, padded)
    np.testing.assert_allclose(packed[1], packed[0][np.arange(40), lengths - 1], atol=1e-12)
    alone = run(packing.joined(packing.pad(prompts[None, :1, : lengths[0]])))
    np.testing.assert_allclose(alone[0][0], packed[0][0, : lengths[0]], atol=1e-12)


def test_a_row_depends_on_its_ancestors_alone(tiny_gpt2):
    config, weights = read(tiny_gpt2)
    rows = packing.joined(packing.pack(np.array([[[1, 2, 3], [1, 4, 5], [6, 7, 8]]])))

    def state_of_token_4(nudge):
        functions = {"embed": Partial(jnp.add, nudge)}
        return plain_transformer(config, weights, rows, False, (), functions)[0][
            rows.paths[1, 1], 0
        ]

    gradient = jax.jit(jax.grad(state_of_token_4))(jnp.zeros((8, config.width)))
    assert rows.tokens[np.abs(gradient).sum(-1) > 0].tolist() == [1, 4]


def test_a_hook_reaches_later_layers_and_a_new_one_compiles_nothing(tmp_path, caplog):
    model = save_tiny_gpt2(tmp_path)
    subject = jaxfourier.load(tmp_path)
    prompts = ["Total of 3 and 4", "Total of 5 and 7", "Total of 1 and 1"]
    ids, mlp = torch.tensor(list(map(subject.encode, prompts))), model.transformer.h[0].mlp
    for is_second, matrix in zip((False, True), torch.randn(2, 16, 16) / 4, strict=True):
        with torch.no_grad(), mlp.register_forward_hook(lambda _, __, out, m=matrix: out @ m):
            expected = model(ids).logits[:, -1]
        hooks = {("mlp_out", 0): lambda state, matrix=matrix: state @ matrix.numpy()}
        with jax.log_compiles(is_second):
            logits = subject.run(prompts, hooks=hooks).logits
        np.testing.assert_allclose(logits, expected, atol=1e-5, rtol=0)
    assert "Compiling" not in caplog.text


def test_dropout_keeps_the_mean_and_draws_a_new_mask_each_time():
    dropout = Dropout(0.25, jax.random.key(0))
    one, other = (np.asarray(dropout.on_rows(jnp.ones(100_000), False)) for _ in range(2))
    assert (one == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert one.mean() == pytest.approx(1, abs=0.01)
    assert ((one == 0) & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def test_random_weights_follow_gpt2s_scheme(tiny_gpt2):
    weights = random_weights(read(tiny_gpt2)[0], seed=3, std=0.1)
    assert weights["blocks.0.mlp_input.weight"].std() == pytest.approx(0.1, rel=0.1)
    for name in ("blocks.1.mlp_output.weight", "blocks.0.attention.output.weight"):
        assert weights[name].std() == pytest.approx(0.05, rel=0.15)
    assert (weights["final_norm.gain"] == 1).all()
    assert not weights["blocks.0.mlp_input.bias"].any()
    query, key = (weights[f"blocks.0.attention.{part}.weight"] for part in ("query", "key"))
    assert not np.array_equal(query, key)
