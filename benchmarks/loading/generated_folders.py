"""Data folders of any size, written as token ids."""

import itertools
from pathlib import Path

import numpy as np

from fsdp_mt.corpus.binary import EOS, Binarized, DatasetWriter, dictionary_text

_CHUNK = 10**6  # sentences


def write_folder(folder: Path, directions: int, pairs: int, vocabulary: int, mean: int) -> Path:
    """`pairs` in each direction, of `mean` tokens. No two languages or directions share a file."""
    folder.mkdir()
    languages = [f"l{number}" for number in range(min(200, directions + 1))]
    steps = ((n, n + step) for step in itertools.count(1) for n in range(len(languages)))
    dictionary = dictionary_text([f"\u2581w{number}" for number in range(vocabulary)])
    for language in languages:
        (folder / f"dict.{language}.txt").write_text(dictionary, encoding="utf-8")
    rng, dtype = np.random.default_rng(0), np.dtype("<u2" if vocabulary <= 2**16 else "<u4")
    for numbers in itertools.islice(steps, directions):
        pair = [languages[number % len(languages)] for number in numbers]
        for split, count in (("train", pairs), ("valid", 4)):
            writers = [DatasetWriter(folder / f"{split}.{'-'.join(pair)}.{c}", dtype) for c in pair]
            for start in range(0, count, _CHUNK):
                shared = rng.integers(1, 2 * mean - 5, min(_CHUNK, count - start), np.int32)
                for writer in writers:
                    sizes = shared + rng.integers(1, 6, len(shared), np.int32)
                    tokens = rng.integers(4, vocabulary, sizes.sum(), dtype)
                    tokens[sizes.cumsum() - 1] = EOS
                    writer.add(Binarized(tokens, sizes, unknown={}))
            for writer in writers:
                writer.finish()
    return folder
