"""XLIFF 1.2 and 2."""

import pytest

from tests.support.corpus_files import PAIRS

EN_DE = 'source-language="en-US" target-language="de-DE"'


def version_1(*files):
    """Each file is its attributes and its body."""
    body = "".join(f"<file {attributes}><body>{units}</body></file>" for attributes, units in files)
    return f'<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">\n{body}</xliff>'


def version_2(body):
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de">'
    return f'{start}<file id="f">{body}</file></xliff>'


def unit(source, target, more="", attributes="", state="translated"):
    target = "" if target is None else f'<target state="{state}">{target}</target>'
    return f"<trans-unit {attributes}><source>{source}</source>{more}{target}</trans-unit>\n"


def segment(source, target, attributes=""):
    return f"<segment {attributes}><source>{source}</source><target>{target}</target></segment>"


def marks(*texts):
    return " ".join(f'<mrk mtype="seg" mid="{mid}">{text}</mrk>' for mid, text in texts)


HELLO, BYE = (unit(*pair) for pair in PAIRS)
SUGGESTED = "<alt-trans><source>Hi</source><target>Moin</target></alt-trans><note>Check</note>"
FORMS = {
    "inline.xlf": version_1(
        (
            EN_DE,
            unit(
                '<g id="1">Hello</g>,<x ctype="lb"/><bpt>&lt;b></bpt>world<ept>&lt;/b></ept>',
                '<bx/>Hallo\n  <ph>&lt;img <sub>alt</sub>></ph><mrk mtype="term">Welt</mrk><ex/>',
                SUGGESTED,
            )
            + f"<group><group>{BYE}</group></group>",
        )
    ),
    "files.xliff": version_1(
        (EN_DE, HELLO),
        ('source-language="en" target-language="fr"', unit("Bye", "Salut")),
        ('source-language="de" target-language="en"', unit("Tschüss", "Bye")),
    ),
    "segments.sdlxliff": version_1(
        (
            EN_DE,
            unit(
                "Hello, world Bye Later",
                marks((2, 'Tschüss<mrk mtype="x-sdl-deleted">i</mrk>'), (1, "Hallo Welt"), (3, "")),
                f"<seg-source>{marks((1, 'Hello, world'), (2, 'Bye'), (3, 'Later'))}</seg-source>",
            ),
        )
    ),
    "unmarked-target.mqxliff": version_1(
        (
            EN_DE,
            unit(*PAIRS[0], f"<seg-source>{marks((1, 'Hello,'), (2, 'world'))}</seg-source>") + BYE,
        )
    ),
    "own-language.xml": "<!-- <tmx> -->"
    + version_1(
        ('source-language="en"', (HELLO + BYE).replace("<target", '<target xml:lang="de"')),
        ('source-language="en"', HELLO.replace("<target", '<target xml:lang="fr"')),
    ),
    "two.xlf": version_2(
        "<group><unit><matches><match><source>Hi</source><target>Moin</target></match></matches>"
        + segment('<pc>Hello</pc>,<ph subType="xlf:lb"/><sc/>world<ec/>', "<sm/>Hallo Welt<em/>")
        + "<ignorable><source> - </source><target> - </target></ignorable>"
        + segment("Bye", 'Tsch<cp hex="00FC"/>ss', 'state="final"')
        + segment("Copy", "Copy", 'state="initial"')
        + f'</unit></group><unit translate="no">{segment("ACME", "ACME")}</unit>'
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_segment_gives_a_pair(name, preview):
    assert preview({name: FORMS[name]}) == PAIRS


def test_untranslated_units_are_left_out_and_counted(preview, caplog):
    units = [
        unit("Absent", None, SUGGESTED),
        unit("Empty", "<x/>"),
        unit("Copy", "Copy", state="needs-translation"),
        unit("Language: de", "Language: de", attributes='restype="x-gettext-domain-header"'),
        f'<group translate="no">{unit("ACME", "ACME")}',
        f"""{unit(*PAIRS[0], attributes='translate="yes"')}</group>""",
        unit(*PAIRS[1], state="needs-review-translation"),
    ]
    assert preview({"c.xlf": version_1((EN_DE, "".join(units)))}) == PAIRS
    assert "lack de or en are left out: 3, the first in line 2" in caplog.text
    with pytest.raises(SystemExit, match="It has en-US, untranslated text"):
        preview({"c.xlf": version_1((EN_DE, units[0]))})


def test_a_language_that_the_file_lacks_comes_from_the_flags(preview, caplog):
    files = {"c.xlf": version_1(('source-language="de"', unit("Tschüss", "Bye")))}
    assert preview(files) == PAIRS[1:]
    assert "language of its target, so that is read as en" in caplog.text
    with pytest.raises(SystemExit, match="It has de, target"):
        preview(files, "--pairs=de-en,de-fr")
    assert preview(files, "--pairs=fr-en", "--columns=fr=de,en=target") == [("Tschüss", "Bye")]
    assert preview(files, "--columns=fr=source,en=target", "--pairs=de-en") == [("Tschüss", "Bye")]


def test_an_embedded_document_may_be_large(preview):
    header = f"<header><internal-file>{'QUJD' * 2_600_000}</internal-file></header><body>"
    content = version_1((EN_DE, HELLO + BYE)).replace("<body>", header)
    assert preview({"c.sdlxliff": content}) == PAIRS


BROKEN = {
    "declares &e;": '<!DOCTYPE xliff [<!ENTITY e "de">]>'
    + version_1(('source-language="en" target-language="&e;"', HELLO)),
    "limit of 256 levels|depth in document": version_1(
        (EN_DE, unit("<g>" * 1500 + "</g>" * 1500, "b"))
    ),
    "<cp> for 'FFFFFF'": version_2(f"""<unit>{segment("a", '<cp hex="FFFFFF"/>')}</unit>"""),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.xlf": BROKEN[message]})
