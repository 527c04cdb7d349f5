"""Reading a file once gives each direction what reading it for that direction gives."""

import itertools
import json
import random

import pytest

from fsdp_mt.corpus.columns import text_batches
from fsdp_mt.corpus.columns.corpus_columns import CorpusColumns
from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.errors import DataError
from tests.support.data_folders import write


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(text_batches, "_LINES", 7)
    monkeypatch.setattr(text_batches, "_CHARACTERS", 25)


def corpora_at(path, pairs):
    found = find_corpora([str(path)], ReadOptions(parse_pairs(pairs)))
    return list(itertools.chain.from_iterable(found.values()))


def read_once(corpora, tmp_path):
    """The pairs of each corpus, and how many sentences were stored for them all."""
    columns = CorpusColumns(corpora, tmp_path / "batches")
    stored = sum(batch.size for batch in columns.read())
    sides = (
        [[line for part in column for line in part.read()] for column in columns.sides[corpus]]
        for corpus in corpora
    )
    return [list(zip(*each, strict=True)) for each in sides], stored


@pytest.mark.parametrize(
    ("labels", "pairs"),
    [
        ("en de fr it", "en-de,de-en,fr-de,it-en,en-en"),
        ("en pt pt-BR pt-PT de", "en-pt,pt-pt_BR,de-pt_BR,en-pt_PT,de-en"),
        ("en en-US de", "en_US-de,en_US-en,en-de"),
    ],
)
def test_records_with_any_labels_and_gaps(labels, pairs, tmp_path, caplog):
    rng, path, labels = random.Random(0), tmp_path / "all.jsonl", labels.split()
    rows = (rng.sample(labels, rng.randint(1, len(labels))) for _ in range(300))
    records = (
        {label: rng.choice([None, " ", f"{label} {n}", f"{label}\n{n}"]) for label in row}
        for n, row in enumerate(rows)
    )
    path.write_text("\n".join(map(json.dumps, records)))
    expected, warnings = list(map(list, corpora_at(path, pairs))), caplog.messages
    assert all(expected)
    assert warnings
    caplog.clear()
    assert read_once(corpora_at(path, pairs), tmp_path)[0] == expected
    assert caplog.messages == warnings


def test_parallel_files_are_stored_once_and_may_end_in_blank_lines(tmp_path):
    lines = {code: [f"{code * (1 + n % 5)} {n}" for n in range(30)] for code in ("en", "deu", "fr")}
    write(tmp_path, t_en=[*lines["en"], *" " * 9], t_deu=lines["deu"], t_fr=[*lines["fr"], ""])
    corpora = corpora_at(tmp_path / "t", "en-de,fr-en,de-fr")
    assert read_once(corpora, tmp_path) == (list(map(list, corpora)), 100)


@pytest.mark.parametrize("last_id", [9, 10])
def test_files_of_records_must_agree_in_their_ids(last_id, tmp_path):
    for code, ids in {"en": range(10), "de": range(10), "fr": [*range(9), last_id]}.items():
        records = (json.dumps({"id": n, "text": f"{code} {n}"}) for n in ids)
        (tmp_path / f"{code}.jsonl").write_text("\n".join(records))
    corpora = corpora_at(tmp_path, "en-de,en-fr")
    if last_id == 9:
        assert read_once(corpora, tmp_path) == (list(map(list, corpora)), 30)
    else:
        with pytest.raises(DataError, match=r"has the id 9, but line 10 of .*fr\.jsonl has 10"):
            read_once(corpora, tmp_path)
