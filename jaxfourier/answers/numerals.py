"""Parses whole numbers in the forms in which people, models and spreadsheets write them."""

import re
from decimal import Decimal

MAX_DIGITS = 100

# Matches all connected digits, so that no part of 1.080 or 3/4 is read as a number by itself.
NUMERAL = re.compile(r"(?:(?<![\w)])[-+])?[.,]?\d+(?:[.,'’/:\u00a0\u202f]\d+)*(?:[eE][-+]?\d+)?")

# Before exactly three zeros, a point or a comma may be a thousands separator.
_PLAIN = re.compile(r"([-+]?\d+)(?:[.,](?!000$)0+)?")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}(?:[,'’\u00a0\u202f]\d{3})+)(?:\.0+)?")
_SCIENTIFIC = re.compile(r"[-+]?\d(?:[.,]\d+)?[eE]\+?\d\d?")


def whole_number(text: str) -> int | None:
    """Return the value of `text`, or None unless it is one unambiguous, whole number."""
    text = text.strip().replace("−", "-")
    if len(text) > MAX_DIGITS:
        return None
    if match := _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        return int(re.sub(r"[^-\d]", "", match[1]))
    if _SCIENTIFIC.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        has_last_digit = int(value.as_tuple().exponent) <= 0  # 1.23E+03 has been rounded.
        if has_last_digit and value == int(value):
            return int(value)
    return None
