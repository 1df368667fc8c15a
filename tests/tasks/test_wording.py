import pytest

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.table import TASKS, worded_tasks
from jaxfourier.tasks.wording import misleading_template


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
    assert bool(misleading_template(TaskSettings(name=name, templates=[template]))) == is_refused


@pytest.mark.parametrize("name", worded_tasks())
def test_the_default_templates_pass(name):
    assert not misleading_template(TaskSettings(name=name, templates=list(TASKS[name].templates)))
