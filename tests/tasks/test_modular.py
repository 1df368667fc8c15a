import operator

import numpy as np
import pytest

from jaxfourier import InputError
from jaxfourier.config.study_file import read_study
from jaxfourier.tasks.dataset import build_dataset
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import Tokenizer
from jaxfourier.training.setup.arm_spec import arm_specs

OPERATIONS = {"addition": operator.add, "subtraction": operator.sub, "multiplication": operator.mul}


def task_of(**changes):
    [arm] = read_study("grokking", {"task": changes}).arms.values()
    return build_dataset(arm.task, Tokenizer.modular("test", arm.task.modulus), context=4)


def pairs_of(examples):
    return set(map(tuple, examples.operands.tolist()))


def test_the_preset_splits_every_pair_as_the_paper_does():
    task = task_of()
    assert list(map(len, task.splits)) == [3_830, 1_276, 7_663]
    assert len(set.union(*map(pairs_of, task.splits))) == 113**2


def test_a_smaller_share_is_a_subset_with_the_same_validation():
    small, large = (task_of(modulus=23, split={"train": share}) for share in (0.2, 0.6))
    assert pairs_of(small.train) < pairs_of(large.train)
    assert pairs_of(small.validation) == pairs_of(large.validation)


@pytest.mark.parametrize("name", OPERATIONS)
def test_prompts_and_answers(name):
    examples = task_of(name=name, modulus=6, templates=["{b} {a}="]).test
    for (a, b), prompt, answer in zip(
        examples.operands, examples.prompts, examples.answers, strict=True
    ):
        assert list(prompt) == [b, a, 6]
        assert answer == OPERATIONS[name](int(a), int(b)) % 6


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("modulus", [3, 7, 113])
def test_on_the_circle_each_operation_is_an_addition(name, modulus):
    circle = TASKS[name].circle(modulus)
    assert sorted(circle.first) == list(range(name == "multiplication", modulus))
    i, j = np.indices((circle.size,) * 2)
    answers = OPERATIONS[name](circle.first[i], circle.second[j]) % modulus
    np.testing.assert_array_equal(answers, circle.first[(i + j) % circle.size])


@pytest.mark.parametrize("modulus", [4, 9, 15])
def test_logarithms_need_a_prime(modulus):
    with pytest.raises(InputError, match=f"{modulus} is not prime"):
        TASKS["multiplication"].circle(modulus)


@pytest.mark.parametrize(
    ("preset", "key", "value", "cause"),
    [
        ("grokking", "task.modulus", 1_001, "task.modulus"),
        ("grokking", "task.name", "rpn", "addition, subtraction or multiplication"),
        ("grokking", "task.max_operand", 50, "max_operand does not apply"),
        ("grokking", "task.templates", ["{a} + {b} ="], "one template of"),
        ("grokking", "task.templates", ["{a}{b}"], "one template of"),
        ("grokking", "task.split.train", 0.95, "leave pairs for the test"),
        ("grokking", "task.split.train_fraction", 0.5, "Change train instead"),
        ("grokking", "model.base", "builtin", "go together"),
        ("grokking", "model.weights", "pretrained", "no pre-trained weights"),
        ("grokking", "train.batch_size", "all", 'or "full"'),
        ("grokking", "task.number_tokens", 1, "does not apply with a modulus"),
        ("smoke", "model.attention_rate", 0.5, "attention_rate is for"),
        ("smoke", "train.stop_after_steps", 5, "stop_at_accuracy, which is not set"),
    ],
)
def test_settings_that_cannot_work_are_refused(preset, key, value, cause):
    with pytest.raises(InputError, match=cause):
        arm_specs(read_study(preset, {key: value}).arms)
