import pytest

import jaxfourier
from jaxfourier import InputError
from jaxfourier.config.study_file import read_study
from jaxfourier.tasks.tokenizer import Tokenizer
from jaxfourier.training.setup.arm_spec import arm_specs

HELD_OUT = {"task.split": {"by": "operands", "held_out": [3], "test": 0.3}}
JOINED = {"task.templates": ["{a}{b}="], "task.max_operand": 120}
SYMMETRIC = jaxfourier.custom_task(max, "Larger of {a} and {b}.", max_operand=9)


def spec(changes, begun=None):
    arms = read_study("smoke", changes).select("scratch")
    return arm_specs(arms, begun and {"scratch": begun})[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (HELD_OUT, "task.split.test does not apply"),
        (JOINED, "gives the same prompt"),
        ({"task.templates": ["Calculate {a} * {b}."]}, "looks like another task"),
        ({"task": SYMMETRIC | {"symmetric": False}}, "mirror images of training pairs"),
    ],
)
def test_a_new_arm_is_refused_and_one_that_was_begun_is_warned(changes, message, caplog):
    with pytest.raises(InputError, match=message):
        spec(changes)
    spec(changes, begun=spec({}).record)
    assert message in caplog.text


def test_a_doubtful_setting_gets_a_warning(caplog):
    spec({})
    assert not caplog.text
    spec({"model.revision": "main"})
    assert "model.revision has no effect" in caplog.text


def test_prompts_that_are_too_long_are_refused_after_a_few():
    class Counting(list):
        taken = 0

        def __getitem__(self, part):
            Counting.taken += len(found := super().__getitem__(part))
            return found

    with pytest.raises(InputError, match="context takes 1 to 8"):
        Tokenizer.builtin("builtin").encode(Counting(["1 2 3 4 5 6 7 8 9"] * 10_000), 8)
    assert Counting.taken < 100
