"""Finds the numbers in a cleaned reply, and rates how firmly each is given as the answer."""

import re
from dataclasses import dataclass
from enum import IntEnum

from jaxfourier.answers.cleaning import QUESTION
from jaxfourier.answers.numerals import NUMERAL, whole_number
from jaxfourier.answers.wording import Wording


class Role(IntEnum):
    """How firmly the words around a number give it as the answer. Higher values are firmer."""

    TERM = 0
    """The clause continues after the number, as in "100 + 8"."""
    ASIDE = 1
    """The number ends a clause that does not state it as a result, as in "it is not 100"."""
    STATED = 2
    """The number stands by itself or follows a verb."""
    RESULT = 3
    """The number is called a result, as in "the sum is 108". It may be an intermediate one."""
    ANSWER = 4
    """The number is given as the answer, as in "15 + 93 = 108" or "the answer is 108".

    This also holds for a boxed number, and for a number that opens the reply.
    """


@dataclass(frozen=True)
class Mention:
    """One number in a reply. `value` is None if it is not clearly a whole number."""

    value: int | None
    role: Role
    start: int
    end: int


_CONTEXT_CHARACTERS = 120

_VERB = (
    r"(?:(?<![<>!/=])==?|≈|→|->|=>|:|'s|’s|\b(?:is|are|be|equals?|gives?|gets?|got|makes?"
    r"|yields?|totals?|ha(?:ve|s)|leaves?|leaving|giving|produces?|obtains?|results? in|arrives? at"
    r"|(?:left|ends? up) with|(?:comes?(?: out)?|works? out|adds? up|sums?|amounts?|evaluates?"
    r"|simplifies) to)\b)"
)
_FILLER = (
    r"(?:[\s:]|\b(?:equal|to|be|us|you|with|exactly|simply|just|indeed|therefore|thus|then|about"
    r"|approximately|an? (?:total|sum|difference|product|result) of)\b)*"
)
_TERMS = rf"[-+*x×\d (){QUESTION}]|(?<=\d),(?=\d)"
_WORKING = rf"(?:(?:=|is)(?:{_TERMS})+(?:\s*\n\s*)?(?:(?==)|, which ))*"
_SAYS = rf"\s*{_WORKING}{_VERB}{_FILLER}\Z"
_WE = r"(?:you|we|i)(?:['’]ll|['’]d|['’]re| will| would| are)?"
_AFTER_ANSWER = re.compile(
    rf"(?:{QUESTION}[)?]?(?: together)?(?:,? (?:{_WE}|which|will|would))?|\banswer){_SAYS}"
    r"|\\boxed\s*\Z"
)
_RESULT_NOUNS = "total|result|output|solution"
_CONCLUDES = rf"(?:\A|[.\n] ?)(?:so|therefore|thus|hence|altogether),? (?:{_WE}|it|that|this)"
_AFTER_VERB = re.compile(rf"(?:(?!:){_VERB}|\bis:|\ba:){_FILLER}\Z")
_AFTER_SENTENCE = re.compile(rf"(?:\A|[.!?]\s|\n|{QUESTION}\s)[\s•]*\(?\Z")
_AFTER_COURTESY = re.compile(
    r"\A\s*(?:sure|ok|okay|well|easy|certainly|of course|here you go|here it is)(?:[,:]| ?[—–]) ?\Z"
)
_AFTER_NUMBER_WORD = re.compile(
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|hundred|thousand"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty) \(\Z"
)
_AFTER_COMPARISON = re.compile(r"\b(?:more|less|greater|smaller|larger|bigger) than \Z")
_AFTER_ESTIMATE = re.compile(r"(?:≈|\babout|\bapproximately)\s*\Z")
_REST_OF_CLAUSE = r"[^.,;:!?\n]*(?::\s*)?\Z"
# The clause denies the number, offers it as one choice, or is about another quantity.
_AFTER_QUALIFIER = re.compile(
    r"(?:n['’]t\b|\b(?:not|never|or|whether|digits? of|average|quotient|half|twice|remainder)\b"
    r"|\b(?:ones|units|tens|hundreds|partial|absolute|magnitude)\b"
    rf"|\b(?:squared?|cubed?|doubled?|(?:negative|opposite) of)\b|- ?\({QUESTION}"
    rf"|[\d)] ?(?:[-+*/x×÷]|plus|minus|times) ?\(?{QUESTION}){_REST_OF_CLAUSE}"
)

_SYMBOL = r"[\u2600-\u27bf]|[^\x00-\u2fff\ufffd]"  # Ticks, emoji and East Asian punctuation.
# The calculation goes on in "34(50 + 6)" and in "54, plus 1".
_MARK = (
    r"(?!\(\d|, (?:plus|minus|times|less) \d)"
    rf"[ \t]*(?:\Z|[,;:!?()\r\n]|\.(?!\.)|[—–-] [a-z]|—[a-z]|{_SYMBOL})"
)
_REASON = r" (?:because|since|when|which|so |in total|as the|is (?:the|your|my|what))"
_UNIT = (
    r" (?!hundred|thousand|[mb]illion|percent|or\b|plus|minus|times|x\b|and\b|point|digit|tens\b"
    r"|ones\b|negative|step|option|way|method|part|number|question|error)(?:left over|[a-z]+)"
)
_CLAUSE_ENDS = re.compile(rf"(?:{_UNIT}(?!:))?{_MARK}|{_REASON}| = ?{QUESTION}")
# Matches after an opening answer, but not in "2 steps:", "2) Add" or a column of numbers.
_OPENING_ENDS = re.compile(rf"(?![:)?]|\s*(?:[-+*x×=]|plus|minus|times) ?\d)(?:{_MARK}|{_REASON})")


def mentions_in(text: str, operands: tuple[int, int], wording: Wording) -> list[Mention]:
    """Return every number in a cleaned reply, in order, with its role and its position."""
    opening = re.compile(rf"\s*(?:(?:the )?(?:{_RESULT_NOUNS}|{wording.result})(?: is|:)\s*)?")
    mentions: list[Mention] = []
    for match in NUMERAL.finditer(text):
        value = whole_number(match[0])
        is_first = not mentions and opening.fullmatch(text, 0, match.start())
        if is_first and value not in operands and _OPENING_ENDS.match(text, match.end()):
            role = Role.ANSWER
        elif _CLAUSE_ENDS.match(text, match.end()):
            role = _role_after(
                text[max(0, match.start() - _CONTEXT_CHARACTERS) : match.start()], wording
            )
        else:
            role = Role.TERM
        mentions.append(Mention(value, role, *match.span()))
    return mentions


def _role_after(before: str, wording: Wording) -> Role:
    if _AFTER_COMPARISON.search(before):
        return Role.TERM
    is_another_result = any(
        re.search(rf"\b{other.result}\b{_REST_OF_CLAUSE}", before) for other in wording.others
    )
    if is_another_result or _AFTER_QUALIFIER.search(before):
        return Role.ASIDE
    if _AFTER_ANSWER.search(before):
        return Role.RESULT if _AFTER_ESTIMATE.search(before) else Role.ANSWER
    if re.search(rf"(?:\b(?:{_RESULT_NOUNS}|{wording.result})|{_CONCLUDES}){_SAYS}", before):
        return Role.RESULT
    stating_patterns = _AFTER_VERB, _AFTER_SENTENCE, _AFTER_COURTESY, _AFTER_NUMBER_WORD
    return (
        Role.STATED if any(pattern.search(before) for pattern in stating_patterns) else Role.ASIDE
    )
