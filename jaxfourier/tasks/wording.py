"""Finds a template whose words ask for another operation than the one that gives the answers."""

import re

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.table import TASKS, Task

# Operations that no built-in task has.
_OTHER_SIGNS = ("/", "//", "÷", "%", "^", "**", "divided by", "mod", "modulo")
_OTHER_WORDS = ("quotient", "divide", "divided", "remainder")
_OPERANDS = re.compile(r"\{(?P<first>[ab])\}(?P<between>.*?)\{[ab]\}\s*(?P<after>[+*×/]?)")


def misleading_template(settings: TaskSettings) -> str | None:
    """Return why a template asks something other than its answers give, or None if none does."""
    task = TASKS[settings.name]
    for template in (settings.templates or ()) if task.signs else ():
        if clue := _clue_of_another_task(template.lower(), task):
            return (
                f"task.templates has {template!r:.80}, which looks like another task ({clue}), but "
                f'the answers are those of task.name = "{settings.name}". Change one of the two. '
                "If you mean it, make the task with jaxfourier.custom_task."
            )
    return None


def _clue_of_another_task(template: str, task: Task) -> str | None:
    """Return what suggests that a template asks for another task, or None if nothing does.

    A sign next to the operands decides. If there is none, the template's words decide.
    """
    all_signs = {*_OTHER_SIGNS, *(sign for other in TASKS.values() for sign in other.signs)}
    if match := _OPERANDS.search(template):
        between = match["between"].strip()
        sign = between if between in all_signs else match["after"]
        if sign and sign not in task.signs:
            return f"it has {sign!r}"
        # "Take {b} from {a}" names the operands in the opposite order to "{a} - {b}".
        first_of_task = "b" if between == "from" else "a"
        is_ordered = task.operation(1, 2) != task.operation(2, 1) and (sign or between == "from")
        if is_ordered and match["first"] != first_of_task:
            return "it has a and b the other way round"
        if sign:
            return None
    words = set(re.findall(r"[a-z]+", template))
    all_words = {*_OTHER_WORDS, *(word for other in TASKS.values() for word in other.words)}
    if (others := words & all_words) and not words & set(task.words):
        return f"it has {min(others)!r}"
    return None
