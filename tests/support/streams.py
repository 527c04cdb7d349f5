"""Data folders whose sentences say where they are from, written without a tokenizer."""

import numpy as np

from fsdp_mt.corpus.binary import EOS, Binarized, DatasetWriter, dictionary_text
from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.stream.cutting import BatchLimits
from fsdp_mt.stream.draws import Catalog
from fsdp_mt.stream.micro_batches import MicroBatches, Mix
from fsdp_mt.stream.stream_sources import find_sources

SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{n}" for n in range(60))]
LIMITS = BatchLimits(600, None, 1, None, 100, 100)


def write_side(prefix, sizes, rng):
    tokens = rng.integers(4, len(SYMBOLS), sizes.sum()).astype("<u2")
    tokens[sizes.cumsum() - 1] = EOS
    prefix.with_name(f"{prefix.name}.bin").unlink(missing_ok=True)
    writer = DatasetWriter(prefix, tokens.dtype)
    writer.add(Binarized(tokens, sizes, {}))
    writer.finish()


def write_folder(folder, sizes, split="train", seed=0, longest=20):
    """`sizes` has the number of pairs of each direction. Returns their sources."""
    folder.mkdir(exist_ok=True, parents=True)
    rng = np.random.default_rng(seed)
    for name, size in sizes.items():
        lengths = rng.integers(2, longest, size, np.int32)
        for language in name.split("-"):
            (folder / f"dict.{language}.txt").write_text(dictionary_text(SYMBOLS))
            noise = rng.integers(0, 3, size, np.int32)
            write_side(folder / f"{split}.{name}.{language}", lengths + noise, rng)
    return find_sources([folder], split, parse_pairs(",".join(sizes)))


class Plan:
    """The stream's micro-batches, as lists of (source, line)."""

    def __init__(self, sources, shares, limits=LIMITS, seed=1, state=None):
        self._catalog = Catalog(sources, np.zeros((2, len(sources)), int), seed)
        self._limits = limits
        self.batches = MicroBatches(self._catalog, limits, mix := self.mix(shares))
        if state:
            self.batches.restore(state, mix)

    def mix(self, shares):
        return Mix.of(self._catalog, np.array(shares) / sum(shares), self._limits, lambda _: 1.0)

    def take(self, count, ranks=1, rank=0):
        batches = (self.batches.take(ranks, rank) for _ in range(count))
        return [list(zip(b.sources.tolist(), b.lines.tolist(), strict=True)) for b in batches]

    def state(self):
        return self.batches.state_at(self.batches.place)
