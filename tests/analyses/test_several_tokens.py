"""Gradients, patching, helices and steering for answers of several tokens.

The references run each whole sequence alone, in PyTorch or in the plain `Transformer`.
"""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxfourier
from jaxfourier import InputError, Subject, Transformer
from jaxfourier.analyses.causal import steering
from jaxfourier.analyses.causal.helix import PERIODS, helix_terms
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.table import Inputs, Request
from jaxfourier.inference import running
from jaxfourier.inference.subject import model_of
from tests.support import digit_tokenizer, save_tiny, task_data

WHOLE = "log-probability of the whole answer"
TASK = {"templates": ["{a}+{b}="], "min_operand": 10, "max_operand": 49, "suffix": ""}
ROWS = [
    {"prompt": "15+93=", "answer": 108, "corrupt_prompt": "72+93=", "corrupt_answer": 165},
    {"prompt": "31+4=", "answer": 35, "corrupt_prompt": "98+4=", "corrupt_answer": 102},
    {"prompt": "20+55=", "answer": 75, "corrupt_prompt": "41+55=", "corrupt_answer": ""},
]
TEXTS = [
    row | {"answer": f" is {row['answer']}", "corrupt_answer": " of the sum"} for row in ROWS[:2]
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model that splits digits, in PyTorch and here."""
    folder = tmp_path_factory.mktemp("digits")
    reference = save_tiny(folder, "llama", digit_tokenizer())
    return SimpleNamespace(reference=reference, subject=jaxfourier.load(folder))


def in_pytorch(llama, prompt, answer, place=None, edits=None):
    """The answer's log-probability. `edits` maps modules to functions of their outputs."""
    ids, wanted = llama.subject.encode(prompt), llama.subject.encode(str(answer))
    with ExitStack() as stack:
        for module, edit in (edits or {}).items():
            part = llama.reference.model.get_submodule(module)
            stack.enter_context(part.register_forward_hook(lambda _, __, x, edit=edit: edit(x)))
        logits = llama.reference(torch.tensor([ids + wanted[:-1]])).logits[0, len(ids) - 1 :]
    by_token = logits.log_softmax(-1)[range(len(wanted)), wanted]
    if place is None:
        return by_token.sum()
    return by_token[place if isinstance(answer, str) else -1 - place]


def patched_in_pytorch(llama, clean, corrupt, answer, module, positions, place=None):
    """How much the clean prompt's states at these positions raise the answer's log-probability."""
    kept = []

    def swap(output):
        output[0, positions] = kept[0][0, positions]

    with torch.no_grad():
        in_pytorch(llama, clean, answer, edits={module: kept.append})
        patched = in_pytorch(llama, corrupt, answer, place, {module: swap})
        return float(patched - in_pytorch(llama, corrupt, answer, place))


def pairs_of(subject, **request):
    """The clean and the corrupt prompts that the analyses choose, as text."""
    pairs = Inputs(model_of(subject), Request([], PromptRequest(**request))).counterfactuals
    return [
        (subject.decode(clean), subject.decode(corrupt))
        for clean, corrupt in zip(pairs.clean, pairs.corrupt, strict=True)
    ]


def operands(prompt):
    return list(map(int, re.findall(r"\d+", prompt)))


@pytest.mark.parametrize(
    ("answers", "options"),
    [
        ([108, 7, -35], {}),
        ([108, 17, -35], {"place": 1}),
        ([" is 10", " of", " the sum of"], {}),
        ([1, 7, 3], {"score": "log_probability"}),
    ],
    ids=str,
)
def test_gradients_are_those_of_the_log_probability(llama, answers, options, monkeypatch):
    if "place" in options:  # Two batches, of which one has fewer answer tokens to read.
        monkeypatch.setattr(running, "_GRADIENT_BATCH_TOKENS", 6)
    prompts = ["15+93=", "3+4=", "5-40="]
    found = llama.subject.gradients(prompts, answers, ["mlp_out", ("attn_pattern", 0)], **options)
    assert found["attn_pattern", 0].shape == (3, 4, 6, 6)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        outputs = []
        edits = {f"layers.{layer}.mlp": outputs.append for layer in range(2)}
        score = in_pytorch(llama, prompt, answer, options.get("place"), edits)
        expected = torch.cat(torch.autograd.grad(score, outputs))[:, : len(prompt)]
        padding, own = np.split(found["mlp_out"][:, row], [-len(prompt)], axis=1)
        np.testing.assert_allclose(own, expected, atol=1e-5)
        assert not padding.any()


@pytest.mark.parametrize(
    ("answer", "options", "message"),
    [
        (108, {"score": "logit"}, "the answer 108 has several"),
        (108, {"score": "loss"}, "no score 'loss'"),
        (8, {"place": 1}, "8 has no token to score at place 1"),
        (108, {"place": -1}, "place must be"),
        (1.5, {}, "a whole number or a text; got 1.5"),
        ("", {}, "has no tokens"),
        (10**70, {}, "take 72 tokens, and the model's context has 64"),
    ],
)
def test_an_answer_that_has_no_gradient_is_named(llama, answer, options, message):
    with pytest.raises(InputError, match=message):
        llama.subject.gradients(["5="], [answer], "neurons", **options)


@pytest.mark.parametrize(("rows", "place"), [(ROWS, None), (ROWS, 1), (TEXTS, 2)])
def test_the_patching_map_matches_pytorch(llama, rows, place):
    found = jaxfourier.patching(llama.subject, problems=rows, place=place)
    assert found.score == (WHOLE if place is None else f"log-probability at place {place}")
    assert found.tokens in (list("15+93="), list("20+55="))

    def rises(row, answer):
        clean, corrupt = row["prompt"], row["corrupt_prompt"]
        return np.array([
            patched_in_pytorch(llama, clean, corrupt, answer, "layers.0.mlp", position, place)
            if position >= 0
            else 0
            for position in range(len(clean) - 6, len(clean))
        ])  # fmt: skip

    clean = [rises(row, row["answer"]) for row in rows]
    corrupt = [rises(row, row["corrupt_answer"]) for row in rows[:2]]
    np.testing.assert_allclose(found.rise[1, 0], np.mean(clean, axis=0), atol=1e-5)
    difference = np.mean(clean[:2], axis=0) - np.mean(corrupt, axis=0)
    np.testing.assert_allclose(found.difference[1, 0], difference, atol=1e-5)


def test_few_shot_examples_come_before_the_prompt_and_its_answer(llama):
    found = jaxfourier.patching(llama.subject, problems=ROWS[1::-1], shots=1)
    clean, corrupt = (in_pytorch(llama, f"31+4=35\n{a}+93=", 108).item() for a in (15, 72))
    assert found.whole_rise == pytest.approx(clean - corrupt, abs=1e-5)


@pytest.mark.parametrize("place", [None, 1])
def test_the_helices_patch_the_whole_operand_and_the_prompts_end(llama, place):
    asked = {"task": TASK, "limit": 8, "place": place}
    pairs = pairs_of(llama.subject, **asked)
    for clean, corrupt in pairs:
        answers = [sum(operands(prompt)) // 10 ** (place or 0) for prompt in (clean, corrupt)]
        assert clean[2:] == corrupt[2:] and answers[0] != answers[1]
    for analysis, positions in ((jaxfourier.helix, [0, 1]), (jaxfourier.answer_helix, [5])):
        found = analysis(llama.subject, **asked)
        expected = [
            patched_in_pytorch(llama, *pair, sum(operands(pair[0])), "layers.0", positions, place)
            for pair in pairs
        ]
        assert found.full[1] == pytest.approx(np.mean(expected), abs=1e-5)
        assert found.pairs == len(pairs) and abs(found.full[1]) > 1e-3


def test_each_token_of_an_operand_has_a_helix_in_the_number_so_far(llama):
    """In the problems' own columns, with operands of two lengths, and no column of partners."""
    firsts = [*range(10, 100, 7), *range(100, 1000, 83)]
    rows = [{"prompt": f"{a}+1=", "answer": a + 1, "a": a} for a in firsts]
    pairs = Inputs(
        model_of(llama.subject), Request([], PromptRequest(problems=rows))
    ).counterfactuals
    assert len(pairs) == len(rows)
    for index, token in enumerate(pairs.operand):
        has_token = token.positions >= 0
        texts = [str(answer - 1) for answer in pairs.answers[has_token]]
        assert len(texts) == sum(a >= 10**index for a in firsts)
        assert token.values[token.rows][has_token].tolist() == [int(a) // 10**index for a in texts]
        assert token.positions[has_token].tolist() == [len(a) - 1 - index for a in texts]
    helix = jaxfourier.helix(llama.subject, problems=rows)
    assert helix.full[0] == pytest.approx(pairs.whole_effect().rise, abs=1e-5)


def test_the_helix_of_a_long_number_keeps_its_last_digits():
    short = np.arange(200)
    long = helix_terms(short.astype(object) + 10**29, PERIODS)
    np.testing.assert_allclose(long[:, :-1], helix_terms(short, PERIODS)[:, :-1], atol=1e-9)


@pytest.mark.parametrize("place", [None, 1])
def test_a_perfect_turn_is_scored_like_the_prompt_with_another_digit(llama, place, monkeypatch):
    subject, asked = llama.subject, {"task": TASK, "limit": 8, "place": place}
    digits = subject.number_embedding()

    def other_digits(_, states, shifts, __):
        nearest = np.linalg.norm(states[:, None] - digits, axis=-1).argmin(axis=1)
        return digits[(nearest + shifts) % 10]

    monkeypatch.setattr(steering.PhasePlanes, "turned", other_digits)
    found = jaxfourier.steering(subject, **asked)
    prompts, unit = [clean for clean, _ in pairs_of(subject, **asked)], 10 ** (place or 0)
    scores, hits = [], []
    for prompt, shift in zip(prompts, np.resize(steering.SHIFTS, len(prompts)), strict=True):
        a, b = operands(prompt)
        new = a + ((a // unit + int(shift)) % 10 - a // unit % 10) * unit
        both = prompt, f"{new:02}+{b}="
        if 10 <= new + b < 100:
            scores.append([in_pytorch(llama, text, new + b, place).item() for text in both])
        earlier = "" if place else str(a + b)[0]
        before, after = subject.number_logits([text + earlier for text in both]).argmax(axis=1)
        hits.append((after - before) % 10 == shift)
    ours = found.unsteered[0, 0, 0], found.log_probability[0, 0, 0]
    np.testing.assert_allclose(ours, np.mean(scores, axis=0), atol=1e-5)
    assert found.predicted[0, 0, 0] == np.mean(hits)
    assert {"log_probability", "unsteered"} <= set(found.to_frame())
    assert "robability" in jaxfourier.plot(found).axes[2].get_ylabel()


@pytest.mark.parametrize(
    ("notation", "place"),
    [({"number_tokens": 2, "reverse_answer": True}, None), ({"number_tokens": "fourier"}, 1)],
    ids=str,
)
def test_a_trained_notation_is_scored_as_in_its_training(notation, place):
    task = {"templates": ["{b}+{a}="], "digits": 4, "examples": 2_000} | notation
    data = task_data(task, layers=1)
    model = Transformer(data.config, rngs=nnx.Rngs(0), init_std=0.3)
    subject = Subject.from_model(model, data.tokenizer, task=data.task)

    def by_place(prompt, answer):
        ids = subject.encode(prompt)
        if notation["number_tokens"] == "fourier":
            logits = subject.logits([ids])[0, -1].reshape(5, 10)
            wanted = [answer // 10**place % 10 for place in range(5)]
        else:
            tokens, written = data.tokenizer.answer_ids, subject.encode(str(answer))[::-1]
            logits = subject.logits([ids + written])[0, len(ids) - 1 :][:, tokens]
            wanted = [tokens.tolist().index(token) for token in written + subject.encode("\n")]
        return np.array(jax.nn.log_softmax(logits))[range(len(wanted)), wanted]

    rises = []
    for clean, corrupt in pairs_of(subject, limit=12, place=place):
        assert clean.split("+")[1] == corrupt.split("+")[1]
        change = np.subtract(*(by_place(text, sum(operands(clean))) for text in (clean, corrupt)))
        rises.append(change.sum() if place is None else change[place])
    found = jaxfourier.analyze(subject, only="helix,steering", limit=12, place=place)
    assert found["helix"]["arms"][0]["mean"]["full"][0] == pytest.approx(np.mean(rises), abs=1e-4)
    for result in found.values():
        assert set(result.to_frame()["score"]) == {"log-probability at place 1" if place else WHOLE}

    def log_probability(nudge):
        hooks = {"embed": lambda x: x.at[:, : nudge.shape[1]].add(nudge)}
        if notation["number_tokens"] == "fourier":
            ids, features = data.tokens[:1], data.features[:1]
            logits = model.run_with_cache(ids, hooks=hooks, features=features)[0][0, -1]
            logits, wanted = logits.reshape(5, 10), data.targets[0]
        else:
            tokens, ids = data.tokenizer.answer_ids, subject.encode(f"{prompt}4601")
            logits = model.run_with_cache([ids], hooks=hooks)[0][0, -3:][:, tokens]
            wanted = np.array([46, 1, len(tokens) - 1])
        return jax.nn.log_softmax(logits)[np.arange(len(wanted)), wanted].sum()

    prompt, answer = data.prompts[0], data.answers[0] if place else 146
    gradient = subject.gradients([prompt], [answer], "embed")["embed"]
    expected = jax.jit(jax.grad(log_probability))(0 * gradient)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_what_has_no_meaning_is_refused_with_its_cause(llama):
    for analysis, options, message in [
        ("patching", {"problems": [ROWS[0] | {"corrupt_answer": "many"}]}, "not a whole number"),
        ("patching", {"problems": [TEXTS[0] | {"corrupt_answer": " of" * 60}]}, "context has 64"),
        ("answer_helix", {"problems": TEXTS}, "needs answers that are whole numbers"),
        ("helix", {"task": TASK | {"templates": ["{a}{b}="]}}, "apart from other digits"),
        ("steering", {"task": TASK | {"max_operand": 99}, "place": 2}, "no prompt has a counter"),
    ]:
        with pytest.raises(InputError, match=message):
            getattr(jaxfourier, analysis)(llama.subject, **options)
