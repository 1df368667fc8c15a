"""The errors in a file of answers as plain text."""

from typing import Any

_UNPARSED_SHOWN = 10
_CHARACTERS_SHOWN = 60


def summary(errors: dict[str, Any]) -> str:
    total, wrong, unparsed = errors["total"], errors["wrong"], errors["unparsed"]
    lines = [
        f"Of {total:,} answers to {errors['task']}: {total - wrong - unparsed:,} right "
        f"({errors['accuracy']:.1%}), {wrong:,} wrong, {unparsed:,} unparsed."
    ]
    if wrong:
        share = errors["multiple_of_10_share"]
        lines += [
            f"Off by a multiple of 10: {errors['multiple_of_10']:,} of {wrong:,}, or "
            "{value:.1%} (95% interval {low:.1%} to {high:.1%}; chance {chance:.0%}).".format(
                **share
            ),
            f"Off by 2 or less: {errors['within_2']:,}. By 5 or less: {errors['within_5']:,}.",
        ]
    if unparsed:
        lines += ["Unparsed:", *map(_listed, errors["unparsed_answers"][:_UNPARSED_SHOWN])]
    if unparsed > _UNPARSED_SHOWN:
        lines.append(f"  and {unparsed - _UNPARSED_SHOWN:,} more, which --json lists.")
    return "\n".join(lines)


def _listed(row: dict[str, Any]) -> str:
    # Escaped, since a reply may hold what a console would obey or cannot show.
    answer = ascii(row["answer"][:_CHARACTERS_SHOWN])
    more = "..." * (len(row["answer"]) > _CHARACTERS_SHOWN)
    return f"  line {row['line']}, {row['reason']}: {answer}{more}"
