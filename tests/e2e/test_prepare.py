"""`fsdp-mt prepare` in processes of its own."""

from fsdp_mt.corpus.columns import text_batches
from tests.support.commands import run
from tests.support.data_folders import contents, prepare


def test_neither_workers_nor_batches_change_a_byte(corpus, tmp_path, monkeypatch):
    options = ["--pairs=en-de,en-fr", f"--test={corpus}/test", "--sample-size=200"]
    prepare(corpus, *options, "--workers=1", f"--out={tmp_path}/one")
    monkeypatch.setattr(text_batches, "_LINES", 7)
    prepare(corpus, *options, "--workers=2", f"--out={tmp_path}/two")
    assert contents(tmp_path / "one") == contents(tmp_path / "two") != {}


def test_reading_and_preparing_import_neither_torch_nor_fairseq():
    module = "fsdp_mt.corpus.preparation.build_folder"
    code = f'import sys, {module}; print({{"torch", "fairseq"}} & set(sys.modules))'
    assert run(f"python -c '{code}'").stdout == "set()\n"
