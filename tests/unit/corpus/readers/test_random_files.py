"""Random corpora in every format, whole and damaged."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from xml.sax.saxutils import escape

import pytest
from backports import zstd

from tests.support.corpus_files import sentence, tmx

PACKERS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
PACKERS[".zst"] = zstd.compress


def saved_as(kind, pairs, rng):
    """The files of a corpus, with random labels, order, extra columns, title and blank rows."""
    labels = rng.choice(["en de", "EN DE", "en-US de_DE", "eng_Latn deu_Latn"]).split()
    if kind == "text":
        return {f"c.{labels[n]}": "".join(f"{pair[n]}\n" for pair in pairs) for n in (0, 1)}
    order = rng.sample([0, 1, 2], 3)
    header = [[*labels, "fr"][n] for n in order]
    rows = [[[*pair, sentence(rng)][n] for n in order] for pair in pairs]
    if kind == "tmx":
        return {"c.tmx": tmx(*(zip(header, map(escape, row), strict=True) for row in rows))}
    if kind == "jsonl":
        records = [dict(zip(header, row, strict=True)) for row in rows]
        records = rng.choice([records, [{"id": 1, "translation": record} for record in records]])
        lines = [json.dumps(record, ensure_ascii=rng.random() < 0.5) for record in records]
        return {"c.jsonl": rng.choice(["\n", "\n\n"]).join(lines) + "\n"}
    rows = [*rng.choice([[], [["My corpus"], []]]), header, *rows]
    rows.insert(rng.randint(0, len(rows)), rng.choice([[], ["", "", ""]]))
    if kind == "plain tsv":
        return {"c.tsv": "".join("\t".join(row) + "\n" for row in rows)}
    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    delimiter = "\t" if kind == "quoted tsv" else rng.choice(",;")
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    return {f"c.{kind[-3:]}": text.getvalue()}


@pytest.mark.parametrize("kind", ["text", "plain tsv", "quoted tsv", "csv", "jsonl", "tmx"])
def test_any_way_of_saving_gives_the_same_pairs(kind, preview):
    for seed in range(60):
        rng = random.Random(seed)
        pairs = [(sentence(rng), sentence(rng)) for _ in range(rng.randint(3, 8))]
        files = {}
        for name, text in saved_as(kind, pairs, rng).items():
            text = rng.choice([text, text[:-1]]).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
            encoding = rng.choice(["utf-8", "utf-16-le", "utf-16-be"])
            mark = rng.choice(["", "\ufeff"]) if encoding == "utf-8" else "\ufeff"
            suffix = rng.choice(list(PACKERS))
            files[f"{seed}{name}{suffix}"] = PACKERS[suffix]((mark + text).encode(encoding))
        assert preview(files) == pairs, seed


@pytest.mark.parametrize("kind", ["text", "plain tsv", "csv", "jsonl", "tmx"])
def test_a_damaged_file_is_read_or_named_but_never_crashes(kind, preview):
    messages = []
    for seed in range(100):
        rng = random.Random(seed)
        saved = saved_as(kind, [(sentence(rng), sentence(rng)) for _ in range(3)], rng)
        files = {f"{seed}{name}": bytearray(text.encode()) for name, text in saved.items()}
        content = next(iter(files.values()))
        for _ in range(3):
            start = rng.randrange(len(content))
            content[start : start + rng.randint(0, 3)] = rng.choices(b'\t\n\r",;<{[\xff', k=2)
        try:
            preview(files)
        except SystemExit as error:
            messages.append((f"{seed}c.", str(error)))
    assert len(messages) > 20
    assert [message for name, message in messages if name not in message] == []
