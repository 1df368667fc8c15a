"""Reduces a reply to plain text, by removing reasoning, markup and any further problems."""

import re
from typing import NamedTuple

from jaxfourier.answers.numerals import NUMERAL, whole_number
from jaxfourier.answers.reasoning import without_reasoning
from jaxfourier.answers.wording import ANY_LINK, Wording

QUESTION = "\x01"
"""The placeholder that replaces each repetition of the question, such as "15 + 93"."""

# In gpt-oss's format, <|end|> also stands between the reasoning and the answer.
_TURN_ENDS = re.compile(
    r"<[|｜](?:im_end|eot_id|end.?of.?(?:text|sentence|turn)|return)[|｜]>|</s>|<eos>|<end_of_turn>"
    r"|<\|end\|>(?!<\|start\|>)"
)

_MARKUP = re.compile(
    r"""\\(?:text\w*|math\w+|[][()])|\*\*(?!\s?\d+\*\*\d)|[$`{}"“”\x01]"""
    r"|(?<![\w*'])[*_']+(?=-?\d)|(?<=\d)(?:[*']+|_(?!_))(?![\w ]{0,40}\d)"
)
_REPLACEMENTS = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"\\boxed\b|<answer>|<\|begin_of_box\|>|#### ?(?=[-$*]*\d[\d,.$* ]*$)", r"\\boxed "),
        (r"</answer>|<\|end_of_box\|>", "\n"),
        (r"(?<=\d)(?:\{,\}|\\,)(?=\d)", ","),
        (r"(?<=\d)[ \t]*\n[ \t]*[-_─]{3,}[ \t]*\n", " = "),  # The rule under a column of numbers.
        (r"\x1b\[[\d;]*m", ""),  # A terminal's colours.
        (r"<[|｜][^<>\s]{1,60}[|｜]>|<(?:pad|bos|s|unused\d+)>", "\n"),  # Other special tokens.
        (r"\\(?:begin|end)\{\w+\*?\}|\\\\", "\n"),
        (r"&(?= ?=)|\\(?:left|right|displaystyle)\b", ""),
        (r"\\(?:q?quad\b|[,;! ])", " "),
        (r"\\times|\\cdot(?!s)|[·⋅∗✕]|\\\*", "×"),
        (r"[−－]|–(?=\d)|(?<=\d )–(?= \d)|\bnegative (?=\d)|(?<=\bis )minus (?=\d)", "-"),
        (r"(?<== )- (?=\d)", "-"),
    ]
]
_FIRST_ITEM = re.compile(r"^[ \t]*1[.)] +(?=\S|\Z)", re.MULTILINE)
_ITEM = re.compile(r"^[ \t]*\d[.)] +(?=\S|\Z)", re.MULTILINE)

_PAIR = (
    r"(?<![\d-])(?<!\d[.,])(?P<first>-?\d+)"
    rf"(?:\s*(?P<link>(?!,)(?:{ANY_LINK}))\s*|, ?)"
    r"(?P<second>-?\d+)(?![.,]?\d)"
    # The sign of reverse Polish notation, or the end of a question.
    r"(?:\+(?!\d)| \+(?!\s*\d)|(?: equals what| ?= ?)(?=\?))?"
)
_CONTEXT_CHARACTERS = 60
_EVERY_PAIR = re.compile(rf"(?=({_PAIR}))")
_ANOTHER_PROBLEM = re.compile(
    rf"(?:{_PAIR}[.?]?|(?<!{QUESTION})\?)\s*(?:answer ?:|a:|the answer is)"
    r"|(?<=\n)[# \t]*(?:(?:q|user|human) ?\d*:|(?:question|exercise|problem) ?(?::|\d))"
    rf"(?!\s*[^\n]*{QUESTION})"
)


class Cleaned(NamedTuple):
    text: str
    ends_turn: bool
    """Whether the model ended its turn, in which case no token limit cut this text."""
    ran_on: bool
    """Whether the model continued with another problem, as base models often do."""


def cleaned(reply: str, a: int, b: int, wording: Wording) -> Cleaned:
    """Return a reply as plain lower-case text, with `QUESTION` wherever it repeats the question."""
    text, *later_turns = _TURN_ENDS.split(reply.lower().replace("\r\n", "\n"), maxsplit=1)
    text = without_reasoning(text)
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    text = _without_question(_without_item_numbers(_MARKUP.sub("", text)), a, b, wording)
    next_problem = _ANOTHER_PROBLEM.search(text)
    return Cleaned(
        text=text[: next_problem.start()] if next_problem else text,
        ends_turn=bool(later_turns),
        ran_on=bool(next_problem),
    )


def _without_item_numbers(text: str) -> str:
    start = first.start() if (first := _FIRST_ITEM.search(text)) else len(text)
    return text[:start] + _ITEM.sub("• ", text[start:])


def _without_question(text: str, a: int, b: int, wording: Wording) -> str:
    def without_separators(numeral: re.Match[str]) -> str:
        digits = numeral[0].lstrip("+")
        value = whole_number(digits)
        return numeral[0].replace(digits, str(value)) if value in (a, b) else numeral[0]

    text = NUMERAL.sub(without_separators, text)
    pieces = []
    position = 0
    for match in _EVERY_PAIR.finditer(text):
        start, end = match.span(1)
        if start < position or {match["first"], match["second"]} != {str(a), str(b)}:
            continue
        before = text[max(0, start - _CONTEXT_CHARACTERS) : start]
        after = text[end : end + _CONTEXT_CHARACTERS]
        if wording.states_question(match["link"] or ",", match["first"] == str(a), before, after):
            pieces += [text[position:start], QUESTION]
            position = end
    return "".join([*pieces, text[position:]])
