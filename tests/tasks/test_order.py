import numpy as np
import pytest
import tomli_w

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.config.settings import TaskSettings
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import preset_names, read_study, study_to_resume
from jaxfourier.runs.differences import differences, way_out
from jaxfourier.tasks.dataset import draw_problems, prompt_text


def splits(order, **task):
    settings = TaskSettings.model_validate({"order": order, "max_operand": 30} | task)
    problems = draw_problems(settings, None)
    assert problems.answers.tolist() == problems.operands.sum(axis=1).tolist()
    worded = zip(problems.templates.tolist(), problems.operands.tolist(), strict=True)
    assert problems.texts(slice(None)) == [
        prompt_text(settings, form, *pair) for form, pair in worded
    ]
    return [list(map(tuple, problems.operands[rows].tolist())) for rows in problems.splits.values()]


@pytest.mark.parametrize("split", [{}, {"by": "operands"}, {"train_fraction": 0.5}], ids=str)
def test_a_pair_and_its_mirror_image_keep_the_split_of_the_ascending_task(split):
    orders = (splits(order, split=split) for order in ("ascending", "either", "both"))
    for ascending, either, both in zip(*orders, strict=True):
        assert [tuple(sorted(pair)) for pair in either] == ascending
        assert sorted(both) == sorted({*ascending, *(pair[::-1] for pair in ascending)})
        # Also among the first, which are what `limit` takes.
        assert all(5 < sum(a > b for a, b in pairs[:30]) < 25 for pairs in (either, both))


@pytest.mark.parametrize(
    "task", [{"modulus": 7}, jaxfourier.custom_task(max, "{a} {b}", max_operand=9)]
)
def test_an_order_is_refused_where_every_ordered_pair_is_asked(task):
    assert TaskSettings.model_validate(task).order is None
    with pytest.raises(ValueError, match="order does not apply"):
        TaskSettings.model_validate(task | {"order": "ascending"})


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


def test_a_model_without_a_task_gets_the_questions_that_answers_files_hold():
    quiz = PromptRequest().quiz(None)
    assert quiz.identity == '{"suffix":" Answer: "}'
    assert all(question.a <= question.b for question in quiz.questions)


@pytest.mark.parametrize(("task", "ending"), [({}, "= Answer: "), ({"suffix": ""}, "=")])
def test_an_empty_suffix_that_is_given_stands_with_shots(tmp_path, task, ending):
    study = tmp_path / "study.toml"
    study.write_text(tomli_w.dumps({"task": task | {"templates": ["{a}+{b}="]}}))
    for choice in (study, task | {"templates": ["{a}+{b}="]}):
        quiz = PromptRequest(choice, limit=1, shots=2).quiz(None)
        assert all(each.text.endswith(ending) for each in (*quiz.shots, *quiz.questions))
