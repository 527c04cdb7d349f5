"""Writes sentence pairs in every format, each time in a layout that a seed chooses.

A writer takes the pairs and a `random.Random`, and returns text or bytes for each file's name.
"""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import re
import zipfile
from xml.sax.saxutils import escape

from backports import zstd

from tests.support.corpus_files import parquet, sentence, tarred, tmx, workbook, zipped

_gzip = functools.partial(gzip.compress, mtime=0)
_xz = functools.partial(lzma.compress, preset=0)
COMPRESSIONS = {".gz": _gzip, ".xz": _xz, ".bz2": bz2.compress, ".zst": zstd.compress}
COMPRESSIONS[".zstd"] = zstd.compress
ARCHIVES = {
    ".zip": zipped,
    ".stored.zip": functools.partial(zipped, method=zipfile.ZIP_STORED),
    ".bzip2.zip": functools.partial(zipped, method=zipfile.ZIP_BZIP2),
    ".tar": tarred,
    ".tgz": lambda files: _gzip(tarred(files)),
    ".tar.xz": lambda files: _xz(tarred(files)),
    ".tar.zst": lambda files: zstd.compress(tarred(files)),
}


def _labels(rng):
    return rng.choice(["en de", "EN DE", "en-US de_DE", "eng_Latn deu_Latn"]).split()


def _table(pairs, rng):
    """A header and rows, with another language and the columns in any order."""
    order, labels = rng.sample([0, 1, 2], 3), [*_labels(rng), "fr"]
    return [labels[n] for n in order], [[[*p, sentence(rng)][n] for n in order] for p in pairs]


def _sheet(pairs, rng):
    """With a title and blank rows."""
    header, rows = _table(pairs, rng)
    rows = [*rng.choice([[], [["My corpus"], []]]), header, *rows]
    rows.insert(rng.randint(0, len(rows)), rng.choice([[], ["", "", ""]]))
    return rows


def _records(pairs, rng):
    header, rows = _table(pairs, rng)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return rng.choice([records, [{"id": 1, "translation": record} for record in records]])


def _sides(pairs, rng):
    """Each language's label and sentences."""
    return zip(_labels(rng), zip(*pairs, strict=True), strict=True)


def _in_groups(pairs, rng):
    cut = rng.randint(1, len(pairs) - 1)
    return rng.choice([[pairs], [pairs[:cut], pairs[cut:]]])


def _marked_up(text, rng, *forms):
    """As XML. One of the forms may enclose a part of it."""
    start, end = sorted(rng.choices(range(len(text)), k=2))
    inner = rng.choice([escape(text[start:end]), f"<![CDATA[{text[start:end]}]]>"])
    return escape(text[:start]) + rng.choice(["{}", *forms]).format(inner) + escape(text[end:])


def _segments(texts, write):
    return [f'<seg id="{n}">{write(text)}</seg>\n' for n, text in enumerate(texts, 1)]


def plain_text(pairs, rng):
    return {f"c.{label}": "\n".join(texts) + "\n" for label, texts in _sides(pairs, rng)}


def flores(pairs, rng):
    return {f"{label}.devtest": "\n".join(texts) + "\n" for label, texts in _sides(pairs, rng)}


def flores_plus(pairs, rng):
    return {
        f"{label}.jsonl": "".join(
            f"{json.dumps({'id': n, 'text': t})}\n" for n, t in enumerate(texts)
        )
        for label, texts in _sides(pairs, rng)
    }


def sgml(pairs, rng):
    template = '<refset setid="t">\n<doc docid="a">\n{}</doc>\n</refset>\n'
    return {
        f"c.{label}.sgm": template.format("".join(_segments(texts, escape)))
        for label, texts in _sides(pairs, rng)
    }


def plain_tsv(pairs, rng):
    return {"c.tsv": "".join("\t".join(row) + "\n" for row in _sheet(pairs, rng))}


def _quoted(pairs, rng, delimiter):
    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows(_sheet(pairs, rng))
    return text.getvalue()


def quoted_tsv(pairs, rng):
    return {"c.tsv": _quoted(pairs, rng, "\t")}


def csv_table(pairs, rng):
    return {"c.csv": _quoted(pairs, rng, rng.choice(",;"))}


def json_lines(pairs, rng):
    lines = [json.dumps(each, ensure_ascii=rng.random() < 0.5) for each in _records(pairs, rng)]
    return {"c.jsonl": rng.choice(["\n", "\n\n"]).join(lines) + "\n"}


def json_array(pairs, rng):
    records, indent = _records(pairs, rng), rng.choice([None, 2])
    document = rng.choice([records, {"version": 1, "data": records}])
    return {"c.json": json.dumps(document, indent=indent, ensure_ascii=rng.random() < 0.5) + "\n"}


def parquet_table(pairs, rng):
    codec, rows = rng.choice(["none", "snappy", "zstd"]), rng.randint(1, 9)
    return {"c.parquet": parquet(_records(pairs, rng), compression=codec, row_group_size=rows)}


def excel(pairs, rng):
    sheets = {f"S{n}": _sheet(group, rng) for n, group in enumerate(_in_groups(pairs, rng))}
    return {"c.xlsx": workbook(**sheets)}


def tmx_memory(pairs, rng):
    header, rows = _table(pairs, rng)
    texts = [[_marked_up(text, rng, "<hi>{}</hi>", "<ph>x</ph>{}") for text in row] for row in rows]
    return {"c.tmx": tmx(*(zip(header, row, strict=True) for row in texts))}


def _xliff_sides(pair, rng, *forms):
    source, target = (_marked_up(text, rng, *forms) for text in pair)
    return f"<source>{source}</source>\n<target>{target}</target>"


def xliff_1(pairs, rng):
    files = ""
    for group in _in_groups(pairs, rng):
        sides = [_xliff_sides(pair, rng, "<g>{}</g>", "<x/>{}<ph>x</ph>") for pair in group]
        unit = rng.choice(
            ["<trans-unit>{}</trans-unit>", "<group><trans-unit>{}</trans-unit></group>"]
        )
        start = '<file source-language="{}" target-language="{}">'.format(*_labels(rng))
        files += f"{start}<body>\n{''.join(map(unit.format, sides))}</body></file>\n"
    space = rng.choice(["", 'xmlns="urn:oasis:names:tc:xliff:document:1.2"'])
    return {"c.xlf": f'<?xml version="1.0" encoding="UTF-8"?>\n<xliff {space}>{files}</xliff>\n'}


def xliff_2(pairs, rng):
    units = ""
    for group in _in_groups(pairs, rng):
        sides = [_xliff_sides(pair, rng, "<pc>{}</pc>", "<sc/>{}<ec/>") for pair in group]
        units += f"<unit>{''.join(map('<segment>{}</segment>'.format, sides))}</unit>\n"
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="{}" trgLang="{}">'
    return {"c.xliff": f"{start.format(*_labels(rng))}<file>{units}</file></xliff>\n"}


def wmt_xml(pairs, rng):
    documents, write = "", functools.partial(_marked_up, rng=rng)
    for group in _in_groups(pairs, rng):
        (english, sources), (german, targets) = _sides(group, rng)
        shuffled = rng.sample(_segments(targets, write), len(group))
        documents += (
            f'<doc><src lang="{english}"><p>{"".join(_segments(sources, write))}</p></src>'
            f'<ref lang="{german}" translator="A"><p>{"".join(shuffled)}</p></ref></doc>\n'
        )
    return {"c.xml": f"<dataset>{documents}</dataset>\n"}


def po(pairs, rng):
    def string(text):
        cut = rng.randrange(len(text))
        parts = rng.choice([[text], ["", text[:cut], text[cut:]]])
        return "\n".join('"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", part)) for part in parts)

    header = f"Language: {_labels(rng)[1]}\\nContent-Type: text/plain; charset=UTF-8\\n"
    entries = [f'msgid ""\nmsgstr "{header}Plural-Forms: nplurals=2; plural=n != 1;\\n"\n']
    for source, target in pairs[2:]:
        before = rng.choice(["", "#: a.c:1\n", 'msgctxt "c"\n', '#~ msgid "a"\n#~ msgstr "b"\n'])
        entries.append(f"{before}msgid {string(source)}\nmsgstr {string(target)}\n")
    (one, form_0), (many, form_1) = (map(string, pair) for pair in pairs[:2])
    entries.insert(1, f"msgid {one}\nmsgid_plural {many}\nmsgstr[0] {form_0}\nmsgstr[1] {form_1}\n")
    return {"c.po": rng.choice(["", "\n"]).join(entries)}


# By the name of their row in FORMATS. The last are the formats with one language in each file.
WRITERS = {
    "TSV": [plain_tsv, quoted_tsv],
    "CSV": [csv_table],
    "JSON": [json_lines, json_array],
    "Parquet": [parquet_table],
    "Excel": [excel],
    "TMX": [tmx_memory],
    "XLIFF": [xliff_1, xliff_2],
    "WMT XML": [wmt_xml],
    "PO": [po],
    "parallel text": [plain_text, sgml, flores, flores_plus],
}
