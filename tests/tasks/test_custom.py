import operator

import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from tests.answers.stand_in_endpoint import completion
from tests.support import task_data, task_splits

WORDS = ["Total of {a} + {b}"]


def difference(a, b):
    return a - b if a >= b else None


def test_every_ordered_pair_gets_the_functions_answer():
    task = jaxfourier.custom_task(difference, WORDS, min_operand=2, max_operand=20)
    splits = task_splits(task)
    pairs = np.concatenate([split.operands for split in splits])
    assert sorted(pairs.tolist()) == [[a, b] for a in range(2, 21) for b in range(2, a + 1)]
    answers = np.concatenate([split.answers for split in splits])
    np.testing.assert_array_equal(answers, pairs[:, 0] - pairs[:, 1])


@pytest.mark.parametrize("function", [operator.add, lambda a, b: a + b if a > 2 else None])
def test_mirror_images_of_a_symmetric_function_share_a_split(function):
    splits = task_splits(jaxfourier.custom_task(function, WORDS, max_operand=30))
    pairs = sorted(pair for split in splits for pair in split.operands.tolist())
    assert pairs == [[a, b] for a in range(31) for b in range(31) if function(a, b) is not None]
    train, validation, test = (set(map(frozenset, split.operands.tolist())) for split in splits)
    assert not (train & test or train & validation or validation & test)
    assert len(splits[2]) == pytest.approx(len(pairs) / 10, rel=0.1)
    assert not jaxfourier.custom_task(lambda a, b: (a - b) % 7, WORDS, max_operand=30)["symmetric"]


def test_a_custom_task_replaces_the_order_of_a_preset():
    task = jaxfourier.custom_task(difference, WORDS, max_operand=9)
    overrides = {"task": task, "model.base": "builtin", "arms.frozen": None}
    assert jaxfourier.dataset("rpn", overrides=overrides).task.order is None


def test_ask_scores_it_by_the_functions_answers(server, tmp_path):
    def respond(request):
        a, b = request.pair
        return completion(str(a - b + 10 * (request.number == 0)))

    server.respond = respond
    task, out = jaxfourier.custom_task(difference, WORDS, max_operand=20), tmp_path / "a.jsonl"
    found = jaxfourier.ask("model", out, task=task, limit=5, endpoint=server.url)
    assert (found["task"], found["wrong"], found["multiple_of_10"]) == ("custom", 1, 1)
    with pytest.raises(InputError, match="their task is custom"):
        jaxfourier.file_errors(out, task="addition")


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (lambda a, b: a - b, {}, "gives -1 for a = 0 and b = 1"),
        (lambda a, b: a // b, {}, "a = 0 and b = 0, the task's function raised ZeroDivisionError"),
        (lambda a, b: a / 2, {}, "gives 0.0 for a = 0"),
        (lambda a, b: a * b, {}, "a = 12 and b = 12 is 144, beyond the number space"),
        (lambda a, b: None, {}, "leaves out every pair"),
        (max, {"max_operand": 11}, "Make it again"),
        (max, {"answers": "?"}, "Make it again"),
        (max, {"name": "addition"}, "go together"),
        (max, {"templates": ["{a}"]}, "need both"),
    ],
)
def test_refuses_what_cannot_be_a_task(tiny_gpt2, function, changes, message):
    with pytest.raises(InputError, match=message):
        task_data(jaxfourier.custom_task(function, WORDS, max_operand=12) | changes, base=tiny_gpt2)
