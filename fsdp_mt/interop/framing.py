"""The symbols around a model's text."""

from typing import NamedTuple

from fsdp_mt.corpus.pairs import Pair

SPECIALS = BOS, PAD, EOS, UNK = "<s>", "<pad>", "</s>", "<unk>"
SUBWORD_FILE = "sentencepiece.bpe.model"  # where fairseq and transformers look for one of any kind


class Framing(NamedTuple):
    """The symbols that aren't text. In them, {source} and {target} stand for language codes."""

    before: list[str]  # the source
    after: list[str]
    start: list[str]  # of the decoder: its first input, then any that it is made to choose

    @property
    def has_fixed_start(self) -> bool:
        """Whether the decoder's first input is the same in every direction."""
        return self.start[0] in (EOS, PAD)

    def of(self, pair: Pair) -> "Framing":
        return Framing(*([symbol.format(**pair._asdict()) for symbol in part] for part in self))
