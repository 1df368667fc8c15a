"""The sites of single attention heads."""

from dataclasses import replace

import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from tests.analyses.planting import subject_with
from tests.heads_and_edges.reference import ROWS, tiny_subject

PROMPTS = [row[0] for row in ROWS]


@pytest.fixture(scope="module")
def subject(tiny_gpt2):
    return jaxfourier.load(tiny_gpt2)


def test_a_key_with_a_head_reads_and_changes_that_head_alone(subject):
    keys = [("heads", 0, 1), ("head_out", 0, -1), ("attn_pattern", 1, 0), ("key", 1, 1)]
    whole = subject.run(PROMPTS, [key[:2] for key in keys]).cache
    wanted = [whole["heads", 0][..., 8:], whole["head_out", 0][:, :, 1]]
    wanted += [whole["attn_pattern", 1][:, 0], whole["key", 1][..., 8:]]
    single = subject.run(PROMPTS, keys).cache
    for key, value in zip(keys, wanted, strict=True):
        np.testing.assert_allclose(single[key], value, atol=1e-6)
    as_trees = subject.run(PROMPTS, keys[1]).cache
    np.testing.assert_allclose(as_trees[keys[1]], wanted[1], atol=1e-5)
    cache = subject.model.run_with_cache([subject.encode(PROMPTS[0])], keys)[1]
    for key, value in zip(keys, wanted, strict=True):
        np.testing.assert_allclose(cache[key], value[:1], atol=1e-5)

    expected = subject.run(PROMPTS, hooks={("heads", 0): lambda x: x.at[..., 8:].set(0)})
    assert np.abs(expected.number_logits - subject.number_logits(PROMPTS)).max() > 0.01
    for key in keys[:2]:
        ablated = subject.run(PROMPTS, hooks={key: lambda x: 0 * x})
        np.testing.assert_allclose(ablated.number_logits, expected.number_logits, atol=1e-5)


def test_single_positions_of_a_site_with_a_vector_for_each_head(subject):
    cached = subject.run(PROMPTS, [("head_out", 1)]).cache["head_out", 1][:, -1]
    np.testing.assert_allclose(subject.states(PROMPTS, "head_out", 1), cached, atol=1e-5)
    hooked = subject.run(PROMPTS, hooks={("head_out", 1): lambda x: x.at[:, -1].set(cached[::-1])})
    patched = subject.patched_logits(PROMPTS, cached[::-1], "head_out", 1)
    np.testing.assert_allclose(patched, hooked.number_logits, atol=1e-5)
    gradients = subject.gradients(PROMPTS, [1] * 5, [("head_out", 0, 1), ("attn_out", 0)])
    np.testing.assert_allclose(gradients["head_out", 0, 1], gradients["attn_out", 0], atol=1e-6)


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_a_heads_own_input_acts_as_the_residual_stream_would_on_that_head(subject, name):
    ids, vector = [subject.encode(PROMPTS[0])], np.linspace(-1, 1, 16, dtype=np.float32)

    def projected(key):
        hooks = {key: lambda x: x + vector} if key else {}
        return subject.model.run_with_cache(ids, [(name, 1)], hooks)[1][name, 1]

    own, plain, moved = map(projected, ((f"{name}_in", 1, 1), None, ("resid", 0)))
    np.testing.assert_allclose(own[..., :8], plain[..., :8], atol=1e-5)
    np.testing.assert_allclose(own[..., 8:], moved[..., 8:], atol=1e-5)
    assert np.abs(moved - plain).max() > 0.1


def test_heads_that_share_a_key_have_inputs_of_their_own(tmp_path):
    shared = tiny_subject(tmp_path, "olmo2")
    weights = {name: np.asarray(weight) for name, weight in shared.weights.items()}
    for name, weight in weights.items():
        if ".key" in name or ".value" in name:
            by_head = weight.reshape(*weight.shape[:-1], 2, 8).repeat(2, axis=-2)
            weights[name] = by_head.reshape(*weight.shape[:-1], 32)
    config = replace(shared.model.config, heads_per_key=1)
    separate = subject_with(config, weights, shared.tokenizer)
    ids = [shared.encode(PROMPTS[0])]
    hooks = {("key_in", 0, 1): lambda x: -x, ("value_in", 1, 2): lambda x: x + 1}
    (ours, cache), (theirs, _) = (
        each.model.run_with_cache(ids, ["head_out"], hooks) for each in (shared, separate)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert np.abs(ours - shared.model(ids)).max() > 0.01
    modules = shared.model.run_with_cache(ids, ["attn_out"], hooks)[1]
    np.testing.assert_allclose(cache["head_out"].sum(axis=-2), modules["attn_out"], atol=1e-5)

    assert shared.run(PROMPTS, ["key_in", "key"], {("query", 0): abs}).cache["key"].shape[-1] == 16
    with pytest.raises(InputError, match="share their keys"):
        shared.run(PROMPTS, ["key"], hooks)
    with pytest.raises(InputError, match=r"which groups of 2 share, must .* -2\.\.1; got 2"):
        shared.run(PROMPTS, [("key", 0, 2)])


def test_a_site_without_heads_refuses_one(subject):
    with pytest.raises(InputError, match="mlp_out has no attention heads"):
        subject.run(PROMPTS, hooks={("mlp_out", 0, 1): abs})


def test_attention_patterns_come_with_their_tokens(subject):
    found = jaxfourier.attention_patterns(subject, "Total $5$", ["a1", (0, 1)])
    assert (found.heads, "".join(found.tokens)) == (["a0.h1", "a1.h0", "a1.h1"], "Total $5$")
    whole = subject.run(["Total $5$"], "attn_pattern").cache["attn_pattern"]
    np.testing.assert_allclose(found.pattern, whole.reshape(4, *whole.shape[-2:])[1:], atol=1e-6)
    totals = found.to_frame().groupby(["head", "query"]).attention.sum()
    np.testing.assert_allclose(totals, 1, atol=1e-5)
    labels = jaxfourier.plot(found).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == list(map(repr, found.tokens))
    with pytest.raises(InputError, match="m0 is not an attention head"):
        jaxfourier.attention_patterns(subject, "Total", "m0")
