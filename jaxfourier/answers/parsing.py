"""Which number does a reply give as its answer? Where that is in doubt, it gives none."""

import operator
import re

from jaxfourier.answers.cleaning import QUESTION, cleaned
from jaxfourier.answers.mentions import Mention, Role, mentions_in
from jaxfourier.answers.numerals import NUMERAL, whole_number
from jaxfourier.answers.reasoning import unclosed_tag
from jaxfourier.answers.wording import Wording, wording_of


class Unreadable(ValueError):
    """The message is the reason, as it is listed for the user."""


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

    The right answer plays no part, since that would favour it.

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
    is_echo = reply.strip() == f"{a},{b}"  # It may look like thousands.
    if not truncated and not is_echo and (bare := whole_number(reply)) is not None:
        return bare
    wording = wording_of(operation)
    text, ends_turn, ran_on = cleaned(reply, a, b, wording)
    if unclosed_tag(reply) and not text.strip():
        raise Unreadable("ends inside its reasoning")
    if truncated and not ends_turn and not ran_on:
        return _answer_before_cut(text, (a, b), wording)
    if not reply.strip():
        raise Unreadable("empty")
    mentions = mentions_in(text.rstrip(), (a, b), wording)
    if any(each.role is Role.ANSWER for each in mentions):
        return _whole(_upheld_answer(text, mentions, (a, b), goes_on=ran_on))
    if ran_on:
        raise Unreadable("answers another problem")
    return _whole(_last_result(text, mentions, (a, b)))


def _answer_before_cut(text: str, operands: tuple[int, int], wording: Wording) -> int:
    finished = match[0] if (match := _FINISHED_SENTENCES.match(text)) else ""
    mentions = mentions_in(finished, operands, wording)
    # A server may have dropped the tags around reasoning, in which a guess is no answer.
    if mentions and _GUESS.search(text, 0, mentions[0].start):
        raise Unreadable(_CUT_OFF)
    if mentions and mentions[0].role is Role.ANSWER:
        return _whole(_upheld_answer(text, mentions, operands, goes_on=True))
    # Other numbers would be working, which may have led elsewhere.
    if len({each.value for each in mentions}) != 1 or NUMERAL.search(text, len(finished)):
        raise Unreadable(_CUT_OFF)
    if _SECOND_THOUGHTS.search(text, mentions[-1].end):
        raise Unreadable(_CUT_OFF)
    return _whole(_last_result(finished, mentions, operands))


def _upheld_answer(
    text: str, mentions: list[Mention], operands: tuple[int, int], goes_on: bool
) -> int | None:
    """Working may come before the answer, and an explanation or a check after it."""
    answer, *others = {each.value for each in mentions if each.role is Role.ANSWER}
    last = [each for each in mentions if each.value == answer and each.role >= Role.STATED][-1]
    later = [each for each in mentions if each.start > last.start and each.value != answer]
    has_doubts = (later or goes_on) and _SECOND_THOUGHTS.search(text, last.end)
    if others or _opens_with_another(text, mentions[0], last, operands):
        raise Unreadable(_SEVERAL)
    if _has_rival(text, last, later, operands):
        raise Unreadable(_SEVERAL)
    if has_doubts or _is_taken_back(text, last):
        raise Unreadable(_SEVERAL if later else _IN_DOUBT)
    return answer


def _is_taken_back(text: str, answer: Mention) -> bool:
    """Whether the reply goes on to call the number wrong, or to give it a sign in words."""
    may_lack_sign = (answer.value or 0) > 0 and _SIGN_IN_WORDS.search(text, answer.end)
    return bool(may_lack_sign or _RETRACTION.search(text, answer.end))


def _opens_with_another(
    text: str, first: Mention, answer: Mention, operands: tuple[int, int]
) -> bool:
    """Working opens with its terms. A number that is stated at once may be the real answer."""
    is_stated = first.role >= Role.STATED and first.value not in (answer.value, *operands)
    return is_stated and QUESTION not in text[first.end : answer.start]


def _has_rival(text: str, answer: Mention, later: list[Mention], operands: tuple[int, int]) -> bool:
    """Whether what follows the answer may arrive at another."""
    is_reused = str(answer.value) in NUMERAL.findall(text[answer.end :].replace(",", ""))
    if is_reused or _CHECK.search(text, answer.end):  # A check leads back to an operand.
        later = [each for each in later if each.value not in operands]
    if not (later := [each for each in later if each.role > Role.TERM]):
        return False
    is_listed = not re.search(r"[^\W_]|=", text[answer.end : later[0].start])
    # The steps of an explanation are shorter than its result.
    is_as_long = later[-1].value is None or _digits(later[-1]) >= _digits(answer)
    is_conclusion = is_as_long and (later[-1].value not in operands or later[-1].role > Role.ASIDE)
    # A shorter number may be a correction too, if words state it, as in "that gives 55".
    is_equation = text[: later[-1].start].rstrip().endswith("=")
    is_conclusion |= later[-1].role is Role.STATED and not is_equation
    return is_listed or is_conclusion or any(each.role is Role.RESULT for each in later)


def _digits(mention: Mention) -> int:
    return len(str(mention.value).lstrip("-"))


def _last_result(text: str, mentions: list[Mention], operands: tuple[int, int]) -> int | None:
    """For a reply that calls no number its answer."""
    if not mentions:
        raise Unreadable("only repeats the question" if QUESTION in text else "no number")
    last = mentions[-1]
    results = {each.value for each in mentions if each.role >= Role.RESULT}
    if len({each.value for each in mentions}) > 1:
        # Working may come first, but nothing may follow the result or contradict it.
        is_result = last.role >= Role.RESULT or _is_one_calculation(text, mentions, operands)
        if not is_result or results - {last.value} or last.value in operands:
            raise Unreadable(_SEVERAL)
        if _opens_with_another(text, mentions[0], last, operands):
            raise Unreadable(_SEVERAL)
    elif last.value is not None and not results:
        may_be_echo = last.value in operands and re.search(rf"[^\W\d]|{QUESTION}", text)
        if may_be_echo or all(each.role < Role.STATED for each in mentions):
            raise Unreadable("a number, but not given as the answer")
    if _is_taken_back(text, last):
        raise Unreadable(_IN_DOUBT)
    return last.value


def _is_one_calculation(text: str, mentions: list[Mention], operands: tuple[int, int]) -> bool:
    """Whether the steps start from an operand, and the result of each is used by a later one.

    An example for 84 - 29 is "84 - 20 = 64, 64 - 9 = 55". The arithmetic is not checked.
    """
    if any(words.search(text) for words in (_DIGIT_BY_DIGIT, _SECOND_THOUGHTS, _CHECK)):
        return False
    *steps, last = mentions
    last_use = {each.value: each.start for each in steps if each.role < Role.STATED}
    results = [each for each in steps if each.role >= Role.STATED]
    # Working often splits 58 into 50 and 8.
    rounded = {int(str(abs(each))[0].ljust(len(str(abs(each))), "0")) for each in operands}
    # Partial results are put together by adding or subtracting. Any other last step is a new one.
    last_step = text[results[-1].end : last.start] if results else ""
    return (
        last.role >= Role.STATED
        and steps[0].value in {*operands, *rounded}
        and bool(re.search(r"\d ?(?:[-+]|plus|minus) ?\d", last_step))
        and all(last_use.get(each.value, 0) > each.start for each in results)
    )


def _whole(value: int | None) -> int:
    if value is None:
        raise Unreadable("not clearly a whole number")
    return value
