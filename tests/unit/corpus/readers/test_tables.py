"""Headers, columns and quotes, and the labels that other formats share with tables."""

import gzip
import json

import pytest

from tests.support.corpus_files import PAIRS, ROWS, tmx


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("c.tsv", ROWS, []),
        ("c.en-de", ROWS, []),
        ("c.tsv", f"A title\n\n{ROWS}", []),
        ("c.de-en.tsv", "Hallo Welt\tHello, world\nTschüss\tBye\n", []),
        ("c.tsv", "1\tHello, world\tHallo Welt\t0.9\n2\tBye\tTschüss\t1e-3\n", []),
        ("c.tsv", "Hallo Welt\tx\tHello, world\nTschüss\ty\tBye\n", ["--columns=en=3,de=1"]),
        (
            "c.tsv",
            "en\tde\tHello, world\tHallo Welt\nen\tde\tBye\tTschüss",
            ["--columns=en=3,de=4"],
        ),
        ("c.tsv", f"Old\tNew\n{ROWS}", ["--columns=en=old,de=New"]),
        ("c.tsv", f"source\ttarget\n{ROWS}", []),
        ("c.tsv", "text_de\ttext_en\nHallo Welt\tHello, world\nTschüss\tBye\n", []),
        ("c.tsv", "en\tde\nHello, world\tHallo Welt\n\ufeffen\tde\nBye\tTschüss\n", []),
        ("c.tsv", 'en\tde\n"Hello,\nworld"\t"Hallo\r\nWelt"\nBye\tTschüss\n', []),
        ("c.tsv", 'en\tde\n"Hello, world"\tHallo Welt\nBye\tTschüss\n', ["--quotes=csv"]),
        ("c.txt", f"English\tDeutsch\n{ROWS}", []),
        ("c.txt", gzip.compress(ROWS.encode(), mtime=0), []),  # the bytes are in the test's id
        ("c.csv", "Hello, world;Hallo Welt\nBye;Tschüss\n", []),
        ("c.csv", "sep=|\nHello, world|Hallo Welt\nBye|Tschüss\n", []),
        ("c.csv", 'de, en, note\nHallo Welt, "Hello, world", x\nTschüss, Bye\n', []),
        ("c.jsonl", "\n".join(json.dumps({"src": a, "tgt": b}) for a, b in PAIRS), []),
        ("c.xml", tmx(*([("en", a), ("de", b)] for a, b in PAIRS)), []),
    ],
)
def test_labels_and_layouts(name, content, options, preview):
    assert preview({name: content}, *options) == PAIRS


def test_what_is_assumed_or_left_out_is_said(preview, caplog):
    preview({"c.tsv": ROWS})
    assert "columns 1 and 2 are read as en and de" in caplog.text
    assert preview({"c.tsv": f'{ROWS}"Hi"\tHallo\n'})[-1] == ('"Hi"', "Hallo")
    assert "quotes in line 3 of c.tsv are read as text" in caplog.text
    lines = ['{"en": 3.10, "de": null}', '{"en": "b", "fr": "B"}', '{"de": "C", "en": "c"}']
    assert preview({"c.jsonl": "\n".join(lines)}) == [("3.10", ""), ("c", "C")]
    assert "lack de or en are left out: 1, the first in line 2" in caplog.text


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Open', "Auf"), ("and", "und"), ('shut"', "zu")],
        [('"Yes, sir"', '"Ja, Herr"'), ("no", "nein")],
        [('"Hi" he said', 'Er sagte ""Hallo""')],
    ],
)
def test_stray_quotes_in_tsv_are_text(pairs, preview):
    assert preview({"c.tsv": "".join(f"{a}\t{b}\n" for a, b in [("en", "de"), *pairs])}) == pairs


@pytest.mark.parametrize("german", ["Hallo", '"Hallo"'])
def test_a_habit_of_quoting_tsv_is_recognised(german, preview):
    rows = f'"Hi, you"\t{german}\n' * 6
    assert preview({"c.tsv": f"en\tde\n{rows}"}) == [("Hi, you", "Hallo")] * 6


def test_a_region_chooses_among_columns(preview):
    files = {"c.csv": "zh-TW,en,zh-CN\n語,word,语\n"}
    assert preview(files, "--pairs=en-zh_CN,en-zh_TW") == [("word", "语"), ("word", "語")]
    with pytest.raises(SystemExit, match="zh-TW and zh-CN, which both fit zh"):
        preview(files, "--pairs=en-zh")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,en,de\n1,a,b\n", ["--pairs=en-de,en-id"], "no en-id corpus"),
        ("a,b\n", ["--pairs=en-de,en-fr"], "is no header"),
        ("7,a,8,b\n", ["--pairs=en-de,en-fr"], r"like --columns en=2,de=4\."),
        ("a,b\n", ["--columns=en=1,de=3"], "has no column 3"),
        ("a,b\n", ["--columns=en=1,de=1"], "a column of its own"),
        ("a,b\n", ["--columns=en=0,de=1"], "a column of its own"),
    ],
)
def test_columns_are_not_guessed(content, options, message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.csv": content}, *options)


@pytest.mark.parametrize(
    ("header", "language", "expected"),
    [
        ("de-DE", "deu_Latn", "de-DE"),
        ("deu_Latn", "de_CH", "deu_Latn"),
        ("de-CH,de", "deu_Latn", "de"),
        ("zh-TW,zh-CN", "zho_Hans", "zh-CN"),
        ("zh-HK,zh-SG", "zho_Hant", "zh-HK"),
        ("zh-Hans,zh-Hant", "zh_TW", "zh-Hant"),
        ("sr-RS,sr-ME", "srp_Latn", "sr-ME"),
        ("es-419", "es_XX", "es-419"),
        ("fr_XX", "fr_CA", "fr_XX"),
    ],
)
def test_a_region_fits_its_usual_script(header, language, expected, preview):
    rows = f"en-US,{header}\na,{header.replace(',', '!,')}!\n"
    assert preview({"c.csv": rows}, f"--pairs=eng_Latn-{language}") == [("a", f"{expected}!")]


@pytest.mark.parametrize(("label", "language"), [("zh-TW", "zho_Hans"), ("sr-Latn", "sr_RS")])
def test_a_region_fits_no_other_script(label, language, preview):
    with pytest.raises(SystemExit, match=f"no en-{language} corpus"):
        preview({"c.csv": f"en,{label}\na,b\n"}, f"--pairs=en-{language}")
