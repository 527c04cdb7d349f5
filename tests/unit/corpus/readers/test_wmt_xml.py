"""WMT's test sets in XML."""

import pytest


def side(start, **segments):
    """The segment s1 has the id 1."""
    text = "".join(f'<p><seg id="{key[1:]}">{text}</seg></p>' for key, text in segments.items())
    return f"<{start}>{text}</{start.split()[0]}>\n"


def dataset(*documents):
    text = "".join(f"<doc>{''.join(sides)}</doc>" for sides in documents)
    return f'<?xml version="1.0"?>\n<dataset><collection>{text}</collection></dataset>'


SOURCE = side('src lang="en"', s1="one", s2="two")
TEST_SET = dataset(
    [
        SOURCE,
        side('hyp lang="de" system="X"', s1="1", s2="2"),
        side('ref lang="de" translator="B"', s1="Eins", s2="Zwei"),
        side('ref lang="de" translator="A"', s2="zwei", s1="eins"),
        side('ref lang="fr" translator="B"', s1="un", s2=""),
    ],
    [side('src lang="en"', s1="three"), side('ref lang="de" translator="C"', s1="drei")],
    [side('src lang="en"', s1="a test suite")],
)


def test_each_segment_gets_its_first_reference(preview, caplog):
    assert preview({"t.xml": TEST_SET}) == [("one", "eins"), ("two", "zwei"), ("three", "drei")]
    assert "ref:A is read. For another, give --columns de=ref:B." in caplog.text
    assert "left out: 1, the first in line 9" in caplog.text
    assert preview({}, "--pairs=fr-en", path="t.xml") == [("un", "one")]


def test_columns_chooses_a_translator(preview):
    shown = preview({"t.xml": TEST_SET}, "--pairs=en-de,en-fr", "--columns=de=ref:B")
    assert shown == [("one", "Eins"), ("two", "Zwei"), ("one", "un")]
    with pytest.raises(SystemExit, match="It has en, de ref:A, de ref:B"):
        preview({"t.xml": TEST_SET}, "--columns=de=ref:Z")


BROKEN = {
    "Line 3 of t.xml has segment '3', which": [SOURCE, side('ref lang="de"', s3="drei")],
    "Line 2 of t.xml has segment '1' again": [SOURCE.replace('"2"', '"1"')],
    "has a <doc> with 0 <src>": [side('ref lang="de"', s1="eins")],
    "It has en, untranslated text": [SOURCE],
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_does_not_match_is_refused(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"t.xml": dataset(BROKEN[message])})
