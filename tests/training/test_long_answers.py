"""Answers of several tokens: training against PyTorch, and whole runs against plain decoding."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier.report.html import page
from jaxfourier.training.parallel.sharding import ShardingSpec
from tests.conftest import built_once
from tests.support import digit_tokenizer, prepare, save_tiny, save_tiny_gpt2, write_study
from tests.training.test_sharding import seated
from tests.training.test_step import inputs, train

TASK = {"max_operand": 260, "templates": ["{a}-{b}="], "name": "subtraction", "digits": 3}


def plain_loss(model, arm, chosen):
    """Each problem alone, with every number written out by hand."""
    task, examples, losses = arm.settings.task, arm.loader.dataset.train, []
    ids, word = arm.base.tokenizer.number_ids, arm.base.tokenizer.encode_piece
    for a, b in examples.operands[chosen].tolist():
        if task.number_tokens == "fourier":
            read = model.transformer.wte(torch.tensor([ids[0], *word("-"), ids[0], *word("=")]))
            turns = torch.tensor([[a], [b]]).double() / torch.tensor([10, 100, 1000])
            waves = torch.zeros_like(read)
            waves[[0, 2], :6] = torch.view_as_real(torch.exp(2j * np.pi * turns)).flatten(1)
            state = model.transformer(inputs_embeds=(read + waves)[None]).last_hidden_state[0, -1]
            circle = torch.view_as_real(torch.exp(2j * np.pi * torch.arange(10).double() / 10))
            logits = state[:8].view(4, 2) @ circle.T
            wanted = [*(abs(a - b) // 10**place % 10 for place in range(3)), 5 * (a < b)]
        else:
            first, second, digits = (ids[[*map(int, str(n))]].tolist() for n in (a, b, abs(a - b)))
            wanted = [*word("-") * (a < b), *digits[::-1], *word("\n")]
            read = [*first, *word("-"), *second, *word("="), *wanted[:-1]]
            logits = model(torch.tensor([read])).logits[0, -len(wanted) :]
        losses.append(-logits.log_softmax(-1)[range(len(wanted)), wanted])
    return torch.cat(losses).mean()


@pytest.mark.parametrize(
    "notation",
    [{"number_tokens": 1, "reverse_answer": True}, {"number_tokens": "fourier"}],
    ids=str,
)
def test_packed_steps_equal_pytorchs(tmp_path, float64, notation):
    model = save_tiny_gpt2(tmp_path).double()
    settings = {"head": "vocabulary", "optimizer": "sgd", "schedule": "constant", "epochs": 1}
    arm = prepare(tmp_path, task=TASK | notation | {"examples": 50}, train=settings)
    optimizer, expected = torch.optim.SGD(model.parameters(), 1e-2, weight_decay=0.01), []
    for chosen in arm.loader.order(0, 0, arm.total_steps):
        optimizer.zero_grad()
        (loss := plain_loss(model, arm, chosen[chosen >= 0])).backward()
        optimizer.step()
        expected.append(loss.item())
    losses = train(arm, *inputs(arm, tmp_path, np.float64))[1]
    np.testing.assert_allclose(losses, expected, atol=1e-6)  # FoNE's constants are float32.


def test_a_divided_run_with_dropout_equals_the_whole(tiny_gpt2, tmp_path, float64):
    task = TASK | {"number_tokens": 1, "examples": 50}
    arm, losses = prepare(tiny_gpt2, task=task, train={"dropout": 0.2, "epochs": 1}), []
    for sharding in (ShardingSpec(), ShardingSpec(2)):
        ensemble, run = seated(arm, sharding, tmp_path)
        losses.append(ensemble.train({run: run.next_chunk(ensemble.layout)}).result()[run])
    np.testing.assert_allclose(*losses, atol=1e-10)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two arms that have half learned their task, so that right and wrong answers both occur."""

    def build(root):
        task = TASK | {"digits": 2, "examples": 1_500}
        arms = {
            "groups": {"task": {"number_tokens": 1, "reverse_answer": True}},
            "fone": {"task": {"number_tokens": "fourier"}, "seeds": [0, 1]},
        }
        model = {"weights": "random", "width": 32, "heads": 2, "context": 12, "init_std": 0.2}
        train = {"epochs": 30, "lr": 3e-3, "batch_size": 64, "eval_every_steps": 999}
        study = write_study(
            root / "s.toml", "builtin", task=task, model=model, train=train, arms=arms
        )
        with mock.patch.object(page, "_saved", return_value=""):  # Built, but not rendered.
            jaxfourier.sweep(study, root / "out")

    return built_once(tmp_path_factory, "long", build) / "out"


@pytest.mark.parametrize("arm", ["groups", "fone"])
def test_accuracy_is_the_exact_match_of_what_generate_writes(runs, arm, tmp_path):
    subject = jaxfourier.load(runs, arm, seed=0)
    [run] = (
        run for run in jaxfourier.status(runs)["runs"] if (run["arm"], run["seed"]) == (arm, 0)
    )
    prompts, answers = jaxfourier.examples(subject)
    given = np.array(subject.generate(prompts))
    right = given == answers.astype(str)
    assert 0.1 < right.mean() == pytest.approx(run["test_accuracy"]) and right.mean() < 1
    assert right[answers < -9].any()
    errors, places = jaxfourier.answer_errors(subject), jaxfourier.place_accuracy(subject)
    assert (errors.accuracy, places.accuracy) == (right.mean(),) * 2
    assert errors.loss == pytest.approx(run["test_loss"], rel=1e-4)
    pairs = np.array([re.findall(r"\d+", text) for text in prompts], int)
    borrows = pairs.min(axis=1) % 10 > pairs.max(axis=1) % 10
    assert places.by_carries.tolist() == [right[~borrows].mean(), right[borrows].mean()]
    assert jaxfourier.ask(subject, tmp_path / "answers.jsonl")["accuracy"] == right.mean()
    with pytest.raises(jaxfourier.InputError, match="writes numbers in its own way"):
        jaxfourier.export(runs, tmp_path / "exported", arm=arm, seed=0)


@pytest.mark.parametrize("arm", ["groups", "fone"])
def test_the_lens_at_a_place_reads_that_digit_after_the_right_ones(runs, arm):
    subject, hits = jaxfourier.load(runs, arm, seed=0), []
    prompts, answers = jaxfourier.examples(subject)
    if arm == "fone":
        logits = subject.run(prompts).logits.reshape(len(prompts), 3, 10)[:, 1]
        hits = logits.argmax(axis=1) == abs(answers) // 10
    else:
        long = [(text, n) for text, n in zip(prompts, answers, strict=True) if abs(n) > 9]
        forced = [f"{text}{'-' * int(n < 0)}{abs(n) % 10}" for text, n in long]
        hits = subject.number_logits(forced).argmax(axis=1) == [abs(n) // 10 for _, n in long]
    assert jaxfourier.logit_lens(subject, place=1).exact[-1] == pytest.approx(np.mean(hits))
    assert jaxfourier.operand_grid(subject, "neurons", place=1).shape == (10, 10, 128)
    with pytest.raises(jaxfourier.InputError, match="place"):
        jaxfourier.logit_lens(subject, place=3)


@pytest.mark.parametrize("arm", ["groups", "fone"])
def test_hooks_act_while_a_run_writes_its_number(runs, arm):
    subject = jaxfourier.load(runs, arm, seed=0)
    prompts = jaxfourier.examples(subject, limit=8)[0]
    plain = subject.generate(prompts)
    assert subject.generate(prompts, hooks={"embed": lambda x: x}) == plain
    same_length = ["40-12=", "13-77="]
    length = len(subject.encode(same_length[0]))
    swap = {"embed": lambda x: x.at[:, :length].set(x[::-1, :length])}
    exchanged = subject.generate(same_length, hooks=swap)
    assert exchanged == subject.generate(same_length)[::-1] and len(set(exchanged)) == 2


def test_a_later_seed_of_fone_is_analysed_as_if_it_were_alone(runs):
    alone = jaxfourier.logit_lens(jaxfourier.load(runs, "fone", seed=1)).exact
    in_report = json.loads((runs / "results/lens.json").read_text())["arms"][1]
    analysed = jaxfourier.analyze(runs, arm="fone", only=["lens"])["lens"]["arms"][0]
    for arm in (in_report, analysed):
        assert arm["seeds"][1]["exact"] == pytest.approx(alone)


def test_what_is_for_one_token_says_so(runs, caplog):
    jaxfourier.analyze(runs, arm="groups", only=["prompt"], prompt="40-12=", place=1)
    assert "--place does not apply to --prompt" in caplog.text


def test_the_report_has_the_analyses_that_apply(runs):
    names = {path.stem for path in (runs / "results").glob("*.json")}
    assert {"places", "digits", "lens", "spectra", "probes", "neurons", "ablation"} <= names
    assert {"helix", "answer-helix"} <= names and not {"plane", "steering"} & names
    for arm in json.loads((runs / "results/helix.json").read_text())["arms"]:
        assert arm["score"] == "log-probability of the whole answer" and arm["mean"]["full"][0] > 1
    fone = json.loads((runs / "results/spectra.json").read_text())["arms"][1]["pooled"]["peaks"]
    assert {peak["period"] for peak in fone if peak["over_baseline"]["mean"]} == {10}
    text = (runs / "report.html").read_text("utf-8")
    assert "Left out" not in text
    for caveat in ("as one place of its answer", "rank 0 removes nothing", "only ten values"):
        assert caveat in text
    spaced_outliers = re.search(r"Of the spaced tokens.*?</table>", text, re.DOTALL)[0]
    assert spaced_outliers.count("<td>–</td>") == 2


def test_longer_problems_than_it_learned_get_a_row_for_each_place(runs, tmp_path):
    task = {"name": "addition", "templates": ["{a}-{b}="], "digits": 3}
    found = jaxfourier.analyze(runs, tmp_path, arm="groups", task=task, only=["places"])["places"]
    assert found.to_frame().groupby("by").size().to_dict() == {
        "place": 4,
        "carries": 4,
        "length": 3,
    }


def test_a_digit_tokenizers_answers_are_pytorchs(tmp_path):
    tokenizer = digit_tokenizer()
    model = save_tiny(tmp_path, "llama", tokenizer)
    subject, task = jaxfourier.load(tmp_path), {"templates": ["{a}+{b}="], "max_operand": 20}
    prompts, answers = jaxfourier.examples(subject, task=task)
    digits, losses = [tokenizer.token_to_id(str(n)) for n in range(10)], []
    for text, answer in zip(prompts, answers, strict=True):
        ids, count = tokenizer.encode(f"{text}{answer}\n").ids, len(str(answer)) + 1
        logits = model(torch.tensor([ids[:-1]])).logits[0, -count:].detach()
        losses += (-logits.log_softmax(-1)[range(count), ids[-count:]]).tolist()
    found = jaxfourier.answer_errors(subject, task=task, head="vocabulary")
    assert found.loss == pytest.approx(np.mean(losses), rel=1e-4)
    np.testing.assert_array_equal(
        subject.number_embedding(), model.get_input_embeddings().weight[digits].detach()
    )
    assert jaxfourier.embeddings(tmp_path)["models"][0]["count"] == 10
