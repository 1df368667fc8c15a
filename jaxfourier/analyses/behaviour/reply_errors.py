"""Scores the replies that `ask` has collected for the user's own problems."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxfourier.analyses.behaviour.error_counts import on_scale
from jaxfourier.analyses.behaviour.file_errors import FileErrors, Share, Unparsed, model_errors
from jaxfourier.answers.own_problems import begins_with, class_in, leading_class, leading_number
from jaxfourier.answers.parsing import Unreadable, answer_in
from jaxfourier.answers.reading import Row
from jaxfourier.errors import InputError
from jaxfourier.tasks.answer_formats import Scale
from jaxfourier.tasks.files.columns import PLAIN_NUMBER
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.text_answers import last_number_accuracy

Record = Mapping[str, Any]

_WHOLE_NUMBER = re.compile(r"\b[0-9]{1,999}\b")
_FEWEST_IN_LONG_QUESTION = 3


def score_replies(records: Sequence[Record]) -> FileErrors:
    """Score each reply as a number, as a class or as a text, whichever the right answers are."""
    first = records[0]
    if len({(record["model"], record["questions"]) for record in records}) > 1:
        raise InputError("The file joins replies of several models or problems. Score each alone.")
    scale = _scale_of(records)
    rows = [
        Row(line, record["answer"], record["a"], record["b"], record["truncated"])
        for line, record in enumerate(records, 1)
    ]
    misses, unparsed = {}, []
    for row, record in zip(rows, records, strict=True):
        try:
            misses[row] = _miss(record, scale)
        except Unreadable as reason:
            unparsed.append(Unparsed(row.line, row.a, row.b, row.answer, str(reason)))
    errors = on_scale(model_errors(rows, misses), scale)
    if scale != "numbers":
        errors = replace(errors, multiple_of_10_share=Share(None, None, None), by_last_digit=[])
    if scale == "unordered":
        replies = [record["answer"] for record in records]
        expected = [record["expected"] or "" for record in records]
        errors = replace(errors, last_number_accuracy=last_number_accuracy(replies, expected))
    return FileErrors(
        **vars(errors),
        task=first["task"],
        models=[first["model"]],
        by_model={first["model"]: errors},
        unparsed_answers=unparsed,
        other_tasks={},
    )


def _scale_of(records: Sequence[Record]) -> Scale:
    if records[0].get("classes"):
        return "classes"
    are_numbers = (PLAIN_NUMBER.fullmatch((record["expected"] or "").strip()) for record in records)
    return "numbers" if all(are_numbers) else "unordered"


def _miss(record: Record, scale: Scale) -> int:
    """Return how far a reply is from the right answer. Any wrong text counts as 1."""
    reply, expected = record["answer"], record["expected"]
    if expected is None:
        raise Unreadable("no right answer is known")
    # Outside a chat, a model continues the prompt: its answer comes first, and then it writes on.
    is_continuation = not (record.get("chat") or record.get("route") == "chat")
    if scale == "classes":
        classes = record["classes"]
        if not is_continuation or (index := leading_class(reply, classes)) is None:
            index = class_in(reply, record["prompt"], classes)
        return index - classes.index(expected)
    if scale == "unordered":
        return int(not begins_with(reply, expected))
    if is_continuation and (number := leading_number(reply, record["truncated"])) is not None:
        return number - int(expected)
    reply = _without_long_question(reply, record["prompt"])
    a, b = _operands(record)
    operations = (task.operation for task in TASKS.values() if task.signs)
    fitting = (operation for operation in operations if operation(a, b) == int(expected))
    operation = next(fitting, NotImplemented)
    return answer_in(reply, a, b, record["truncated"], operation) - int(expected)


def _operands(record: Record) -> tuple[int, int]:
    """Return the numbers by which the parser recognises a repetition of the question."""
    if record["a"] is not None:
        return record["a"], record["b"]
    numbers = _WHOLE_NUMBER.findall(record["prompt"])
    if len(numbers) == 2:
        return int(numbers[0]), int(numbers[1])
    return -1, -1  # No reply repeats these.


def _without_long_question(reply: str, prompt: str) -> str:
    """Reword a repetition of three or more operands, which the parser would take for working."""
    numbers = _WHOLE_NUMBER.findall(prompt)
    if len(numbers) < _FEWEST_IN_LONG_QUESTION:
        return reply
    question = r" ?(?:[+*×x]|plus|times|,? and|,) ?".join(numbers)
    return re.sub(rf"(?<![\d.,+*×])(?<![+*×] ){question}(?= ?=| is | equals )", "the answer", reply)
