"""Drops pieces from a sentencepiece model. Text that used none of them is split as before."""

import itertools
from collections.abc import Iterator, Mapping

from fsdp_mt.corpus.subwords import Subwords


def trim(subwords: Subwords, used: set[str], symbols: set[str]) -> Subwords:
    """Keep the `used` pieces, and those without which some text could no longer be spelt.

    Args:
        symbols: those of the dictionary, which may lack some pieces.
    """
    models = [_trim(side, used, symbols).model for side in subwords.sides]
    return Subwords(*models)


def _trim(subwords: Subwords, used: set[str], symbols: set[str]) -> Subwords:
    proto = subwords.proto()
    kinds, spec = proto.SentencePiece, proto.trainer_spec
    scores = {x.piece: x.score for x in proto.pieces if x.type in (kinds.NORMAL, kinds.UNUSED)}
    # A rare character may be only part of a longer piece. Bytes can spell that too.
    characters = {symbol for symbol in symbols if len(symbol) == 1}
    kept = {
        piece
        for piece in scores.keys() & symbols
        if piece in used or not (spec.byte_fallback or characters.issuperset(piece))
    }
    if spec.model_type == spec.BPE:
        kept |= {merged for piece in kept for merged in _merges(piece, scores)}
    pieces = [
        x for x in proto.pieces if x.piece not in scores or x.piece in kept or not x.piece[1:]
    ]
    for each in pieces:
        if each.piece in kept and each.piece not in symbols:
            each.type = kinds.UNUSED  # BPE passes through it, and never ends at it
    specs = {field.name: value for field, value in proto.ListFields() if "_spec" in field.name}
    return Subwords.of_proto(type(proto)(pieces=pieces, **specs))


def _merges(piece: str, scores: Mapping[str, float]) -> Iterator[str]:
    """The pieces that BPE makes on its way to this one: the best first, and of equals the left."""
    parts = list(piece)
    while joined := {
        place: left + right
        for place, (left, right) in enumerate(itertools.pairwise(parts))
        if left + right in scores
    }:
        place = max(joined, key=lambda each: scores[joined[each]])
        parts[place : place + 2] = [joined[place]]
        yield joined[place]
