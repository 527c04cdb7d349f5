"""Users' text stays text in each format."""

import csv

import pytest
from markdown_it import MarkdownIt

from fsdp_mt.scoring.score_tables import table_rows, write_table

FIGURES = {"bleu": 12.345, "wrong_language": None}
REPORT = {"_x_-zh_Hant": FIGURES | {"bleu_p": 0.01, "against": {"bleu": 7, "wrong_language": 0.5}}}
MODELS = ["=runs/*a*|b_1&amp;<i>[c](d)\\`e`", "1e3--50%"]


@pytest.fixture
def table(tmp_path):
    def table(suffix, models=MODELS):
        write_table(tmp_path / f"t{suffix}", table_rows(REPORT, models))
        return (tmp_path / f"t{suffix}").read_text()

    return table


def test_markdown(table):
    tokens = MarkdownIt().enable("table").parse(table(".md"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert ["".join(part.content for part in cell) for cell in cells] == [
        *("", "model", "BLEU", "p", "wrong language"),
        *("_x_-zh_Hant", MODELS[0], "12.3", "0.0100", "n/a"),
        *("_x_-zh_Hant", MODELS[1], "7.0", "", "50.0%"),
    ]


def test_latex(table):
    lines = [" ".join(line.split()) for line in table(".tex", ["a|b&c", "1e3--50%"]).splitlines()]
    assert lines[4:6] == [
        r"\_x\_-zh\_Hant & a\textbar{}b\&c & 12.3 & 0.0100 & n/a \\",
        r"\_x\_-zh\_Hant & 1e3-{}-50\% & 7.0 & & 50.0\% \\",
    ]


def test_csv(table):
    assert list(csv.reader(table(".csv", ["=1+1", 'a,"b"']).splitlines())) == [
        ["direction", "model", "bleu", "bleu_p", "wrong_language"],
        ["_x_-zh_Hant", "'=1+1", "12.345", "0.01", ""],
        ["_x_-zh_Hant", 'a,"b"', "7", "", "0.5"],
    ]
