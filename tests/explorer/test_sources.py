"""What `explore` takes, selects and refuses. These tests read the data inside the page."""

import base64
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.inference import running
from jaxfourier.inference.subject import model_of
from jaxfourier.studies.exploring import exploration, limits, planes, units
from tests.support import digit_tokenizer, invoke, save_tiny, snapshot


def models_in(html):
    def decode(value):
        if "float32" not in value:
            return value
        return np.frombuffer(base64.b64decode(value["float32"]), "<f4").reshape(value["shape"])

    texts = re.findall(r'<script id="model-\d+" type="application/json">(.*?)</script>', html)
    return [json.loads(text, object_hook=decode) for text in texts]


@pytest.fixture
def analysed(monkeypatch):
    """The name and the step of each model that is analysed anew."""
    calls, analyse_model = [], exploration.analyse_model

    def record(model, request):
        calls.append((model.name, model.training.step))
        return analyse_model(model, request)

    monkeypatch.setattr(exploration, "analyse_model", record)
    return calls


def test_the_command_reuses_the_report_and_states_its_selection(
    finished, tmp_path, monkeypatch, analysed
):
    folder = shutil.copytree(finished[1], tmp_path / "out")
    before = snapshot(folder)
    monkeypatch.setattr(limits, "MAX_MODELS", 3)
    document = json.loads(invoke("explore", folder, "--json").stdout)
    page = folder / "explorer.html"
    assert document["page"] == str(page)
    assert document["models"] == ["tuned/seed-0", "tuned/seed-1", "scratch/seed-0"]
    assert "shows 3 of 4 models. It leaves out scratch/seed-1." in document["notes"][0]
    assert document["notes"][0] in page.read_text("utf-8")
    assert analysed == [(name, 0) for name in document["models"]]
    assert {path for path, file in snapshot(folder).items() if before.get(path) != file} == {page}

    # Other options need other analyses. The new page replaces the old, and stops when it is full.
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 1)
    explorer = jaxfourier.explore(folder, page, arm="tuned", unembedding="folded")
    assert analysed[3:] == [("tuned/seed-0", 0), ("tuned/seed-0", 10)]
    assert "shows 1 of 2 models" in explorer.notes[0]
    assert page.read_text("utf-8") == explorer.html


def test_a_large_model_gets_a_stated_selection(tiny_gpt2, monkeypatch):
    monkeypatch.setattr(planes, "map_side", lambda _: 6)
    monkeypatch.setattr(units, "MAX_HEADS", 3)
    subject = jaxfourier.load(tiny_gpt2)
    task = {"templates": ["Add {b} and {a}"], "min_operand": 3, "max_operand": 35, "order": "both"}
    options = {"task": task | {"suffix": ""}, "shots": 1, "limit": 32}
    [model] = models_in(jaxfourier.explore(subject, **options).html)
    spectra = jaxfourier.head_spectra(subject, **options)
    order = np.argsort(-(spectra.variance * spectra.explained).sum(axis=-1), axis=None)
    assert [2 * head["layer"] + head["head"] for head in model["heads"]] == order[:3].tolist()
    assert "shows 3 of 4 attention heads" in model["notes"]["heads"]
    corner, spaced = model["maps"]
    assert corner["axes"] == {"kind": "every", "first": 3, "step": 1, "side": 6}
    assert spaced["axes"] == {"kind": "spaced", "first": 10, "step": 10, "side": 3}

    # The operand a is the last token, and a few-shot example comes before the prompt.
    example = model["examples"][0]
    shot = [subject.encode(token)[0] for token in example["tokens"][:-4]]
    key = "attn_pattern", model["heads"][0]["layer"], model["heads"][0]["head"]
    prompts = example["prompt"], "Add 30 and 10", "Add 20 and 20"
    ids = np.array([shot + subject.encode(prompt) for prompt in prompts])
    patterns = running.run(model_of(subject), ids, [key], {}).cache[key]
    assert len(shot) > 4
    np.testing.assert_allclose(model["patterns"][0][0], patterns[0], atol=1e-5)
    for pattern, cell in zip(patterns[1:, -1], [(0, 2), (1, 1)], strict=True):
        shown = spaced["attention_to_a"][0][cell], spaced["attention_to_b"][0][cell]
        np.testing.assert_allclose(shown, pattern[[-1, -3]], atol=1e-5)


def test_own_problems_whose_answers_have_no_order(tiny_gpt2):
    pairs = [(a, b) for a in range(2, 6) for b in range(2, 5)]
    rows = [
        {"prompt": f"Add {a} and {b}", "answer": " is" if a > b else " of", "a": a, "b": b}
        for a, b in pairs
    ]
    [model] = models_in(jaxfourier.explore(tiny_gpt2, problems=pd.DataFrame(rows)).html)
    assert (model["waves"], model["checkpoint"]["spectra"], model["neurons"]) == (None, [], [])
    assert "--class" in model["notes"]["spectra"] and "too few" in model["notes"]["neurons"]
    [maps] = model["maps"]
    assert (np.argwhere(np.isfinite(maps["attention_to_a"][0])) + 2).tolist() == [*map(list, pairs)]


def test_operands_of_several_tokens_are_found(tmp_path):
    save_tiny(tmp_path, "gpt2", digit_tokenizer())
    model = model_of(jaxfourier.load(tmp_path))
    rows = [("1+123+12=", 12, 123), ("77+77=", 77, 77), ("5+x=", 5, 6), ("4+30=", 30, 4)]
    table = pd.DataFrame(rows, columns=["prompt", "a", "b"]).assign(answer=1)
    examples = PromptRequest(problems=table).build(model).examples
    marks = planes.operand_tokens(model, examples)
    found = {
        a: [np.flatnonzero(mark).tolist() for mark in both]
        for a, both in zip(examples.operands[:, 0], marks, strict=True)
    }
    # In the other prompts b comes first, so it does where a equals b.
    assert found == {12: [[6, 7], [2, 3, 4]], 77: [[3, 4], [0, 1]], 5: [[], []], 30: [[2, 3], [0]]}


def test_steps_are_chosen_evenly():
    assert limits.evenly_spaced(range(0, 101, 10), 3) == [0, 50, 100]
    assert limits.evenly_spaced([0, 7], 3) == [0, 7]


@pytest.mark.parametrize(
    ("name", "message"),
    [("report.html", "is not an explorer"), ("notes.txt", "one HTML file"), ("", "one HTML file")],
)
def test_no_other_file_is_overwritten(tmp_path, name, message):
    for file in ("report.html", "notes.txt"):
        (tmp_path / file).write_text("<!doctype html>\nMine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):  # Before the source is even looked for.
        jaxfourier.explore(tmp_path / "missing/model", tmp_path / name)
    assert snapshot(tmp_path) == before


def test_bad_requests_are_refused(smoke, grokked, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="13 prompts; the limit is 12"):
        jaxfourier.explore(smoke, prompt=["Calculate 1 + 2."] * 13)
    with pytest.raises(InputError, match="context"):
        jaxfourier.explore(smoke, prompt="1 + " * 20)
    monkeypatch.chdir(tmp_path)
    result = invoke("explore", grokked / "groks/seed-0")
    assert result.exit_code == 2 and "jaxfourier circuit" in result.stderr
    assert list(tmp_path.iterdir()) == []
