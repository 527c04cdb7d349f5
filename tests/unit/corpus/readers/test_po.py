"""gettext's PO files."""

import pytest

from tests.support.corpus_files import PAIRS

BODY = "".join(f'\nmsgid "{source}"\nmsgstr "{target}"\n' for source, target in PAIRS)


def header(*fields):
    return '#, fuzzy\nmsgid ""\nmsgstr ""\n' + "".join(f'"{field}\\n"\n' for field in fields)


def plural(*forms):
    lines = "".join(f'msgstr[{number}] "{text}"\n' for number, text in enumerate(forms))
    return f'\nmsgid "file"\nmsgid_plural "files"\n{lines}'


GERMAN = header("Language: de")
ENTRIES = r"""
#. For translators
#: a.c:1
#, c-format
msgctxt "verb"
msgid ""
"Say "
"\"open\"\n"
msgstr	"Sag \\"

"offen"
msgctxt "adjective"
msgid "Say \"open\"\n"
msgstr "Offen"

#, fuzzy, c-format
#| msgid "Clone"
msgid "Close"
msgstr "Klonen"

msgid "Later"
msgstr ""

#, fuzzy
#~| msgid "Older"
#~ msgid "Old"
#~ msgstr "Alt"

msgid "New"
msgstr "Neu"
"""


def test_only_finished_entries_give_pairs(preview, caplog):
    start = header("Language: de_DE.UTF-8", "PO-Revision-Date: Monday")
    expected = [('Say "open"', "Sag \\offen"), ('Say "open"', "Offen"), ("New", "Neu")]
    assert preview({"c.po": start + ENTRIES}) == expected
    assert "left out: 2, the first in line 23" in caplog.text


@pytest.mark.parametrize(
    ("rule", "forms", "expected"),
    [
        ("nplurals=INTEGER; plural=EXPRESSION;", "ab", "ab"),
        ("nplurals=1; plural=0;", "a", "aa"),
        ("nplurals=3; plural=(n==1 ? 0 : n>=2 && n<=4 ? 1 : 2);", "abc", "ab"),
        ("nplurals=6; plural=n<3 ? n : n%100<=10 ? 3 : n%100>=11 ? 4 : 5;", "abcdef", "bd"),
        ("nplurals=2; plural=n != 1;", ["a", ""], "a"),
    ],
)
def test_plurals_follow_the_headers_rule(rule, forms, expected, preview):
    content = header("Language: de", f"Plural-Forms: {rule}") + plural(*forms)
    assert preview({"c.po": content}) == list(zip(["file", "files"], expected, strict=False))


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("ISO-8859-1", "latin-1", "Tschüss"),
        ("windows-1251", "cp1251", "Пока"),
        ("Shift_JIS", "shift_jis", "表"),  # its second byte is a backslash
        ("CHARSET", "utf-8", "語"),
        ("ISO-8859-1", "utf-8-sig", "語"),
        ("UTF-16", "utf-16", "語"),
    ],
)
def test_the_declared_charset_is_read(declared, encoding, text, preview):
    start = header(f"Last-Translator: {text}", f"Content-Type: text/plain; charset={declared}")
    content = f'# {text}\n{start}msgid "a"\nmsgstr "{text}"'.replace("\n", "\r\n")
    assert preview({"de.po": content.encode(encoding)}) == [("a", text)]


@pytest.mark.parametrize(
    ("name", "start", "options"),
    [
        ("c.po", header("Language: "), []),
        ("c.po", header("Language: sr@latin"), ["--pairs=en-sr_Latn"]),
        ("c.po", header("Language: de", "X-Source-Language: fr_FR"), ["--pairs=fr-de"]),
        ("c.po", header("Language: en_US"), ["--columns=de=en_US"]),
        ("fr.po", "", ["--pairs=es-de", "--columns=es=msgid,de=msgstr"]),
        ("c.txt", "", []),
    ],
)
def test_where_the_languages_come_from(name, start, options, preview):
    assert preview({name: start + BODY}, *options) == PAIRS


def test_each_header_of_joined_files_counts(preview):
    assert preview({"c.po": header("Language: fr") + BODY + GERMAN + BODY}) == PAIRS


BROKEN = {
    "Line 10 of c.po is not valid PO": GERMAN + BODY[:-2],
    "Line 9 of c.po ends an entry before its msgstr": GERMAN + BODY[: BODY.rindex("msgstr")],
    "Line 8 of c.po is out of place, as msgid_plural or msgstr": GERMAN
    + BODY.replace('msgstr "Hallo Welt"\n', ""),
    "Plural-Forms is not valid: plural=n/0": header("Plural-Forms: plural=n/0") + plural("a"),
    "charset rot13, which is unknown or wrong": header("Content-Type: x; charset=rot13"),
    "Line 10 of c.po is not in ASCII": header("Content-Type: x; charset=ASCII") + BODY,
    "beyond the limit of 10,000,000": GERMAN + f'"{"a" * 900_000}"\n' * 12,
    "It has en, fr": header("Language: fr") + BODY,
    "It has fr, de": header("Language: de", "X-Source-Language: fr") + BODY,
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.po": BROKEN[message]})


@pytest.mark.parametrize("name", ["fr.po", "app.fr_CA.po", "fr/LC_MESSAGES/app.po"])
def test_the_path_names_a_language_that_the_header_lacks(name, preview):
    with pytest.raises(SystemExit, match="It has en, fr"):
        preview({name: BODY})
