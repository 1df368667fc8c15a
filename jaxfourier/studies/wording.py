"""Phrases that the claims and the report share when they put results into sentences."""

from collections.abc import Sequence

_MAX_LISTED = 10


def joined(items: Sequence[str], limit: int = _MAX_LISTED) -> str:
    """Return the items as "a, b and c". A long list ends with the number of further items."""
    if len(items) > limit:
        items = [*items[: limit - 1], f"{len(items) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def in_seeds(count: int, seeds: int) -> str:
    """Return a phrase such as "in 3 of 5 seeds", for an arm with several seeds."""
    if count == seeds:
        return "in both seeds" if seeds == 2 else f"in all {seeds} seeds"
    if count == 0:
        return "in neither seed" if seeds == 2 else f"in none of the {seeds} seeds"
    return f"in {count} of {seeds} seeds"
