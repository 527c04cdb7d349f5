"""The order in which a source gives its lines: a keyed permutation that is computed, not stored.

A pass shuffles the source's blocks of lines, and then the lines within each window of blocks. So
the reads of any moment fall into few blocks, which a network disk can keep up with.
"""

import numpy as np

_BLOCK_BITS = 9
_WINDOW_BITS = 16  # a source of at most this many lines is shuffled whole
_ROUNDS = ((0, 0x9E3779B1), (5, 0x85EBCA6B), (11, 0xC2B2AE35), (16, 0x27D4EB2F))
_PIECE = 2**14  # elements that stay in the cache from one operation to the next


def lines_at(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The line that a source of `sizes[i]` lines gives as its `positions[i]`-th, for each i.

    Positions count on from pass to pass. `keys` are the sources' own random numbers, as uint32.
    """
    lines = np.empty_like(positions)
    for start in range(0, len(lines), _PIECE):
        own = slice(start, start + _PIECE)
        lines[own] = _lines_at(positions[own], sizes[own], keys[own])
    return lines


def _lines_at(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    passes, places = np.divmod(positions, sizes)
    keys = scrambled(keys + scrambled(passes))
    windows = places >> _WINDOW_BITS
    firsts = windows << _WINDOW_BITS
    room = np.minimum(sizes - firsts, 1 << _WINDOW_BITS)
    places = firsts + _permuted(places - firsts, room, scrambled(keys + scrambled(windows + 1)))

    blocks, whole_blocks = places >> _BLOCK_BITS, sizes >> _BLOCK_BITS
    is_moved = (blocks < whole_blocks) & (sizes > 1 << _WINDOW_BITS)
    if is_moved.any():
        blocks *= is_moved
        moved = _permuted(blocks, np.where(is_moved, whole_blocks, 1), keys)
        places += (moved - blocks) << _BLOCK_BITS
    # The lines after the last whole block would otherwise end every pass.
    return (places + keys) % sizes


def scrambled(values: np.ndarray) -> np.ndarray:
    """A 32-bit hash of each value's low 32 bits."""
    x = values.astype(np.uint32)
    for _, factor in _ROUNDS[:2]:
        x ^= x >> np.uint32(15)
        x *= np.uint32(factor)
    return x ^ (x >> np.uint32(16))


def _permuted(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each value's image under its key's permutation of `range(size)`.

    The rounds permute the next power of two. A value that lands outside the range goes through
    them again until it is back inside, which keeps the whole a permutation.
    """
    bits = np.frexp(sizes - 1)[1].astype(np.uint32)
    one = np.uint32(1)
    columns = (values.astype(np.uint32), sizes.astype(np.uint32), keys, (one << bits) - one)
    left = np.stack([*columns, (bits >> one) + one])
    images, rows = np.empty_like(values), np.arange(len(values))
    while len(rows):
        x, limits, keys, masks, shifts = left
        for turn, factor in _ROUNDS:
            x += keys >> np.uint32(turn)
            x *= np.uint32(factor)
            x &= masks
            x ^= x >> shifts
        images[rows] = x
        outside = np.flatnonzero(x >= limits)
        left, rows = left.take(outside, axis=1), rows[outside]
    return images
