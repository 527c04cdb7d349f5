"""Random corpora in every format and packing, whole and damaged.

READER_SEEDS=5000 draws that many for each writer and test.
"""

import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from fsdp_mt.corpus.compression import OPENERS
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.formats import FORMATS
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.errors import DataError
from tests.support.corpus_files import sentence, unzipped, zipped
from tests.support.corpus_writers import ARCHIVES, COMPRESSIONS, WRITERS

SEEDS = range(int(os.environ.get("READER_SEEDS", 100)))
EN_DE = Pair("en", "de")
HANG = 20  # CPU seconds for one small file

each_writer = pytest.mark.parametrize("write", [w for each in WRITERS.values() for w in each])
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def test_every_format_and_compression_has_a_writer():
    assert [each.name for each in FORMATS if not WRITERS.get(each.name)] == []
    assert COMPRESSIONS.keys() == OPENERS.keys()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The pairs in these files, which lie in the folder corpus-SEED."""
    monkeypatch.chdir(tmp_path)

    def pairs_in(files, seed):
        folder = Path(f"corpus-{seed}")
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        path = folder if len(files) > 1 else folder / next(iter(files))
        signal.setitimer(signal.ITIMER_PROF, HANG)
        try:
            corpora = find_corpora([str(path)], ReadOptions([EN_DE]))[EN_DE]
            return [pair for corpus in corpora for pair in corpus]
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            shutil.rmtree(folder)

    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("The reader hangs."))
    yield pairs_in
    signal.signal(signal.SIGPROF, before)


def random_pairs(rng):
    return [(sentence(rng), sentence(rng)) for _ in range(rng.randint(3, 8))]


def encoded(files, rng):
    """With any line ending, and with or without the last one and a byte-order mark."""

    def encode(text):
        text = rng.choice([text, text[:-1]]).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        encoding = rng.choice(["utf-8", "utf-8", "utf-16-le", "utf-16-be"])
        mark = rng.choice(["", "\ufeff"]) if encoding == "utf-8" else "\ufeff"
        return (mark + text).encode(encoding)

    return {name: encode(each) if isinstance(each, str) else each for name, each in files.items()}


def packed(files, rng):
    """Compressed or not, and in an archive or not."""
    if suffix := rng.choice(["", "", *COMPRESSIONS]):
        files = {name + suffix: COMPRESSIONS[suffix](content) for name, content in files.items()}
    if suffix := rng.choice([""] * len(ARCHIVES) + list(ARCHIVES)):
        inside = rng.choice(["", "./", "v1/text/"])
        members = {inside + name: content for name, content in files.items()}
        files = {f"c{suffix}": ARCHIVES[suffix]({**members, "README": b"About it"})}
    return files


def damaged(files, rng):
    """One of them is cut, has lost or repeats a stretch, or has other bytes in a few places."""
    name = rng.choice(list(files))
    if name.endswith(".xlsx") and rng.random() < 0.7:  # or the zip's checksums would catch it all
        return {name: zipped(damaged(unzipped(files[name]), rng))}
    content = bytearray(files[name])
    start, end = sorted(rng.choices(range(len(content.rstrip(b"\0"))), k=2))
    match rng.randrange(6):
        case 0:
            del content[end:]
        case 1:
            del content[start:end]
        case 2:
            content[end:end] = content[start:end]
        case 3:
            content[start], content[end] = rng.randbytes(2)
        case _:
            for at in (start, end, rng.randint(start, end)):
                content[at : at + rng.randint(0, 3)] = rng.choices(b'\t\n\r",;<{[&\\09\xff', k=2)
    return {**files, name: bytes(content)}


@each_writer
def test_any_way_of_saving_gives_the_same_pairs(write, read):
    for seed in SEEDS:
        rng = random.Random(f"{write.__name__} {seed}")
        pairs = random_pairs(rng)
        assert read(packed(encoded(write(pairs, rng), rng), rng), seed) == pairs, seed


@each_writer
def test_a_damaged_file_is_read_or_named_but_never_crashes(write, read):
    messages = {}
    for seed in SEEDS:
        rng = random.Random(f"{write.__name__} {seed}")
        files = encoded(write(random_pairs(rng), rng), rng)
        if rng.random() < 0.7:
            files = packed(damaged(files, rng), rng)
        else:
            files = damaged(packed(files, rng), rng)
        try:
            pairs = read(files, seed)
        except DataError as error:
            messages[seed] = str(error)
        else:
            assert all("\n" not in text and text.encode() for p in pairs for text in p if text), (
                seed
            )
    assert len(messages) > len(SEEDS) / 5
    unclear = {s: m for s, m in messages.items() if f"corpus-{s}" not in m or len(m) > 1000}
    assert unclear == {}
