"""What the table of tasks gives the analyses, which only a trained model would show in public."""

import operator

import numpy as np
import pytest

from jaxfourier import InputError
from jaxfourier.tasks.table import TASKS, worded_tasks
from tests.support import task_data

OPERATIONS = {"addition": operator.add, "subtraction": operator.sub, "multiplication": operator.mul}


def test_carries_and_borrows():
    pairs = np.array([[95, 5], [10**20 - 1, 1], [12, 34], [3, 100]], object)
    assert TASKS["addition"].carries(pairs).sum(axis=0).tolist() == [2, 20, 0, 0]
    assert TASKS["subtraction"].carries(pairs).sum(axis=0).tolist() == [0, 0, 0, 2]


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


@pytest.mark.parametrize("name", worded_tasks())
def test_a_study_may_write_out_the_default_templates(name):
    task = {"name": name, "max_operand": 9}
    written = task_data(task | {"templates": list(TASKS[name].templates)})
    assert written.prompts == task_data(task).prompts
