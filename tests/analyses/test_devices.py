"""The analyses on several devices."""

import jax
import numpy as np
import pytest

import jaxfourier
from jaxfourier.analyses.causal import ablation
from jaxfourier.analyses.spectral import module_spectra
from jaxfourier.inference import batching, decoding, forward, model
from jaxfourier.inference.subject import encode_prompts, model_of

TASK = {"max_operand": 20}


def results(subject):
    documents = jaxfourier.analyze(subject, only="errors,lens,spectra,heads", task=TASK)
    table = jaxfourier.ablate(subject, bands="10", sites="mlp", controls=1, task=TASK)
    return [document["arms"][0]["seeds"] for document in documents.values()], table["rows"]


def test_each_device_answers_its_share_and_the_results_are_those_of_one(tiny_gpt2, monkeypatch):
    spread = jaxfourier.load(tiny_gpt2)
    monkeypatch.setattr(model, "_CPU_COPIES_BYTES", 0)
    single = jaxfourier.load(tiny_gpt2)
    assert [model_of(subject).mesh.size for subject in (spread, single)] == [2, 1]

    loaded = model_of(spread)
    [batch] = batching.batches(loaded, encode_prompts(loaded, ["1 + 2", "3 + 4", "5"]), "prefill")
    logits = decoding.complete(loaded, decoding.prefill(loaded, batch)).number_logits
    assert [(at.device, len(at.data)) for at in logits.addressable_shards] == [
        (device, 2) for device in jax.devices()
    ]
    for ours, expected in zip(
        *(jax.tree.leaves(results(at)) for at in (spread, single)), strict=True
    ):
        assert ours == (expected if isinstance(ours, str) else pytest.approx(expected, 1e-3, 1e-5))


def test_hooks_and_gradients_use_every_device(tiny_gpt2, monkeypatch):
    layer, devices = forward._compiled_layer, []
    monkeypatch.setattr(
        forward,
        "_compiled_layer",
        lambda mesh, *rest: devices.append(mesh.size) or layer(mesh, *rest),
    )
    subject, prompts = jaxfourier.load(tiny_gpt2), ["1 + 2", "3 + 4", "5"]
    # The hook meets an array that lies on one device, and sees no repeat of a prompt.
    bias = subject.weights["final_norm.bias"]
    subject.run(prompts, hooks={"mlp_out": lambda x: x.reshape(3, -1, 16) + bias})
    subject.gradients(prompts, [3, 7, 5], "neurons")
    assert set(devices) == {2}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_their_programs_lower_for_accelerators_at_full_precision(tiny_gpt2, monkeypatch, platform):
    programs = {
        forward: ["_compiled_layer", "_unembed"],
        module_spectra: ["_module_moments", "_head_readers", "_head_moments"],
        ablation: ["_add_moments", "_filter_each_copy"],
    }
    texts = {}

    def lowering(name, program):
        def call(*arguments):
            if "dot_general" not in texts.get(name, ""):  # The embedding has no product.
                lowered = program.trace(*arguments).lower(lowering_platforms=(platform,))
                texts[name] = lowered.as_text()
            return program(*arguments)

        return call

    for module, names in programs.items():
        for name in names:
            monkeypatch.setattr(module, name, lowering(name, getattr(module, name)))
    results(jaxfourier.load(tiny_gpt2))
    assert len(texts) == 7
    counts = np.array([[at.count("dot_general"), at.count("[HIGHEST, H")] for at in texts.values()])
    assert counts.all()
    np.testing.assert_array_equal(*counts.T)
