"""Our vocabulary and sentencepiece model as a tokenizer of the `tokenizers` library."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.interop.framing import EOS, SPECIALS, UNK, Framing

_SPACE = "\u2581"
_NEVER = -1e4  # a score that any other split beats


class Pieces:
    """The inside of a sentencepiece model."""

    def __init__(self, subwords: Subwords) -> None:
        proto = subwords.proto()
        kinds, trainer = proto.SentencePiece, proto.trainer_spec
        self.kind: str = trainer.ModelType.Name(trainer.model_type).lower()
        self.marks_word_ends: bool = trainer.treat_whitespace_as_suffix
        self.normalizer = proto.normalizer_spec
        self.bytes = {each.piece for each in proto.pieces if each.type == kinds.BYTE}
        self._has_unused = any(each.type == kinds.UNUSED for each in proto.pieces)
        self.scores: dict[str, float] = {
            each.piece: each.score
            for each in proto.pieces
            if each.type in (kinds.NORMAL, kinds.USER_DEFINED)
        }

    def are_among(self, symbols: Collection[str]) -> bool:
        """Not so if a dictionary was counted from text. Pieces with a line break don't matter."""
        missing = {*self.scores, *self.bytes}.difference(symbols)
        return not self._has_unused and all({"\r", "\n"} & set(piece) for piece in missing)

    def obstacles(self) -> Iterator[str]:
        if self.kind not in ("unigram", "bpe"):
            yield f"Its sentencepiece model is of the type {self.kind}, and not unigram or bpe."
        if self.marks_word_ends:
            yield "Its sentencepiece model marks the ends of words, and not their starts."


def build_tokenizer(
    symbols: Sequence[str], pieces: Pieces | None, languages: Collection[str], framing: Framing
) -> Tokenizer:
    """One text gets the `framing`. A second text takes the place of the language token in that.

    Args:
        pieces: None for a model of words that spaces divide.
        languages: their tokens.
    """
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    special = {*SPECIALS, *languages}
    if pieces:
        tokenizer = Tokenizer(_model(ids, pieces))
        tokenizer.normalizer = normalizers.Sequence(list(_normalizers(pieces.normalizer)))
        if pieces.bytes:  # or text that looks like a byte's piece would become that byte
            inside = Regex("(?<=<)0(?=x[0-9A-F]{2}>)")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(inside, "merged_with_next")
        unmark = decoders.Replace(_SPACE, " ")
        trim = decoders.Replace(Regex(r"\A +"), "")
        tokenizer.decoder = decoders.Sequence(
            [unmark, decoders.ByteFallback(), decoders.Fuse(), trim]
        )
        # Such as unused rows. One character that is no piece is still found, as unknown text.
        special |= {each for each in ids.keys() - pieces.scores - pieces.bytes if each[1:]}
    else:
        tokenizer = Tokenizer(models.WordLevel(ids, UNK))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(sorted(special, key=ids.__getitem__))

    single = [*framing.before, "$A", *framing.after]
    pair = [each if each in ("$A", EOS) else "$B" for each in single]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=pair if "$B" in pair else ["$A", "$B", EOS],
        special_tokens=[(each, ids[each]) for each in {*framing.before, *framing.after}],
    )
    return tokenizer


def _model(ids: dict[str, int], pieces: Pieces) -> models.Model:
    has_bytes = bool(pieces.bytes)
    if pieces.kind == "unigram":
        scored = [(symbol, pieces.scores.get(symbol, _NEVER)) for symbol in ids]
        return models.Unigram(scored, ids[UNK], byte_fallback=has_bytes)
    scores = {piece: score for piece, score in pieces.scores.items() if piece in ids}
    return models.BPE(ids, _merges(scores), unk_token=UNK, fuse_unk=True, byte_fallback=has_bytes)


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """sentencepiece joins any two neighbours that make a piece, the best piece first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizers(spec: Any) -> Iterator[normalizers.Normalizer]:
    """What `Subwords.encode` does to a line, and then sentencepiece."""
    yield normalizers.Replace("\t", " ")
    yield normalizers.Replace(Regex(r"\A[ \r\n]+|[ \r\n]+\z"), "")
    if spec.precompiled_charsmap:
        yield normalizers.Precompiled(spec.precompiled_charsmap)
    if spec.remove_extra_whitespaces:
        yield normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")
    if spec.add_dummy_prefix:
        yield normalizers.Prepend(_SPACE)
    yield normalizers.Replace(" ", _SPACE)
