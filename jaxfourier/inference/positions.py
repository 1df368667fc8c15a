"""Selects a range of positions from a site's array, whichever axes the site has."""


def position_axis(site_name: str) -> int:
    """Return the axis of the positions. In an attention pattern, that is the query's."""
    return 2 if site_name == "attn_pattern" else 1


def at_positions(site_name: str, positions: slice) -> tuple[slice, ...]:
    """Return the index of these positions in a site's array for a padded batch."""
    if site_name == "attn_pattern":  # Its axes are (prompts, heads, query, key).
        return slice(None), slice(None), positions, positions
    return slice(None), positions
