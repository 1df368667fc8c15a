import hashlib
import json
import re

import numpy as np
import pytest
import tomli_w

import jaxfourier
from jaxfourier import InputError
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import preset_names, read_study, study_to_resume
from jaxfourier.runs.differences import differences, way_out
from tests.support import task_splits


def splits(order, **task):
    found = task_splits({"order": order, "max_operand": 30} | task)
    for data in found:
        assert data.answers.tolist() == data.operands.sum(axis=1).tolist()
        asked = [list(map(int, re.findall(r"\d+", prompt))) for prompt in data.prompts]
        assert asked == data.operands.tolist()
    return [list(map(tuple, data.operands.tolist())) for data in found]


@pytest.mark.parametrize("split", [{}, {"by": "operands"}, {"train_fraction": 0.5}], ids=str)
def test_a_pair_and_its_mirror_image_keep_the_split_of_the_ascending_task(split):
    orders = (splits(order, split=split) for order in ("ascending", "either", "both"))
    for ascending, either, both in zip(*orders, strict=True):
        assert [tuple(sorted(pair)) for pair in either] == ascending
        assert sorted(both) == sorted({*ascending, *(pair[::-1] for pair in ascending)})
        # Also among the first, which are what `limit` takes.
        assert all(5 < sum(a > b for a, b in pairs[:30]) < 25 for pairs in (either, both))


@pytest.mark.parametrize(
    ("preset", "task"),
    [
        ("grokking", {"modulus": 7}),
        ("smoke", jaxfourier.custom_task(max, "{a} {b}", max_operand=9)),
    ],
)
def test_an_order_is_refused_where_every_ordered_pair_is_asked(preset, task):
    assert jaxfourier.dataset(preset, overrides={"task": task}).task.order is None
    with pytest.raises(InputError, match="order does not apply"):
        jaxfourier.dataset(preset, overrides={"task": task | {"order": "ascending"}})


def test_swapped_accuracy_is_that_of_the_swapped_prompts(smoke):
    subject = jaxfourier.load(smoke)
    asked = {"task": {"order": "ascending"}, "split": "validation"}
    prompts, answers = jaxfourier.examples(subject, **asked)
    swapped = ["Calculate {3} + {1}.".format(*prompt[:-1].split()) for prompt in prompts]
    own, other = (
        np.mean(subject.number_logits(it).argmax(1) == answers) for it in (prompts, swapped)
    )
    assert own != other
    [arm] = jaxfourier.analyze(subject, only=["lens"], **asked)["lens"]["arms"]
    assert arm["scores"]["accuracy"]["mean"] == pytest.approx(own)
    assert arm["scores"]["swapped_accuracy"]["mean"] == pytest.approx(other)

    asked["task"]["order"] = "both"
    [arm] = jaxfourier.analyze(subject, only=["helix"], **asked)["helix"]["arms"]
    assert arm["scores"]["swapped_accuracy"]["mean"] is None


def test_a_report_says_first_what_its_models_cannot_do(finished):
    opening = (finished[1] / "report.html").read_text("utf-8").partition("<h2>")[0]
    assert "scratch cannot do the task" in opening and "With the operands swapped" in opening


def test_an_unknown_order_is_refused():
    with pytest.raises(InputError, match="'ascending', 'either' or 'both'"):
        jaxfourier.plan("smoke", overrides={"task.order": "random"})


@pytest.mark.parametrize(
    ("table", "order"),
    [
        ({}, "either"),
        ({"task": {"name": "subtraction"}}, "ascending"),
        ({"task": {"name": "subtraction", "number_tokens": 1}}, "either"),
        ({"format": 1}, "ascending"),
        ({"format": 1, "task": {"order": "both"}}, "both"),
        ({"format": 1, "task": {"digits": 3}}, "either"),
    ],
    ids=str,
)
def test_the_default_order(table, order):
    assert parse_study(table).arms["main"].task.order == order


def test_only_desk_and_smoke_and_long_sums_have_both_orders_among_the_presets():
    arms = ((name, arm) for name in preset_names() for arm in read_study(name).arms.values())
    with_both = {name for name, arm in arms if arm.task.order == "either"}
    assert with_both == {"desk", "desk-modern", "desk-modern-tuning", "smoke", "long-addition"}


def test_an_older_folder_refuses_a_file_without_an_order_and_takes_its_preset(tmp_path):
    assert 'order = "ascending"' in way_out(tmp_path, parse_study({"format": 1}), parse_study({}))
    held = read_study("desk", {"task.order": "ascending"})
    resumed = study_to_resume("desk", None, lambda study: bool(differences(tmp_path, held, study)))
    assert resumed == held


def test_a_model_without_a_task_gets_the_questions_that_answers_files_hold(server, tmp_path):
    jaxfourier.ask("model", out := tmp_path / "answers.jsonl", limit=30, endpoint=server.url)
    lines = list(map(json.loads, out.read_text().splitlines()))
    digest = hashlib.sha256(b'{"suffix":" Answer: "}').hexdigest()[:12]
    assert [line["questions"] for line in lines] == [digest] * 30
    assert all(line["a"] <= line["b"] for line in lines)


@pytest.mark.parametrize(("task", "ending"), [({}, "= Answer: "), ({"suffix": ""}, "=")])
def test_an_empty_suffix_that_is_given_stands_with_shots(server, tmp_path, task, ending):
    task, study = task | {"templates": ["{a}+{b}="]}, tmp_path / "study.toml"
    study.write_text(tomli_w.dumps({"task": task}))
    for number, choice in enumerate((study, task)):
        out = tmp_path / f"{number}.jsonl"
        jaxfourier.ask("model", out, task=choice, limit=1, shots=2, endpoint=server.url)
        questions = server.requests[number].body["messages"][::2]
        assert [turn["content"].endswith(ending) for turn in questions] == [True] * 3
