"""fairseq's formats, written without fairseq: the dictionary and the `mmap` dataset."""

import collections
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fsdp_mt.corpus.subwords import Subwords

_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_EOS, _UNK = _SPECIALS.index("</s>"), _SPECIALS.index("<unk>")
_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic, version, the tokens' type, sentences
_TYPE_CODES = {np.dtype("<u2"): 8, np.dtype("<u4"): 9}


@dataclass(frozen=True)
class Binarized:
    tokens: np.ndarray  # of all sentences, each with its </s>
    sizes: np.ndarray  # (sentences,)
    unknown: collections.Counter[str]  # the characters that have no piece


class Binarizer:
    """Turns text into the numbers that fairseq's dictionary gives to the subwords.

    Args:
        symbols: those of the dictionary, if it is not to have just the pieces, in their order.
    """

    def __init__(self, subwords: Subwords, symbols: Sequence[str] | None = None) -> None:
        self._subwords = subwords
        # No sentence has a line break, and a piece with one would break the dictionary's file.
        pieces = [p if p and not {"\r", "\n"} & set(p) else None for p in subwords.pieces()]
        self.symbols = symbols or list(dict.fromkeys([*_SPECIALS, *filter(None, pieces)]))
        self._ids = {symbol: number for number, symbol in enumerate(self.symbols)}
        self.dtype = np.dtype("<u2" if len(self.symbols) <= 2**16 else "<u4")
        self._numbers = np.array([self._ids.get(p or "", _UNK) for p in pieces], self.dtype)
        self._bytes = np.full(len(pieces), -1, np.int16)
        for number, value in subwords.byte_values().items():
            self._bytes[number] = value

    @property
    def has_bytes(self) -> bool:
        return bool((self._bytes >= 0).any())

    def encode(self, lines: Sequence[str]) -> Binarized:
        rows = self._subwords.encode_as_numbers(lines)
        sizes = np.fromiter(map(len, rows), np.int32, len(rows))
        pieces = np.fromiter(itertools.chain.from_iterable(rows), np.int32, sizes.sum())
        tokens, ends = self._numbers[pieces], sizes.cumsum()

        spelt = self._bytes[pieces]
        unknown = collections.Counter(spelt[spelt >= 0].astype(np.uint8).tobytes().decode())
        lossy = np.unique(ends.searchsorted(np.flatnonzero(tokens == _UNK), "right"))
        # A dictionary that was counted from encoded text has symbols that are no pieces.
        for row, texts in zip(lossy, self._subwords.encode([lines[n] for n in lossy]), strict=True):
            tokens[ends[row] - sizes[row] : ends[row]] = [self._ids.get(t, _UNK) for t in texts]
            unknown.update("".join(text for text in texts if text not in self._ids))
        return Binarized(np.insert(tokens, ends, _EOS), sizes + 1, unknown)


def dictionary_text(symbols: Sequence[str]) -> str:
    """That of dict.LANG.txt, which leaves out the special symbols."""
    counts = collections.Counter(symbols)
    return "".join(
        f"{symbol} 1{' #fairseq:overwrite' * (counts[symbol] > 1)}\n"
        for symbol in symbols[len(_SPECIALS) :]
    )


class DatasetWriter:
    """Writes PREFIX.bin as sentences come, and PREFIX.idx at the end."""

    def __init__(self, prefix: Path, dtype: np.dtype) -> None:
        self._prefix, self._dtype = prefix, dtype
        self._sizes: list[np.ndarray] = []

    def add(self, encoded: Binarized) -> None:
        with open(f"{self._prefix}.bin", "ab") as file:
            file.write(encoded.tokens.tobytes())
        self._sizes.append(encoded.sizes)

    def finish(self) -> int:
        """Write the index, and return the number of tokens."""
        sizes = np.concatenate(self._sizes, dtype="<i4")
        offsets = (sizes.cumsum(dtype="<i8") - sizes) * self._dtype.itemsize
        with open(f"{self._prefix}.idx", "wb") as file:
            file.write(_INDEX_HEADER.pack(b"MMIDIDX", 1, _TYPE_CODES[self._dtype], len(sizes)))
            file.write(sizes.data)
            file.write(offsets.data)
        return int(sizes.sum())
