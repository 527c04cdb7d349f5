"""The static shape of a micro-batch in rows. The planner asks too, so this imports no numpy."""

from typing import NamedTuple


class Shape(NamedTuple):
    rows: int
    width: int


def usual_shape(max_tokens: int, width: int) -> Shape:
    """Rows end in gaps, so a full batch needs more than `max_tokens` places. It gets 1/8 more."""
    return Shape(-(-max_tokens * 9 // (8 * width)), width)
