"""Test sets from raw files, and their further references."""

import gzip
from pathlib import Path

import pytest

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.errors import FsdpMtError
from fsdp_mt.scoring.raw_sets import raw_sets

FIRST, SECOND = ["Eins", "Zwei"], ["Ein Ding", "Zwei Dinge"]


def side(tag, attributes, lines):
    segments = "".join(f'<seg id="{n}">{line}</seg>' for n, line in enumerate(lines, 1))
    return f"<{tag} {attributes}><p>{segments}</p></{tag}>"


FILES = {
    "t.en": "One\nTwo\n",
    "t.de": "Eins\nZwei\n",
    "t.fr": "Un\nDeux\n",
    "second.txt": "Ein Ding\r\nZwei Dinge\r\n\r\n",
    "long.txt": "a\nb\nc\n",
    "blank.en": "One\nTwo\n",
    "blank.de": "\n\n",
    "second.csv": "de,en\nEin Ding,One\nZwei Dinge,Two\n",
    "swapped.csv": "de,en\nZwei Dinge,Two\nEin Ding,One\n",
    "headed.tsv": "en\tde\tother\nOne\tEins\tEin Ding\nTwo\tZwei\tZwei Dinge\n",
    "bare.tsv": "One\tEins\tEin Ding\nTwo\tZwei\tZwei Dinge\n",
    "t.jsonl": '{"en": "One", "de": "Eins", "b": "Ein Ding"}\n'
    '{"en": "Two", "de": "Zwei", "b": "Zwei Dinge"}\n',
    "wmt.xml": '<dataset><doc id="a">'
    + side("src", 'lang="en"', ["One", "Two"])
    + side("ref", 'lang="de" translator="A"', FIRST)
    + side("ref", 'lang="de" translator="B"', SECOND)
    + "</doc></dataset>",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("second.gz").write_bytes(gzip.compress(FILES["second.txt"].encode()))


def read(path, pairs="en-de", given=None, **further):
    sets = raw_sets(path, ReadOptions(parse_pairs(pairs), given or {}), **further)
    return {str(pair): test for pair, test in sets.items()}


def test_nothing_is_filtered():
    sources, references = ["a", "a", "", "b " * 2000], ["a", "a", "c", "d"]
    Path("all.en").write_text("\n".join(sources))
    Path("all.de").write_text("\n".join(references))
    assert read("all")["en-de"][:2] == (sources, [references])


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("t", {"files": ["second.txt"]}),
        ("t", {"files": ["deu=second.gz"]}),
        ("t", {"files": ["en-de=second.csv"]}),
        ("headed.tsv", {"columns": ["other"]}),
        ("t.jsonl", {"columns": ["de=b"]}),
        ("bare.tsv", {"columns": ["3"], "given": {"en": "1", "de": "2"}}),
        ("wmt.xml", {"columns": ["ref:B"]}),
    ],
)
def test_a_further_reference_is_read(path, options):
    assert read(path, **options)["en-de"][:2] == (["One", "Two"], [FIRST, SECOND])


def test_a_reference_serves_the_directions_that_its_label_names():
    sets = read("t", "en-de,fr-de,en-fr", files=["de=second.txt", "fr-de=second.gz"])
    assert [len(test.references) for test in sets.values()] == [2, 3, 1]


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("t", {"files": ["long.txt"]}, "long.txt has 3 sentences, but --test has 2 for en-de"),
        ("t", {"files": ["swapped.csv"]}, "Sentence 1 of --ref swapped.csv translates 'Two'"),
        ("t", {"files": ["lost.txt"]}, "lost.txt is not a file"),
        ("t", {"files": ["en=second.txt"]}, "is for en, .* The targets are de"),
        ("t", {"files": ["second.txt"], "pairs": "en-de,en-fr"}, "--ref de=second.txt"),
        ("t", {"columns": ["other"]}, "gives a reference that en-de has already"),
        ("headed.tsv", {"columns": ["lost"]}, "--ref-column lost"),
        ("wmt.xml", {"columns": ["ref:C"]}, "--ref-column ref:C"),
        ("blank", {}, "has no text in de"),
    ],
)
def test_faulty_references_are_refused(path, options, message):
    with pytest.raises(FsdpMtError, match=message):
        read(path, **options)
