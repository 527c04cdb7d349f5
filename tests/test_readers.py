"""Reading corpora in every format, as `fsdp-mt preview` shows them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
from xml.sax.saxutils import escape

import pytest
from backports import zstd

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.columns import Layout
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.text import LONGEST_LINE, decode_lines
from fsdp_mt_cli.main import main
from tests.support.commands import run

PAIRS = [("Hello, world", "Hallo Welt"), ("Bye", "Tschüss")]
ROWS = "Hello, world\tHallo Welt\nBye\tTschüss\n"
PACKERS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
PACKERS[".zst"] = zstd.compress


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    """`preview({name: content})` writes the files, and reads the first, or else `path`."""
    monkeypatch.chdir(tmp_path)

    def show(files, *options, path=None):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        main(["preview", path or next(iter(files)), "--pairs=en-de", "--limit=0", *options])
        return [tuple(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()]

    return show


def tmx(*units, head='<?xml version="1.0"?>'):
    """Each unit is a list of (language, XML). Unit N is in line N + 2."""
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    body = "".join(f"<tu>{''.join(variant(*item) for item in unit)}</tu>\n" for unit in units)
    return f"{head}\n<tmx><header/><body>\n{body}</body></tmx>\n"


def sentence(rng):
    bits = [
        '"',
        '""',
        ",",
        ";",
        " ",
        "\u00a0",
        "\u2028",
        "\x85",
        "\\",
        "<&>",
        "ü",
        "語",
        "🙂",
        "word",
    ]
    start, end = (rng.choice(['"', "word", "語"]) for _ in range(2))
    return f"{start}{''.join(rng.choices(bits, k=rng.randint(0, 6)))}x{end}"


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


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_lines_do_not_depend_on_how_the_bytes_arrive(ending, encoding):
    class Trickle(io.BytesIO):
        def read1(self, size):
            return self.read(rng.randint(1, 7))

    rng = random.Random(0)
    lines = [*(sentence(rng) for _ in range(50)), ""]
    content = "".join(line + ending for line in lines).encode(encoding)
    assert list(decode_lines(Trickle(content), "input")) == lines


def test_a_line_is_given_before_the_next_is_typed():
    source, keyboard = os.pipe()
    os.set_blocking(source, False)  # so that reading too far fails instead of hanging
    with open(source, "rb") as stream, io.FileIO(keyboard, "w") as typed:
        lines = decode_lines(stream, "input")
        for line in ("a", "", "b"):
            typed.write(f"{line}\n".encode())
            assert next(lines) == line


def test_d1_a_lone_carriage_return_keeps_pairs_aligned(preview):
    files = {"c.en": "a\rb\nc\nd\ne\n", "c.de": "A\nC\nD\rd\nE\n"}
    assert preview(files) == [("a b", "A"), ("c", "C"), ("d", "D d"), ("e", "E")]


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


def test_tmx_drops_markup_and_keeps_its_text(preview):
    english = '<bpt i="1">&lt;b></bpt>Hello<ept i="1">&lt;/b></ept>,\n   <hi>wor<!-- x -->ld</hi>'
    german = "<it>x</it>Hallo <ph>&lt;img <sub>alt</sub>></ph><![CDATA[Welt]]>"
    head = '<?xml version="1.0" encoding="UTF-16"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    units = [("En-uS", english), ("DE", german)], [("de-AT", "Tschüss"), ("en", "Bye")]
    assert preview({"c.tmx": tmx(*units, head=head)}) == PAIRS
    head = head.replace("UTF-16", "UTF-8")  # as an editor leaves it
    assert preview({"c.tmx": tmx(*units, head=head).encode("utf-16")}) == PAIRS


def test_files_named_by_language_and_every_direction(preview):
    files = {"a,1.txt": "one\ntwo\n\n", "b.txt": "eins\nzwei\n", "c.txt": "一\n二\n"}
    path = "en=a,1.txt,de=b.txt,zh-CN=c.txt"
    shown = preview(files, "--pairs=en-de,zh-en", "--limit=1", path=path)
    assert shown == [("one", "eins"), ("一", "one")]
    assert preview({}, path=path) == [("one", "eins"), ("two", "zwei")]


def test_a_pair_in_a_files_name_is_not_a_language_and_a_region(preview):
    with pytest.raises(SystemExit, match="no en-de corpus at c"):
        preview({"c.en-de": ROWS, "c.de-en": ROWS}, path="c")


def test_two_codes_of_one_language_keep_their_own_text(preview):
    lines = '{"en": "a", "sr": "b"}\n{"en": "c", "sh": "d"}\n'
    assert preview({"both.jsonl": lines}, "--pairs=en-sr,sh-en") == [("a", "b"), ("d", "c")]
    assert preview({}, "--pairs=en-sr", path="both.jsonl") == [("a", "b"), ("c", "d")]

    preview({"one.en": "a", "one.sr": "b", "two.en": "c", "two.sh": "d"}, "--pairs=en-sr")
    found = find_corpora(["one", "two"], Layout(parse_pairs("en-sr,en-sh")))
    assert [list(map(list, corpora)) for corpora in found.values()] == [
        [[("a", "b")]],
        [[("c", "d")]],
    ]


def test_a_region_chooses_among_columns(preview):
    files = {"c.csv": "zh-TW,en,zh-CN\n語,word,语\n"}
    assert preview(files, "--pairs=en-zh_CN,en-zh_TW") == [("word", "语"), ("word", "語")]
    with pytest.raises(SystemExit, match="zh-TW and zh-CN, which both fit zh"):
        preview(files, "--pairs=en-zh")


UNIT = [("en", "a"), ("de", "b")]
NESTED = '{{"en": "a", "de": "b", "x": {}}}'.format
REFUSALS = [
    ("c.tsv", "en\tde\na\tb\nc\td\te\n", r"Line 3 of c\.tsv has 3 cells, but the table has 2"),
    ("c.tsv", "en\tde\na\tb\nc d\n", "Line 3 of c.tsv ends before its de cell"),
    ("c.csv", "en,de,note\na,b,\nc,d,\nOh, no,Nein,\n", "Line 4 of c.csv has 4 cells"),
    ("c.csv", 'en,de\na,b\n"c,d\ne,f\n', "Line 3 of c.csv has a quote that doesn't enclose"),
    ("c.csv", "a,b;c\nd,e;f\n", "Line 1 of c.csv .* as well at commas as at semicolons"),
    ("c.tsv", "a\tb\tc\n", "Line 1 of c.tsv is no header .* 3 columns of text"),
    ("c.tsv", "en\tde\ta\tb\nen\tde\tc\td\n", "is no header .* 4 columns of text"),
    ("c.tsv", "Translation\tEnglish\na\tb\n", "looks like a header, but names only one"),
    ("c.tsv", "en\tfr\na\tb\n", "no en-de corpus at c.tsv. It has en, fr"),
    ("c.en-fr.tsv", "a\tb\n", "no en-de corpus at c.en-fr.tsv. It has en, fr"),
    ("c.txt", "Well, one language\nYes, only one\n", "doesn't start a table"),
    ("c.tsv", "", "It has no records"),
    ("c.tsv", "en\tde\na\tü\n".encode("latin-1"), "Line 2 of c.tsv is not UTF-8"),
    ("c.tsv", "en\tde\na\tb\n".encode("utf-16-le"), "Line 1 of c.tsv is not UTF-8"),
    ("c.tsv.zst", zstd.compress(ROWS.encode())[:-3], "Can't read c.tsv.zst: .* ended before"),
    ("c.tsv", "en\tde\n" + "a" * (LONGEST_LINE + 1), "Line 2 of c.tsv is longer than the limit"),
    ("c.jsonl", '\n{"en": "a", "de": "b"\n', "Line 2 of c.jsonl is not valid JSON"),
    ("c.jsonl", '["a", "b"]', "Line 1 of c.jsonl is not a JSON object"),
    ("c.jsonl", '{"en": "a", "de": ["b"]}', "has a list for de"),
    ("c.jsonl", '{"en": "a", "de": "b", "de": "c"}', "has the key 'de' twice"),
    ("c.jsonl", r'{"en": "\ud83d", "de": "b"}', r"U\+D83D in its en"),
    ("c.jsonl", NESTED("[" * 100 + "]" * 100), "nested deeper than the limit of 100"),
    ("c.jsonl", NESTED("[" * 100_000), "nested deeper than the limit of 100"),
    ("c.tmx", tmx(UNIT, [("en", "a & b"), ("de", "c")]), "Line 4 of c.tmx can't be read as XML"),
    ("c.tmx", tmx(UNIT, UNIT)[:-20], "can't be read as XML"),
    ("c.tmx", tmx(UNIT, [*UNIT, ("de", "c")]), "Line 4 of c.tmx has de and de"),
    ("c.tmx", tmx([("en", "<hi>" * 300 + "</hi>" * 300), ("de", "b")]), "depth in document"),
    ("c.tmx", tmx([("en", "&nbsp;"), ("de", "b")], head='<!DOCTYPE tmx SYSTEM "x">'), "nbsp"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_is_ambiguous_or_broken_is_named(name, content, message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({name: content})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,en,de\n1,a,b\n", ["--pairs=en-de,en-id"], "no en-id corpus"),
        ("a,b\n", ["--pairs=en-de,en-fr"], "is no header"),
        ("a,b\n", ["--columns=en=1,de=3"], "has no column 3"),
        ("a,b\n", ["--columns=en=1,de=1"], "a column of its own"),
        ("a,b\n", ["--columns=en=0,de=1"], "a column of its own"),
    ],
)
def test_columns_are_not_guessed(content, options, message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.csv": content}, *options)


@pytest.mark.parametrize("value", ['"expanded"', 'SYSTEM "note.txt"'])
def test_xml_entities_are_neither_expanded_nor_fetched(value, preview):
    content = tmx([("en", "&e;"), ("de", "b")], head=f"<!DOCTYPE tmx [<!ENTITY e {value}>]>")
    with pytest.raises(SystemExit, match=r"declares &e;\. Entities are never expanded"):
        preview({"c.tmx": content, "note.txt": "fetched"})


def test_reading_and_preparing_import_neither_torch_nor_fairseq():
    module = "fsdp_mt.corpus.preparation.build_folder"
    code = f'import sys, {module}; print({{"torch", "fairseq"}} & set(sys.modules))'
    assert run(f"python -c '{code}'").stdout == "set()\n"
