import operator

import pytest

import jaxfourier
from jaxfourier import InputError
from tests.support import SPLITS

OPERATIONS = {"addition": operator.add, "subtraction": operator.sub, "multiplication": operator.mul}


def data_of(part, **task):
    return jaxfourier.dataset("grokking", part, overrides={"task": task})


def pairs_of(examples):
    return set(map(tuple, examples.operands.tolist()))


def test_the_preset_splits_every_pair_as_the_paper_does():
    splits = [data_of(part) for part in SPLITS]
    assert list(map(len, splits)) == [3_830, 1_276, 7_663]
    assert len(set.union(*map(pairs_of, splits))) == 113**2


def test_a_smaller_share_is_a_subset_with_the_same_validation():
    def pairs(part, share):
        return pairs_of(data_of(part, modulus=23, split={"train": share}))

    assert pairs("train", 0.2) < pairs("train", 0.6)
    assert pairs("validation", 0.2) == pairs("validation", 0.6)


@pytest.mark.parametrize("name", OPERATIONS)
def test_prompts_and_answers(name):
    examples = data_of("test", name=name, modulus=6, templates=["{b} {a}="])
    for (a, b), prompt, answer in zip(
        examples.operands, examples.tokens, examples.answers, strict=True
    ):
        assert list(prompt) == [b, a, 6]
        assert answer == OPERATIONS[name](int(a), int(b)) % 6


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
        jaxfourier.plan(preset, devices="v5e-1", overrides={key: value})
