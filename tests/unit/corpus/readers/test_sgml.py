"""Test sets in SGML."""

import gzip
import html
import random

import pytest

from tests.support.corpus_files import PAIRS, sentence

ENGLISH, GERMAN = zip(*PAIRS, strict=True)


def sgml(*documents, root="srcset"):
    """Each document is its id and its segments."""
    lines = [f'<{root} setid="news" srclang="any">']
    for name, texts in documents:
        segments = [f'<seg id="{number}">{text}</seg>' for number, text in enumerate(texts, 1)]
        lines += [f'<doc sysid="ref" docid="{name}">', "<p>", *segments, "</p>", "</doc>"]
    return "\n".join([*lines, f"</{root}>\n"])


WMT = sgml(("a", GERMAN), root="refset")
IWSLT = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<mteval>\n<refset>\n<doc docid="a">\n'
    '<title>Ein Vortrag</title>\n<seg id="1"> Hallo Welt </seg>\n<seg id="2"> Tschüss </seg>\n'
    "</doc></refset></mteval>"
)
NIST = "<DOC docid=a>\n<hl><SEG id=1>\n Hallo\n Welt\n</SEG></hl><seg id=2>Tsch&#252;ss</seg></DOC>"
FORMS = {
    "wmt": WMT,
    "iwslt": IWSLT,
    "nist": NIST,
    "windows": WMT.replace("\n", "\r\n").encode("utf-16"),
    "compressed": gzip.compress(WMT.encode()),
    "plain": "\n".join(GERMAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_test_set_gives_its_segments(form, preview):
    files = {"t.en": sgml(("a", ENGLISH)), "t.de": FORMS[form]}
    assert preview(files) == PAIRS
    assert preview({}, "--pairs=de-en", path="en=t.en,de=t.de") == [pair[::-1] for pair in PAIRS]


def test_any_text_comes_back(preview):
    rng = random.Random(0)
    texts = [sentence(rng) for _ in range(200)]
    bare = ["AT&T", "x<y, a > b", "<a@b.c> <p> <title>", "?a=1&copy=2", ""]
    files = {"t.en": sgml(("a", [*map(html.escape, texts), *bare])), "t.de": "x\n" * 205}
    assert [source for source, _ in preview(files)] == [*texts, *bare]


def test_segments_are_paired_by_document(preview):
    files = {"t.en": sgml(("a", "12"), ("b", "34")), "t.de": sgml(("b", "34"), ("a", "12"))}
    assert preview(files) == [(digit, digit) for digit in "1234"]


def test_plain_text_with_markup_stays_as_it_is(preview):
    lines = ["<p>", "<b>Hello</b> &amp; bye"]
    files = dict.fromkeys(["t.en", "t.de"], "\n".join(lines))
    assert preview(files) == [(line, line) for line in lines]


BROKEN = {
    "Line 4 of t.en has segment '1' of document 'a', which t.de lacks": sgml(("b", GERMAN)),
    "Line 10 of t.de has segment '1' of document 'a' again": sgml(("a", GERMAN), ("a", GERMAN)),
    "Line 5 of t.de has a <seg> without": WMT[: WMT.index("üss")],
    "Line 4 of t.de has a <seg> without": WMT.replace("Welt</seg>", "Welt"),
    "Line 5 of t.de has a <seg> without its": WMT.replace("üss</seg>", "üss"),
    "t.de has 1 lines but t.en has 2 segments": "Hallo\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_files_that_do_not_match_are_refused(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"t.en": sgml(("a", ENGLISH)), "t.de": BROKEN[message]})
