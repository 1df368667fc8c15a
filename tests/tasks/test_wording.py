from contextlib import nullcontext

import pytest

from jaxfourier import InputError
from tests.support import task_data


@pytest.mark.parametrize(
    ("name", "template", "is_refused"),
    [
        ("addition", "Calculate {a} * {b}.", True),
        ("addition", "The sum {a}-{b}=", True),
        ("addition", "{a} divided by {b} is", True),
        ("addition", "What is the Product of {a} and {b}?", True),
        ("rpn", "{a},{b}*", True),
        ("multiplication", "Add {a} and {b}.", True),
        ("subtraction", "{b} - {a} =", True),
        ("subtraction", "Subtract {a} from {b}.", True),
        ("subtraction", "Subtract {b} from {a}.", False),
        ("addition", "{b} + {a} =", False),
        ("addition", "I did it {a} times, plus {b} more times:", False),
        ("addition", "The difference is small: {a} + {b} =", False),
        ("addition", "{a} and {b} ->", False),
    ],
)
def test_a_template_that_asks_for_another_operation_is_found(name, template, is_refused):
    refusal = pytest.raises(InputError, match="looks like another task")
    with refusal if is_refused else nullcontext():
        task_data({"name": name, "templates": [template], "max_operand": 9})
