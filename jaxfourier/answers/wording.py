"""Lists the symbols and words that a reply may use for each operation."""

import operator
import re
from dataclasses import dataclass

_NEUTRAL_LINKS = "and|to|with|by|,|\ufffd"  # U+FFFD is a symbol that a wrong encoding destroyed.
_UNSUPPORTED_OPERATION_NAMES = r"divid\w+|division|quotient|ratio|average|mean|gcd|lcm"


@dataclass(frozen=True)
class Wording:
    """The symbols and words of one operation, as regular expressions for lower-case text."""

    links: str
    """The text between a and b, as in "84 minus 29"."""
    reversed_links: str
    """The text between b and a, as in "29 from 84"."""
    result: str
    """The noun for the result."""
    names: str
    """The words that name the operation next to a neutral link, as in "multiply 3 by 4"."""
    is_symmetric: bool = False

    def states_question(self, link: str, is_in_order: bool, before: str, after: str) -> bool:
        """Return whether the two operands, joined by `link`, repeat the question.

        Args:
            link: The sign or the words between the operands.
            is_in_order: Whether a comes before b.
            before: The text just before the first operand.
            after: The text just after the second operand.
        """
        if not re.fullmatch(_NEUTRAL_LINKS, link):
            return bool(re.fullmatch(self.links if is_in_order else self.reversed_links, link))
        if self is ANY_OPERATION:
            return True
        other_names = "|".join(
            [*(other.names for other in self.others), _UNSUPPORTED_OPERATION_NAMES]
        )
        leading_name = (
            rf"\b(?:{other_names})(?: (?:of|between|together|up|the|two|numbers))*:?\s*\(?\Z"
        )
        names_another = re.search(leading_name, before) or re.match(
            rf",? (?:{other_names})\b", after
        )
        return (is_in_order or self.is_symmetric) and not names_another

    @property
    def others(self) -> list["Wording"]:
        """The wordings of the operations that the question is known not to be."""
        known = [] if self is ANY_OPERATION else _WORDINGS.values()
        return [other for other in known if other is not self]


_PLUS = r"\+|plus|added (?:to|with)|increased by"
_TIMES = r"[*x×]|times|multiplied (?:by|with)|(?:groups|lots|sets) of"
_WORDINGS: dict[object, Wording] = {
    operator.add: Wording(
        _PLUS, _PLUS, "sum", r"add(?:ing|ed|ition)?|sum(?:ming|med)?|total", is_symmetric=True
    ),
    operator.sub: Wording(
        links=r"-|minus|less|take(?: away)?|subtract|(?:reduced|decreased) by",
        reversed_links=r"(?:subtracted |taken |taken away |away )?from|less than",
        result="difference",
        names=r"subtract\w*|difference|reduc\w+",
    ),
    operator.mul: Wording(_TIMES, _TIMES, "product", r"multipl\w+|product", is_symmetric=True),
}

ANY_OPERATION = Wording(
    links="|".join(wording.links for wording in _WORDINGS.values()),
    reversed_links="|".join(wording.reversed_links for wording in _WORDINGS.values()),
    result="|".join(wording.result for wording in _WORDINGS.values()),
    names="",
)
"""The wording for a custom task, whose operation is not known."""

ANY_LINK = f"{ANY_OPERATION.links}|{ANY_OPERATION.reversed_links}|{_NEUTRAL_LINKS}"


def wording_of(operation: object) -> Wording:
    """Return the wording of a task's operation, such as `operator.add`."""
    return _WORDINGS.get(operation, ANY_OPERATION)
