"""A report as a table: for the terminal, or in Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

Figures = Mapping[str, Any]

TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "copy_bleu": "copy BLEU",
    "copy_chrf": "copy chrF",
    "chrfpp": "chrF++",
    "spbleu": "spBLEU",
    "length_ratio": "length ratio",
    "wrong_language": "wrong language",
    "ref_wrong_language": "in reference",
}
_NUMBER_FORMATS = {"length_ratio": ".3f", "wrong_language": ".1%", "ref_wrong_language": ".1%"}
_BY_LANGUAGE = {"by_source": "from", "by_target": "into"}


class TableRow(NamedTuple):
    name: str
    model: str | None  # only if two are compared
    figures: Figures


def table_rows(
    report: Mapping[str, Figures], models: Sequence[str] = (), by_language: bool = False
) -> list[TableRow]:
    """The directions and the means. Two `models` that were compared get a row each."""
    named = list(report.items())
    if by_language:
        named += _language_means(report)
    if len(models) < 2:
        return [TableRow(name, None, figures) for name, figures in named]
    return [
        TableRow(name, model, own)
        for name, figures in named
        for model, own in zip(models, (figures, figures["against"]), strict=True)
    ]


def _language_means(report: Mapping[str, Figures]) -> Iterator[tuple[str, Figures]]:
    for key, prefix in (("mean", ""), ("mean_zero_shot", "zero-shot ")):
        sides = {word: report.get(key, {}).get(side, {}) for side, word in _BY_LANGUAGE.items()}
        if any(len(means) > 1 for means in sides.values()):  # else there is only one direction
            for word, means in sides.items():
                yield from ((f"{prefix}{word} {code}", mean) for code, mean in means.items())


def plain_table(rows: Sequence[TableRow]) -> str:
    return _layout(rows, "plain")


def write_table(path: Path, rows: Sequence[TableRow]) -> None:
    """In the format that the path's suffix names."""
    text = TABLE_FORMATS[path.suffix.lower()](rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def _markdown(rows: Sequence[TableRow]) -> str:
    def escape(text: str) -> str:  # tabulate escapes nothing in Markdown
        return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", text)

    return _layout(rows, "pipe", escape) + "\n"


def _latex(rows: Sequence[TableRow]) -> str:
    """tabulate escapes all but these two, which LaTeX would set as dashes."""
    text = _layout(rows, "latex_booktabs").replace("|", r"\textbar{}")
    return re.sub("-(?=-)", "-{}", text) + "\n"


def _csv(rows: Sequence[TableRow]) -> str:
    """For programs: the keys of the JSON, and numbers that are not rounded."""
    keys = [f"{key}{suffix}" for key in TITLES for suffix in ("", "_ci", "_p")]
    keys = [key for key in (*keys, "zero_shot") if any(key in row.figures for row in rows)]
    labels = ["direction", "model"] if rows[0].model else ["direction"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*labels, *keys])
    for name, model, figures in rows:
        # A spreadsheet takes text with such a start for a formula, unless an apostrophe leads.
        texts = (re.sub(r"^(?=\s*[=+\-@])", "'", each) for each in (name, model) if each)
        writer.writerow([*texts, *map(figures.get, keys)])
    return text.getvalue()


TABLE_FORMATS = {".md": _markdown, ".tex": _latex, ".csv": _csv}


def _layout(rows: Sequence[TableRow], style: str, escape: Callable[[str], str] = str) -> str:
    titles, alignment, columns = zip(*_columns(rows), strict=True)
    cells = ([escape(" ".join(cell.splitlines())) for cell in column] for column in columns)
    return tabulate(
        zip(*cells, strict=True), titles, style, colalign=alignment, disable_numparse=True
    )


def _columns(rows: Sequence[TableRow]) -> Iterator[tuple[str, str, list[str]]]:
    """An interval has a column of its own, so that the scores stay aligned."""
    columns = [("", "left", [row.name for row in rows])]
    columns.append(("model", "left", [row.model or "" for row in rows]))
    for key, title in TITLES.items():
        columns.append((title, "right", _cells(rows, key, _NUMBER_FORMATS.get(key, ".1f"))))
        columns.append(("", "left", _cells(rows, f"{key}_ci", ".1f", "± ")))
        columns.append(("p", "right", _cells(rows, f"{key}_p", ".4f")))
    columns.append(("", "left", ["zero-shot" * row.figures.get("zero_shot", 0) for row in rows]))
    return (column for column in columns if any(column[2]))


def _cells(rows: Sequence[TableRow], key: str, number_format: str, prefix: str = "") -> list[str]:
    def cell(figures: Figures) -> str:
        if key not in figures:
            return ""
        return "n/a" if figures[key] is None else f"{prefix}{figures[key]:{number_format}}"

    return [cell(row.figures) for row in rows]
