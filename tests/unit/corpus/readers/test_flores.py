"""Folders with a file for each language, as FLORES and its kin have them."""

import gzip
import json

import pytest

from tests.support.corpus_files import PAIRS, parquet, tarred

ENGLISH, GERMAN = zip(*PAIRS, strict=True)


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def records(texts, first=0):
    return [{"id": n, "iso_639_3": "x", "text": text} for n, text in enumerate(texts, first)]


def json_lines(texts, first=0):
    return lines(map(json.dumps, records(texts, first)))


@pytest.mark.parametrize(
    ("english", "german", "write"),
    [
        ("eng_Latn.devtest", "deu_Latn.devtest", lines),
        ("eng.dev", "deu.dev", lines),
        ("dev.eng_Latn", "dev.deu_Latn", lines),
        ("eng_Latn", "deu_Latn", lines),
        ("English.txt", "German.txt", lines),
        ("news-src.eng.txt", "news-ref.deu.txt", lines),
        ("eng_Latn.jsonl", "deu_Latn.jsonl", json_lines),
        ("eng_Latn.parquet", "deu_Latn.parquet", lambda texts: parquet(records(texts))),
    ],
)
def test_files_are_paired_by_their_languages(english, german, write, preview, caplog):
    french = german.replace("deu", "fra").replace("German", "French")
    sides = {english: ENGLISH, german: GERMAN, french: "ab"}
    assert preview({f"f/{name}": write(texts) for name, texts in sides.items()}, path="f") == PAIRS
    assert preview({}, "--pairs=fr-de", path="f") == list(zip("ab", GERMAN, strict=True))
    assert preview({}, path=f"en=f/{english},de=f/{german}") == PAIRS
    assert caplog.text == ""


def test_records_may_be_beside_plain_text(preview):
    files = {"a.jsonl": json_lines(ENGLISH), "b.txt": lines(GERMAN)}
    assert preview(files, path="en=a.jsonl,de=b.txt") == PAIRS


def test_one_split_of_the_whole_download_is_chosen(preview):
    files = {"./flores/metadata_dev.tsv": "URL\ttopic\n"}
    for split, end in [("dev", 1), ("devtest", 2)]:
        for code, texts in [("eng_Latn", ENGLISH), ("deu_Latn", GERMAN)]:
            files[f"./flores/{split}/{code}.{split}"] = lines(texts[:end])
    with pytest.raises(SystemExit, match=r"several splits: .* like 'f.tgz/flores/dev'"):
        preview({"f.tgz": gzip.compress(tarred(files))})
    assert preview({}, path="f.tgz/flores/dev") == PAIRS[:1]
    assert preview({}, path="f.tgz/*/*/*.devtest") == PAIRS


def test_a_script_must_be_chosen(preview):
    files = {f"f/{code}.dev": code for code in ("eng_Latn", "zho_Hans", "zho_Hant")}
    assert preview(files, "--pairs=en-zh_TW", path="f") == [("eng_Latn", "zho_Hant")]
    with pytest.raises(SystemExit, match=r"f/\*\.dev has zho_Hans and zho_Hant, which both fit"):
        preview({}, "--pairs=en-zh", path="f")


def test_other_files_with_a_languages_name_are_no_text(preview):
    files = {f"f/{code}.{kind}": "<a/>\n" for code in ("en", "de") for kind in ("xml", "html")}
    with pytest.raises(SystemExit, match="no en-de corpus at f"):
        preview(files, path="f")


BROKEN = {
    "Line 1 of f/en.jsonl has the id 0, but line 1 of f/de.jsonl has 1": json_lines(GERMAN, 1),
    "Line 2 of f/en.jsonl has no partner": json_lines(GERMAN[:1]),
    'Line 2 of f/de.jsonl has no "text"': json_lines(GERMAN[:1]) + '{"id": 1}',
}


@pytest.mark.parametrize("message", BROKEN)
def test_records_that_do_not_match_are_refused(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"f/en.jsonl": json_lines(ENGLISH), "f/de.jsonl": BROKEN[message]}, path="f")
