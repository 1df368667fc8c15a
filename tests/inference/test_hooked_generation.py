"""Generation with hooks, against PyTorch's hooks and against repeated calls of `run`."""

import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier import InputError
from tests.support import save_tiny

PROMPTS = ["Total of 12 and 9.", "Total 7"]
STEPS = 4


def as_reply(subject, ids):
    return subject.decode(ids).lstrip().partition("\n")[0].strip()


def test_a_hook_on_the_last_position_acts_on_the_newest_token_as_in_pytorch(tmp_path):
    model, subject = save_tiny(tmp_path, "llama").requires_grad_(False), jaxfourier.load(tmp_path)
    vector = np.random.default_rng(0).normal(size=32).astype(np.float32)

    def add(_module, _inputs, output):
        output[0, -1] += torch.tensor(vector)

    expected = []
    with model.model.layers[0].mlp.register_forward_hook(add):
        for ids in map(subject.encode, PROMPTS):
            for _ in range(STEPS):
                ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
            expected.append(as_reply(subject, ids[-STEPS:]))
    hooks = {("mlp_out", 0): lambda x: x.at[:, -1].add(vector)}
    assert subject.generate(PROMPTS, STEPS, hooks) == expected != subject.generate(PROMPTS, STEPS)


def test_a_hook_gets_at_each_step_what_run_would_give_it(tiny_gpt2):
    subject, seen = jaxfourier.load(tiny_gpt2), []
    word = subject.encode(" and")[0]
    direction = 100 * np.asarray(subject.weights["embedding"][word])

    def watch(pattern):
        seen.append(np.array(pattern))
        return pattern

    hooks = {("attn_pattern", 0): watch, ("resid", -1): lambda x: x + direction}
    assert subject.generate(PROMPTS, 2, hooks) == ["and and"] * 2
    for step in range(2):
        subject.run([prompt + " and" * step for prompt in PROMPTS], hooks=hooks)
        np.testing.assert_allclose(seen[step], seen[-1], atol=1e-6)
    assert [pattern.shape[-2:] for pattern in seen] == [(6, 6), (7, 7)] * 2


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda x: x[:, -1], r"that it was given, \(2, 6, 16\)"),
        (lambda x: x * np.nan, "not finite"),
    ],
)
def test_a_faulty_hook_is_named(tiny_gpt2, hook, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.load(tiny_gpt2).generate(PROMPTS, 2, {("resid", -1): hook})
