"""Excel workbooks."""

import datetime
import gzip

import pytest

from fsdp_mt.corpus import compression
from fsdp_mt.corpus.readers.tabular import sheet_cells
from tests.support.corpus_files import PAIRS, unzipped, workbook, zipped

HEADER = ("en", "de")
HELLO, BYE = PAIRS
PLAIN = workbook(A=[HEADER, *PAIRS])


def edited(old, new, content=PLAIN):
    """With other XML in the first sheet, as only other programs write it."""
    parts, name = unzipped(content), "xl/worksheets/sheet1.xml"
    assert old.encode() in parts[name]
    return zipped({**parts, name: parts[name].replace(old.encode(), new.encode())})


def with_row(cells):
    """Row 4 has this XML."""
    return edited("</sheetData>", f'<row r="4">{cells}</row></sheetData>')


FORMS = {
    "title and margins": workbook(
        A=[
            ["My corpus"],
            [],
            [None, "No.", "German", "English"],
            [None, 1, *HELLO[::-1]],
            [],
            [None, 2, *BYE[::-1], "a note", "=1/0"],
        ]
    ),
    "unheaded": workbook(A=[[datetime.date(2024, 3, 1), *pair] for pair in PAIRS], B=[["A note"]]),
    "named by its sheet": workbook(**{"de-en": [pair[::-1] for pair in PAIRS]}),
    "wrong size": edited('ref="A1:B3"', 'ref="A1"'),
    "compressed": gzip.compress(PLAIN),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_layout_gives_its_pairs(form, preview):
    assert preview({"c.xlsx": FORMS[form]}) == PAIRS


def test_every_visible_sheet_with_the_languages_is_read(preview, caplog):
    content = workbook(
        Notes=[["Client", "ACME"]],
        One=[HEADER, HELLO],
        Empty=[],
        French=[("en", "fr"), ("Yes", "Oui")],
        Old=[HEADER, ("Old", "Alt")],
        Two=[HEADER[::-1], BYE[::-1]],
        hidden=["Old"],
    )
    assert preview({"c.xlsx": content}) == PAIRS
    assert "hidden sheets of c.xlsx are left out: Old." in caplog.text
    assert "names their languages are left out: Notes." in caplog.text
    assert "left out: 1, the first in row 2 of sheet 'French'" in caplog.text


def test_columns_by_name_or_number(preview):
    assert (
        preview({"c.xlsx": workbook(A=[("Old", "New"), *PAIRS])}, "--columns=en=Old,de=New")
        == PAIRS
    )
    content = workbook(A=[(german, "x", english) for english, german in PAIRS])
    assert preview({"c.xlsx": content}, "--columns=en=3,de=1") == PAIRS


def test_cells_that_are_not_text(preview, caplog):
    cells = {
        2024: "2024",
        0.1 + 0.7: "0.8",
        True: "TRUE",
        datetime.date(2024, 3, 1): "2024-03-01",
        datetime.datetime(2024, 3, 1, 14, 30): "2024-03-01 14:30:00",
        datetime.time(14, 30): "14:30:00",
        " two_x000D_\nlines ": "two lines",
        "#N/A": "",
        None: "",
    }
    content = workbook(A=[HEADER, *(("a", cell) for cell in cells)])
    assert preview({"c.xlsx": content}) == [("a", text) for text in cells.values()]
    assert "read as empty: 1, the first #N/A in row 9 of sheet 'A'" in caplog.text


def test_a_formula_gives_its_saved_result(preview):
    content = with_row('<c t="str"><f>A3&amp;"!"</f><v>Bye!</v></c><c t="str"><f>""</f><v/></c>')
    assert preview({"c.xlsx": content}) == [*PAIRS, ("Bye!", "")]


BROKEN = {
    "Row 2 of sheet 'A' of c.xlsx has the formula =A2, but not": workbook(A=[HEADER, ("a", "=A2")]),
    r"Line 1 of c.xlsx\[A\] is no header": workbook(A=[("a", "b", "c")]),
    "No sheet of c.xlsx has two columns": workbook(A=[["de"], ["Hallo"]]),
    "cut short, has a password, or": PLAIN[:-40],
    "as an Excel workbook: mismatched tag": with_row("<c>"),
    "sheet1.xml has a DOCTYPE": edited("<worksheet", '<!DOCTYPE w [<!ENTITY e "x">]><worksheet'),
    "more than Excel's 1,048,576 rows": edited('<row r="3"', '<row r="99999999999"'),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.xlsx": BROKEN[message]})


@pytest.mark.parametrize(
    ("module", "limit"), [(compression, "ALWAYS_ALLOWED"), (sheet_cells, "LARGEST")]
)
def test_the_unpacked_size_is_limited(module, limit, preview, monkeypatch):
    monkeypatch.setattr(module, limit, 1_000_000)
    with pytest.raises(SystemExit, match=r"more than 1,000,000 bytes.* Save its sheets as CSV"):
        preview({"c.xlsx": with_row(" " * 2_000_000)})


def test_another_kind_of_workbook_gets_advice(preview):
    with pytest.raises(SystemExit, match=r"Save it as \.xlsx or as CSV"):
        preview({"c.ods": zipped({"content.xml": "<document/>"})})
