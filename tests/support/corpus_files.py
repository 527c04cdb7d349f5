"""Made-up sentence pairs, and files that hold them."""

import io
import re
import tarfile
import zipfile

PAIRS = [("Hello, world", "Hallo Welt"), ("Bye", "Tschüss")]
ROWS = "Hello, world\tHallo Welt\nBye\tTschüss\n"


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
        "\u200c",
        "e\u0301",
        "שלום",
        "%s {0}",
        "&amp;",
        "]>",
        "'#|=",
    ]
    start, end = (rng.choice(['"', "word", "語"]) for _ in range(2))
    return f"{start}{''.join(rng.choices(bits, k=rng.randint(0, 6)))}x{end}"


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(as_bytes(content))
            archive.addfile(info, io.BytesIO(as_bytes(content)))
    return buffer.getvalue()


def parquet(rows, schema=None, **options):
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), buffer, **options)
    return buffer.getvalue()


def workbook(hidden=(), **sheets):
    import openpyxl

    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(list(row))
    book.save(buffer)
    parts = unzipped(buffer.getvalue())  # without the time of saving, so that a seed repeats
    parts["docProps/core.xml"] = re.sub(
        rb">\d{4}-[^<]*", b">2020-01-01T00:00:00Z", parts["docProps/core.xml"]
    )
    return zipped(parts)


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
