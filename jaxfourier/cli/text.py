"""Numbers and columns as plain text."""


def spread(value: dict[str, float | None], form: str) -> str:
    deviation = "" if value["deviation"] is None else f" +-{value['deviation']:{form}}"
    return number(value["mean"], form) + deviation


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def aligned(rows: list[list[str]], sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in rows)
