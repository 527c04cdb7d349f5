"""fairseq's formats, written and read without fairseq: the dictionary and the `mmap` dataset."""

import collections
import io
import itertools
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import DataError

_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
EOS, _UNK = _SPECIALS.index("</s>"), _SPECIALS.index("<unk>")
_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic, version, the tokens' type, sentences
SIZES_AT = _INDEX_HEADER.size  # an index has all sizes, and then all offsets in bytes
_TYPE_CODES = {np.dtype("<u2"): 8, np.dtype("<u4"): 9}
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_OTHER_FORMATS = (b"TNTIDX", b"HUFFIDX")  # of --dataset-impl lazy, cached and huffman
_OVERWRITE = " #fairseq:overwrite"
_PLAIN_LINE = re.compile(r"^(.*) [0-9]+$", re.MULTILINE)


@dataclass(frozen=True)
class Binarized:
    tokens: np.ndarray  # of all sentences, each with its </s>
    sizes: np.ndarray  # (sentences,)
    unknown: dict[int, str]  # the characters that have no piece, for each sentence with any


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
        unknown: dict[int, str] = {}
        for row in np.unique(ends.searchsorted(np.flatnonzero(spelt >= 0), "right")).tolist():
            values = spelt[ends[row] - sizes[row] : ends[row]]
            unknown[row] = values[values >= 0].astype(np.uint8).tobytes().decode()
        lossy = np.unique(ends.searchsorted(np.flatnonzero(tokens == _UNK), "right")).tolist()
        # A dictionary that was counted from encoded text has symbols that are no pieces.
        for row, texts in zip(lossy, self._subwords.encode([lines[n] for n in lossy]), strict=True):
            tokens[ends[row] - sizes[row] : ends[row]] = [self._ids.get(t, _UNK) for t in texts]
            unknown[row] = unknown.get(row, "") + "".join(t for t in texts if t not in self._ids)
        return Binarized(np.insert(tokens, ends, EOS), sizes + 1, unknown)


def dictionary_text(symbols: Sequence[str]) -> str:
    """That of dict.LANG.txt, which leaves out the special symbols."""
    counts = collections.Counter(symbols)
    return "".join(
        f"{symbol} 1{_OVERWRITE * (counts[symbol] > 1)}\n" for symbol in symbols[len(_SPECIALS) :]
    )


def read_dictionary(path: Path) -> list[str]:
    """All symbols, in the order of their ids."""
    return _parse_dictionary(path.read_bytes(), path)


def inode(path: Path | str) -> tuple[int, int]:
    """What the hard links to one file have in common."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


class DictionaryCache:
    """A folder has a dictionary for each language, and most are links or copies of one."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, int], list[str]] = {}
        self._by_content: list[tuple[bytes, list[str]]] = []

    def read(self, path: Path) -> list[str]:
        """As `read_dictionary`, but equal files give the very same list."""
        if (key := inode(path)) not in self._by_inode:
            content = path.read_bytes()
            symbols = next((known for other, known in self._by_content if other == content), None)
            if symbols is None:
                symbols = _parse_dictionary(content, path)
                self._by_content.append((content, symbols))
            self._by_inode[key] = symbols
        return self._by_inode[key]


def _parse_dictionary(content: bytes, path: Path) -> list[str]:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8").read()
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text.") from error
    symbols = [*_SPECIALS, *_PLAIN_LINE.findall(text)]
    if text.endswith("\n") and len(set(symbols)) == len(_SPECIALS) + text.count("\n"):
        return symbols  # each line is plain, and has a symbol of its own
    symbols, seen = list(_SPECIALS), set(_SPECIALS)
    lines = [line.rstrip() for line in io.StringIO(text)]
    for number, line in enumerate(lines, 1):
        symbol, space, count = line.removesuffix(_OVERWRITE).rpartition(" ")
        if not (space and count.strip().lstrip("+-").isdecimal()):
            raise DataError(f"Line {number:,} of {path} is not a symbol and its count.")
        if symbol in seen and not line.endswith(_OVERWRITE):
            raise DataError(f"Line {number:,} of {path} repeats the symbol {symbol!r}.")
        symbols.append(symbol)
        seen.add(symbol)
    return symbols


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


@dataclass(frozen=True)
class DatasetReader:
    """Reads stretches of PREFIX.bin, and raises DataError where PREFIX.idx doesn't describe it."""

    index: Path
    tokens: Path
    dtype: np.dtype
    sentences: int

    @classmethod
    def open(cls, prefix: Path) -> "DatasetReader | None":
        """Check the lengths of both files. None stands for another of fairseq's formats."""
        index, tokens = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        header = _read_at(index, 0, _INDEX_HEADER.size)
        index_bytes, token_bytes = index.stat().st_size, tokens.stat().st_size
        if header.startswith(_OTHER_FORMATS):
            return None
        if len(header) < _INDEX_HEADER.size:
            raise DataError(f"{index} is cut short: it has {index_bytes} bytes.")
        magic, version, code, sentences = _INDEX_HEADER.unpack(header)
        if (magic.rstrip(b"\0"), version) != (b"MMIDIDX", 1) or code not in _TYPES:
            raise DataError(f"{index} doesn't start as an index of token ids does.")
        if index_bytes != (needed := _INDEX_HEADER.size + 12 * sentences):
            raise DataError(f"{index} has {index_bytes:,} bytes, but its header needs {needed:,}.")
        if not sentences:
            raise DataError(f"{index} lists no sentences.")
        reader = cls(index, tokens, np.dtype(_TYPES[code]), sentences)
        (size,), (offset,) = reader._entries(sentences - 1, sentences)
        if token_bytes != (needed := int(offset) + int(size) * reader.dtype.itemsize):
            raise DataError(f"{tokens} has {token_bytes:,} bytes, but {index} lists {needed:,}.")
        return reader

    @property
    def offsets_at(self) -> int:
        return SIZES_AT + 4 * self.sentences

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of these sentences, and their sizes."""
        # With one more entry, stretches that follow each other are known to join up.
        sizes, offsets = self._entries(start, min(stop + 1, self.sentences))
        ends = offsets + sizes * self.dtype.itemsize
        is_inside = offsets[0] >= 0 and ends[-1] <= self.tokens.stat().st_size
        if not (is_inside and (sizes >= 0).all() and np.array_equal(ends[:-1], offsets[1:])):
            raise DataError(
                f"{self.index} is damaged between sentences {start + 1:,} and {stop:,}."
            )
        sizes = sizes[: stop - start]
        return np.fromfile(self.tokens, self.dtype, sizes.sum(), offset=int(offsets[0])), sizes

    def _entries(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = _read_at(self.index, SIZES_AT + 4 * start, 4 * (stop - start))
        offsets = _read_at(self.index, self.offsets_at + 8 * start, 8 * (stop - start))
        return np.frombuffer(sizes, "<i4").astype(np.int64), np.frombuffer(offsets, "<i8")


def _read_at(path: Path, offset: int, size: int) -> bytes:
    """Several times as fast as np.fromfile, which counts with thousands of files."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.pread(file, size, offset)
    finally:
        os.close(file)
