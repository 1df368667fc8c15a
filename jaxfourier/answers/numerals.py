"""Whole numbers as people, models and spreadsheets write them."""

import re
from decimal import Decimal

MAX_DIGITS = 100

# Takes in everything that hangs together, so that no part of 1.080 or 3/4 passes for a number.
NUMERAL = re.compile(r"(?:(?<![\w)])[-+])?[.,]?\d+(?:[.,'’/:\u00a0\u202f]\d+)*(?:[eE][-+]?\d+)?")

# Three zeros after the mark may be thousands.
_PLAIN = re.compile(r"([-+]?\d+)(?:[.,](?!000$)0+)?")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}(?:[,'’\u00a0\u202f]\d{3})+)(?:\.0+)?")
_SCIENTIFIC = re.compile(r"[-+]?\d(?:[.,]\d+)?[eE]\+?\d\d?")


def whole_number(text: str) -> int | None:
    """None unless `text` is one numeral with one reading, and that is whole."""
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
