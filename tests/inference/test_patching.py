import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier import InputError
from tests.support import NUMBER_IDS, save_tiny

PROMPTS = ["Total of 1 and 2.", "Calculate 3 + 4", "Put together 5 and 6. What"]


@pytest.mark.parametrize(
    ("site", "layer", "module", "position"),
    [
        ("embed", 0, "embed_tokens", 1),
        ("mlp_out", 0, "layers.0.mlp", -2),
        ("resid", 1, "layers.1", -1),
        ("value", 1, "layers.1.self_attn.v_proj", [0, 3, -2]),
    ],
)
def test_reading_and_patching_match_pytorch_hooks(tmp_path, site, layer, module, position):
    model = save_tiny(tmp_path, "llama").requires_grad_(False)
    subject = jaxfourier.load(tmp_path)
    states = subject.states(PROMPTS, site, layer, position)
    new = np.random.default_rng(0).normal(size=states.shape)
    logits = subject.patched_logits(PROMPTS, new, site, layer, position)
    for row, at in enumerate(np.broadcast_to(position, len(PROMPTS))):

        def swap(_module, _inputs, output, row=row, at=at):
            np.testing.assert_allclose(states[row], output[0, at], atol=1e-5, rtol=0)
            output[0, at] = torch.tensor(new[row])

        with model.model.get_submodule(module).register_forward_hook(swap):
            expected = model(torch.tensor([subject.encode(PROMPTS[row])])).logits[0, -1, NUMBER_IDS]
        np.testing.assert_allclose(logits[row], expected, atol=1e-5, rtol=0)


def test_a_pattern_is_patched_row_by_row(tiny_gpt2):
    subject, prompts = jaxfourier.load(tiny_gpt2), PROMPTS[:1]
    pattern = subject.states(prompts, "attn_pattern", 1)
    whole = subject.activations([subject.encode(prompts[0])], ["attn_pattern", "value"])
    np.testing.assert_allclose(pattern, whole["attn_pattern"][1, :, :, -1], atol=1e-6)
    # Heads that attend to token 2 alone give its value.
    one_hot = subject.patched_logits(prompts, np.eye(pattern.shape[-1])[2], "attn_pattern", 1)
    expected = subject.patched_logits(prompts, whole["value"][1, :, 2], "heads", 1)
    np.testing.assert_allclose(one_hot, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"site": "mlp_ou"}, "Did you mean 'mlp_out'"),
        ({"layer": 2}, r"layer of resid must be a whole number, in -2\.\.1"),
        ({"position": 4}, "'Calculate 3 . 4' has 4 tokens"),
        ({"position": -5}, "has 4 tokens"),
        ({"position": [1, 2]}, "one for each prompt"),
        ({"states": np.ones(3)}, r"broadcast to \(3, 16\)"),
        ({"states": np.nan}, "NaN"),
    ],
    ids=str,
)
def test_refuses_a_patch_that_has_no_place(tiny_gpt2, changes, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.load(tiny_gpt2).patched_logits(
            PROMPTS, **{"states": 0, "site": "resid"} | changes
        )
