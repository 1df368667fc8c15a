"""Attribution, patching and ablation by attention head, against hooks on whole prompts."""

import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier import InputError
from tests.heads_and_edges.reference import FAMILIES, PAIRS, ROWS, Plain, tiny_subject
from tests.support import NUMBER_IDS, save_tiny_gpt2

TASK = {"max_operand": 12, "templates": ["Total of {a} and {b}.", "What is {a} + {b}?"]}


@pytest.fixture(scope="module")
def subject(tiny_gpt2):
    return jaxfourier.load(tiny_gpt2)


@pytest.fixture(scope="module")
def plain(subject):
    return Plain(subject)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_direct_contributions_add_up_to_the_logit(tmp_path, family):
    subject = tiny_subject(tmp_path, family)
    found = jaxfourier.logit_attribution(subject, problems=PAIRS)
    ids, answers = [subject.encode(row[0]) for row in ROWS], [NUMBER_IDS[row[1]] for row in ROWS]
    logits = subject.number_logits([row[0] for row in ROWS])[range(5), [row[1] for row in ROWS]]
    assert found.to_frame().contribution.sum() == pytest.approx(logits.mean(), abs=1e-5)
    assert found.logit == pytest.approx(logits.mean(), abs=1e-5)
    if family != "gpt2":
        return
    weights, cache = (
        subject.weights,
        Plain(subject).run(Plain(subject).clean, ["head_out", "resid"])[1],
    )
    heads, final = cache["head_out"][:, :, -1], cache["resid"][-1, :, -1, None]
    normed = (heads - heads.mean(-1, keepdims=True)) / np.sqrt(final.var(-1, keepdims=True) + 1e-5)
    readers = weights["embedding"][np.array(answers)] * weights["final_norm.gain"]
    expected = np.einsum("lphw,pw->lh", normed, readers) / len(ids)
    np.testing.assert_allclose(found.heads, expected, atol=1e-5)
    difference = jaxfourier.logit_attribution(subject, problems=PAIRS, metric="logit_difference")
    total = difference.to_frame().contribution.sum()
    assert total == pytest.approx(Plain(subject).run(Plain(subject).clean)[0], abs=1e-5)
    np.testing.assert_array_equal(jaxfourier.plot(found).axes[0].images[0].get_array(), found.heads)


def test_head_patching_matches_pytorch(tmp_path, subject):
    model = save_tiny_gpt2(tmp_path)

    @torch.no_grad()
    def run(text, layer, edit):
        handle = model.transformer.h[layer].attn.c_proj.register_forward_pre_hook(
            lambda _, inputs: edit(inputs[0])
        )
        logits = model(torch.tensor([subject.encode(text)])).logits[0, -1, NUMBER_IDS]
        handle.remove()
        return logits

    effect = np.zeros((2, 2))
    for (clean, right, corrupt, wrong), (layer, head) in [
        (row, index) for row in ROWS for index in np.ndindex(2, 2)
    ]:
        kept, is_head = [], torch.arange(16) // 8 == head
        run(clean, layer, kept.append)
        patched = run(corrupt, layer, lambda x, kept=kept, mask=is_head: kept[0].where(mask, x))
        change = patched - run(corrupt, layer, torch.clone)
        effect[layer, head] += (change[right] - change[wrong]) / len(ROWS)
    found = jaxfourier.head_patching(subject, problems=PAIRS)
    np.testing.assert_allclose(found.effect, effect, atol=1e-5)
    np.testing.assert_allclose(found.share, effect / (found.clean - found.corrupt), atol=1e-4)
    assert list(found.to_frame()) == ["layer", "head", "effect", "share"]
    np.testing.assert_array_equal(
        jaxfourier.plot(found).axes[0].images[0].get_array(), found.effect
    )


@pytest.mark.parametrize(
    ("site", "direction"), [("key", "denoise"), ("query", "noise"), ("mlp", "noise")]
)
def test_patching_by_position_in_either_direction(subject, plain, site, direction):
    found = jaxfourier.head_patching(
        subject, problems=PAIRS, site=site, direction=direction, by_position=True
    )
    base, source = (plain.clean, plain.corrupt)[:: 1 if direction == "noise" else -1]
    assert found.tokens in ([" 3", " and", " 4", "?"], [" 1", " and", " 2", "."])
    table = found.to_frame()
    for row in table.itertuples():
        key = (site, row.layer) if site == "mlp" else (site, row.layer, row.head)
        value = plain.run(source, [key])[1][key][:, row.position]
        hooks = {key: lambda x, at=row.position, value=value: x.at[:, at].set(value)}
        expected = plain.run(base, hooks=hooks)[0] - plain.run(base)[0]
        assert row.effect == pytest.approx(expected, abs=1e-5)
    assert table.effect.abs().max() > 1e-3
    labels = jaxfourier.plot(found).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == list(map(repr, found.tokens))


@pytest.mark.parametrize("to", ["zero", "mean", "resample"])
def test_ablation(subject, plain, to):
    found = jaxfourier.head_ablation(subject, to, problems=PAIRS, metric="logit_difference")
    is_token = (plain.clean >= 0)[..., None]
    for layer, head in np.ndindex(2, 2):
        key = "heads", layer, head
        unchanged, cache = plain.run(plain.clean, [key])
        value = {
            "zero": 0,
            "mean": (cache[key] * is_token).sum(axis=0) / is_token.sum(axis=0),
            "resample": plain.run(plain.corrupt, [key])[1][key],
        }[to]
        ablated = plain.run(plain.clean, hooks={key: lambda x, value=value: 0 * x + value})[0]
        assert found.effect[layer, head] == pytest.approx(ablated - unchanged, abs=1e-5)


def test_a_tasks_partners_differ_in_the_chosen_operand(subject):
    options = {"task": TASK, "split": "train", "limit": 8, "site": "resid", "by_position": True}
    first, second = (jaxfourier.head_patching(subject, operand=name, **options) for name in "ab")
    assert (len(first.tokens), len(second.tokens)) == (4, 2)
    # After the last layer, the last position's state is all that the logits read.
    np.testing.assert_allclose(first.share[-1], [0, 0, 0, 1], atol=1e-4)


def test_few_shot_examples_come_before_each_prompt(subject):
    options = {"task": TASK | {"templates": ["{a} + {b}"], "suffix": ""}, "shots": 2, "limit": 6}
    found = jaxfourier.head_ablation(subject, "zero", site="attn_out", **options)
    assert -found.clean == pytest.approx(
        jaxfourier.answer_errors(subject, **options).loss, abs=1e-5
    )
    assert len(jaxfourier.plot(found).axes[0].patches) == 2


def test_answers_of_several_tokens(subject):
    rows = [
        row | {"answer": text}
        for row, text in zip(PAIRS, ["ab", "c", "xyz", "a b", "zz"], strict=True)
    ]
    rows = [row | {"corrupt_answer": "q"} for row in rows]

    def log_probabilities(row, prompt, hooks=None):
        answer = subject.encode(row["answer"])
        ids = [subject.encode(prompt) + answer[:-1]]
        logits, cache = subject.model.run_with_cache(ids, [("heads", 0, 1)], hooks)
        chosen = torch.tensor(np.array(logits[0, -len(answer) :])).log_softmax(-1)
        return chosen[range(len(answer)), answer].numpy(), cache["heads", 0, 1]

    changes = []
    for row in rows:
        clean = log_probabilities(row, row["prompt"])[1]
        hooks = {("heads", 0, 1): lambda _, clean=clean: clean}
        patched, unpatched = (
            log_probabilities(row, row["corrupt_prompt"], h)[0] for h in (hooks, None)
        )
        changes.append(patched - unpatched)
    whole = jaxfourier.head_patching(subject, problems=rows)
    assert whole.effect[0, 1] == pytest.approx(np.mean(list(map(sum, changes))), abs=1e-5)
    second = jaxfourier.head_patching(subject, problems=rows, place=1)
    assert second.prompts == 4
    assert second.effect[0, 1] == pytest.approx(
        np.mean([c[1] for c in changes if len(c) > 1]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("senders", "receivers", "sent", "received"),
    [
        ((0, 1), ["a1.h0.v", "m1"], [("head_out", 0, 1)], [("value_in", 1, 0), ("mlp_in", 1)]),
        (["m0", "a0.h0"], "logits", [("mlp_out", 0), ("head_out", 0, 0)], [("resid", 1)]),
        ("embed", "a1.h1", ["embed"], [(f"{name}_in", 1, 1) for name in ("query", "key", "value")]),
    ],
)
def test_path_patching_follows_its_definition(subject, plain, senders, receivers, sent, received):
    def replacing(cache):
        return {key: lambda _, value=value: value for key, value in cache.items()}

    unpatched, held = plain.run(plain.clean, [("head_out", 0), ("head_out", 1)])
    corrupt = plain.run(plain.corrupt, sent)[1]

    def effect(keys):
        hooks = replacing(held) | replacing({key: corrupt[key] for key in keys})
        inputs = plain.run(plain.clean, received, hooks)[1]
        return plain.run(plain.clean, hooks=replacing(inputs))[0] - unpatched

    found = jaxfourier.path_patching(subject, senders, receivers, problems=PAIRS)
    assert found.effect == pytest.approx(effect(sent), abs=1e-5) and abs(found.effect) > 1e-4
    np.testing.assert_allclose(found.by_sender, [effect([key]) for key in sent[::-1]], atol=1e-5)
    assert found.to_frame().share.iloc[-1] == pytest.approx(found.share)
    assert len(jaxfourier.plot(found).axes[0].patches) == len(sent)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, **k: jaxfourier.path_patching(s, "a1", "a0.h0.q", **k), "must come before"),
        (lambda s, **k: jaxfourier.path_patching(s, "a2.h0", "logits", **k), r"layers 0\.\.1"),
        (lambda s, **k: jaxfourier.path_patching(s, "m0", [], **k), "at least one receiver"),
        (lambda s, **k: jaxfourier.head_patching(s, direction="back", **k), "denoise, noise"),
        (lambda s, **k: jaxfourier.head_patching(s, site="neurons", **k), "no site to patch"),
        (lambda s, **k: jaxfourier.head_patching(s, place=1, **k), "at place 1"),
        (lambda s, **k: jaxfourier.head_ablation(s, "zero", operand="b", **k), "resample"),
        (lambda s, **k: jaxfourier.logit_attribution(s, metric=abs, **k), "logit_difference"),
    ],
)
def test_bad_input_is_named(subject, call, message):
    with pytest.raises(InputError, match=message):
        call(subject, problems=PAIRS)
