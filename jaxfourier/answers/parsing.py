"""Finds the number that a reply gives as its answer. An ambiguous reply counts as unreadable."""

import operator
import re

from jaxfourier.answers.cleaning import QUESTION, cleaned
from jaxfourier.answers.mentions import Mention, Role, mentions_in
from jaxfourier.answers.numerals import NUMERAL, whole_number
from jaxfourier.answers.reasoning import unclosed_tag
from jaxfourier.answers.wording import Wording, wording_of


class Unreadable(ValueError):
    """A reply has no clear answer. The message is the reason that is shown to the user."""


_SEVERAL = "several numbers"
_CUT_OFF = "cut off by the token limit"
_IN_DOUBT = "taken back or in doubt"

_FINISHED_SENTENCES = re.compile(r".*(?:[.!?]\s|\n)", re.DOTALL)
_CHECK = re.compile(r"\b(?:check|verif|confirm)")
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|sorry|oops|hmm+|no|not|but|however|or|maybe|perhaps|instead|rather|should"
    r"|wrong|mistake|error|incorrect|correction|i meant?|if you meant?)\b|n['’]t\b"
)
_RETRACTION = re.compile(r"\b(?:is|was|that['’]s) (?:wrong|incorrect|not (?:right|correct))\b")
_GUESS = re.compile(r"\b(?:maybe|perhaps|might|probably|guess)\b")
_DIGIT_BY_DIGIT = re.compile(r"\b(?:ones|units|tens|hundreds|carr|borrow|digit|column|place)")
_SIGN_IN_WORDS = re.compile(r"\b(?:negative|negat(?:e|ed|ing)|minus sign|below zero)\b")


def answer_in(
    reply: str, a: int, b: int, truncated: bool = False, operation: object = operator.add
) -> int:
    """Return the number that a reply gives as its answer.

    The correct answer is not used, since that would bias the parser towards it.

    Args:
        reply: The model's text.
        a: The first operand of the question.
        b: The second operand.
        truncated: Whether a token limit cut the reply off.
        operation: The task's operation. It tells a repetition of the question from another
            calculation with the same numbers.

    Raises:
        Unreadable: If the reply gives no answer, or leaves it in doubt.
    """
    is_echo = reply.strip() == f"{a},{b}"  # "15,930" would be read as one number.
    if not truncated and not is_echo and (bare_number := whole_number(reply)) is not None:
        return bare_number
    wording = wording_of(operation)
    text, ends_turn, ran_on = cleaned(reply, a, b, wording)
    if unclosed_tag(reply) and not text.strip():
        raise Unreadable("ends inside its reasoning")
    if truncated and not ends_turn and not ran_on:
        return _answer_before_cut(text, (a, b), wording)
    if not reply.strip():
        raise Unreadable("empty")
    mentions = mentions_in(text.rstrip(), (a, b), wording)
    if any(mention.role is Role.ANSWER for mention in mentions):
        return _require_whole(_uncontradicted_answer(text, mentions, (a, b), text_continues=ran_on))
    if ran_on:
        raise Unreadable("answers another problem")
    return _require_whole(_last_result(text, mentions, (a, b)))


def _answer_before_cut(text: str, operands: tuple[int, int], wording: Wording) -> int:
    """Return the answer in the complete sentences of a reply that a token limit cut off."""
    finished = match[0] if (match := _FINISHED_SENTENCES.match(text)) else ""
    mentions = mentions_in(finished, operands, wording)
    # A server may have dropped the reasoning tags, and a guess while reasoning is not an answer.
    if mentions and _GUESS.search(text, 0, mentions[0].start):
        raise Unreadable(_CUT_OFF)
    if mentions and mentions[0].role is Role.ANSWER:
        return _require_whole(_uncontradicted_answer(text, mentions, operands, text_continues=True))
    # Other numbers would be steps of a calculation, which may have led to another answer.
    if len({mention.value for mention in mentions}) != 1 or NUMERAL.search(text, len(finished)):
        raise Unreadable(_CUT_OFF)
    if _SECOND_THOUGHTS.search(text, mentions[-1].end):
        raise Unreadable(_CUT_OFF)
    return _require_whole(_last_result(finished, mentions, operands))


def _uncontradicted_answer(
    text: str, mentions: list[Mention], operands: tuple[int, int], text_continues: bool
) -> int | None:
    """Return the number that the reply calls its answer, unless the rest contradicts it.

    A calculation may come before the answer, and an explanation or a check may follow it.
    """
    answer, *other_answers = {mention.value for mention in mentions if mention.role is Role.ANSWER}
    last = [
        mention for mention in mentions if mention.value == answer and mention.role >= Role.STATED
    ][-1]
    later = [
        mention for mention in mentions if mention.start > last.start and mention.value != answer
    ]
    has_doubts = (later or text_continues) and _SECOND_THOUGHTS.search(text, last.end)
    if other_answers or _opens_with_other_number(text, mentions[0], last, operands):
        raise Unreadable(_SEVERAL)
    if _has_competing_answer(text, last, later, operands):
        raise Unreadable(_SEVERAL)
    if has_doubts or _is_retracted(text, last):
        raise Unreadable(_SEVERAL if later else _IN_DOUBT)
    return answer


def _is_retracted(text: str, answer: Mention) -> bool:
    """Return whether the reply later calls the number wrong, or gives it a sign in words."""
    may_lack_sign = (answer.value or 0) > 0 and _SIGN_IN_WORDS.search(text, answer.end)
    return bool(may_lack_sign or _RETRACTION.search(text, answer.end))


def _opens_with_other_number(
    text: str, first: Mention, answer: Mention, operands: tuple[int, int]
) -> bool:
    """Return whether the reply starts by stating a number other than `answer`.

    A calculation starts with its terms. A number that is stated first may be the real answer.
    """
    is_stated = first.role >= Role.STATED and first.value not in (answer.value, *operands)
    return is_stated and QUESTION not in text[first.end : answer.start]


def _has_competing_answer(
    text: str, answer: Mention, later: list[Mention], operands: tuple[int, int]
) -> bool:
    """Return whether the text after the answer may arrive at a different answer."""
    is_reused = str(answer.value) in NUMERAL.findall(text[answer.end :].replace(",", ""))
    if is_reused or _CHECK.search(text, answer.end):  # A check leads back to an operand.
        later = [mention for mention in later if mention.value not in operands]
    if not (later := [mention for mention in later if mention.role > Role.TERM]):
        return False
    is_listed = not re.search(r"[^\W_]|=", text[answer.end : later[0].start])
    # The steps of an explanation are shorter than its result.
    is_as_long = later[-1].value is None or _digit_count(later[-1]) >= _digit_count(answer)
    is_conclusion = is_as_long and (later[-1].value not in operands or later[-1].role > Role.ASIDE)
    # A shorter number may be a correction too, if words state it, as in "that gives 55".
    is_equation = text[: later[-1].start].rstrip().endswith("=")
    is_conclusion |= later[-1].role is Role.STATED and not is_equation
    return is_listed or is_conclusion or any(mention.role is Role.RESULT for mention in later)


def _digit_count(mention: Mention) -> int:
    return len(str(mention.value).lstrip("-"))


def _last_result(text: str, mentions: list[Mention], operands: tuple[int, int]) -> int | None:
    """Return the final result of a reply that does not call any number its answer."""
    if not mentions:
        raise Unreadable("only repeats the question" if QUESTION in text else "no number")
    last = mentions[-1]
    results = {mention.value for mention in mentions if mention.role >= Role.RESULT}
    if len({mention.value for mention in mentions}) > 1:
        # A calculation may come first, but nothing may follow the result or contradict it.
        is_result = last.role >= Role.RESULT or _is_one_calculation(text, mentions, operands)
        if not is_result or results - {last.value} or last.value in operands:
            raise Unreadable(_SEVERAL)
        if _opens_with_other_number(text, mentions[0], last, operands):
            raise Unreadable(_SEVERAL)
    elif last.value is not None and not results:
        may_be_echo = last.value in operands and re.search(rf"[^\W\d]|{QUESTION}", text)
        if may_be_echo or all(mention.role < Role.STATED for mention in mentions):
            raise Unreadable("a number, but not given as the answer")
    if _is_retracted(text, last):
        raise Unreadable(_IN_DOUBT)
    return last.value


def _is_one_calculation(text: str, mentions: list[Mention], operands: tuple[int, int]) -> bool:
    """Return whether the steps start from an operand, and a later step uses each result.

    An example for 84 - 29 is "84 - 20 = 64, 64 - 9 = 55". The arithmetic is not checked.
    """
    if any(pattern.search(text) for pattern in (_DIGIT_BY_DIGIT, _SECOND_THOUGHTS, _CHECK)):
        return False
    *steps, last = mentions
    last_use = {step.value: step.start for step in steps if step.role < Role.STATED}
    results = [step for step in steps if step.role >= Role.STATED]
    # A calculation often splits 58 into 50 and 8.
    rounded = {int(str(abs(operand))[0].ljust(len(str(abs(operand))), "0")) for operand in operands}
    # Partial results are combined by adding or subtracting. Any other last step is a new problem.
    last_step = text[results[-1].end : last.start] if results else ""
    return (
        last.role >= Role.STATED
        and steps[0].value in {*operands, *rounded}
        and bool(re.search(r"\d ?(?:[-+]|plus|minus) ?\d", last_step))
        and all(last_use.get(step.value, 0) > step.start for step in results)
    )


def _require_whole(value: int | None) -> int:
    if value is None:
        raise Unreadable("not clearly a whole number")
    return value
