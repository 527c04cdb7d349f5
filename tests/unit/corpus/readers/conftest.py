"""The readers are tested through `fsdp-mt preview`."""

import json

import pytest

from fsdp_mt_cli.main import main
from tests.support.corpus_files import as_bytes


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    """`preview({name: content})` writes the files, and reads the first, or else `path`."""
    monkeypatch.chdir(tmp_path)

    def show(files, *options, path=None):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(as_bytes(content))
        main(["preview", path or next(iter(files)), "--pairs=en-de", "--limit=0", *options])
        return [tuple(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()]

    return show
