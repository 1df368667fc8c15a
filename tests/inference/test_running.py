"""Hooks, the cache and gradients, against PyTorch's hooks and autograd on each prompt alone."""

import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier import InputError
from jaxfourier.inference import batching, running
from jaxfourier.inference.subject import encode_prompts, model_of
from jaxfourier.models.context import SITES
from tests.support import NUMBER_IDS, save_tiny

PROMPTS = [
    "What is the sum of 3 and 4?",
    "Total 7",
    "Total of 12 and 9.",
    "5",
    "Total of 12 and 3.",
]
ANSWERS = [7, 0, 21, 5, 15]
# The blocks, and in one, the modules that take in the heads and the neurons.
MODULES = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj"),
    "gptj": ("transformer.h", "attn.out_proj", "mlp.fc_out"),
    "phi": ("model.layers", "self_attn.dense", "mlp.fc2"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h"),
    "llama": ("model.layers", "self_attn.o_proj", "mlp.down_proj"),
}


@pytest.fixture(scope="module")
def subject(tiny_gpt2):
    return jaxfourier.load(tiny_gpt2)


def in_pytorch(model, family, ids, answer, edit):
    """The number logits, and the heads and neurons of each layer with their gradients."""
    blocks, *readers = MODULES[family]
    seen, handles = {}, []
    for layer in range(2):
        for name, reader in zip(("heads", "neurons"), readers, strict=True):

            def watch(_, inputs, site=(name, layer)):
                seen[site] = edit(site, inputs[0])
                seen[site].retain_grad()
                return seen[site]

            module = model.get_submodule(f"{blocks}.{layer}.{reader}")
            handles.append(module.register_forward_pre_hook(watch))
    logits = model(torch.tensor([ids])).logits[0, -1, NUMBER_IDS]
    logits[answer].backward()
    for handle in handles:
        handle.remove()
    return logits.detach(), seen


@pytest.mark.parametrize("family", MODULES)
def test_hooks_cache_and_gradients_match_pytorch(tmp_path, family):
    model, subject = save_tiny(tmp_path, family), jaxfourier.load(tmp_path)
    edits = {("heads", 0): lambda x: 0.5 * x, ("neurons", 1): lambda x: x.clip(0, 0.1)}
    hooks = {("heads", 0): edits["heads", 0], ("neurons", -1): edits["neurons", 1]}
    sites = ["heads", "neurons"]
    hooked, gradients = (
        subject.run(PROMPTS, sites, hooks),
        subject.gradients(PROMPTS, ANSWERS, sites),
    )
    for row, (prompt, answer) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        ids = subject.encode(prompt)
        logits, seen = in_pytorch(
            model, family, ids, answer, lambda at, x: edits.get(at, torch.clone)(x)
        )
        _, plain = in_pytorch(model, family, ids, answer, lambda _, x: x)
        np.testing.assert_allclose(hooked.number_logits[row], logits, atol=1e-5)
        for name, layer in seen:
            for ours, theirs in (
                (hooked.cache, seen[name, layer].detach()),
                (gradients, plain[name, layer].grad),
            ):
                padding, own = np.split(ours[name][layer, row], [-len(ids)])
                np.testing.assert_allclose(own, theirs[0], atol=1e-5)
                assert not padding.any()


def test_every_site_is_that_of_each_prompt_alone_in_any_batches(subject, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_MICROBATCH_TOKENS", 20)
    monkeypatch.setattr(running, "_BATCH_TOKENS", 10)
    rows = [name for name in SITES if name != "attn_pattern"]
    shared, padded = subject.run(PROMPTS, rows), subject.run(PROMPTS, SITES)
    for name in rows:
        np.testing.assert_allclose(shared.cache[name], padded.cache[name], atol=1e-5)
    np.testing.assert_allclose(shared.number_logits, subject.number_logits(PROMPTS), atol=1e-5)
    np.testing.assert_allclose(padded.logits[:, NUMBER_IDS], shared.number_logits, atol=1e-5)
    alone = subject.activations([subject.encode(PROMPTS[2])], SITES)
    length = padded.mask[2].sum()
    for name in rows:
        layers = [] if name == "embed" else [slice(None)]
        np.testing.assert_allclose(
            padded.cache[name][*layers, 2, -length:], alone[name][*layers, 0], atol=1e-5
        )
    pattern = padded.cache["attn_pattern"][:, 2, :, -length:, -length:]
    np.testing.assert_allclose(pattern, alone["attn_pattern"][:, 0], atol=1e-5)

    cache = shared.cache
    np.testing.assert_allclose(cache["resid_mid"] + cache["mlp_out"], cache["resid"], atol=1e-5)
    queries, keys = (cache[name][0, 0].reshape(-1, 2, 8) for name in ("query", "key"))
    scores = np.einsum("hd,khd->hk", queries[-1], keys) / np.sqrt(8)
    np.testing.assert_allclose(
        jax.nn.softmax(scores), padded.cache["attn_pattern"][0, 0, :, -1], atol=1e-5
    )

    # A hook sees all prompts, however they are batched.
    turned = {("resid", -1): lambda x: shared.cache["resid"][-1][::-1]}
    logits = subject.run(PROMPTS, hooks=turned).number_logits
    np.testing.assert_allclose(logits, shared.number_logits[::-1], atol=1e-5)


def test_run_is_differentiable_and_agrees_with_gradients(subject, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_MICROBATCH_TOKENS", 20)
    monkeypatch.setattr(running, "_GRADIENT_BATCH_TOKENS", 10)
    sites = ["embed", ("query", 0), ("attn_pattern", -1), ("resid_mid", 0)]
    gradients = subject.gradients(PROMPTS, list(map(str, ANSWERS)), sites)

    def logit(nudges):
        hooks = {site: lambda x, it=it: x + it for site, it in zip(sites, nudges, strict=True)}
        out = subject.run(PROMPTS, ["mlp_out"], hooks)
        assert out.cache["mlp_out"].shape[:2] == (2, 5)
        return out.number_logits[np.arange(5), np.array(ANSWERS)].sum()

    found = jax.grad(logit)([np.zeros_like(gradients[site]) for site in sites])
    for site, gradient in zip(sites, found, strict=True):
        np.testing.assert_allclose(gradient, gradients[site], atol=1e-5)
        assert np.abs(gradient).max() > 1e-3


def test_a_hook_on_the_pattern_cannot_read_the_padding(subject):
    hooks = {"attn_pattern": jnp.ones_like}
    among_others, alone = (subject.run(it, hooks=hooks) for it in (PROMPTS, PROMPTS[1:2]))
    np.testing.assert_allclose(among_others.number_logits[1], alone.number_logits[0], atol=1e-5)


def test_what_a_hook_writes_to_the_padding_reaches_no_token(subject):
    plain = subject.run(PROMPTS)
    hooks = {
        name: lambda x: x + np.where(plain.mask, 0, np.nan).reshape(len(x), -1, *[1] * (x.ndim - 2))
        for name in set(SITES) - {"attn_pattern"}
    }
    hooked = subject.run(PROMPTS, hooks=hooks)
    np.testing.assert_allclose(hooked.number_logits, plain.number_logits, atol=1e-5)


def test_new_values_in_a_hook_compile_nothing(subject, caplog):
    def steered(seed):
        vector = np.random.default_rng(seed).normal(size=16).astype(np.float32)
        return subject.run(PROMPTS, hooks={("resid", 0): lambda x: x + vector}).number_logits

    with jax.log_compiles():
        first = steered(0)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert np.abs(steered(1) - first).max() > 0.01
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda it: it.run(PROMPTS, hooks={("embed", 0): lambda x: x[:, -1]}),
            r"'embed', 0\) returned shape \(5, 16\)",
        ),
        (lambda it: it.run(PROMPTS, hooks={"embed": lambda x: None}), "returned None"),
        (lambda it: it.run(PROMPTS, hooks={("resid", -3): abs}), r"in -2\.\.1; got -3"),
        (lambda it: it.run(PROMPTS, hooks={("resid", 0): np.zeros(3)}), "must be a function"),
        (lambda it: it.run(PROMPTS, ["neuron"]), "Did you mean 'neurons'"),
        (lambda it: it.run("Total 7"), "list of strings"),
        (lambda it: inspect.unwrap(encode_prompts)(model_of(it), iter(PROMPTS)), "list of strings"),
        (lambda it: it.gradients(PROMPTS, [1], "neurons"), "5 prompts, and 1 answers"),
        (lambda it: it.decode([10_000]), "A token id"),
    ],
)
def test_bad_input_is_named(subject, call, message):
    with pytest.raises(InputError, match=message):
        call(subject)


def test_a_cache_that_cannot_fit_is_refused_with_its_size(subject, monkeypatch):
    monkeypatch.setattr(running.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e8))
    with pytest.raises(InputError, match=r"The cache would take 0\.2 GB, and 0\.1 GB"):
        subject.run(PROMPTS * 10_000, ["neurons"])


def test_weights_are_read_only_and_negative_layers_count_from_the_last(subject):
    with pytest.raises(TypeError):
        subject.weights["embedding"] = 0
    with pytest.raises(TypeError):
        subject.weights["embedding"][0] = 0
    np.testing.assert_array_equal(*(subject.states(PROMPTS, "resid", layer) for layer in (-1, 1)))
    last, second = (
        jaxfourier.filtered_logits(subject, PROMPTS, "5", layers=it) for it in (-1, "1")
    )
    np.testing.assert_array_equal(last, second)
