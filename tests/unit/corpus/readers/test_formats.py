"""The table of file formats."""

import gzip
import subprocess
import sys

import pytest

from fsdp_mt.corpus.readers import formats
from fsdp_mt.corpus.text import read_lines
from fsdp_mt_cli.main import main
from tests.support.corpus_files import PAIRS


def read_arrows(path, options):
    for number, line in enumerate(read_lines(path), 1):
        if not line.startswith("#"):
            yield number, ("English", "de-AT"), line.split(" => ")


def test_a_row_in_the_table_is_all_that_a_new_reader_needs(preview, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsdp_mt.corpus.readers.arrows", sys.modules[__name__])
    arrows = formats.FileFormat("Arrows", "arrows:read_arrows", (".arrows",), starts=("# arrows",))
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, arrows))
    text = "".join(f"{english} => {german}\n" for english, german in PAIRS)
    assert preview({"c.ARROWS.gz": gzip.compress(text.encode())}) == PAIRS
    assert preview({"c.txt": f"# arrows\n{text}"}) == PAIRS
    with pytest.raises(SystemExit, match=r"or one TSV, CSV, .* or Arrows file"):
        preview({}, path="nowhere")


@pytest.mark.parametrize("command", ["preview", "prepare"])
def test_the_help_names_every_format(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert [each.name for each in formats.FORMATS if each.name not in text] == []


@pytest.mark.parametrize(("name", "library"), [("c.parquet", "pyarrow"), ("c.xlsx", "openpyxl")])
def test_a_missing_library_is_named(name, library, preview, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SystemExit, match=f"`pip install {library}`, or as fsdp-mt's extra"):
        preview({name: ""})


def test_the_command_line_imports_no_readers_library():
    libraries = {"ijson", "lxml", "openpyxl", "pyarrow"}
    code = f"import sys, fsdp_mt_cli.main; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
