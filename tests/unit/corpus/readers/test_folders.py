"""Folders, and the archives that are read like them."""

import gzip
import json
import tarfile
import zipfile

import pytest

from fsdp_mt.corpus import compression
from fsdp_mt_cli.main import main
from tests.support.corpus_files import PAIRS, ROWS, tarred, tmx, zipped

ENGLISH, GERMAN = ("".join(f"{text}\n" for text in side) for side in zip(*PAIRS, strict=True))
HELLO, BYE = (tmx([("en", english), ("de", german)]) for english, german in PAIRS)
MOSES = {"Toy.de-en.de": GERMAN, "Toy.de-en.en": ENGLISH}
SIDE_FILES = {
    "README": "Toy\tcorpus\n",
    "README.en": "About\n",
    "README.de": "Über\n",
    "LICENSE": "Free\n",
    "__MACOSX/._c.tmx": b"\0\5\26\7",
    ".DS_Store": b"\0\0\0\1",
}
LAYOUTS = {
    "moses": {
        **MOSES,
        "Toy.de-en.ids": "a\tb\n",
        "Toy.de-en.xml": "<?xml version='1.0'?><cesAlign/>",
    },
    "vocabularies": MOSES
    | dict.fromkeys(["dict.en.txt", "dict.de.txt", "vocab.en", "vocab.de"], "a 1"),
    "other pairs": {**MOSES, "Toy.en-fr.en": "Yes\n", "Toy.en-fr.fr": "Oui\n"},
    "tables about it": {**MOSES, "counts.csv": "pairs,2\n", "notes.tsv": "a\tb\tc\n"},
    "nested": {"./v1/a/c.en.txt": ENGLISH, "./v1/a/c.de.txt.gz": gzip.compress(GERMAN.encode())},
    "compressed copies": {**MOSES, "Toy.de-en.de.gz": gzip.compress(b"old\n")},
    "shards": {"part-10.tmx": BYE, "part-2.tmx": HELLO, "fr.tmx": tmx([("en", "a"), ("fr", "b")])},
    "two formats": {"a/memory.xml": HELLO, "b.csv": "de,en\nTschüss,Bye\n"},
    "a translated readme": {"1.tmx": HELLO, "README.md.tmx": BYE},
    "unheaded shards": dict(zip(["1.tsv", "2.tsv"], ROWS.splitlines(), strict=True)),
    "one file": {"deu.txt": ROWS.encode("utf-16"), "_about.txt": "Tab-delimited\n"},
}
CONTAINERS = {
    "c": lambda files: {f"c/{name}": content for name, content in files.items()},
    "c.zip": lambda files: {"c.zip": zipped({"empty/": "", **files})},
    "c.tar.gz": lambda files: {"c.tar.gz": gzip.compress(tarred(files))},
}


@pytest.mark.parametrize("place", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_corpus_is_found_among_other_files(layout, place, preview):
    assert preview(CONTAINERS[place]({**SIDE_FILES, **LAYOUTS[layout]}), path=place) == PAIRS


@pytest.mark.parametrize("place", CONTAINERS)
def test_splits_are_never_joined(place, preview):
    files = {"v1/train.en": ENGLISH, "v1/train.de": GERMAN, "v1/test/c.tmx": BYE}
    with pytest.raises(SystemExit, match=rf"several splits: .* like '{place}/v1/\*train\*'"):
        preview(CONTAINERS[place](files), path=place)
    named = f"en={place}/v1/train.en,de={place}/v1/train.de"
    for path in (f"{place}/v1/*train*", f"{place}/v1/train", f"{place}/v1/train.en", named):
        assert preview({}, path=path) == PAIRS
    for path in ("v1/test", "*/test", "v1/test/c.tmx"):
        assert preview({}, path=f"{place}/{path}") == PAIRS[1:]


def test_what_is_joined_or_left_out_is_said(preview, caplog):
    preview({"c.zip": zipped(LAYOUTS["shards"])})
    assert caplog.text == ""
    preview({"d.zip": zipped({**LAYOUTS["two formats"], "stats.json": "{", "more.zip": ""})})
    assert "2 corpora at d.zip are joined for en-de: a/memory.xml, b.csv" in caplog.text
    assert "d.zip/stats.json is left out" in caplog.text
    assert "archives in d.zip are not opened: more.zip" in caplog.text


def test_a_prefix_wins_over_a_folder_of_its_name(preview):
    assert preview({"c.en": ENGLISH, "c.de": GERMAN, "c/a.tmx": BYE}, path="c") == PAIRS


def test_an_archive_is_known_by_its_content(preview):
    assert preview({"c.mqxlz": zipped({"folder\\c.tmx": BYE}, zipfile.ZIP_LZMA)}) == PAIRS[1:]
    assert preview({"download": gzip.compress(tarred(MOSES))}) == PAIRS


def test_each_language_may_have_an_archive_of_its_own(preview):
    files = {
        "c.en.zip": zipped({"a.txt": ENGLISH, "README": ""}),
        "c.de.tar": tarred({"b": GERMAN}),
    }
    assert preview(files, path="c") == preview({}, path="en=c.en.zip,de=c.de.tar") == PAIRS
    with pytest.raises(SystemExit, match=r"holds 2 files.* like m\.zip/Toy\.de-en\.de"):
        preview({"m.zip": zipped(MOSES)}, path="en=c.en.zip,de=m.zip")


def test_a_side_file_need_not_be_unicode(preview):
    files = {**MOSES, "Toy.de-en.xml": "<cesAlign from='Tür'/>".encode("latin-1")}
    assert preview({"c.zip": zipped(files)}) == PAIRS


def test_links_in_an_archive_are_not_followed(preview, tmp_path):
    link = tarfile.TarInfo("link.tmx")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside.tmx")
    assert preview({"c.tar": link.tobuf() + tarred(MOSES), "outside.tmx": BYE}) == PAIRS


def test_prepare_reads_an_archive_and_reports_its_files(tmp_path, capsys):
    archive = tmp_path / "c.zip"
    archive.write_bytes(zipped(MOSES))
    flags = [f"--train={archive}", f"--out={tmp_path / 'data'}", "--workers=1", "--json"]
    main(["prepare", "--pairs=en-de,de-en", *flags])
    report = json.loads(capsys.readouterr().out)["splits"]["train"]["de-en"]
    assert report["read"] == 2
    assert sorted(report["files"]) == [f"{archive}/{name}" for name in MOSES]


def with_password(content):
    """Sets the flag in the archive's list."""
    flags = content.rindex(b"PK\1\2") + 8
    return content[:flags] + b"\1" + content[flags + 1 :]


STORED, TAR = zipped(MOSES, zipfile.ZIP_STORED), tarred({"1.tmx": HELLO, "2.tmx": BYE})
BROKEN = {
    "Can't read c.zip: File is not a zip": ("c.zip", STORED[:-30]),
    "Can't read c.zip/Toy.de-en.de: Bad CRC": ("c.zip", STORED.replace(b"Welt", b"Geld")),
    "Can't read c.zip/c.tmx: .* encrypted": ("c.zip", with_password(zipped({"c.tmx": BYE}))),
    "Line 1 of c.zip/2.tmx can't be read": ("c.zip", zipped({"1.tmx": HELLO, "2.tmx": "<"})),
    "c.zip. It has a.txt, b.txt. Check": ("c.zip", zipped({"a.txt": ENGLISH, "b.txt": GERMAN})),
    "It has no files with sentences": ("c.zip", zipped(SIDE_FILES)),
    "c.tar: it is damaged or cut short": ("c.tar", TAR[:1100]),
    "c.tar: it is damaged": ("c.tar", TAR.replace(b"2.tmx", b"3.tmx")),
    "c.tgz: CRC check failed": ("c.tgz", gzip.compress(TAR, 0).replace(b"Welt", b"Geld")),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview(dict([BROKEN[message]]))


@pytest.mark.parametrize("place", ["c.zip", "c.tar.gz"])
def test_the_unpacked_size_is_limited(place, preview, monkeypatch):
    files = CONTAINERS[place]({**MOSES, "padding": bytes(1_000_000)})
    assert preview(files) == PAIRS
    monkeypatch.setattr(compression, "ALWAYS_ALLOWED", 500_000)
    with pytest.raises(
        SystemExit, match=r"more than 500,000 bytes.* unpack it and give the folder"
    ):
        preview({f"d{place}": files[place]})
