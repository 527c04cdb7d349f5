"""The static shape of a micro-batch in rows. The planner asks too, so this imports no numpy."""

from typing import NamedTuple


class Shape(NamedTuple):
    rows: int
    width: int


def usual_shape(max_tokens: int, width: int, is_streamed: bool = False) -> Shape:
    """Rows end in gaps, so a batch of `max_tokens` tokens gets 1/8 more places.

    The stream leaves room for the gaps itself, and so gets at most `max_tokens` places.
    """
    if is_streamed:
        return Shape(max(1, max_tokens // width), width)
    return Shape(-(-max_tokens * 9 // (8 * width)), width)
