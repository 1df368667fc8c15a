"""What an analysis may need of its problems. Each function returns what is missing, or None."""

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.tasks.files.columns import PLAIN_NUMBER

_LARGEST_PLANE_OPERAND = 2_000


def several_tokens(eval_set: EvalSet) -> str | None:
    return "it is for answers of several tokens. Use `plane`." if eval_set.place is None else None


def number_answers(eval_set: EvalSet) -> str | None:
    is_met = eval_set.answer_format.scale == "numbers"
    if is_met:
        return None
    return _spaced_numbers(eval_set) or "it needs answers that are whole numbers."


def ordered_answers(eval_set: EvalSet) -> str | None:
    if eval_set.answer_format.scale != "unordered":
        return None
    return (
        _spaced_numbers(eval_set)
        or "it needs answers that are whole numbers, or classes that give their order (--class)."
    )


def _spaced_numbers(eval_set: EvalSet) -> str | None:
    """Explain why answers that are whole numbers after a space have no number line."""
    answers = eval_set.problems.answers or []
    if eval_set.answer_format.labels or not all(PLAIN_NUMBER.fullmatch(a.strip()) for a in answers):
        return None
    count = len(eval_set.answer_format.encoding.spaced_number_ids)
    return (
        f"it needs numbers without spaces around them, or with one space before each and all below "
        f"{count}. Move the space to the end of the prompt."
    )


def embedded_answers(eval_set: EvalSet) -> str | None:
    """A text such as a scratchpad may hold numbers, so their embedding still matters there."""
    return None if eval_set.answer_format.has_several_tokens else ordered_answers(eval_set)


def some_number(eval_set: EvalSet) -> str | None:
    if eval_set.problems.whole_variables or not number_answers(eval_set):
        return None
    return "it needs a numeric column, or answers that are whole numbers."


def two_small_operands(eval_set: EvalSet) -> str | None:
    if eval_set.task and eval_set.task.digits:
        return "use `places` for sampled operands."
    operands = eval_set.whole.operands
    if operands.shape[1] == 2 and 0 <= operands.min() <= operands.max() <= _LARGEST_PLANE_OPERAND:
        return None
    return f"it needs two operands: numeric columns a and b, from 0 to {_LARGEST_PLANE_OPERAND:,}."
